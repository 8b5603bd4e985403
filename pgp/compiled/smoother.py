"""The Kalman smoother, which runs back along the tape of `pgp.compiled.kalman`."""

import math

import numpy as np

from pgp.compiled.blocks import fill
from pgp.compiled.cascade import State, transition
from pgp.compiled.kalman import gain, readout, step_back
from pgp.compiled.pointers import at, local
from pgp.compiled.routine import Routine
from pgp.core.arrays import Array


def kalman_smoother(
    rates: Array, sds: Array, noise: Array, white: Array, times: Array, starts: Array,
    orders: Array, covariances: Array, means: Array, readouts: Array, state: State,
) -> tuple[Array, Array, Array, Array]:  # fmt: skip
    """S⁻¹B and the diagonal of S⁻¹; then the posterior means and variance of `readouts[g]` · z."""
    d, (n, m) = len(state), white.shape
    solved, diagonal, mean, variance = np.empty((n, m)), np.empty(n), np.empty((n, m)), np.empty(n)
    a, u, pulled = local(state, 2), local(state, 1), local(state, 1)
    h, score = np.empty(d), np.empty(m * d)
    for g in range(len(starts) - 1):
        readout(orders, sds[g], h)
        fill(score, 0.0)
        curvature = local(state, 2)
        for row in range(starts[g + 1] - 1, starts[g] - 1, -1):
            covariance = at(covariances, row * d * d)
            precision = 1 / (gain(covariance, at(h, 0), u, state) + noise[row])
            for i in range(d):
                u[i] *= precision
            diagonal[row] = precision + gain(curvature, u, pulled, state)
            for i in range(d):
                for j in range(d):
                    curvature[i * d + j] += (
                        h[i] * (diagonal[row] * h[j] - pulled[j]) - pulled[i] * h[j]
                    )
            for c in range(m):
                entry = white[row, c] * math.sqrt(precision)
                for i in range(d):
                    entry -= u[i] * score[c * d + i]
                solved[row, c] = entry
                for i in range(d):
                    score[c * d + i] += h[i] * entry
            prior = gain(covariance, at(readouts, g * d), u, state)
            variance[row] = prior - gain(curvature, u, pulled, state)
            for c in range(m):
                entry = 0.0
                for i in range(d):
                    entry += readouts[g, i] * means[(row * m + c) * d + i] + u[i] * score[c * d + i]
                mean[row, c] = entry
            if row > starts[g]:
                transition(orders, rates[g], times[row] - times[row - 1], a, state)
                step_back(a, curvature, at(score, 0), m, state)
    return solved, diagonal, mean, variance


def smoother_for(size: int) -> Routine:
    """The smoother for a state of this size."""
    return Routine(kalman_smoother, "f2 f2 f1 f2 f1 i1 i1 f1 f1 f2", "f2 f1 f2 f1", size)
