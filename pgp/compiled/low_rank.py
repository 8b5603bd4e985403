"""The deviance of whitened data z ~ N(0, I + W C Wᵀ), with the weights integrated out.

The deviance is −2 log p less its constant, and inf on failure. Its quadratic part is summed from
the residuals, since zᵀz − uᵀu would cancel. With `fixed`, W's gradient is left at zero.
"""

import math

import numpy as np

from pgp.compiled import lapack
from pgp.compiled.blocks import copy, fill, log_determinant
from pgp.compiled.memory import allocate
from pgp.compiled.ops import Primitive
from pgp.compiled.routine import Routine, inner, inner_sum
from pgp.core.arrays import Array

_CACHED_ROWS = 256
_LEAST_PIVOT = 1e-6  # below this share of the diagonal, forming I + WᵀW has cost too many digits


@inner_sum
def _residual(design: Array, z: Array, weights: Array, residual: Array) -> float:
    n, k = design.shape
    lapack.apply(design, weights, residual, n, k, 0)
    total = 0.0
    for i in range(n):
        residual[i] = z[i] - residual[i]
        total += residual[i] ** 2
    return total


@inner
def _data_gradients(
    design: Array, spread: Array, weights: Array, residual: Array, seed: float, fixed: int,
    d_design: Array, d_z: Array,
) -> None:  # fmt: skip
    """Write ∂/∂z, and ∂/∂W from the weights' posterior mean and covariance `spread`."""
    n, k = design.shape
    for i in range(n):
        d_z[i] = 2 * seed * residual[i]
    if fixed:
        fill(d_design, 0.0)
    for start in range(0, 0 if fixed else n, _CACHED_ROWS):
        rows = min(_CACHED_ROWS, n - start)
        lapack.multiply(design[start:], spread, d_design[start * k :], rows, k, k, 0)
        for i in range(start, start + rows):
            row, pull = d_design[i * k :], residual[i]
            for j in range(k):
                row[j] = 2 * seed * (row[j] - pull * weights[j])


def independent_weights(
    design: Array, z: Array, scale: Array, fixed: int
) -> tuple[float, Array, Array, Array]:
    """The deviance for C = diag(scale²); then the precision's factor, the mean and residuals."""
    n, k = design.shape
    factor, mean, weights, residual = np.empty(k * k), np.empty(k), np.empty(k), np.empty(n)
    lapack.gram(design, factor, n, k)
    for i in range(k):
        for j in range(i + 1):
            factor[i * k + j] *= scale[i] * scale[j]
        factor[i * k + i] += 1.0
        weights[i] = factor[i * k + i]
    accurate = lapack.cholesky(factor, k)
    for i in range(k):
        accurate = accurate and factor[i * k + i] ** 2 > _LEAST_PIVOT * weights[i]
    if accurate:
        lapack.apply(design, z, mean, n, k, 1)
        for i in range(k):
            mean[i] *= scale[i]
        lapack.solve_triangle(factor, mean, k, 1, 0)
    else:  # the same factor, from an orthogonal factorisation of [W scale, z; I, 0]
        width = n + k
        stacked = np.empty((k + 1) * width)
        fill(stacked, 0.0)
        copy(z, stacked[k * width :], n)
        for j in range(k):
            stacked[j * width + n + j] = 1.0
            for i in range(n):
                stacked[j * width + i] = design[i, j] * scale[j]
        lapack.orthogonalise_rows(stacked, k + 1, width, np.empty(33 * (k + 1)))
        for j in range(k):
            sign = math.copysign(1.0, stacked[j * width + j])
            mean[j] = sign * stacked[k * width + j]
            for i in range(j, k):
                factor[i * k + j] = sign * stacked[i * width + j]
    lapack.solve_triangle(factor, mean, k, 1, 1)
    deviance = log_determinant(factor, k)
    for i in range(k):
        weights[i] = mean[i] * scale[i]
        deviance += mean[i] ** 2
    deviance += _residual(design, z, weights, residual)
    return deviance if math.isfinite(deviance) else math.inf, factor, mean, residual


