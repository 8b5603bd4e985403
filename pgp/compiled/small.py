"""Linear algebra in loops for small matrices, and through `pgp.compiled.lapack` for the rest.

Each OpenBLAS call takes a lock and a buffer that all threads share, so chains that make short
calls would slow each other down. The functions here do what their namesakes there do.
"""

import math

from pgp.compiled import lapack
from pgp.compiled.pointers import Pointer, at
from pgp.compiled.routine import inlined, inner, inner_sum
from pgp.compiled.tile import LANES, ROWS, write_tile
from pgp.core.arrays import Array

SMALL = 32
_FEW_PRODUCTS, _QUICK_FACTOR = 50_000, 96
_SLOW_INVERSE = 160  # up to this size, LAPACK inverts a column at a time, more slowly than loops


@inlined
def _add(weight: float, source: Pointer, target: Pointer, size: int) -> None:
    for j in range(size):
        target[j] += weight * source[j]


@inner
def _add_rows(
    weights: Pointer, step: int, sign: float, rows: Pointer, count: int, stride: int,
    target: Pointer, size: int,
) -> None:  # fmt: skip
    """Add a weighted sum of rows to `target`, four at a time. The weights are `step` apart."""
    for _ in range(count // 4):
        a, b = sign * weights[0], sign * weights[step]
        c, d = sign * weights[2 * step], sign * weights[3 * step]
        for j in range(size):
            target[j] += (a * rows[j] + b * rows[j + stride]) + (
                c * rows[j + 2 * stride] + d * rows[j + 3 * stride]
            )
        weights, rows = at(weights, 4 * step), at(rows, 4 * stride)
    for k in range(count % 4):
        _add(sign * weights[k * step], at(rows, k * stride), target, size)


@inner_sum
def cholesky(matrix: Array, n: int) -> bool:
    """Replace the lower triangle by its Cholesky factor L, and say whether that worked."""
    if n > _QUICK_FACTOR:
        return lapack.cholesky(matrix, n)
    for j in range(n):
        own, pivot = at(matrix, j * n), 1.0
        for i in range(j, n):
            row = at(matrix, i * n)
            entry = row[j]
            for k in range(j):
                entry -= row[k] * own[k]
            if i == j and not entry > 0:
                return False
            if i == j:
                pivot = 1 / math.sqrt(entry)
            row[j] = entry * pivot
    return True


@inner
def solve_triangle(factor: Array, values: Array, n: int, m: int, transpose: int) -> None:
    """Replace the n × m matrix B by L⁻¹B or L⁻ᵀB."""
    if n > SMALL:
        lapack.solve_triangle(factor, values, n, m, transpose)
        return
    for done in range(n):
        i = n - 1 - done if transpose else done
        row, diagonal = at(values, i * m), at(factor, i * n + i)
        if transpose:
            _add_rows(at(diagonal, n), n, -1.0, at(row, m), done, m, row, m)
        else:
            _add_rows(at(factor, i * n), 1, -1.0, at(values, 0), done, m, row, m)
        pivot = 1 / diagonal[0]
        for c in range(m):
            row[c] *= pivot


@inner_sum
def solve_vector(factor: Array, values: Array, n: int, transpose: int) -> None:
    """Replace a vector v by L⁻¹v or L⁻ᵀv."""
    vector = at(values, 0)
    for done in range(n):
        i = n - 1 - done if transpose else done
        row, entry = at(factor, i * n), vector[i]
        for j in range(0 if transpose else i):
            entry -= row[j] * vector[j]
        vector[i] = entry = entry / row[i]
        for j in range(i if transpose else 0):
            vector[j] -= entry * row[j]


@inner
def solve_rows(matrix: Array, values: Array, n: int, m: int, pivots: Array) -> bool:
    """Replace the m × n matrix B by BA⁻¹, and A's diagonal by its pivots."""
    if n > SMALL:
        return lapack.solve_rows(matrix, values, n, m, pivots)
    for p in range(n):
        own, best = at(matrix, p * n), p
        for j in range(p + 1, n):
            best = j if abs(own[j]) > abs(own[best]) else best
        if own[best] == 0:
            return False
        pivots[p], own[p], own[best] = best + 1, own[best], own[p]
        scale = 1 / own[p]
        for i in range(p + 1, n + m):
            row = at(matrix, i * n) if i < n else at(values, (i - n) * n)
            weight, row[best] = row[best] * scale, row[p]
            _add(-weight, own, row, n)
            row[p] = weight
    return True


@inner
def multiply_triangle(factor: Array, values: Array, n: int, m: int, transpose: int) -> None:
    """Replace the n × m matrix B by LB or LᵀB."""
    if n > SMALL:
        lapack.multiply_triangle(factor, values, n, m, transpose)
        return
    for left in range(n - 1, -1, -1):
        i = n - 1 - left if transpose else left
        row, diagonal = at(values, i * m), at(factor, i * n + i)
        for c in range(m):
            row[c] *= diagonal[0]
        if transpose:
            _add_rows(at(diagonal, n), n, 1.0, at(row, m), left, m, row, m)
        else:
            _add_rows(at(factor, i * n), 1, 1.0, at(values, 0), left, m, row, m)


@inner
def invert_factor(factor: Array, n: int, out: Array) -> None:
    """Write L⁻¹, with zeros above its diagonal."""
    for i in range(n):
        row, own = at(out, i * n), at(factor, i * n)
        for j in range(n):
            row[j] = own[j] if n > _SLOW_INVERSE and j <= i else 0.0
        if n <= _SLOW_INVERSE:
            row[i] = 1 / own[i]
            for k in range(0, i, 4):
                count = min(4, i - k)
                _add_rows(at(own, k), 1, -row[i], at(out, k * n), count, n, row, k + count)
    if n > _SLOW_INVERSE:
        lapack.invert_triangle(out, n)


@inner
def _product(
    left: Array, down: int, across: int, right: Array, out: Array, n: int, k: int, m: int
) -> None:
    if n < ROWS or m < LANES:
        for i in range(n):
            row = at(out, i * m)
            for j in range(m):
                row[j] = 0.0
            _add_rows(at(left, i * down), across, 1.0, at(right, 0), k, m, row, m)
        return
    for top in range(0, n, ROWS):
        for side in range(0, m, LANES):
            i, j = min(top, n - ROWS), min(side, m - LANES)  # the last tiles overlap
            write_tile(at(left, i * down), down, across, at(right, j), at(out, i * m + j), k, m)


@inner
def multiply(left: Array, right: Array, out: Array, n: int, k: int, m: int) -> None:
    """Write the n × m product AB over an inner size k."""
    if n * k * m > _FEW_PRODUCTS:
        lapack.multiply(left, right, out, n, k, m, 0)
    else:
        _product(left, k, 1, right, out, n, k, m)


@inner
def gram(values: Array, out: Array, n: int, m: int) -> None:
    """Write at least the lower triangle of BᵀB, for an n × m matrix B."""
    if n * m * m > _FEW_PRODUCTS:
        lapack.gram(values, out, n, m)
    else:
        _product(values, 1, m, values, out, m, n, m)


@inner_sum
def add_outer(
    weight: float, left: Array, right: Array, keep: float, out: Array, n: int, m: int
) -> None:
    """Write at least the lower triangle of weight ABᵀ + keep C, for n × m matrices A and B."""
    if n > SMALL:
        lapack.add_outer(weight, left, right, keep, out, n, m)
        return
    for i in range(n):
        row, a = at(out, i * n), at(left, i * m)
        for j in range(i + 1):
            entry, b = 0.0, at(right, j * m)
            for c in range(m):
                entry += a[c] * b[c]
            row[j] = weight * entry + keep * row[j] if keep else weight * entry


@inner
def invert(factor: Array, n: int, work: Array, out: Array) -> None:
    """Write all of (LLᵀ)⁻¹. `work` holds n² numbers, unless n is above `SMALL`."""
    if n <= SMALL:
        invert_factor(factor, n, work)
        gram(work, out, n, n)
        return
    invert_factor(factor, n, out)
    lapack.square_triangle(out, n)
    for i in range(n):
        for j in range(i):
            out[j * n + i] = out[i * n + j]
