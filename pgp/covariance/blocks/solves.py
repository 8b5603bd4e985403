"""Routines for S = K + noise: its factors, and log |S|, rᵀS⁻¹r and S⁻¹B with their pullbacks.

The tape is U = L⁻¹ for each factor. A gradient needs it anyway, and it makes every solve a product.
A block that fails has U = 0.
"""

import math
from typing import Any

import numpy as np

from pgp.backend import lapack, small
from pgp.backend.ops import Primitive
from pgp.backend.pointers import Pointer, at
from pgp.backend.routine import Routine, inner, require_shape
from pgp.backend.small import PLAIN, TRANSPOSED
from pgp.core.arrays import Array
from pgp.covariance.blocks.layout import (
    COUNT,
    ENTRIES,
    ENTRY,
    FIRST,
    LARGEST,
    MOST,
    ROWS,
    SIZE,
    SQUARE,
    SQUARES,
    STRIDE,
    add_gradient,
    gather,
    scatter,
    unpack,
    variance,
)

TWINS = "pgp.covariance.blocks.jax_twins"
LARGE = 1000
"""Above this size, a block's gradient is taken in panels."""
_PANEL = 96


def factorise_blocks(
    packed: Array, noise: Array, table: Array, extent: Array,
    inverses: Array, logdet: Array, least_pivot: Array, work: Array,
) -> None:  # fmt: skip
    """The tape, log |S| and the least pivot."""
    logdet[0] = 0.0
    least_pivot[0] = 1.0
    for p in range(len(table)):
        block = table[p]
        n = block[SIZE]
        inverse = at(inverses, block[SQUARE])
        factor = inverse if n > small.TILED else at(work, 0)
        added = at(noise, block[FIRST])
        unpack(packed, block, factor)
        for i in range(n):
            factor[i * n + i] += added[i * block[STRIDE]]
        own = small.log_determinant(factor, n) if small.cholesky(factor, n) else math.inf
        if not math.isfinite(own):
            small.clear(inverse, n * n)
            logdet[0] = math.inf
            least_pivot[0] = 0.0
            continue
        logdet[0] += block[COUNT] * own
        for i in range(n):
            share = factor[i * n + i] ** 2 / (variance(packed, block, i) + added[i * block[STRIDE]])
            least_pivot[0] = min(least_pivot[0], share)
        small.invert_factor(factor, n, inverse)