def independent_weights_gradient(
    design: Array, z: Array, scale: Array, fixed: int,
    deviance: float, factor: Array, mean: Array, residual: Array, seed: float,
) -> tuple[Array, Array, Array]:  # fmt: skip
    """The pullback of `independent_weights`."""
    n, k = design.shape
    d_design, d_z, d_scale = allocate(n * k), np.empty(n), np.empty(k)
    spread, weights = np.empty(k * k), np.empty(k)
    copy(factor, spread, k * k)
    if fixed:  # only the diagonal of the inverse is needed
        lapack.invert_triangle(spread, k)
        fill(weights, 0.0)
        for i in range(k):
            for j in range(i + 1):
                weights[j] += spread[i * k + j] ** 2
    else:
        lapack.invert_from_cholesky(spread, k)
    for i in range(k):
        variance = weights[i] if fixed else spread[i * k + i]
        d_scale[i] = 2 * seed * (1 - variance - mean[i] ** 2) / scale[i] if scale[i] else 0.0
        weights[i] = mean[i] * scale[i]
        for j in range(0 if fixed else i + 1):
            spread[i * k + j] *= scale[i] * scale[j]
            spread[j * k + i] = spread[i * k + j]
    _data_gradients(design, spread, weights, residual, seed, fixed, d_design, d_z)
    return d_design.reshape(n, k), d_z, d_scale


def correlated_weights(
    design: Array, z: Array, covariance: Array, fixed: int
) -> tuple[float, Array, Array, Array]:
    """The deviance for a full C; then the solved system, the weights' mean and the residuals.

    It goes through A = I + WᵀW C and takes no root of C, which may be singular or indefinite.
    The solved system's rows are those of WᵀW A⁻ᵀ, of A⁻ᵀ, and A⁻¹Wᵀz.
    """
    n, k = design.shape
    system, solved = np.empty(k * k), np.empty((2 * k + 1) * k)
    weights, residual, pivots = np.empty(k), np.empty(n), np.empty(k, dtype=np.int32)
    fill(solved, 0.0)
    lapack.gram(design, solved, n, k)
    for i in range(k):
        solved[(k + i) * k + i] = 1.0
        for j in range(i):
            solved[j * k + i] = solved[i * k + j]
    dual = solved[2 * k * k :]
    lapack.apply(design, z, dual, n, k, 1)
    lapack.multiply(covariance, solved, system, k, k, k, 0)
    for i in range(k):
        system[i * k + i] += 1.0
    positive, deviance = lapack.solve_rows(system, solved, k, 2 * k + 1, pivots), 0.0
    lapack.apply(covariance, dual, weights, k, k, 0)
    for i in range(k):
        positive = positive != ((pivots[i] != i + 1) != (system[i * k + i] < 0))
        deviance += math.log(abs(system[i * k + i])) + dual[i] * weights[i]
    deviance += _residual(design, z, weights, residual)
    return deviance if positive and math.isfinite(deviance) else math.inf, solved, weights, residual


def correlated_weights_gradient(
    design: Array, z: Array, covariance: Array, fixed: int,
    deviance: float, solved: Array, weights: Array, residual: Array, seed: float,
) -> tuple[Array, Array, Array]:  # fmt: skip
    """The pullback of `correlated_weights`."""
    n, k = design.shape
    d_design, d_z = allocate(n * k), np.empty(n)
    d_covariance, spread, dual = np.empty(k * k), np.empty(k * k), solved[2 * k * k :]
    for i in range(k):
        for j in range(k):
            d_covariance[i * k + j] = seed * (solved[i * k + j] - dual[i] * dual[j])
    lapack.multiply(solved[k * k :], covariance, spread, k, k, k, 0)
    _data_gradients(design, spread, weights, residual, seed, fixed, d_design, d_z)
    return d_design.reshape(n, k), d_z, d_covariance.reshape(k, k)


INDEPENDENT = Primitive(
    Routine(independent_weights, "f2 f1 f1 i0", "f0 f1 f1 f1"),
    Routine(independent_weights_gradient, "f2 f1 f1 i0 f0 f1 f1 f1 f0", "f2 f1 f1"),
    twin="independent_weights",
)
CORRELATED = Primitive(
    Routine(correlated_weights, "f2 f1 f2 i0", "f0 f1 f1 f1"),
    Routine(correlated_weights_gradient, "f2 f1 f2 i0 f0 f1 f1 f1 f0", "f2 f1 f2"),
    twin="correlated_weights",
)
