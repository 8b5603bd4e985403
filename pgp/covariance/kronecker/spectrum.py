"""The eigenvalues of one axis's matrix, with a gradient that is right where they meet.

Eigenvectors have no gradient there, and eigenvalues do meet near zero. So the eigenvectors Q are
held fixed, and the results are the two parts of QᵀKQ: its diagonal, and the coupling off that,
which is zero but has a gradient.
"""

import math
from typing import Any

import numpy as np

from pgp.backend import lapack, small
from pgp.backend.ops import Primitive
from pgp.backend.pointers import at
from pgp.backend.routine import Routine, require_shape
from pgp.core.arrays import Array
from pgp.covariance.roots import MERCER_TOLERANCE

_syevd = lapack._external("lapack", "dsyevd")
_VECTORS, _UPPER = (np.uint8(ord(letter)) for letter in "VU")


def spectrum_of(matrix: Array) -> tuple[Array, Array]:
    """The eigenvalues and Qᵀ, in NumPy. The eigenvalues are NaN unless K is a covariance."""
    if not np.isfinite(matrix).all():
        return np.full(len(matrix), np.nan), np.eye(len(matrix))
    spectrum, vectors = np.linalg.eigh(matrix)
    valid = spectrum[0] >= -MERCER_TOLERANCE * spectrum[-1]
    return spectrum.clip(0) if valid else spectrum * np.nan, vectors.T


def diagonalise(
    matrix: Array, spectrum: Array, coupling: Array, rotation: Array, work: Array, indexes: Array
) -> None:
    """`spectrum_of`, with the coupling."""
    n = len(matrix)
    small.clear(coupling, n * n)
    small.copy(matrix, rotation, n * n)
    valid = math.isfinite(small.dot(at(matrix, 0), at(coupling, 0), n * n))
    arguments = (_VECTORS, _UPPER, n, rotation, n, spectrum, work, len(work), indexes, len(indexes))
    valid = valid and _syevd(arguments) == 0
    valid = valid and spectrum[0] >= -MERCER_TOLERANCE * spectrum[n - 1]
    for i in range(n):
        spectrum[i] = max(spectrum[i], 0.0) if valid else math.nan


def diagonalise_gradient(
    matrix: Array, spectrum: Array, coupling: Array, rotation: Array, _work: Array, _indexes: Array,
    by_spectrum: Array, by_coupling: Array, d_matrix: Array, work: Array,
) -> None:  # fmt: skip
    """QMQᵀ, where M joins the two seeds."""
    n = len(matrix)
    small.copy(by_coupling, d_matrix, n * n)
    for i in range(n):
        d_matrix[i, i] = by_spectrum[i]
    lapack.gemm(1.0, d_matrix, rotation, 0.0, work, n, n, n, 0, 0)
    lapack.gemm(1.0, rotation, work, 0.0, d_matrix, n, n, n, 1, 0)


def diagonalise_in_jax(matrix: Any) -> tuple[Any, ...]:
    """The twin of `diagonalise`."""
    import jax
    import jax.numpy as jnp

    held = jax.lax.stop_gradient(matrix)
    spectrum, vectors = jnp.linalg.eigh(held)
    valid = spectrum[0] >= -MERCER_TOLERANCE * spectrum[-1]
    change = vectors.T @ (matrix - held) @ vectors
    spectrum = jnp.where(valid, spectrum.clip(0), np.nan) + jnp.diagonal(change)
    return spectrum, change - jnp.diag(jnp.diagonal(change)), vectors.T


def _shapes(matrix: Array) -> list[Any]:
    n = len(matrix)
    require_shape(matrix, (n, n))
    return [(n,), (n, n), (n, n), (1 + 6 * n + 2 * n**2,), (3 + 5 * n,)]


def _gradient_shapes(matrix: Array, *_: Any) -> list[Any]:
    return [matrix.shape, matrix.shape]


DIAGONALISE = Primitive(
    Routine(diagonalise, "f2", "f1 f2 f2 f1 f1", _shapes),
    Routine(diagonalise_gradient, "f2 f1 f2 f2 f1 f1 f1 f2", "f2 f2", _gradient_shapes),
    results=2,
    gradients=1,
    twin=f"{__name__}:diagonalise_in_jax",
)
