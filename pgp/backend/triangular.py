"""A Cholesky factor and solves with it, on arrays or tensors."""

import math
from typing import Any

from pgp.backend import small
from pgp.backend.ops import Primitive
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
def transpose_in_place(matrix: Array) -> None:
    """Mirror a square matrix in its diagonal."""
    for i in range(len(matrix)):
        for j in range(i):
            matrix[i, j], matrix[j, i] = matrix[j, i], matrix[i, j]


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
    upper: Array,
) -> None:
    """Write L⁻ᵀML⁻¹, where M mirrors the lower triangle of ½ Lᵀ seed."""
    n = len(matrix)
    lower = factor.reshape(n * n)
    flat = gradient.reshape(n * n)
    for i in range(n):
        for j in range(n):
            upper[i, j] = 0.5 * factor[j, i]
    small.multiply(upper.reshape(n * n), seed.reshape(n * n), flat, n, n, n)
    for i in range(n):
        gradient[i, i] += logdet_seed
        for j in range(i):
            gradient[j, i] = gradient[i, j]
    small.solve_triangle(lower, flat, n, n, 1)
    transpose_in_place(gradient)
    small.solve_triangle(lower, flat, n, n, 1)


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
    for i in range(n):
        for j in range(n):
            entry = 0.0
            for c in range(m if j <= i else 0):
                entry -= (
                    solved[i, c] * d_values[j, c] if transpose else d_values[i, c] * solved[j, c]
                )
            d_factor[i, j] = entry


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
    Routine(factorise_gradient, "f2 f2 f0 f2 f0", "f2 f2", lambda m, *_: [m.shape] * 2),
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
