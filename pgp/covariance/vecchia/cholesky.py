"""The regression of a set's last variable on the others, for one set in each lane.

A set's covariance Σ is a packed lower triangle of slots. A place in a set that repeats its last
variable is padding: its covariances are all zero, and so is its weight.
"""

import math

from pgp.backend.pointers import Pointer, at
from pgp.backend.routine import inlined, inner
from pgp.core.arrays import Array
from pgp.covariance.vecchia.lanes import LANES, load, sqrt, store, where_above, zeros


@inlined
def packed(row: int) -> int:
    """Where a row of a packed triangle starts, which is also the size of the rows before it."""
    return row * (row + 1) // 2


@inlined
def past(pointer: Pointer, slots: int) -> Pointer:
    """The place so many slots further on."""
    return at(pointer, slots * LANES)


@inlined
def is_padding(sets: Array, row: int, place: int) -> bool:
    """Whether a place in a set holds no variable."""
    last = sets.shape[1] - 1
    return place < last and sets[row, place] == sets[row, last]


@inner
def clear(pointer: Pointer, length: int) -> None:
    """Set so many numbers to zero."""
    for k in range(length):
        pointer[k] = 0.0


@inner
def factorise(lower: Pointer, width: int) -> None:
    """Overwrite Σ with its Cholesky factor, which holds reciprocals on its diagonal.

    The last pivot, the conditional variance, is left as it is. A zero pivot drops its variable.
    """
    for i in range(width):
        row = past(lower, packed(i))
        pivot = load(row, i)
        for j in range(0, i, 2):
            # Two columns at a time share their loads of this row.
            first = past(lower, packed(j))
            second = past(first, j + 1)
            left = load(row, j)
            right = load(row, j + 1)
            for k in range(j):
                entry = load(row, k)
                left -= entry * load(first, k)
                right -= entry * load(second, k)
            left *= load(first, j)
            store(row, j, left)
            pivot -= left * left
            if j + 1 < i:
                right = (right - left * load(second, j)) * load(second, j + 1)
                store(row, j + 1, right)
                pivot -= right * right
        if i < width - 1:
            root = sqrt(pivot)
            pivot = where_above(root, 0.0, 1.0 / root, root)
        store(row, i, pivot)


@inner
def _back_substitute(lower: Pointer, vector: Pointer, length: int) -> None:
    for i in range(length - 1, -1, -1):
        row = past(lower, packed(i))
        solved = load(vector, i) * load(row, i)
        store(vector, i, solved)
        for j in range(i):
            store(vector, j, load(vector, j) - solved * load(row, j))


@inner
def write_regression(lower: Pointer, start: int, weights: Array, variances: Array) -> None:
    """From Σ, the weights and conditional variances of the batch of sets at `start`."""
    count = weights.shape[1]
    factorise(lower, count + 1)
    last = past(lower, packed(count))
    _back_substitute(lower, last, count)
    for lane in range(min(LANES, len(weights) - start)):
        variances[start + lane] = last[count * LANES + lane]
        for place in range(count):
            weights[start + lane, place] = last[place * LANES + lane]


@inner
def is_seeded(start: int, weight_seeds: Array, variance_seeds: Array) -> bool:
    """Whether any cotangent of the batch at `start` differs from zero."""
    for row in range(start, min(start + LANES, len(variance_seeds))):
        if variance_seeds[row] != 0:
            return True
        for place in range(weight_seeds.shape[1]):
            if weight_seeds[row, place] != 0:
                return True
    return False


@inner
def write_adjoint(
    lower: Pointer,
    start: int,
    sets: Array,
    weights: Array,
    weight_seeds: Array,
    variance_seeds: Array,
    d_noise: Array,
) -> None:
    """Overwrite Σ with its cotangent, and add the diagonal of that to `d_noise`.

    With a = (−weights, 1) the cotangent is v aᵀ, where v is the weights' seed solved by the
    neighbours' covariance, plus a times the variance's seed. An entry stands for its mirror image
    too. The 2 × width slots after Σ are scratch.
    """
    count = weights.shape[1]
    width = count + 1
    contrast = past(lower, packed(width))
    solved = past(contrast, width)
    factorise(lower, width)
    clear(contrast, 2 * width * LANES)
    lanes = min(LANES, len(weights) - start)
    for lane in range(lanes):
        solved[count * LANES + lane] = variance_seeds[start + lane]
        for place in range(count):
            contrast[place * LANES + lane] = -weights[start + lane, place]
            solved[place * LANES + lane] = weight_seeds[start + lane, place]
    store(contrast, count, 1.0)
    for i in range(count):
        row = past(lower, packed(i))
        total = load(solved, i)
        for j in range(i):
            total -= load(row, j) * load(solved, j)
        store(solved, i, total * load(row, i))
    _back_substitute(lower, solved, count)
    for i in range(width):
        row = past(lower, packed(i))
        a = load(contrast, i)
        v = load(solved, i) + (load(solved, count) * a if i < count else zeros())
        store(solved, i, v)
        for j in range(i):
            store(row, j, v * load(contrast, j) + a * load(solved, j))
        store(row, i, v * a)
    for lane in range(lanes):
        for place in range(width):
            d_noise[sets[start + lane, place]] += lower[(packed(place) + place) * LANES + lane]


def work_size(width: int, slots: int = 0) -> tuple[int]:
    """The scratch for Σ and `write_adjoint`, with further slots and one for alignment."""
    return (LANES * (math.comb(width + 1, 2) + 2 * width + slots + 1),)
