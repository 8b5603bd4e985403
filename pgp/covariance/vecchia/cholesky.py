"""The regression of a set's last variable on the others, for one set in each lane.

A set's covariance Σ is a packed lower triangle of slots. A place in a set that repeats its last
variable is padding: its covariances are all zero, and so is its weight.
"""

import math

from pgp.backend.lane_cholesky import back_substitute, factorise, packed, past, solve
from pgp.backend.lanes import LANES, load, store, zeros
from pgp.backend.pointers import Pointer
from pgp.backend.routine import inlined, inner
from pgp.backend.small import clear
from pgp.core.arrays import Array


@inlined
def is_padding(sets: Array, row: int, place: int) -> bool:
    """Whether a place in a set holds no variable."""
    last = sets.shape[1] - 1
    return place < last and sets[row, place] == sets[row, last]


@inner
def write_regression(lower: Pointer, start: int, weights: Array, variances: Array) -> None:
    """From Σ, the weights and conditional variances of the batch of sets at `start`."""
    count = weights.shape[1]
    factorise(lower, count + 1)
    last = past(lower, packed(count))
    back_substitute(lower, last, count)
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
    solve(lower, solved, count)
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
