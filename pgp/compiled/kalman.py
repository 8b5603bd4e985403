"""The Kalman filter for sums of Matérn and Brownian kernels, its pullback and its smoother.

The model, and the meaning of the arguments, are in `pgp.compiled.cascade`.
"""

import math
from functools import cache

import numpy as np

from pgp.compiled.blocks import FLOOR, fill
from pgp.compiled.cascade import FORGOTTEN, INTENSITY, State, process_noise, transition
from pgp.compiled.memory import allocate
from pgp.compiled.ops import Primitive
from pgp.compiled.routine import Routine, inner
from pgp.core.arrays import Array

NUGGET, NEEDS_NUGGET = 1e-13, 1e-10
"""As in `pgp.compiled.blocks`, but smaller, since a filter loses fewer digits than a factor."""


@inner
def _readout(orders: Array, sds: Array, h: Array) -> None:
    fill(h, 0.0)
    o = 0
    for t in range(len(orders)):
        h[o] = sds[t]
        o += max(orders[t], 1)


@inner
def _unit_variance(order: int, rate: float, end: float) -> float:
    """A term's largest variance for sd = 1, which the nugget is relative to."""
    return end - rate if order == 0 else 1.0


@inner
def _gain(p: Array, at: int, h: Array, u: Array, state: State) -> float:
    """Write u = Ph for the matrix that starts at `at`, and return hᵀPh."""
    d, total = len(state), 0.0
    for i in range(d):
        entry = 0.0
        for j in range(d):
            entry += p[at + i * d + j] * h[j]
        u[i] = entry
        total += h[i] * entry
    return total


@inner
def _step_back(a: Array, square: Array, columns: Array, m: int, work: Array, state: State) -> None:
    """Replace a matrix X by AᵀXA, and m columns v by Aᵀv. A is upper triangular."""
    d = len(state)
    for i in range(d):
        for j in range(d):
            entry = 0.0
            for k in range(i + 1):
                entry += a[k * d + i] * square[k * d + j]
            work[i * d + j] = entry
    for i in range(d):
        for j in range(i + 1):
            entry = 0.0
            for k in range(j + 1):
                entry += work[i * d + k] * a[k * d + j]
            square[i * d + j] = square[j * d + i] = entry
    for c in range(m):
        for i in range(d - 1, -1, -1):
            entry = 0.0
            for k in range(i + 1):
                entry += a[k * d + i] * columns[c * d + k]
            columns[c * d + i] = entry


def kalman_filter(
    rates: Array, sds: Array, noise: Array, values: Array,
    times: Array, starts: Array, orders: Array, colour: int, stabilise: int, state: State,
) -> tuple[Array, float, Array, float, Array, Array]:  # fmt: skip
    """L⁻¹B, or LB with `colour`, and log |S|, which is inf on failure.

    Then each group's nugget variance, the least share of the prior variance that an innovation
    kept, and the predicted covariances and means. A row with infinite noise is not observed.
    """
    d, (n, m) = len(state), values.shape
    out, nuggets = allocate(n * m).reshape(n, m), np.empty(len(starts) - 1)
    covariances, means = allocate(n * d * d), allocate(n * m * d)
    scratch = np.empty(4 * d * d + 2 * d + m * d)
    fill(scratch, 0.0)
    a, q, p, work = scratch, scratch[d * d :], scratch[2 * d * d :], scratch[3 * d * d :]
    h, u, mean = (
        scratch[4 * d * d : 4 * d * d + d],
        scratch[4 * d * d + d :],
        scratch[4 * d * d + 2 * d :],
    )
    logdet, least = 0.0, 1.0
    for g in range(len(starts) - 1):
        rate, level, nuggets[g] = rates[g], FLOOR, 0.0
        _readout(orders, sds[g], h)
        for t in range(len(orders)):
            level += sds[g, t] ** 2 * _unit_variance(orders[t], rate[t], times[starts[g + 1] - 1])
        for attempt in range(1 + stabilise):
            fill(p[: d * d], 0.0)
            fill(mean, 0.0)
            total, smallest, nugget, last_gap = 0.0, math.inf, nuggets[g], -1.0
            for row in range(starts[g], starts[g + 1]):
                gap = times[row] - times[row - 1] if row > starts[g] else math.inf
                if gap != last_gap:
                    transition(orders, rate, gap, a, state)
                    process_noise(orders, rate, times[row], gap, a, q, state)
                last_gap, at = gap, row * d * d
                for i in range(d):
                    for j in range(d):
                        entry = 0.0
                        for k in range(i, d):
                            entry += a[i * d + k] * p[k * d + j]
                        work[i * d + j] = entry
                for i in range(d):
                    for j in range(i + 1):
                        entry = q[i * d + j]
                        for k in range(j, d):
                            entry += work[i * d + k] * a[j * d + k]
                        covariances[at + i * d + j] = covariances[at + j * d + i] = entry
                s = _gain(covariances, at, h, u, state) + noise[row] + nugget
                precision, root = 1 / s, math.sqrt(s)
                total, smallest = total + math.log(s), smallest if s > smallest else s
                for i in range(d):
                    for j in range(d):
                        p[i * d + j] = covariances[at + i * d + j] - u[i] * u[j] * precision
                if len(orders) == 1 and s < math.inf:  # the observed state's row need not cancel
                    kept = (noise[row] + nugget) * precision
                    for i in range(d):
                        p[i] = p[i * d] = covariances[at + i] * kept
                for c in range(m):
                    here, expected = (row * m + c) * d, 0.0
                    for i in range(d):
                        entry = 0.0
                        for k in range(i, d):
                            entry += a[i * d + k] * mean[c * d + k]
                        means[here + i] = entry
                        expected += h[i] * entry
                    surprise = values[row, c] * root if colour else values[row, c] - expected
                    out[row, c] = expected + surprise if colour else surprise / root
                    for i in range(d):
                        mean[c * d + i] = means[here + i] + u[i] * precision * surprise
            if attempt == stabilise or (smallest > NEEDS_NUGGET * level and math.isfinite(total)):
                logdet, least = logdet + total, min(least, smallest / level)
                break
            nuggets[g] = NUGGET * level
    return out, logdet if math.isfinite(logdet) else math.inf, nuggets, least, covariances, means


