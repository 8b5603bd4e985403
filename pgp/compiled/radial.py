"""Whitening by a dense sum of ExpQuad and Matérn kernels, fused into two passes over a triangle.

`points` is (d, N). Term t has `inverse_ls[t]` for each column (0 for one it ignores), a variance,
and a Matérn order, where 0 means ExpQuad. Tests tie these formulas to `pgp.kernels.radial`.
"""

import math

import numpy as np

from pgp.compiled import lapack
from pgp.compiled.blocks import copy, covariance_adjoint, fill, log_determinant
from pgp.compiled.memory import allocate
from pgp.compiled.ops import Primitive
from pgp.compiled.routine import Routine, inner, inner_sum
from pgp.core.arrays import Array

_ROUNDER = 1.5 * 2.0**52  # adding it leaves the nearest integer in the low bits
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10
_TAYLOR = tuple(1 / math.factorial(k) for k in range(13, -1, -1))
_NEGLIGIBLE = 230.0  # exp(−230) is 1e-100; smaller numbers would end as slow subnormals


@inner
def _decay(s: float) -> float:
    """exp(−s) for s ≥ 0 to an ulp or two, in a form that vectorises, unlike the C library's."""
    shifted = _ROUNDER - s * 1.4426950408889634
    whole = shifted - _ROUNDER
    rest = (-s - whole * _LN2_HIGH) - whole * _LN2_LOW
    total = 0.0
    for coefficient in _TAYLOR:
        total = total * rest + coefficient
    power = np.int64((np.float64(shifted).view(np.int64) + 1023) << 52).view(np.float64)
    return 0.0 if s >= _NEGLIGIBLE else total * power


@inner
def _row(points: Array, inverse_ls: Array, order: int, i: int, value: Array, slope: Array) -> None:
    """The correlation of point i with each earlier one, and −(1/r) d/dr of it."""
    fill(value[:i], 0.0)
    for d in range(len(points)):
        x, here, w = points[d], points[d, i], inverse_ls[d]
        for j in range(i if w != 0 else 0):
            value[j] += ((x[j] - here) * w) ** 2
    if order == 0:
        for j in range(i):
            value[j] = slope[j] = _decay(0.5 * value[j])
        return
    linear, square = (0.0 if order == 1 else 1.0), (1 / 3 if order == 3 else 0.0)
    flat, rising = (3.0 if order == 2 else 5 / 3), (5 / 3 if order == 3 else 0.0)
    for j in range(i):
        s = math.sqrt((2 * order - 1) * value[j])
        s = _NEGLIGIBLE if s > _NEGLIGIBLE else s
        decay = _decay(s)
        value[j] = (1 + s * (linear + square * s)) * decay
        slope[j] = (flat + rising * s) * decay if order > 1 else decay / (s + 1e-150)


@inner_sum
def _contract(
    points: Array, i: int, adjoint: Array, value: Array, slope: Array, by_column: Array
) -> float:
    """Σ adjoint · value over a row; and add Σ adjoint · slope · Δ² for each column."""
    total = 0.0
    for j in range(i):
        total += adjoint[j] * value[j]
    for d in range(len(points)):
        x, here, column = points[d], points[d, i], 0.0
        for j in range(i):
            column += adjoint[j] * slope[j] * (x[j] - here) ** 2
        by_column[d] += column
    return total


def whiten_radial(
    inverse_ls: Array, variances: Array, noise: Array, values: Array, points: Array, orders: Array
) -> tuple[Array, float, Array]:
    """L⁻¹B and log |S|, which is inf on failure; then L."""
    n, m = values.shape
    factor, white, value, slope = allocate(n * n), np.empty(n * m), np.empty(n), np.empty(n)
    for i in range(n):
        row = factor[i * n : i * n + i + 1]
        fill(row, 0.0)
        row[i] = noise[i]
        for t in range(len(orders)):
            _row(points, inverse_ls[t], orders[t], i, value, slope)
            value[i], variance = 1.0, variances[t]
            for j in range(i + 1):
                row[j] += variance * value[j]
    if not (lapack.cholesky(factor, n) and math.isfinite(log_determinant(factor, n))):
        fill(white, 0.0)
        return white.reshape(n, m), math.inf, factor
    copy(values.reshape(n * m), white, n * m)
    lapack.solve_triangle(factor, white, n, m, 0)
    return white.reshape(n, m), log_determinant(factor, n), factor


def whiten_radial_gradient(
    inverse_ls: Array, variances: Array, noise: Array, values: Array, points: Array, orders: Array,
    white: Array, logdet: float, factor: Array, white_seed: Array, logdet_seed: float,
) -> tuple[Array, Array, Array, Array]:  # fmt: skip
    """The pullback of `whiten_radial`."""
    (n, m), (terms, d) = values.shape, inverse_ls.shape
    d_scales, d_variances, d_noise = np.empty(terms * d), np.empty(terms), np.empty(n)
    solved, d_values, adjoint = np.empty(n * m), np.empty(n * m), allocate(n * n)
    value, slope = np.empty(n), np.empty(n)
    fill(d_scales, 0.0)
    fill(d_variances, 0.0)
    fill(d_noise, 0.0)
    copy(white.reshape(n * m), solved, n * m)
    copy(white_seed.reshape(n * m), d_values, n * m)
    if math.isfinite(logdet):
        covariance_adjoint(factor, solved, d_values, logdet_seed, n, m, adjoint)
        for t in range(terms):
            for i in range(n):
                d_noise[i] = adjoint[i * n + i]
                _row(points, inverse_ls[t], orders[t], i, value, slope)
                row = _contract(points, i, adjoint[i * n :], value, slope, d_scales[t * d :])
                d_variances[t] += 2 * row + d_noise[i]
            for k in range(d):
                d_scales[t * d + k] *= -2 * variances[t] * inverse_ls[t, k]
    return d_scales.reshape(terms, d), d_variances, d_noise, d_values.reshape(n, m)


WHITEN = Primitive(
    Routine(whiten_radial, "f2 f1 f1 f2 f2 i1", "f2 f0 f1"),
    Routine(whiten_radial_gradient, "f2 f1 f1 f2 f2 i1 f2 f0 f1 f2 f0", "f2 f1 f1 f2"),
    twin="whiten_radial",
)
