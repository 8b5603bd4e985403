"""The deviance of whitened data z ~ N(0, I + W C Wᵀ), with the weights integrated out.

The deviance is −2 log p less its constant, and inf on failure. `prior` is as in
`pgp.compiled.weights`. If W is fixed, `gram` is WᵀW and W's gradient is left at zero; otherwise
`gram` is empty.
"""

import math
from functools import cache

import numpy as np

from pgp.compiled import lapack
from pgp.compiled import weights as algebra
from pgp.compiled.blocks import copy, fill
from pgp.compiled.memory import allocate
from pgp.compiled.ops import Primitive
from pgp.compiled.routine import Routine, inner_sum
from pgp.core.arrays import Array

_CACHED_ROWS = 256


@inner_sum
def _residual(design: Array, z: Array, weights: Array, residual: Array) -> float:
    n, k = design.shape
    lapack.apply(design, weights, residual, n, k, 0)
    total = 0.0
    for i in range(n):
        residual[i] = z[i] - residual[i]
        total += residual[i] ** 2
    return total


def weighed(
    design: Array, z: Array, prior: Array, gram: Array
) -> tuple[float, Array, Array, Array]:
    """The deviance; then the solved system, the weights' mean and the residuals."""
    n, k = design.shape
    tape, weights, residual = np.empty((2 * k + 1) * k), np.empty(k), np.empty(n)
    if len(gram):
        copy(gram, tape, k * k)
    else:
        lapack.gram(design, tape, n, k)
    lapack.apply(design, z, tape[2 * k * k :], n, k, 1)
    if prior.ndim == 2:
        deviance = algebra.solve_correlated(tape, prior, weights)
    else:
        deviance = algebra.solve_independent(tape, prior, weights)
    if math.isnan(deviance):
        stacked = np.empty((k + 1) * (n + k))
        fill(stacked, 0.0)
        copy(z, stacked[k * (n + k) :], n)
        for j in range(k):
            for i in range(n):
                stacked[j * (n + k) + i] = design[i, j]
        if prior.ndim == 2:
            deviance = algebra.rotate_correlated(tape, prior, weights, stacked)
        else:
            deviance = algebra.rotate_independent(tape, prior, weights, stacked)
    deviance += _residual(design, z, weights, residual)
    return deviance if math.isfinite(deviance) else math.inf, tape, weights, residual


def weighed_gradient(
    design: Array, z: Array, prior: Array, gram: Array,
    deviance: float, tape: Array, weights: Array, residual: Array, seed: float,
) -> tuple[Array, Array, Array]:  # fmt: skip
    """The pullback of `weighed`."""
    (n, k), moves = design.shape, len(gram) == 0
    d_design, d_z, d_prior = allocate(n * k), np.empty(n), np.empty(prior.size)
    spread = np.empty(k * k)
    if prior.ndim == 2:
        algebra.correlated_adjoint(tape, prior, seed, d_prior, spread)
    else:
        algebra.independent_adjoint(tape, prior, seed, d_prior, spread, moves)
    for i in range(n):
        d_z[i] = 2 * seed * residual[i]
    if not moves:
        fill(d_design, 0.0)
    for start in range(0, n if moves else 0, _CACHED_ROWS):
        rows = min(_CACHED_ROWS, n - start)
        lapack.multiply(design[start:], spread, d_design[start * k :], rows, k, k, 0)
        for i in range(start, start + rows):
            row, pull = d_design[i * k :], residual[i]
            for j in range(k):
                row[j] = 2 * seed * (row[j] - pull * weights[j])
    return d_design.reshape(n, k), d_z, d_prior.reshape(prior.shape)


@cache
def deviance_for(axes: int) -> Primitive:
    """`weighed`, for a prior with this many axes."""
    inputs, outputs = f"f2 f1 f{axes} f1", "f0 f1 f1 f1"
    return Primitive(
        Routine(weighed, inputs, outputs),
        Routine(weighed_gradient, f"{inputs} {outputs} f0", f"f2 f1 f{axes}"),
        twin="weighed",
    )
