"""The K × K algebra that integrates out weights w ~ N(0, C), given whitened data z ~ N(Ww, I).

`prior` is a vector of scales, for C = diag(scale²), or else C itself. `tape` has (2K + 1) K
entries. It starts with the lower triangle of WᵀW and ends with Wᵀz, and the solves replace those:

- for scales, by the Cholesky factor of the weights' precision and their mean, both in units of
  the scales;
- for a full C, by the rows of WᵀW A⁻ᵀ, of A⁻ᵀ and A⁻¹Wᵀz, where A = I + WᵀW C. That takes no root
  of C, which may be singular or indefinite.

The solves write the weights' posterior mean, and return the deviance less |z − Ww|². Callers sum
that from the residuals, since zᵀz − uᵀu would cancel. A `solve_` returns NaN if forming WᵀW has
cost too many digits. A `rotate_` then starts from `stacked`: [W, z]ᵀ, with K more columns of zeros.
"""

import math

import numpy as np

from pgp.compiled import lapack, small
from pgp.compiled.blocks import fill, log_determinant
from pgp.compiled.routine import allocating, inner
from pgp.core.arrays import Array

_LEAST_PIVOT = 1e-6  # below this share of the diagonal, forming I + WᵀW has cost too many digits
_MOST_INFLATION = 1e8  # the same test for a full C, on a weight's variance times its WᵀW
_TINY = 2.0**-400


@inner
def _from_half_solved(tape: Array, scale: Array, weights: Array) -> float:
    k = len(scale)
    mean = tape[2 * k * k :]
    small.solve_vector(tape, mean, k, 1)
    deviance = log_determinant(tape, k)
    for i in range(k):
        weights[i] = mean[i] * scale[i]
        deviance += mean[i] ** 2
    return deviance


@inner
def solve_independent(tape: Array, scale: Array, weights: Array) -> float:
    """By a Cholesky factor of the precision."""
    k = len(scale)
    mean = tape[2 * k * k :]
    for i in range(k):
        row, own = tape[i * k :], scale[i]
        for j in range(i + 1):
            row[j] *= own * scale[j]
        row[i] += 1.0
        weights[i], mean[i] = row[i], mean[i] * own
    accurate = small.cholesky(tape, k)
    for i in range(k):
        accurate = accurate and tape[i * k + i] ** 2 > _LEAST_PIVOT * weights[i]
    if not accurate:
        return math.nan
    small.solve_vector(tape, mean, k, 0)
    return _from_half_solved(tape, scale, weights)


@allocating
def rotate_independent(tape: Array, scale: Array, weights: Array, stacked: Array) -> float:
    """The same factor, from an orthogonal factorisation of [W scale, z; I, 0]."""
    k = len(scale)
    width = len(stacked) // (k + 1)
    for j in range(k):
        for i in range(width - k):
            stacked[j * width + i] *= scale[j]
        stacked[(j + 1) * width - k + j] = 1.0
    lapack.orthogonalise_rows(stacked, k + 1, width, np.empty(33 * (k + 1)))
    for j in range(k):
        sign = math.copysign(1.0, stacked[j * width + j])
        tape[2 * k * k + j] = sign * stacked[k * width + j]
        for i in range(j, k):
            tape[i * k + j] = sign * stacked[i * width + j]
    return _from_half_solved(tape, scale, weights)


@allocating
def solve_correlated(tape: Array, covariance: Array, weights: Array) -> float:
    """By elimination on A."""
    k = len(covariance)
    system, pivots, dual = np.empty(k * k), np.empty(k, dtype=np.int32), tape[2 * k * k :]
    diagonal = np.empty(k)
    fill(tape[k * k : 2 * k * k], 0.0)
    for i in range(k):
        tape[(k + i) * k + i], diagonal[i] = 1.0, tape[i * k + i]
        for j in range(i):
            tape[j * k + i] = tape[i * k + j]
    small.multiply(covariance, tape, system, k, k, k)
    for i in range(k):
        system[i * k + i] += 1.0
    if not small.solve_rows(system, tape, k, 2 * k + 1, pivots):
        return math.nan
    accurate, positive, deviance = True, True, 0.0
    lapack.apply(covariance, dual, weights, k, k, 0)
    for i in range(k):
        positive = positive != ((pivots[i] != i + 1) != (system[i * k + i] < 0))
        deviance += math.log(abs(system[i * k + i])) + dual[i] * weights[i]
        variance = 0.0
        for j in range(k):
            variance += tape[(k + i) * k + j] * covariance[i, j]
        accurate = accurate and abs(variance) * diagonal[i] < _MOST_INFLATION
    return deviance if accurate and positive else math.nan


