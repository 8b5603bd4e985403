"""Whitening and colouring by a block-diagonal covariance, with their pullbacks.

`packed` holds the lower triangle of each distinct block, row by row. A block of size n that
`counts` says c groups share owns n·c rows of the values, ordered by position and then by group,
so that one triangular solve serves all c.
"""

import math

import numpy as np

from pgp.compiled import lapack, small
from pgp.compiled.memory import allocate
from pgp.compiled.ops import Primitive
from pgp.compiled.pointers import at
from pgp.compiled.routine import Routine, inlined, inner
from pgp.core.arrays import Array

NUGGET = 1e-9
"""The share of its variance that a latent value gains when its block is nearly singular."""
NEEDS_NUGGET = 1e-6
"""Nearly singular: the other values leave one less than this share of its variance."""
FLOOR = 1e-150
"""Stands in for a variance of exactly zero, which has no share to take."""


@inner
def copy(source: Array, target: Array, size: int) -> None:
    """Copy the start of one vector to another."""
    for k in range(size):
        target[k] = source[k]


@inner
def fill(target: Array, value: float) -> None:
    """Set every entry of a vector."""
    for k in range(len(target)):
        target[k] = value


@inlined
def with_factor(logs: float, product: float, value: float) -> tuple[float, float]:
    """Multiply exp(logs) · product by a value, taking logarithms only to stay in range."""
    if 1e-200 < product * value < 1e200:
        return logs, product * value
    return logs + math.log(product) + math.log(value), 1.0


@inner
def log_determinant(factor: Array, n: int) -> float:
    """log |LLᵀ|."""
    total, product = 0.0, 1.0
    for i in range(n):
        total, product = with_factor(total, product, factor[i * n + i])
    return 2 * (total + math.log(product))


@inner
def covariance_adjoint(
    factor: Array, white: Array, seed: Array, weight: float, n: int, m: int, out: Array
) -> None:
    """Write ∂/∂S to `out`, and replace `white` by S⁻¹B and `seed` by ∂/∂B.

    This is weight S⁻¹ − ½ sym(∂/∂B (S⁻¹B)ᵀ): one `potri`, and no pass back through the factor.
    It holds because whatever uses W = L⁻¹B depends on it only through WᵀW.
    """
    lapack.solve_triangle(factor, white, n, m, 1)
    lapack.solve_triangle(factor, seed, n, m, 1)
    for i in range(n):
        copy(factor[i * n :], out[i * n :], i + 1)
    lapack.invert_from_cholesky(out, n)
    lapack.add_products(-0.25, white, seed, weight, out, n, m)


@inner
def _small_adjoint(
    factor: Array, white: Array, seed: Array, weight: float, n: int, m: int, work: Array, out: Array
) -> None:
    """`covariance_adjoint` without LAPACK."""
    small.solve_triangle(factor, white, n, m, 1)
    small.solve_triangle(factor, seed, n, m, 1)
    small.invert(factor, n, work, out)
    small.add_outer(-0.5, seed, white, weight, out, n, m)


@inner
def factor_block(packed: Array, noise: Array, c: int, nugget: float, n: int, factor: Array) -> bool:
    """Write the Cholesky factor of a block plus its noise, and say whether that worked."""
    source = at(packed, 0)
    for i in range(n):
        row = at(factor, i * n)
        for j in range(i + 1):
            row[j] = source[j]
        row[i] += noise[i * c] + (nugget * source[i] + FLOOR if nugget else 0.0)
        source = at(source, i + 1)
    return small.cholesky(factor, n) and math.isfinite(log_determinant(factor, n))


