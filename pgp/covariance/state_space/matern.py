"""`deviance_and_solve` for one Matérn term, whose pullback comes from the smoother's scores.

Each row reads sd · z₀, and a transition is upper triangular with constant diagonals. A row's record
holds the first row of that transition, the predicted covariance P, and the innovation's precision.
"""

import math
from typing import Any

import numpy as np

from pgp.backend.ops import Primitive
from pgp.backend.pointers import Pointer, at, local
from pgp.backend.routine import Routine, inlined, require_shape
from pgp.backend.small import clear, with_factor
from pgp.core.arrays import Array
from pgp.covariance.state_space.dynamics import FORGOTTEN, INTENSITIES, RATE, SD, matern_step
from pgp.covariance.state_space.kalman import parameters_of
from pgp.covariance.state_space.recursions import State


@inlined
def _times_transition(a: Pointer, v: Pointer, stride: int, state: State) -> None:
    """Replace v by Av."""
    for i in range(len(state)):
        entry = a[0] * v[i * stride]
        for k in range(i + 1, len(state)):
            entry += a[k - i] * v[k * stride]
        v[i * stride] = entry


@inlined
def _times_transpose(a: Pointer, v: Pointer, stride: int, state: State) -> None:
    """Replace v by Aᵀv, which is A acting on the entries in reverse."""
    _times_transition(a, at(v, (len(state) - 1) * stride), -stride, state)


@inlined
def _gain(record: Pointer, sd: float, gain: Pointer, state: State) -> float:
    """Write the Kalman gain, and return the innovation's precision."""
    d = len(state)
    precision = record[d + d * d]
    for i in range(d):
        gain[i] = sd * record[d + i] * precision
    return precision


@inlined
def _update(mean: Pointer, value: float, sd: float, gain: Pointer, state: State) -> float:
    """Condition a predicted mean on a value, and return the innovation."""
    innovation = value - sd * mean[0]
    for i in range(len(state)):
        mean[i] += gain[i] * innovation
    return innovation


@inlined
def _score(score: Pointer, weighted: float, sd: float, gain: Pointer, state: State) -> float:
    """Add a row to the later rows' score, from its innovation × precision. Return its S⁻¹b."""
    for i in range(len(state)):
        weighted -= gain[i] * score[i]
    score[0] += sd * weighted
    return weighted


@inlined
def _along_drift(left: Pointer, right: Pointer, state: State) -> float:
    """leftᵀ D right."""
    total = -left[0] * right[0]
    for i in range(1, len(state)):
        total += (left[i - 1] - left[i]) * right[i]
    return total


def solve_matern(
    parameters: Array, noise: Array, residual: Array, vector: Array,
    times: Array, starts: Array, models: Array,
    deviance: Array, solved: Array, tape: Array, state: State,
) -> None:  # fmt: skip
    """log |S| + rᵀS⁻¹r, and S⁻¹b."""
    d = len(state)
    a = local(state, 2)
    q = local(state, 2)
    p = local(state, 2)
    gain = local(state, 1)
    residual_mean = local(state, 1)
    mean = local(state, 1)
    score = local(state, 1)
    logs = squares = 0.0
    product = 1.0
    for g in range(len(starts) - 1):
        rate = parameters_of(parameters, g)[RATE]
        sd = parameters_of(parameters, g)[SD]
        last_gap = -1.0
        for row in range(starts[g], starts[g + 1]):
            gap = at(times, row)[0] - at(times, row)[-1] if row > starts[g] else math.inf
            if gap != last_gap:
                matern_step(d, gap * rate, a, q, d)
            last_gap = gap
            for i in range(d):
                _times_transition(a, at(p, i), d, state)
            for i in range(d):
                _times_transition(a, at(p, i * d), 1, state)
            record = at(tape, row * tape.shape[1])
            for i in range(d):
                record[i] = a[i]
                for j in range(i + 1):
                    p[i * d + j] = p[j * d + i] = p[i * d + j] + q[i * d + j]
            for k in range(d * d):
                record[d + k] = p[k]
            variance = sd * sd * p[0] + at(noise, row)[0]
            record[d + d * d] = 1 / variance
            precision = _gain(record, sd, gain, state)
            logs, product = with_factor(logs, product, variance)
            for i in range(1, d):
                for j in range(1, d):
                    p[i * d + j] -= sd * p[i] * gain[j]
            for i in range(d):  # the observed state's row need not cancel
                p[i] = p[i * d] = p[i] * at(noise, row)[0] * precision
            _times_transition(a, residual_mean, 1, state)
            squares += (
                precision * _update(residual_mean, at(residual, row)[0], sd, gain, state) ** 2
            )
            _times_transition(a, mean, 1, state)
            at(solved, row)[0] = precision * _update(mean, at(vector, row)[0], sd, gain, state)
        clear(score, d)
        for row in range(starts[g + 1] - 1, starts[g] - 1, -1):
            record = at(tape, row * tape.shape[1])
            _gain(record, sd, gain, state)
            at(solved, row)[0] = _score(score, at(solved, row)[0], sd, gain, state)
            _times_transpose(record, score, 1, state)
    deviance[0] = logs + math.log(product) + squares


