"""The Cholesky factor of each block of K, with a nugget where it needs one, and its pullback."""

import math
from typing import Any

import numpy as np

from pgp.backend import small
from pgp.backend.ops import Primitive, hold
from pgp.backend.pointers import Pointer, at
from pgp.backend.routine import Routine, inner, require_shape
from pgp.backend.small import TRANSPOSED
from pgp.core.arrays import Array, Value, is_tensor
from pgp.covariance.blocks.layout import (
    COUNT,
    ENTRIES,
    ENTRY,
    LARGEST,
    SIZE,
    SQUARE,
    SQUARES,
    Schedule,
    gather,
    scatter,
    unpack,
    variance,
)
from pgp.covariance.blocks.solves import TWINS, multiply_blocks, product_shapes
from pgp.covariance.roots import FLOOR, NEEDS_NUGGET, NUGGET


class BlockRoot:
    """The root of packed blocks, each of which `schedule` lists once."""

    def __init__(self, packed: Value, schedule: Schedule) -> None:
        self.packed = packed
        self.schedule = schedule
        self.shares, self.factors, self.inverses, _ = FACTORISE(hold(packed), *schedule)

    def times(self, white: Value) -> Value:
        """LZ. It is zero in a block whose share of nugget is NaN."""
        tape = self.shares, self.factors, self.inverses
        return TIMES(self.packed, white, *tape, int(is_tensor(self.packed)), *self.schedule)[0]


@inner
def _factor(packed: Array, block: Array, share: float, factor: Pointer) -> bool:
    n = block[SIZE]
    unpack(packed, block, factor)
    for i in range(n):
        factor[i * n + i] += share * factor[i * n + i] + FLOOR if share else 0.0
        small.clear(at(factor, i * n + i + 1), n - i - 1)
    return small.cholesky(factor, n) and math.isfinite(small.log_determinant(factor, n))


@inner
def _well_posed(
    packed: Array, block: Array, factor: Pointer, inverse: Pointer, precisions: Pointer
) -> bool:
    """Whether each value keeps enough of its variance given the others. If so, L⁻¹ is written."""
    n = block[SIZE]
    for i in range(n):  # given only the earlier ones it keeps more, and that is known already
        if not factor[i * n + i] ** 2 > NEEDS_NUGGET * variance(packed, block, i):
            return False
    small.invert_factor(factor, n, inverse)
    small.clear(precisions, n)
    for i in range(n):
        for j in range(i + 1):
            precisions[j] += inverse[i * n + j] ** 2
    for i in range(n):  # noqa: SIM110 (Numba has no generators here)
        if not precisions[i] * variance(packed, block, i) * NEEDS_NUGGET < 1:
            return False
    return True


def factorise_roots(
    packed: Array, table: Array, extent: Array,
    shares: Array, factors: Array, inverses: Array, work: Array,
) -> None:  # fmt: skip
    """Each block's share of nugget, or NaN; then L and L⁻¹."""
    for p in range(len(table)):
        block = table[p]
        factor = at(factors, block[SQUARE])
        inverse = at(inverses, block[SQUARE])
        plain = _factor(packed, block, 0.0, factor)
        if plain and _well_posed(packed, block, factor, inverse, at(work, 0)):
            shares[p] = 0.0
        elif _factor(packed, block, NUGGET, factor):
            shares[p] = NUGGET
            small.invert_factor(factor, block[SIZE], inverse)
        else:
            shares[p] = math.nan
            small.clear(factor, block[SIZE] ** 2)
            small.clear(inverse, block[SIZE] ** 2)


def root_times_blocks(
    packed: Array, white: Array, shares: Array, factors: Array, inverses: Array, varies: int,
    table: Array, extent: Array, values: Array, work: Array,
) -> None:  # fmt: skip
    """LZ. Unless `packed` `varies`, the pullback leaves out its gradient."""
    multiply_blocks(factors, white, table, np.False_, values, work)


