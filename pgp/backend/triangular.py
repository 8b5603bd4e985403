"""A Cholesky factor and solves with it, on arrays or tensors."""

import math
from typing import Any

from pgp.backend import small
from pgp.backend.ops import Primitive
from pgp.backend.pointers import Pointer, at
from pgp.backend.routine import Routine, inner, require_shape
from pgp.core.arrays import Array, Value


def cholesky(matrix: Value) -> tuple[Value, Value]:
    """L for a symmetric matrix, and the log determinant. Both are NaN if there is no such L."""
    factor, logdet = _CHOLESKY(matrix)
    return factor, logdet


def solve_lower(factor: Value, values: Value, transpose: bool = False) -> Value:
    """L⁻¹B or L⁻ᵀB."""
    return _SOLVE(factor, values, int(transpose))[0]


@inner
def _mirror(matrix: Pointer, n: int) -> None:
    """Copy the lower triangle over the upper."""
    for i in range(n):
        for j in range(i):
            matrix[j * n + i] = matrix[i * n + j]


def factorise(matrix: Array, factor: Array, logdet: Array) -> None:
    """Write L, with zeros above its diagonal."""
    n = len(matrix)
    for i in range(n):
        for j in range(n):
            factor[i, j] = matrix[i, j] if j <= i else 0.0
    if small.cholesky(factor.reshape(n * n), n):
        logdet[0] = small.log_determinant(factor.reshape(n * n), n)
    else:
        logdet[0] = factor[0, 0] = math.nan


def factorise_gradient(
    matrix: Array,
    factor: Array,
    logdet: Array,
    seed: Array,
    logdet_seed: float,
    gradient: Array,
    inverse: Array,
    work: Array,
) -> None:
    """Write L⁻ᵀML⁻¹, where M mirrors the lower triangle of ½ Lᵀ seed."""
    n = len(matrix)
    out = at(gradient, 0)
    small.invert_factor(at(factor, 0), n, at(inverse, 0))
    small.lower_product(at(factor, 0), at(seed, 0), out, n)
    for i in range(n):
        for j in range(i + 1):
            out[i * n + j] *= 0.5
        out[i * n + i] += logdet_seed
    _mirror(out, n)
    small.multiply(out, at(inverse, 0), at(work, 0), n, n, n)
    small.lower_product(at(inverse, 0), at(work, 0), out, n)
    _mirror(out, n)


@inner
def _solve(factor: Array, values: Array, transpose: int, solved: Array) -> None:
    n, m = values.shape
    small.copy(values.reshape(n * m), solved.reshape(n * m), n * m)
    if m == 1:
        small.solve_vector(factor.reshape(n * n), solved.reshape(n), n, transpose)
    else:
        small.solve_triangle(factor.reshape(n * n), solved.reshape(n * m), n, m, transpose)


def substitute(factor: Array, values: Array, transpose: int, solved: Array) -> None:
    """Write L⁻¹B or L⁻ᵀB."""
    _solve(factor, values, transpose, solved)


def substitute_gradient(
    factor: Array,
    values: Array,
    transpose: int,
    solved: Array,
    seed: Array,
    d_factor: Array,
    d_values: Array,
) -> None:
    """The pullback of `substitute`."""
    _solve(factor, seed, 1 - transpose, d_values)
    n, m = values.shape
    left = at(solved if transpose else d_values, 0)
    right = at(d_values if transpose else solved, 0)
    small.add_outer(-1.0, left, right, 0.0, at(d_factor, 0), n, m)
    for i in range(n):
        small.clear(at(d_factor, i * n + i + 1), n - i - 1)


def factorise_in_jax(matrix: Any) -> tuple[Any, Any]:
    """The twin of `factorise`."""
    import jax.numpy as jnp

    factor = jnp.linalg.cholesky(matrix)
    return factor, 2 * jnp.log(jnp.diagonal(factor)).sum()


def substitute_in_jax(factor: Any, values: Any, transpose: int) -> tuple[Any]:
    """The twin of `substitute`."""
    from jax.scipy.linalg import solve_triangular

    return (solve_triangular(factor, values, trans=int(transpose), lower=True),)


def _square(matrix: Array, *_: Any) -> list[tuple[int, ...]]:
    require_shape(matrix, (len(matrix), len(matrix)))
    return [matrix.shape, ()]


def _solved(factor: Array, values: Array, *_: Any) -> list[tuple[int, ...]]:
    require_shape(factor, (len(values), len(values)))
    return [values.shape]


_CHOLESKY = Primitive(
    Routine(factorise, "f2", "f2 f0", _square),
    Routine(factorise_gradient, "f2 f2 f0 f2 f0", "f2 f2 f2", lambda m, *_: [m.shape] * 3),
    results=2,
    gradients=1,
    twin=f"{__name__}:factorise_in_jax",
)
_SOLVE = Primitive(
    Routine(substitute, "f2 f2 i0", "f2", _solved),
    Routine(substitute_gradient, "f2 f2 i0 f2 f2", "f2 f2", lambda f, v, *_: [f.shape, v.shape]),
    results=1,
    gradients=2,
    twin=f"{__name__}:substitute_in_jax",
)
