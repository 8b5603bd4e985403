"""The deviance of r ~ N(0, S + D C Dᵀ), for a block-diagonal S and a fixed design D.

It works through the groups one at a time, so nothing of size N × K is made. `packed`, `noise`,
`residual`, `sizes` and `counts` are as in `pgp.compiled.blocks`, and `prior` as in
`pgp.compiled.weights`.

Groups with the same block and the same rows of D form a pool, and only a pool's total says anything
about the weights. `tiles` holds each pool's rows of D, on the columns that they use. A row of
`pools` gives a pool's block, its number of groups, and the start and length of its list in
`columns`; pools are in the order of their blocks. `place` gives each row's row among the pools'.
"""

import math
from functools import cache

import numpy as np

from pgp.compiled import pointers, small
from pgp.compiled import weights as algebra
from pgp.compiled.blocks import copy, extent, factor_block, fill, log_determinant, pack
from pgp.compiled.memory import allocate
from pgp.compiled.ops import Primitive
from pgp.compiled.routine import Routine, inner, inner_sum
from pgp.core.arrays import Array

_CACHED_ROWS = 128


@inner
def _ask_for(tiles: Array, start: int, size: int) -> None:
    """Fetch the next pool's rows during the work on this one, since the design is not cached."""
    for k in range(start, start + min(size, 1024), 8):
        pointers.prefetch(pointers.at(tiles, k))


@inner
def _add_products(white: Array, rows: int, used: Array, k: int, work: Array, tape: Array) -> None:
    """Add the share of WᵀW and Wᵀz that some rows of [W, z] have, given on the columns `used`."""
    width = len(used) + 1
    small.gram(white, work, rows, width)
    for i in range(width - 1):
        tape[2 * k * k + used[i]] += work[(width - 1) * width + i]
        for j in range(i + 1):
            tape[used[i] * k + used[j]] += work[i * width + j]


@inner
def _reduce(
    factors: Array, totals: Array, sizes: Array, tiles: Array, pools: Array, columns: Array,
    k: int, white: Array, work: Array, out: Array, stack: np.bool_,
) -> None:  # fmt: skip
    """Whiten the pools, and add up their products in `out`, or with `stack` write [W, z]ᵀ there."""
    fill(out, 0.0)
    square, at, row, held, length = 0, 0, 0, 0, len(totals) + k
    for q in range(len(pools)):
        n, root, width = sizes[pools[q, 0]], math.sqrt(pools[q, 1]), pools[q, 3]
        used, tile = columns[pools[q, 2] : pools[q, 2] + width], white[held * (width + 1) :]
        for i in range(n):
            source, target = tiles[at + i * width :], tile[i * (width + 1) :]
            for j in range(width):
                target[j] = root * source[j]
            target[width] = totals[row + i] / root
        _ask_for(tiles, at + n * width, n * width)
        small.solve_triangle(factors[square:], tile, n, width + 1, 0)
        following, held = min(q + 1, len(pools) - 1), 0 if stack else held + n
        if stack:
            for i in range(n):
                for j in range(width + 1):
                    out[(used[j] if j < width else k) * length + row + i] = tile[
                        i * (width + 1) + j
                    ]
        elif following == q or pools[following, 2] != pools[q, 2] or held >= _CACHED_ROWS:
            _add_products(white, held, used, k, work, out)
            held = 0
        square += n * n if pools[following, 0] != pools[q, 0] else 0
        at, row = at + n * width, row + n


@inner_sum
def _fit(
    weights: Array,
    sizes: Array,
    tiles: Array,
    pools: Array,
    columns: Array,
    work: Array,
    out: Array,
) -> None:
    """Write Dw on the pools' rows."""
    at, row = 0, 0
    for q in range(len(pools)):
        width = pools[q, 3]
        for j in range(width if q == 0 or pools[q, 2] != pools[q - 1, 2] else 0):
            work[j] = weights[columns[pools[q, 2] + j]]
        for _ in range(sizes[pools[q, 0]]):
            total, features = 0.0, tiles[at:]
            for j in range(width):
                total += features[j] * work[j]
            out[row], at, row = total, at + width, row + 1