@inner
def _mirrored_times(
    left: Pointer, right: Pointer, inverse: Pointer, n: int, m: int, work: Pointer, out: Pointer
) -> None:
    """Write at least the lower triangle of ML⁻¹, where M mirrors the lower triangle of ABᵀ."""
    if m > 1:
        small.add_outer(1.0, left, right, 0.0, work, n, m)
        for i in range(n):
            for j in range(i):
                work[j * n + i] = work[i * n + j]
        small.multiply(work, inverse, out, n, n, n)
        return
    # Each row is then made of two running sums, which takes only O(n²).
    small.clear(work, n)
    for i in range(n):
        small.add(right[i], at(inverse, i * n), work, i + 1)
        small.clear(at(out, i * n), n)
        small.add(left[i], work, at(out, i * n), i + 1)
    small.clear(work, n)
    for i in range(n - 1, -1, -1):
        small.add(right[i], work, at(out, i * n), i + 1)
        small.add(left[i], at(inverse, i * n), work, i + 1)


def root_times_blocks_gradient(
    packed: Array, white: Array, shares: Array, factors: Array, inverses: Array, varies: int,
    table: Array, extent: Array, values: Array, _: Array, seed: Array,
    d_packed: Array, d_white: Array, work: Array, square: Array, spare: Array,
) -> None:  # fmt: skip
    """∂/∂Z is Lᵀ times the seed, and ∂/∂K is ½ L⁻ᵀML⁻¹, with M from ∂/∂Z Zᵀ."""
    small.fill(d_packed, 0.0)
    m = white.shape[1]
    left = at(work, 0)
    right = at(work, len(work) // 2)
    for p in range(len(table)):
        block = table[p]
        n = block[SIZE]
        width = block[COUNT] * m
        gather(at(seed, 0), block, m, right)
        small.multiply_triangle(at(factors, block[SQUARE]), right, left, n, width, TRANSPOSED)
        scatter(left, block, m, at(d_white, 0))
        if not varies or math.isnan(shares[p]):
            continue
        inverse = at(inverses, block[SQUARE])
        gather(at(white, 0), block, m, right)
        _mirrored_times(left, right, inverse, n, width, at(spare, 0), at(square, 0))
        adjoint = at(square, 0) if n > small.TILED else at(spare, 0)
        small.lower_product(inverse, at(square, 0), adjoint, n)
        target = at(d_packed, block[ENTRY])
        for i in range(n):
            small.copy(at(adjoint, i * n), target, i)
            target[i] = 0.5 * (1 + shares[p]) * adjoint[i * n + i]
            target = at(target, i + 1)


def _factorise_shapes(packed: Array, table: Array, extent: Array) -> list[Any]:
    require_shape(packed, (extent[ENTRIES],))
    return [(len(table),), (extent[SQUARES],), (extent[SQUARES],), (extent[LARGEST],)]


def _times_shapes(packed: Array, white: Array, *rest: Any) -> list[Any]:
    require_shape(packed, (rest[5][ENTRIES],))
    return product_shapes(white, rest[5])


def _gradient_shapes(packed: Array, white: Array, *rest: Any) -> list[Any]:
    table, extent = rest[4:6]
    sizes = table[:, SIZE]
    in_place = (sizes > small.TILED) & (table[:, COUNT] * white.shape[1] == 1)
    spare = (sizes ** (2 - in_place)).max(initial=0)
    return [packed.shape, *product_shapes(white, extent), (extent[LARGEST] ** 2,), (spare,)]


FACTORISE = Primitive(
    Routine(factorise_roots, "f1 i2 i1", "f1 f1 f1 f1", _factorise_shapes),
    twin=f"{TWINS}:shares",
)
TIMES = Primitive(
    Routine(root_times_blocks, "f1 f2 f1 f1 f1 i0 i2 i1", "f2 f1", _times_shapes),
    Routine(
        root_times_blocks_gradient,
        "f1 f2 f1 f1 f1 i0 i2 i1 f2 f1 f2",
        "f1 f2 f1 f1 f1",
        _gradient_shapes,
    ),
    results=1,
    gradients=2,
    twin=f"{TWINS}:root_times",
)
