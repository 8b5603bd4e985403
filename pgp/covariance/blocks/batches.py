"""`deviance_and_solve` for many small blocks with noise of their own, one in each vector lane.

A block that is smaller than the others of its batch is padded with the identity. The pullback
factorises again, which costs less than keeping a tape.
"""

import math
from typing import Any

import numpy as np

from pgp.backend import lane_cholesky, small
from pgp.backend.lane_cholesky import packed, past
from pgp.backend.lanes import LANES, aligned, load, store
from pgp.backend.ops import Primitive
from pgp.backend.pointers import Pointer, at
from pgp.backend.routine import Routine, inner, require_shape
from pgp.core.arrays import Array, Value
from pgp.covariance.blocks.layout import COUNT, ENTRY, FIRST, LARGEST, SIZE, STRIDE, Schedule
from pgp.covariance.blocks.solves import TWINS, require_blocks

_FEWEST = 12
_LARGEST = 32


def suits_batches(schedule: Schedule) -> bool:
    """Whether the factors are many and small, and serve one group each."""
    many = len(schedule.table) >= _FEWEST and (schedule.table[:, COUNT] == 1).all()
    return bool(many and schedule.extent[LARGEST] <= _LARGEST)


def solve_in_batches(
    entries: Value, noise: Value, residual: Value, vector: Value, schedule: Schedule
) -> tuple[Value, Value]:
    """log |S| + rᵀS⁻¹r, and S⁻¹b."""
    by_size = schedule.table[np.argsort(schedule.table[:, SIZE], kind="stable")]
    deviance, solved, _ = _SOLVE(entries, noise, residual, vector, by_size, schedule.extent)
    return deviance, solved


@inner
def _gather(values: Array, batch: Array, out: Pointer) -> None:
    small.clear(out, batch[-1, SIZE] * LANES)
    for lane in range(len(batch)):
        own = at(values, batch[lane, FIRST])
        stride = batch[lane, STRIDE]
        for i in range(batch[lane, SIZE]):
            out[i * LANES + lane] = own[i * stride]


@inner
def _scatter(weight: float, slots: Pointer, batch: Array, values: Array) -> None:
    for lane in range(len(batch)):
        own = at(values, batch[lane, FIRST])
        stride = batch[lane, STRIDE]
        for i in range(batch[lane, SIZE]):
            own[i * stride] = weight * slots[i * LANES + lane]


@inner
def _is_uniform(batch: Array) -> bool:
    """Whether the batch's groups all have the same block of K."""
    same = True
    for lane in range(len(batch)):
        same &= batch[lane, ENTRY] == batch[0, ENTRY]
    return same


@inner
def _factorise(entries: Array, noise: Array, residual: Array, batch: Array, lower: Pointer) -> None:
    """Write L, with L⁻¹r as one more row. Lanes beyond the batch's length mean nothing."""
    n = batch[-1, SIZE]
    last = past(lower, packed(n))
    if _is_uniform(batch):
        for k in range(packed(n)):
            store(lower, k, entries[batch[0, ENTRY] + k])
    else:
        small.clear(lower, packed(n) * LANES)
        for i in range(n):
            store(lower, packed(i) + i, 1.0)
        for lane in range(len(batch)):
            own = at(entries, batch[lane, ENTRY])
            for k in range(packed(batch[lane, SIZE])):
                lower[k * LANES + lane] = own[k]
    _gather(noise, batch, last)
    for i in range(n):
        store(lower, packed(i) + i, load(lower, packed(i) + i) + load(last, i))
    _gather(residual, batch, last)
    store(last, n, 0.0)
    lane_cholesky.factorise(lower, n + 1)