def pooled_blocks(
    packed: Array, noise: Array, residual: Array, prior: Array,
    sizes: Array, counts: Array, tiles: Array, pools: Array, columns: Array, place: Array,
) -> tuple[float, Array, Array, Array]:  # fmt: skip
    """The deviance; then the factors, the weights' solved system and L⁻¹(r − Dw)."""
    k, (total, largest) = len(prior), extent(sizes)
    factors, tape, left = allocate(total), np.empty((2 * k + 1) * k), np.empty(len(residual))
    deviance, entry, square, row, rows, widest = 0.0, 0, 0, 0, 0, 0
    for p in range(len(sizes)):
        n, c = sizes[p], counts[p]
        if not factor_block(packed[entry:], noise[row:], c, 0.0, n, factors[square:]):
            return math.inf, factors, tape, left
        deviance += c * log_determinant(factors[square:], n)
        entry, square, row = entry + n * (n + 1) // 2, square + n * n, row + n * c
    for q in range(len(pools)):
        rows, widest = rows + sizes[pools[q, 0]], max(widest, pools[q, 3] + 1)
    totals, weights, work = np.empty(rows), np.empty(k), np.empty(widest * widest)
    white = np.empty((_CACHED_ROWS + largest) * widest)
    fill(totals, 0.0)
    for i in range(len(residual)):
        totals[place[i]] += residual[i]
    _reduce(factors, totals, sizes, tiles, pools, columns, k, white, work, tape, np.False_)
    if prior.ndim == 2:
        part = algebra.solve_correlated(tape, prior, weights)
    else:
        part = algebra.solve_independent(tape, prior, weights)
    if math.isnan(part):
        stacked = np.empty((k + 1) * (rows + k))
        _reduce(factors, totals, sizes, tiles, pools, columns, k, white, work, stacked, np.True_)
        if prior.ndim == 2:
            part = algebra.rotate_correlated(tape, prior, weights, stacked)
        else:
            part = algebra.rotate_independent(tape, prior, weights, stacked)
    _fit(weights, sizes, tiles, pools, columns, work, totals)
    square, row = 0, 0
    for p in range(len(sizes)):
        n, c = sizes[p], counts[p]
        for i in range(row, row + n * c):
            left[i] = residual[i] - totals[place[i]]
        small.solve_triangle(factors[square:], left[row:], n, c, 0)
        for i in range(row, row + n * c):
            part += left[i] ** 2
        square, row = square + n * n, row + n * c
    return deviance + part if math.isfinite(part) else math.inf, factors, tape, left


def pooled_blocks_gradient(
    packed: Array, noise: Array, residual: Array, prior: Array,
    sizes: Array, counts: Array, tiles: Array, pools: Array, columns: Array, place: Array,
    deviance: float, factors: Array, tape: Array, left: Array, seed: float,
) -> tuple[Array, Array, Array, Array]:  # fmt: skip
    """The pullback of `pooled_blocks`. A shared block's noise gradient goes to its first group.

    With Σ the weights' posterior covariance and α = S⁻¹(r − Dw), each group adds
    S⁻¹ − S⁻¹D Σ DᵀS⁻¹ − ααᵀ to ∂/∂S.
    """
    k, largest, fine = len(prior), extent(sizes)[1], math.isfinite(deviance)
    d_packed, d_noise, d_residual = allocate(len(packed)), np.empty(len(left)), np.empty(len(left))
    d_prior, spread, chosen = np.empty(prior.size), np.empty(k * k), np.empty(k * k)
    inverse, adjoint = np.empty(largest**2), np.empty(largest**2)
    solved, pulled = np.empty(largest * k), np.empty(largest * k)
    fill(d_noise, 0.0)
    if not fine:
        fill(d_packed, 0.0)
        fill(d_residual, 0.0)
        fill(d_prior, 0.0)
    elif prior.ndim == 2:
        algebra.correlated_adjoint(tape, prior, seed, d_prior, spread)
    else:
        algebra.independent_adjoint(tape, prior, seed, d_prior, spread, fine)
    entry, square, row, q, at = 0, 0, 0, 0, 0
    for p in range(len(sizes) if fine else 0):
        n, c, alpha = sizes[p], counts[p], d_residual[row:]
        small.invert(factors[square:], n, adjoint, inverse)
        copy(left[row:], alpha, n * c)
        small.solve_triangle(factors[square:], alpha, n, c, 1)
        copy(inverse, adjoint, n * n)
        small.add_outer(-seed, alpha, alpha, c * seed, adjoint, n, c)
        while q < len(pools) and pools[q, 0] == p:
            used, width = columns[pools[q, 2] :], pools[q, 3]
            for i in range(width if q == 0 or pools[q, 2] != pools[q - 1, 2] else 0):
                for j in range(width):
                    chosen[i * width + j] = spread[used[i] * k + used[j]]
            small.multiply(inverse, tiles[at:], solved, n, n, width)
            _ask_for(tiles, at + n * width, n * width)
            small.multiply(solved, chosen, pulled, n, width, width)
            small.add_outer(-seed * pools[q, 1], pulled, solved, 1.0, adjoint, n, width)
            q, at = q + 1, at + n * width
        pack(adjoint, n, 0.0, d_packed[entry:])
        for i in range(n):
            d_noise[row + i * c] = adjoint[i * n + i]
        for i in range(n * c):
            alpha[i] *= 2 * seed
        entry, square, row = entry + n * (n + 1) // 2, square + n * n, row + n * c
    return d_packed, d_noise, d_residual, d_prior.reshape(prior.shape)


@cache
def deviance_for(axes: int) -> Primitive:
    """`pooled_blocks`, for a prior with this many axes."""
    varied, outputs = f"f1 f1 f1 f{axes}", "f0 f1 f1 f1"
    inputs = f"{varied} i1 i1 f1 i2 i1 i1"
    return Primitive(
        Routine(pooled_blocks, inputs, outputs),
        Routine(pooled_blocks_gradient, f"{inputs} {outputs} f0", varied),
        twin="pooled_blocks",
    )
