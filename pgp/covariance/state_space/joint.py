"""Several rows jointly, for a state of any size: covariances given the data, and prior draws."""

import math

import numpy as np

from pgp.backend.pointers import Pointer, at
from pgp.backend.routine import Routine, inner, require_shape
from pgp.core.arrays import Array
from pgp.covariance.state_space.dynamics import describe, description_size, readout_of, write_step
from pgp.covariance.state_space.kalman import check_layout, parameters_of, state_size
from pgp.covariance.state_space.recursions import fields, record_size

_NEGLIGIBLE = 1e-280  # products die away along a chain, and subnormal numbers are slow


@inner
def _product(
    left: Pointer, right: Pointer, out: Pointer, work: Pointer, d: int, rows: int, columns: int
) -> None:
    """Write the product of a (rows, d) and a (d, columns) matrix, perhaps over one of them."""
    for i in range(rows):
        for j in range(columns):
            entry = 0.0
            for k in range(d):
                entry += left[i * d + k] * right[k * columns + j]
            work[i * columns + j] = 0.0 if abs(entry) < _NEGLIGIBLE else entry
    for k in range(rows * columns):
        out[k] = work[k]


@inner
def _node(tape: Array, tree: Array, k: int) -> Pointer:
    """Node k of a segment tree of products, whose leaves are on the tape."""
    n = len(tape)
    return at(tree, k * tree.shape[1]) if k < n else at(tape, (k - n) * tape.shape[1])


def joint_blocks(
    tape: Array, variances: Array, members: Array, bounds: Array, d: int,
    blocks: Array, tree: Array, vectors: Array, work: Array,
) -> None:  # fmt: skip
    """S⁻¹ among observed rows, or the posterior covariance among unobserved ones.

    Each set of rows is a sorted run of `members`. For rows i < j the entry is wⱼᵀ Tⱼ₋₁ ⋯ Tᵢ₊₁ vᵢ,
    with T = (I − uhᵀ / s) A, as the smoother left them on the tape. T is 0 at a chain's first row.
    """
    n = len(tape)
    spare = at(work, 0)
    early = at(work, d * d)
    late = at(work, 2 * d * d)
    for k in range(n - 1, 0, -1):
        later = _node(tape, tree, 2 * k + 1)
        _product(later, _node(tape, tree, 2 * k), _node(tape, tree, k), spare, d, d, d)
    out = at(blocks, 0)
    for b in range(len(bounds) - 1):
        size = bounds[b + 1] - bounds[b]
        for j in range(size):
            row = members[bounds[b] + j]
            low = n + (members[bounds[b] + j - 1] + 1 if j else row)
            high = n + row
            for k in range(d * d):
                early[k] = late[k] = k % (d + 1) == 0
            while low < high:
                if low % 2:
                    _product(_node(tape, tree, low), early, early, spare, d, d, d)
                if high % 2:
                    _product(late, _node(tape, tree, high - 1), late, spare, d, d, d)
                low = (low + 1) // 2
                high //= 2
            _product(late, early, early, spare, d, d, d)
            record = _node(tape, tree, n + row)
            w, v, _ = fields(record, d)
            _product(w, early, late, spare, d, 1, d)
            _product(record, early, early, spare, d, d, d)
            for i in range(j):
                vector = at(vectors, i * d)
                _product(late, vector, at(out, j * size + i), spare, d, 1, 1)
                _product(early, vector, vector, spare, d, d, 1)
                out[i * size + j] = out[j * size + i]
            out[j * size + j] = variances[row]
            for k in range(d):
                vectors[j, k] = v[k]
        out = at(out, size * size)


def _joint_shapes(
    tape: Array, variances: Array, members: Array, bounds: Array, d: int
) -> list[tuple[int, ...]]:
    require_shape(tape, (len(variances), record_size(d, 0)))
    require_shape(members, (bounds[-1],))
    if ((members < 0) | (members >= len(tape))).any():
        raise IndexError(f"There are only {len(tape)} rows.")
    sizes = np.diff(bounds)
    return [((sizes**2).sum(),), (len(tape), d * d), (sizes.max(initial=0), d), (3 * d * d,)]


def simulate(
    parameters: Array, white: Array, times: Array, starts: Array, models: Array,
    kinds: Array, reads: Array, out: Array, states: Array, work: Array,
) -> None:  # fmt: skip
    """Prior draws at each row, from (rows, state, draws) standard normals. No nugget is needed."""
    _, d, m = white.shape
    a = at(work, 0)
    q = at(work, d * d)
    chain = at(work, 2 * d * d)
    for g in range(len(starts) - 1):
        own = parameters_of(parameters, g)
        describe(models, own, reads, times[starts[g + 1] - 1], chain, d)
        for row in range(starts[g], starts[g + 1]):
            gap = times[row] - times[row - 1] if row > starts[g] else math.inf
            for k in range(2 * d * d):
                work[k] = 0.0
            write_step(models, own, times[row], gap, a, q, d)
            h = readout_of(chain, kinds[row if len(kinds) > 1 else 0], d)
            before = at(states, row % 2 * d * m)
            after = at(states, (row + 1) % 2 * d * m)
            for i in range(d):
                for j in range(i + 1):  # Cholesky in place, allowing a step of zero
                    entry = q[i * d + j]
                    for k in range(j):
                        entry -= q[i * d + k] * q[j * d + k]
                    pivot = math.sqrt(max(entry, 0.0)) if i == j else q[j * d + j]
                    q[i * d + j] = entry / pivot if pivot > 0 else 0.0
                for c in range(m):
                    entry = 0.0
                    for k in range(i + 1):
                        entry += q[i * d + k] * white[row, k, c]
                    for k in range(max(i - 1, 0), d if row > starts[g] else 0):
                        entry += a[i * d + k] * before[k * m + c]
                    after[i * m + c] = entry
                    out[row, c] = h[i] * entry + (out[row, c] if i else 0.0)


def _simulate_shapes(
    parameters: Array, white: Array, times: Array, starts: Array, models: Array,
    kinds: Array, reads: Array,
) -> list[tuple[int, ...]]:  # fmt: skip
    n = check_layout(parameters, times, starts, models, kinds, reads)
    d = state_size(models)
    require_shape(white, (n, d, None))
    m = white.shape[2]
    return [(n, m), (2, d, m), (2 * d * d + description_size(d, len(reads)),)]


JOINT_BLOCKS = Routine(joint_blocks, "f2 f1 i1 i1 i0", "f1 f2 f2 f1", _joint_shapes)
SIMULATE = Routine(simulate, "f3 f3 f1 i1 i1 i1 i2", "f2 f3 f1", _simulate_shapes)