@allocating
def rotate_correlated(tape: Array, covariance: Array, weights: Array, stacked: Array) -> float:
    """Rotates the data to K + 1 rows R, and factors I + R C Rᵀ.

    Pivoting on the columns' prior sizes confines the large ones to the first rows, where they
    cannot swamp the rest.
    """
    k, n = len(covariance), len(covariance) + 1
    width, scale, order, total = len(stacked) // n, np.empty(n), np.empty(n, dtype=np.int32), 0.0
    for j in range(n):
        scale[j], order[j] = max(math.sqrt(abs(covariance[j, j])) if j < k else 0.0, _TINY), 0
        for i in range(j * width, (j + 1) * width):
            stacked[i] *= scale[j]
            total += stacked[i]
    if not math.isfinite(total):
        return math.inf
    lapack.orthogonalise_longest_first(stacked, n, width, order, np.empty(35 * (n + 1)))
    rows, z, work, factor = np.empty(n * k), np.empty(n), np.empty(n * k), np.empty(n * n)
    for at in range(n):
        j = order[at] - 1
        for i in range(n):
            entry = stacked[at * width + i] / scale[j] if i <= at else 0.0
            if j < k:
                rows[i * k + j] = entry
            else:
                z[i] = entry
    lapack.multiply(rows, covariance, work, n, k, k, 0)
    lapack.multiply(work, rows, factor, n, k, n, 1)
    for i in range(n):
        factor[i * n + i] += 1.0
    if not lapack.cholesky(factor, n):
        return math.inf
    lapack.solve_triangle(factor, rows, n, k, 0)
    lapack.solve_triangle(factor, z, n, 1, 0)
    dual, deviance = tape[2 * k * k :], log_determinant(factor, n)
    lapack.gram(rows, tape, n, k)
    lapack.apply(rows, z, dual, n, k, 1)
    lapack.apply(covariance, dual, weights, k, k, 0)
    for i in range(k):
        deviance += dual[i] * weights[i]
        for j in range(i):
            tape[j * k + i] = tape[i * k + j]
    lapack.multiply(covariance, tape, work, k, k, k, 0)
    for i in range(k * k):
        tape[k * k + i] = (i % n == 0) - work[i]
    return deviance


@inner
def independent_adjoint(
    tape: Array, scale: Array, seed: float, d_scale: Array, spread: Array, wants_spread: bool
) -> None:
    """Write ∂/∂scale and, if it is wanted, the weights' posterior covariance `spread`."""
    k = len(scale)
    mean = tape[2 * k * k :]
    small.invert_factor(tape, k, spread)
    fill(d_scale, 0.0)
    for i in range(k):
        row = spread[i * k :]
        for j in range(i + 1):
            d_scale[j] += row[j] ** 2
    for i in range(k):
        d_scale[i] = 2 * seed * (1 - d_scale[i] - mean[i] ** 2) / scale[i] if scale[i] else 0.0
    if wants_spread:
        lapack.square_triangle(spread, k)
        for i in range(k):
            for j in range(i + 1):
                spread[i * k + j] *= scale[i] * scale[j]
                spread[j * k + i] = spread[i * k + j]


@inner
def correlated_adjoint(
    tape: Array, covariance: Array, seed: float, d_covariance: Array, spread: Array
) -> None:
    """Write ∂/∂C, and the weights' posterior covariance `spread`."""
    k = len(covariance)
    dual = tape[2 * k * k :]
    for i in range(k):
        for j in range(k):
            d_covariance[i * k + j] = seed * (tape[i * k + j] - dual[i] * dual[j])
    small.multiply(tape[k * k :], covariance, spread, k, k, k)