def kalman_filter_gradient(
    rates: Array, sds: Array, noise: Array, values: Array,
    times: Array, starts: Array, orders: Array, colour: int, stabilise: int,
    out: Array, logdet: float, nuggets: Array, least: float, covariances: Array, means: Array,
    seed: Array, logdet_seed: float, state: State,
) -> tuple[Array, Array, Array, Array]:  # fmt: skip
    """The pullback of `kalman_filter`.

    A step's length acts on the predicted covariance through its Lyapunov equation, so the
    process noise need not be computed again.
    """
    d, (n, m) = len(state), values.shape
    d_rates, d_sds = np.empty(rates.shape), np.empty(sds.shape)
    d_noise, d_values = allocate(n), allocate(n * m).reshape(n, m)
    scratch = np.empty(3 * d * d + 4 * d + m * d)
    fill(scratch, 0.0)
    a, work, rest = scratch, scratch[d * d :], scratch[2 * d * d :]
    h, u, d_u = rest[:d], rest[d:], rest[2 * d :]
    d_h, d_p, d_mean = rest[3 * d :], rest[4 * d :], rest[4 * d + d * d :]
    for g in range(len(starts) - 1):
        rate, d_rate, d_nugget, last_gap = rates[g], d_rates[g], 0.0, -1.0
        _readout(orders, sds[g], h)
        fill(d_h, 0.0)  # and the two adjoints that follow it
        fill(d_rate, 0.0)
        for row in range(starts[g + 1] - 1, starts[g] - 1, -1):
            at = row * d * d
            s = _gain(covariances, at, h, u, state) + noise[row] + nuggets[g]
            precision, root = 1 / s, math.sqrt(s)
            d_s = precision * (logdet_seed + precision * _gain(d_p, 0, u, d_u, state))
            for i in range(d):
                d_u[i] *= -2 * precision
            for c in range(m):
                surprise, pull = root * (values[row, c] if colour else out[row, c]), 0.0
                for i in range(d):
                    pull += u[i] * d_mean[c * d + i] * precision
                if colour:
                    d_expected = seed[row, c]
                    d_values[row, c] = root * (d_expected + pull)
                    d_s += 0.5 * (d_expected - pull) * surprise * precision
                else:
                    direct = seed[row, c] * root * precision
                    d_values[row, c], d_expected = direct + pull, -direct - pull
                    d_s -= (0.5 * direct + pull) * surprise * precision
                for i in range(d):
                    d_u[i] += d_mean[c * d + i] * surprise * precision
                    d_mean[c * d + i] += h[i] * d_expected
                    d_h[i] += means[(row * m + c) * d + i] * d_expected
            d_noise[row], d_nugget = d_s, d_nugget + d_s
            for i in range(d):
                d_u[i] += d_s * h[i]
            for i in range(d):
                d_h[i] += d_s * u[i]
                for j in range(d):
                    d_h[i] += covariances[at + i * d + j] * d_u[j]
                    d_p[i * d + j] += 0.5 * (d_u[i] * h[j] + h[i] * d_u[j])
            if row == starts[g]:
                break
            gap, o = times[row] - times[row - 1], 0
            for t in range(len(orders)):
                end = o + orders[t]
                if orders[t] and gap * rate[t] < FORGOTTEN:
                    d_x = INTENSITY[orders[t]] * d_p[(end - 1) * (d + 1)]
                    for i in range(o, end):
                        feed = 1.0 if i + 1 < end else 0.0
                        below = min(i + 1, end - 1)
                        for j in range(d):
                            drift = (
                                feed * covariances[at + below * d + j] - covariances[at + i * d + j]
                            )
                            d_x += 2 * d_p[i * d + j] * drift
                        for c in range(m):
                            here = (row * m + c) * d
                            d_x += d_mean[c * d + i] * (
                                feed * means[here + below] - means[here + i]
                            )
                    d_rate[t] += d_x * gap
                o += max(orders[t], 1)
            if gap != last_gap:
                transition(orders, rate, gap, a, state)
            last_gap = gap
            _step_back(a, d_p, d_mean, m, work, state)
        o = 0
        for t in range(len(orders)):
            unit = _unit_variance(orders[t], rate[t], times[starts[g + 1] - 1])
            d_sds[g, t] = d_h[o] + (2 * NUGGET * d_nugget * sds[g, t] * unit if nuggets[g] else 0.0)
            o += max(orders[t], 1)
    return d_rates, d_sds, d_noise, d_values