@inlined
def _forecast(
    record: Pointer, mean: Pointer, value: float, sd: float, gain: Pointer, kept: Pointer,
    state: State,
) -> None:  # fmt: skip
    """Filter one value, and keep the mean that was predicted for its row."""
    _times_transition(record, mean, 1, state)
    for i in range(len(state)):
        kept[i] = mean[i]
    _update(mean, value, sd, gain, state)


@inlined
def _smooth(
    record: Pointer, kept: Pointer, value: float, sd: float, gain: Pointer,
    score: Pointer, smoothed: Pointer, state: State,
) -> float:  # fmt: skip
    """`_score`, which also writes the row's posterior mean."""
    d = len(state)
    solved = _score(score, (value - sd * kept[0]) * record[d + d * d], sd, gain, state)
    for i in range(d):
        smoothed[i] = kept[i]
        for j in range(d):
            smoothed[i] += record[d + i * d + j] * score[j]
    return solved


@inlined
def _curve(
    record: Pointer, sd: float, gain: Pointer, curvature: Pointer, curved: Pointer, state: State
) -> tuple[float, float, float]:
    """Add a row to the gradient of log |S| by P. Return those by its noise, sd and step."""
    d = len(state)
    by_noise = record[d + d * d]
    by_sd = by_step = 0.0
    for i in range(d):
        curved[i] = 0.0
        for j in range(d):
            curved[i] += curvature[i * d + j] * gain[j]
        by_noise += gain[i] * curved[i]
        by_sd -= 2 * record[d + i] * curved[i]
    for i in range(d):
        curvature[i] -= sd * curved[i]
        curvature[i * d] -= sd * curved[i]
    curvature[0] += sd * sd * by_noise
    for i in range(d):
        by_step += 2 * _along_drift(at(curvature, i * d), at(record, d + i * d), state)
    by_sd += 2 * record[d] * sd * by_noise
    return by_noise, by_sd, by_step + INTENSITIES[d] * curvature[d * d - 1]