def solve_batches(
    entries: Array, noise: Array, residual: Array, vector: Array, table: Array, extent: Array,
    deviance: Array, solved: Array, work: Array,
) -> None:  # fmt: skip
    """`table` is sorted by size."""
    lower = aligned(at(work, 0))
    quadratic = 0.0
    logs = 0.0
    product = 1.0
    for start in range(0, len(table), LANES):
        batch = table[start : start + LANES]
        n = batch[-1, SIZE]
        last = past(lower, packed(n))
        _factorise(entries, noise, residual, batch, lower)
        for lane in range(len(batch)):
            quadratic -= last[n * LANES + lane]
            for i in range(n):
                reciprocal = lower[(packed(i) + i) * LANES + lane]
                logs, product = small.with_factor(logs, product, reciprocal)
        _gather(vector, batch, last)
        lane_cholesky.solve(lower, last, n)
        _scatter(1.0, last, batch, solved)
    deviance[0] = quadratic - 2 * (logs + math.log(product))


@inner
def _add_entries(adjoint: Pointer, batch: Array, d_entries: Array) -> None:
    if _is_uniform(batch):
        for k in range(packed(batch[0, SIZE])):
            d_entries[batch[0, ENTRY] + k] += small.total(past(adjoint, k), len(batch))
        return
    for lane in range(len(batch)):
        own = at(d_entries, batch[lane, ENTRY])
        for k in range(packed(batch[lane, SIZE])):
            own[k] += adjoint[k * LANES + lane]


def solve_batches_gradient(
    entries: Array, noise: Array, residual: Array, vector: Array, table: Array, extent: Array,
    deviance: float, solved: Array, _: Array, weight: float, seed: Array,
    d_entries: Array, d_noise: Array, d_residual: Array, d_vector: Array, work: Array,
) -> None:  # fmt: skip
    """With α = S⁻¹r and β = S⁻¹ seed, ∂/∂S is weight (S⁻¹ − ααᵀ) less β (S⁻¹b)ᵀ, symmetrised."""
    small.fill(d_entries, 0.0)
    lower = aligned(at(work, 0))
    for start in range(0, len(table), LANES):
        batch = table[start : start + LANES]
        n = batch[-1, SIZE]
        alpha = past(lower, packed(n))
        beta = past(alpha, n + 1)
        own = past(beta, n)
        _factorise(entries, noise, residual, batch, lower)
        lane_cholesky.back_substitute(lower, alpha, n)
        _scatter(2 * weight, alpha, batch, d_residual)
        _gather(seed, batch, beta)
        lane_cholesky.solve(lower, beta, n)
        _scatter(1.0, beta, batch, d_vector)
        lane_cholesky.invert(lower, n, own)
        _gather(solved, batch, own)
        for i in range(n):
            row = past(lower, packed(i))
            for j in range(i + 1):
                entry = 2 * weight * (load(row, j) - load(alpha, i) * load(alpha, j))
                entry -= load(beta, i) * load(own, j) + load(own, i) * load(beta, j)
                store(row, j, entry)
            store(row, i, 0.5 * load(row, i))
        for i in range(n):
            store(own, i, load(lower, packed(i) + i))
        _scatter(1.0, own, batch, d_noise)
        _add_entries(lower, batch, d_entries)


def _shapes(entries: Array, noise: Array, residual: Array, vector: Array, *rest: Any) -> list[Any]:
    extent = rest[1]
    require_blocks(entries, noise, extent)
    require_shape(residual, noise.shape)
    require_shape(vector, noise.shape)
    n = int(extent[LARGEST])
    return [(), noise.shape, (LANES * (math.comb(n + 2, 2) + 2 * n + 1),)]


def _gradient_shapes(entries: Array, noise: Array, *rest: Any) -> list[Any]:
    return [entries.shape, *[noise.shape] * 3, rest[6].shape]


_SOLVE = Primitive(
    Routine(solve_batches, "f1 f1 f1 f1 i2 i1", "f0 f1 f1", _shapes),
    Routine(
        solve_batches_gradient,
        "f1 f1 f1 f1 i2 i1 f0 f1 f1 f0 f1",
        "f1 f1 f1 f1 f1",
        _gradient_shapes,
    ),
    results=2,
    gradients=4,
    twin=f"{TWINS}:deviance_and_solve",
)