@inner
def _stable_factor(
    packed: Array, noise: Array, c: int, n: int, factor: Array, work: Array
) -> float:
    """Factor a block, with the nugget only if it is needed. Returns the nugget, or NaN."""
    fine = factor_block(packed, noise, c, 0.0, n, factor)
    if fine:
        small.invert_factor(factor, n, work)
        for j in range(n):
            precision = 0.0
            for i in range(j, n):
                precision += work[i * n + j] ** 2
            fine = fine and precision * packed[(j + 1) * (j + 2) // 2 - 1] * NEEDS_NUGGET < 1
    if fine:
        return 0.0
    return NUGGET if factor_block(packed, noise, c, NUGGET, n, factor) else math.nan


@inner
def pack(adjoint: Array, n: int, nugget: float, packed: Array) -> None:
    """Write the gradient by a block's packed entries, from the lower triangle of ∂/∂S."""
    target = at(packed, 0)
    for i in range(n):
        row = at(adjoint, i * n)
        for j in range(i):
            target[j] = 2 * row[j]
        target[i] = (1 + nugget) * row[i]
        target = at(target, i + 1)


@inner
def extent(sizes: Array) -> tuple[int, int]:
    """The entries in all the blocks, and the size of the largest."""
    total, largest = 0, 0
    for n in sizes:
        total, largest = total + n * n, max(largest, n)
    return total, largest


def whiten_blocks(
    packed: Array, noise: Array, values: Array, sizes: Array, counts: Array, stabilise: int
) -> tuple[Array, float, Array, Array]:
    """L⁻¹B and log |S|, which is inf on failure; then the nuggets and factors."""
    rows, m = values.shape
    total, largest = extent(sizes)
    white, factors, nuggets = allocate(rows * m), allocate(total), np.empty(len(sizes))
    work = np.empty(largest**2 * stabilise)
    flat = values.reshape(rows * m)
    logdet, entry, square, row = 0.0, 0, 0, 0
    for p in range(len(sizes)):
        n, c, factor = sizes[p], counts[p], factors[square:]
        if stabilise:
            nuggets[p] = _stable_factor(packed[entry:], noise[row:], c, n, factor, work)
        else:
            nuggets[p] = (
                0.0 if factor_block(packed[entry:], noise[row:], c, 0.0, n, factor) else math.nan
            )
        if math.isnan(nuggets[p]):
            fill(white, 0.0)
            return white.reshape(rows, m), math.inf, nuggets, factors
        logdet += c * log_determinant(factor, n)
        copy(flat[row * m :], white[row * m :], n * c * m)
        small.solve_triangle(factor, white[row * m :], n, c * m, 0)
        entry, square, row = entry + n * (n + 1) // 2, square + n * n, row + n * c
    return white.reshape(rows, m), logdet, nuggets, factors


def whiten_blocks_gradient(
    packed: Array, noise: Array, values: Array, sizes: Array, counts: Array, stabilise: int,
    white: Array, logdet: float, nuggets: Array, factors: Array,
    white_seed: Array, logdet_seed: float,
) -> tuple[Array, Array, Array]:  # fmt: skip
    """The pullback of `whiten_blocks`. A shared block's noise gradient goes to its first group."""
    rows, m = values.shape
    d_packed, d_noise, d_values = np.empty(len(packed)), np.empty(rows), allocate(rows * m)
    most = 0
    for p in range(len(sizes)):
        most = max(most, sizes[p] * counts[p])
    solved, work = allocate(most * m), allocate(extent(sizes)[1] ** 2)
    spare = np.empty(small.SMALL**2)
    flat, flat_seed = white.reshape(rows * m), white_seed.reshape(rows * m)
    if not math.isfinite(logdet):
        fill(d_values, 0.0)
    fill(d_packed, 0.0)
    fill(d_noise, 0.0)
    entry, square, row = 0, 0, 0
    for p in range(len(sizes) if math.isfinite(logdet) else 0):
        n, c, first = sizes[p], counts[p], row * m
        copy(flat[first:], solved, n * c * m)  # block by block, so that it stays in the cache
        copy(flat_seed[first:], d_values[first:], n * c * m)
        factor, weight = factors[square:], c * logdet_seed
        if n <= small.SMALL:
            _small_adjoint(factor, solved, d_values[first:], weight, n, c * m, spare, work)
        else:
            covariance_adjoint(factor, solved, d_values[first:], weight, n, c * m, work)
        pack(work, n, nuggets[p], d_packed[entry:])
        for i in range(n):
            d_noise[row + i * c] = work[i * n + i]
        entry, square, row = entry + n * (n + 1) // 2, square + n * n, row + n * c
    return d_packed, d_noise, d_values.reshape(rows, m)


def colour_blocks(
    packed: Array, white: Array, sizes: Array, counts: Array
) -> tuple[Array, Array, Array]:
    """LZ; then the nuggets and factors. A block that fails has a NaN nugget and zero values."""
    rows, m = white.shape
    total, largest = extent(sizes)
    values, factors, nuggets = allocate(rows * m), allocate(total), np.empty(len(sizes))
    work, no_noise = np.empty(largest**2), np.empty(1)
    no_noise[0] = 0.0
    copy(white.reshape(rows * m), values, rows * m)
    entry, square, row = 0, 0, 0
    for p in range(len(sizes)):
        n, c, factor = sizes[p], counts[p], factors[square:]
        nuggets[p] = _stable_factor(packed[entry:], no_noise, 0, n, factor, work)
        if math.isnan(nuggets[p]):
            fill(factor[: n * n], 0.0)
        small.multiply_triangle(factor, values[row * m :], n, c * m, 0)
        entry, square, row = entry + n * (n + 1) // 2, square + n * n, row + n * c
    return values.reshape(rows, m), nuggets, factors


def colour_blocks_gradient(
    packed: Array, white: Array, sizes: Array, counts: Array,
    values: Array, nuggets: Array, factors: Array, seed: Array,
) -> tuple[Array, Array]:  # fmt: skip
    """The pullback of `colour_blocks`: ∂/∂S is L⁻ᵀ M L⁻¹, where M mirrors ½ tril(∂/∂Z Zᵀ)."""
    rows, m = white.shape
    d_packed, d_white, work = (
        np.empty(len(packed)),
        allocate(rows * m),
        allocate(extent(sizes)[1] ** 2),
    )
    flat = white.reshape(rows * m)
    copy(seed.reshape(rows * m), d_white, rows * m)
    fill(d_packed, 0.0)
    entry, square, row = 0, 0, 0
    for p in range(len(sizes)):
        n, c, factor = sizes[p], counts[p], factors[square:]
        small.multiply_triangle(factor, d_white[row * m :], n, c * m, 1)
        if not math.isnan(nuggets[p]):
            small.add_outer(0.5, d_white[row * m :], flat[row * m :], 0.0, work, n, c * m)
            for i in range(n):
                for j in range(i):
                    work[j * n + i] = work[i * n + j]
            small.solve_triangle(factor, work, n, n, 1)
            for i in range(n):
                for j in range(i):
                    work[j * n + i], work[i * n + j] = work[i * n + j], work[j * n + i]
            small.solve_triangle(factor, work, n, n, 1)
            pack(work, n, nuggets[p], d_packed[entry:])
        entry, square, row = entry + n * (n + 1) // 2, square + n * n, row + n * c
    return d_packed, d_white.reshape(rows, m)


WHITEN = Primitive(
    Routine(whiten_blocks, "f1 f1 f2 i1 i1 i0", "f2 f0 f1 f1"),
    Routine(whiten_blocks_gradient, "f1 f1 f2 i1 i1 i0 f2 f0 f1 f1 f2 f0", "f1 f1 f2"),
    twin="whiten_blocks",
)
COLOUR = Primitive(
    Routine(colour_blocks, "f1 f2 i1 i1", "f2 f1 f1"),
    Routine(colour_blocks_gradient, "f1 f2 i1 i1 f2 f1 f1 f2", "f1 f2"),
    twin="colour_blocks",
)