def kalman_smoother(
    rates: Array, sds: Array, noise: Array, white: Array, times: Array, starts: Array,
    orders: Array, covariances: Array, means: Array, readouts: Array, state: State,
) -> tuple[Array, Array, Array, Array]:  # fmt: skip
    """S⁻¹B and the diagonal of S⁻¹; then the posterior means and variance of `readouts[g]` · z."""
    d, (n, m) = len(state), white.shape
    solved, diagonal, mean, variance = np.empty((n, m)), np.empty(n), np.empty((n, m)), np.empty(n)
    scratch = np.empty(3 * d * d + 3 * d + m * d)
    fill(scratch, 0.0)
    a, work, rest = scratch, scratch[d * d :], scratch[2 * d * d :]
    h, u, pulled, curvature, score = (
        rest[:d],
        rest[d:],
        rest[2 * d :],
        rest[3 * d :],
        rest[3 * d + d * d :],
    )
    for g in range(len(starts) - 1):
        _readout(orders, sds[g], h)
        fill(curvature, 0.0)  # and the score that follows it
        for row in range(starts[g + 1] - 1, starts[g] - 1, -1):
            precision = 1 / (_gain(covariances, row * d * d, h, u, state) + noise[row])
            for i in range(d):
                u[i] *= precision
            diagonal[row] = precision + _gain(curvature, 0, u, pulled, state)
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
            prior = _gain(covariances, row * d * d, readouts[g], u, state)
            variance[row] = prior - _gain(curvature, 0, u, pulled, state)
            for c in range(m):
                entry = 0.0
                for i in range(d):
                    entry += readouts[g, i] * means[(row * m + c) * d + i] + u[i] * score[c * d + i]
                mean[row, c] = entry
            if row > starts[g]:
                transition(orders, rates[g], times[row] - times[row - 1], a, state)
                _step_back(a, curvature, score, m, work, state)
    return solved, diagonal, mean, variance


@cache
def filter_for(size: int) -> Primitive:
    """The filter for a state of this size."""
    inputs, outputs = "f2 f2 f1 f2 f1 i1 i1 i0 i0", "f2 f0 f1 f0 f1 f1"
    return Primitive(
        Routine(kalman_filter, inputs, outputs, size),
        Routine(kalman_filter_gradient, f"{inputs} {outputs} f2 f0", "f2 f2 f1 f2", size),
        twin="kalman_filter",
    )


def smoother_for(size: int) -> Routine:
    """The smoother for a state of this size."""
    return Routine(kalman_smoother, "f2 f2 f1 f2 f1 i1 i1 f1 f1 f2", "f2 f1 f2 f1", size)