@inner
def multiply_blocks(
    triangles: Array, values: Array, table: Array, twice: np.bool_, out: Array, work: Array
) -> None:
    """Write TB, or TᵀTB if `twice`, for block triangles T. `work` holds two factors' rows."""
    m = values.shape[1]
    first = at(work, 0)
    second = at(work, len(work) // 2)
    for p in range(len(table)):
        block = table[p]
        triangle = at(triangles, block[SQUARE])
        gather(at(values, 0), block, m, first)
        small.multiply_triangle(triangle, first, second, block[SIZE], block[COUNT] * m, PLAIN)
        if twice:
            small.multiply_triangle(
                triangle, second, first, block[SIZE], block[COUNT] * m, TRANSPOSED
            )
        scatter(first if twice else second, block, m, at(out, 0))


def whiten_blocks(
    values: Array, inverses: Array, table: Array, extent: Array, white: Array, work: Array
) -> None:
    """L⁻¹B."""
    multiply_blocks(inverses, values, table, np.False_, white, work)


def solve_blocks(
    packed: Array, noise: Array, values: Array, inverses: Array, table: Array, extent: Array,
    solved: Array, work: Array,
) -> None:  # fmt: skip
    """S⁻¹B."""
    multiply_blocks(inverses, values, table, np.True_, solved, work)


def solve_blocks_gradient(
    packed: Array, noise: Array, values: Array, inverses: Array, table: Array, extent: Array,
    solved: Array, _: Array, seed: Array,
    d_packed: Array, d_noise: Array, d_values: Array, work: Array, square: Array,
) -> None:  # fmt: skip
    """∂/∂B is S⁻¹ times the seed, and ∂/∂S the symmetric part of −∂/∂B (S⁻¹B)ᵀ."""
    multiply_blocks(inverses, seed, table, np.True_, d_values, work)
    small.fill(d_packed, 0.0)
    small.fill(d_noise, 0.0)
    m = values.shape[1]
    left = at(work, 0)
    right = at(work, len(work) // 2)
    adjoint = at(square, 0)
    for p in range(len(table)):
        block = table[p]
        gather(at(d_values, 0), block, m, left)
        gather(at(solved, 0), block, m, right)
        small.add_outer(-0.5, left, right, 0.0, adjoint, block[SIZE], block[COUNT] * m)
        small.add_outer(-0.5, right, left, 1.0, adjoint, block[SIZE], block[COUNT] * m)
        add_gradient(adjoint, block, d_packed, d_noise)


def deviance_blocks(
    packed: Array, noise: Array, residual: Array, inverses: Array, known: float,
    table: Array, extent: Array,
    logdet: Array, quadratic: Array, white: Array, work: Array,
) -> None:  # fmt: skip
    """log |S|, which is `known` already, and rᵀS⁻¹r; then L⁻¹r, factor by factor."""
    own: Pointer = at(white, 0)
    for p in range(len(table)):
        block = table[p]
        inverse = at(inverses, block[SQUARE])
        gather(at(residual, 0), block, 1, at(work, 0))
        small.multiply_triangle(inverse, at(work, 0), own, block[SIZE], block[COUNT], PLAIN)
        own = at(own, block[SIZE] * block[COUNT])
    logdet[0] = known
    quadratic[0] = small.dot(at(white, 0), at(white, 0), len(white))


@inner
def _add_in_panels(
    inverse: Pointer, alpha: Pointer, by_logdet: float, by_quadratic: float, block: Array,
    panel: Pointer, d_packed: Array, d_noise: Array,
) -> None:  # fmt: skip
    """A large block's gradient, a few rows at a time, which spares the memory for a square."""
    n = block[SIZE]
    count = block[COUNT]
    target = at(d_packed, block[ENTRY])
    for top in range(0, n, _PANEL):
        height = min(_PANEL, n - top)
        width = top + height
        below = at(inverse, top * n)
        weight = count * by_logdet
        lapack.inner_products(weight, at(below, top), below, panel, height, n - top, width, n)
        own = at(alpha, top * count)
        lapack.gemm(-by_quadratic, own, alpha, 1.0, panel, height, count, width, 0, 1)
        for i in range(top, width):
            row = at(panel, (i - top) * width)
            small.add(2.0, row, target, i)
            target[i] += row[i]
            d_noise[block[FIRST] + i * block[STRIDE]] += row[i]
            target = at(target, i + 1)


def deviance_blocks_gradient(
    packed: Array, noise: Array, residual: Array, inverses: Array, known: float,
    table: Array, extent: Array,
    logdet: float, quadratic: float, white: Array, _: Array, by_logdet: float, by_quadratic: float,
    d_packed: Array, d_noise: Array, d_residual: Array, work: Array, square: Array,
) -> None:  # fmt: skip
    """With α = S⁻¹r, ∂/∂S is S⁻¹ for the one and −ααᵀ for the other."""
    small.fill(d_packed, 0.0)
    small.fill(d_noise, 0.0)
    own = at(white, 0)
    alpha = at(work, 0)
    adjoint = at(square, 0)
    for p in range(len(table)):
        block = table[p]
        n = block[SIZE]
        count = block[COUNT]
        inverse = at(inverses, block[SQUARE])
        small.multiply_triangle(inverse, own, alpha, n, count, TRANSPOSED)
        if n > LARGE:
            _add_in_panels(
                inverse, alpha, by_logdet, by_quadratic, block, adjoint, d_packed, d_noise
            )
        else:
            if by_logdet:
                small.square_triangle(inverse, adjoint, n)
            small.add_outer(-by_quadratic, alpha, alpha, count * by_logdet, adjoint, n, count)
            add_gradient(adjoint, block, d_packed, d_noise)
        scatter(alpha, block, 1, at(d_residual, 0))
        own = at(own, n * count)
    for i in range(len(d_residual)):
        d_residual[i] *= 2 * by_quadratic


def require_blocks(packed: Array, noise: Array, extent: Array) -> None:
    """Refuse entries or noise that do not fit the schedule."""
    require_shape(packed, (extent[ENTRIES],))
    require_shape(noise, (extent[ROWS],))


def product_shapes(values: Array, extent: Array) -> list[Any]:
    """The result and scratch of `multiply_blocks`."""
    require_shape(values, (extent[ROWS], None))
    return [values.shape, (2 * extent[MOST] * values.shape[1],)]


def _factorise_shapes(packed: Array, noise: Array, table: Array, extent: Array) -> list[Any]:
    require_blocks(packed, noise, extent)
    return [(extent[SQUARES],), (), (), (min(extent[LARGEST], small.TILED) ** 2,)]


def _whiten_shapes(values: Array, inverses: Array, table: Array, extent: Array) -> list[Any]:
    return product_shapes(values, extent)


def _solve_shapes(packed: Array, noise: Array, values: Array, *rest: Any) -> list[Any]:
    require_blocks(packed, noise, rest[2])
    return product_shapes(values, rest[2])


def _solve_gradient_shapes(packed: Array, noise: Array, values: Array, *rest: Any) -> list[Any]:
    extent = rest[2]
    return [packed.shape, noise.shape, *product_shapes(values, extent), (extent[LARGEST] ** 2,)]


def _deviance_shapes(packed: Array, noise: Array, residual: Array, *rest: Any) -> list[Any]:
    extent = rest[3]
    require_blocks(packed, noise, extent)
    require_shape(residual, noise.shape)
    return [(), (), residual.shape, (extent[MOST],)]


def _deviance_gradient_shapes(packed: Array, noise: Array, *rest: Any) -> list[Any]:
    sizes = rest[3][:, SIZE]
    room = (sizes * np.where(sizes > LARGE, _PANEL, sizes)).max(initial=0)
    return [packed.shape, noise.shape, noise.shape, (rest[4][MOST],), (room,)]


FACTORISE = Primitive(
    Routine(factorise_blocks, "f1 f1 i2 i1", "f1 f0 f0 f1", _factorise_shapes),
    twin=f"{TWINS}:factorise",
)
WHITEN = Routine(whiten_blocks, "f2 f1 i2 i1", "f2 f1", _whiten_shapes)
SOLVE = Primitive(
    Routine(solve_blocks, "f1 f1 f2 f1 i2 i1", "f2 f1", _solve_shapes),
    Routine(
        solve_blocks_gradient,
        "f1 f1 f2 f1 i2 i1 f2 f1 f2",
        "f1 f1 f2 f1 f1",
        _solve_gradient_shapes,
    ),
    results=1,
    gradients=3,
    twin=f"{TWINS}:solve",
)
DEVIANCE = Primitive(
    Routine(deviance_blocks, "f1 f1 f1 f1 f0 i2 i1", "f0 f0 f1 f1", _deviance_shapes),
    Routine(
        deviance_blocks_gradient,
        "f1 f1 f1 f1 f0 i2 i1 f0 f0 f1 f1 f0 f0",
        "f1 f1 f1 f1 f1",
        _deviance_gradient_shapes,
    ),
    results=2,
    gradients=3,
    twin=f"{TWINS}:deviance",
)
