"""The Kalman filter again in JAX, which differentiates it and can run it on a GPU."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import linalg, special

from pgp.core.arrays import Array
from pgp.covariance.roots import FLOOR
from pgp.covariance.state_space import dynamics
from pgp.covariance.state_space.dynamics import BROWNIAN, FORGOTTEN, OSCILLATOR, SLOPE, VALUE
from pgp.covariance.state_space.kalman import NEEDS_NUGGET, NUGGET
from pgp.covariance.state_space.recursions import COLOUR, DEVIANCE, SOLVE
from pgp.kernels.oscillator import free_motion


def _matern_step(order: int, step: Any, first: Any) -> tuple[Any, Any]:
    # The incomplete gamma function's gradient is NaN at 0, where a slope follows its value.
    x = jnp.where(first, 2 * FORGOTTEN, jnp.clip(step, 1e-100, 2 * FORGOTTEN))
    transition = sum(jnp.eye(order, k=k) * x**k / math.factorial(k) for k in range(order))
    power = np.arange(order)[::-1]
    k = (power[:, None] + power).astype(float)
    moments = special.gammainc(k + 1, 2 * x) * special.gamma(k + 1) / 2 ** (k + 1)
    halves = np.where(power == 2, 0.5, 1.0)
    intensity = dynamics.INTENSITIES[order] * np.outer(halves, halves)
    return transition * jnp.where(first, 0.0, jnp.exp(-x)), intensity * moments


def _oscillator_step(x: Any, damping: Any, first: Any) -> tuple[Any, Any]:
    cosine, sine = free_motion(x, damping, jnp)
    a = jnp.array([[cosine + damping * sine, sine], [-sine, cosine - damping * sine]])
    lost = jnp.array([[-a[0, 0], sine], [sine, a[1, 1]]])
    q = 2 * damping * sine * lost - jnp.expm1(-2 * damping * x) * jnp.eye(2)
    short = (1 + damping) * x < dynamics.SHORT_SWING
    series = dynamics.short_swing_variance(short * x, damping)
    q = q.at[0, 0].set(jnp.where(short, series, q[0, 0]))
    return jnp.where(first, 0.0, a), jnp.where(first, jnp.eye(2), q)


def _step(model: int, parameters: Any, time: Any, gap: Any, first: Any) -> tuple[Any, Any]:
    """One term's transition and process noise."""
    rate, _, damping = parameters
    if model == BROWNIAN:
        return jnp.full((1, 1), 1.0 - first), jnp.full((1, 1), jnp.where(first, time - rate, gap))
    if model == OSCILLATOR:
        return _oscillator_step(gap * rate, damping, first)
    return _matern_step(model, gap * rate, first)


def _readouts(parameters: Any, models: Array, reads: Array, ends: Any) -> tuple[Any, Any]:
    """The (chains, kinds, state) readouts, and the sizes of their prior variances."""
    readouts = []
    levels = FLOOR
    for t, model in enumerate(models):
        rate, sd, _ = parameters[:, t].T[..., None, None]
        position, velocity = np.eye(2, dynamics.WIDTHS[model])
        slope = velocity if model == OSCILLATOR else velocity - position
        reading = reads[:, t, None]
        readouts.append(sd * ((reading == VALUE) * position + rate * (reading == SLOPE) * slope))
        unit = ends[:, None] - rate[:, 0] if model == BROWNIAN else 1.0
        levels = levels + unit * (readouts[-1] ** 2).sum(axis=2)
    return jnp.concatenate(readouts, axis=2), levels


def kalman_filter(
    parameters: Any, noise: Any, values: Any, times: Any, starts: Array, models: Array,
    kinds: Array, reads: Array, mode: int, with_variances: int,
) -> tuple[Any, Any, Any]:  # fmt: skip
    """L⁻¹B, LB or S⁻¹B; log |S| or the deviance; and the nuggets."""
    count = len(starts) - 1
    chain = np.repeat(np.arange(count), np.diff(starts))
    first = np.diff(chain, prepend=-1) > 0
    parameters = jnp.broadcast_to(parameters, (count, len(models), 3))
    readouts, levels = _readouts(parameters, models, reads, times[starts[1:] - 1])

    def matrices(own: Any, time: Any, gap: Any, is_first: Any) -> Any:
        steps = [_step(int(model), own[t], time, gap, is_first) for t, model in enumerate(models)]
        return tuple(linalg.block_diag(*blocks) for blocks in zip(*steps, strict=True))

    gaps = jnp.where(first, 1.0, jnp.diff(times, prepend=times[0]))
    steps = jax.vmap(matrices)(parameters[chain], times, gaps, first)

    def advance(carry: Any, row: Any) -> Any:
        a, q, h, variance, value, is_first = row
        # A chain that failed must not spoil the next, whose nugget is its own affair.
        mean = a @ jnp.where(is_first, 0.0, carry[0])
        covariance = a @ jnp.where(is_first, 0.0, carry[1]) @ a.T + q
        u = covariance @ h
        s = h @ u + variance
        innovation = value * jnp.sqrt(s) if mode == COLOUR else value - h @ mean
        out = h @ mean + innovation if mode == COLOUR else innovation / jnp.sqrt(s)
        return (mean + jnp.outer(u, innovation) / s, covariance - jnp.outer(u, u) / s), (out, s)

    def run(values: Any, nuggets: Any) -> Any:
        d = readouts.shape[2]
        start = jnp.zeros((d, values.shape[1])), jnp.zeros((d, d))
        rows = *steps, readouts[chain, kinds], noise + nuggets[chain, kinds], values, first
        return jax.lax.scan(advance, start, rows)[1]

    nuggets = jnp.zeros(levels.shape)
    if mode == COLOUR:
        plain = jax.lax.stop_gradient(run(values[:, :0], nuggets)[1])
        small = ~(plain > NEEDS_NUGGET * levels[chain, kinds])
        nuggets = NUGGET * levels * (jnp.zeros(count).at[chain].add(small) > 0)[:, None]
    if mode == SOLVE:
        white, transpose, variances = jax.vjp(lambda b: run(b, nuggets), values, has_aux=True)
        (out,) = transpose(white)
    else:
        out, variances = run(values, nuggets)
    logdet = jnp.log(variances).sum()
    if mode == DEVIANCE:
        return out[:0], logdet + (out**2).sum(), nuggets[:, :0]
    if mode == COLOUR:
        return out, logdet, jnp.where(jnp.isfinite(logdet), nuggets, jnp.nan)
    return out, logdet, nuggets[:, :0]


def solve_matern(
    parameters: Any,
    noise: Any,
    residual: Any,
    vector: Any,
    times: Any,
    starts: Array,
    models: Array,
) -> tuple[Any, Any]:
    """log |S| + rᵀS⁻¹r, and S⁻¹b."""
    both = jnp.stack([residual, vector], axis=1)
    layout = times, starts, models, np.zeros(1, dtype=int), np.array([[VALUE]])
    solved, logdet, _ = kalman_filter(parameters, noise, both, *layout, SOLVE, 0)
    return logdet + residual @ solved[:, 0], solved[:, 1]