def solve_matern_gradient(
    parameters: Array, noise: Array, residual: Array, vector: Array,
    times: Array, starts: Array, models: Array,
    deviance: float, solved: Array, tape: Array, weight: float, seed: Array,
    d_parameters: Array, d_noise: Array, d_residual: Array, d_vector: Array, forecasts: Array,
    state: State,
) -> None:  # fmt: skip
    """The gradient of weight (log |S| + rᵀS⁻¹r) + seedᵀS⁻¹b.

    By a predicted mean of x, that of xᵀS⁻¹y is minus y's score, and by P it is minus the product of
    the two scores. A longer step moves both along the differential equation.
    """
    d = len(state)
    gain = local(state, 1)
    curved = local(state, 1)
    curvature = local(state, 2)
    r_mean = local(state, 1)
    b_mean = local(state, 1)
    seed_mean = local(state, 1)
    r_score = local(state, 1)
    b_score = local(state, 1)
    seed_score = local(state, 1)
    clear(d_parameters, d_parameters.size)
    for g in range(len(starts) - 1):
        rate = parameters_of(parameters, g)[RATE]
        sd = parameters_of(parameters, g)[SD]
        start = starts[g]
        for row in range(start, starts[g + 1]):
            record = at(tape, row * tape.shape[1])
            kept = at(forecasts, (row - start) * 3 * d)
            _gain(record, sd, gain, state)
            _forecast(record, r_mean, at(residual, row)[0], sd, gain, kept, state)
            _forecast(record, b_mean, at(vector, row)[0], sd, gain, at(kept, d), state)
            _forecast(record, seed_mean, at(seed, row)[0], sd, gain, at(kept, 2 * d), state)
        d_rate = d_sd = 0.0
        for row in range(starts[g + 1] - 1, start - 1, -1):
            record = at(tape, row * tape.shape[1])
            kept = at(forecasts, (row - start) * 3 * d)
            _gain(record, sd, gain, state)
            alpha = _smooth(record, kept, at(residual, row)[0], sd, gain, r_score, r_mean, state)
            own = _smooth(record, at(kept, d), at(vector, row)[0], sd, gain, b_score, b_mean, state)
            beta = _smooth(
                record, at(kept, 2 * d), at(seed, row)[0], sd, gain, seed_score, seed_mean, state
            )
            by_noise, by_sd, by_step = _curve(record, sd, gain, curvature, curved, state)
            at(d_residual, row)[0] = 2 * weight * alpha
            at(d_vector, row)[0] = beta
            at(d_noise, row)[0] = weight * (by_noise - alpha * alpha) - beta * own
            d_sd += weight * (by_sd - 2 * alpha * r_mean[0]) - beta * b_mean[0] - own * seed_mean[0]
            gap = at(times, row)[0] - at(times, row)[-1] if row > start else math.inf
            if gap * rate < FORGOTTEN:
                by_step -= 2 * _along_drift(r_score, r_mean, state)
                by_step -= INTENSITIES[d] * r_score[d - 1] ** 2
                crossed = _along_drift(seed_score, b_mean, state)
                crossed += _along_drift(b_score, seed_mean, state)
                crossed += INTENSITIES[d] * seed_score[d - 1] * b_score[d - 1]
                d_rate += gap * (weight * by_step - crossed)
            _times_transpose(record, r_score, 1, state)
            _times_transpose(record, b_score, 1, state)
            _times_transpose(record, seed_score, 1, state)
            for i in range(d):
                _times_transpose(record, at(curvature, i), d, state)
            for i in range(d):
                _times_transpose(record, at(curvature, i * d), 1, state)
        parameters_of(d_parameters, g)[RATE] += d_rate
        parameters_of(d_parameters, g)[SD] += d_sd


def _shapes(
    parameters: Array, noise: Array, residual: Array, vector: Array,
    times: Array, starts: Array, models: Array,
) -> list[Any]:  # fmt: skip
    n = int(starts[-1])
    require_shape(parameters, (1 if len(parameters) == 1 else len(starts) - 1, 1, 3))
    for values in (noise, residual, vector, times):
        require_shape(values, (n,))
    (d,) = models
    return [(), (n,), (n, d + d * d + 1)]


def _gradient_shapes(parameters: Array, noise: Array, *rest: Any) -> list[Any]:
    starts, (d,) = rest[3:5]
    return [parameters.shape, *[noise.shape] * 3, (3 * d * np.diff(starts).max(),)]


_INPUTS = "f3 f1 f1 f1 f1 i1 i1"
SOLVE_MATERN = {
    order: Primitive(
        Routine(solve_matern, _INPUTS, "f0 f1 f2", _shapes, order),
        Routine(
            solve_matern_gradient,
            f"{_INPUTS} f0 f1 f2 f0 f1",
            "f3 f1 f1 f1 f1",
            _gradient_shapes,
            order,
        ),
        results=2,
        gradients=4,
        twin="pgp.covariance.state_space.jax_twin:solve_matern",
    )
    for order in (1, 2, 3)
}
"""By the term's model. A chain's first transition is zero, which clears what the last one left."""
