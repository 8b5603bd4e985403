"""The Fourier coefficients of the periodic kernel, which are scaled Bessel functions."""

import math
from typing import Any

import numpy as np
import pytensor.tensor as pt
from scipy import special

from pgp.backend.ops import Primitive
from pgp.backend.pointers import at
from pgp.backend.routine import Routine, require_shape
from pgp.core.arrays import Array, Value, is_tensor, shape_of

_ASYMPTOTIC = 1e6


def log_scaled_bessel(argument: Value, count: int) -> Value:
    """log(exp(−a) I_j(a)) for j below `count`, along a new last axis."""
    if is_tensor(argument):
        logs = _LOG_BESSEL(pt.atleast_1d(argument).ravel(), count)[0]
        return logs.reshape((*shape_of(argument), count)) if argument.ndim else logs
    a = np.asarray(argument, dtype=float)[..., None]
    order = np.arange(count)
    with np.errstate(divide="ignore"):
        far = -0.5 * np.log(2 * np.pi * a) - (order**2 - 0.25) / (2 * a)
        return np.where(a > _ASYMPTOTIC, far, np.log(special.ive(order, a)))


def log_bessel(arguments: Array, count: int, all_logs: Array, all_slopes: Array) -> None:
    """The logs and their slopes, flattened. The ratios I_j / I_(j−1) cannot underflow."""
    for row in range(len(arguments) if count else 0):
        a = 1e-300 if arguments[row] < 1e-300 else arguments[row]
        logs = at(all_logs, row * count)
        slopes = at(all_slopes, row * count)
        if not a <= _ASYMPTOTIC:
            for j in range(count):
                logs[j] = -0.5 * math.log(2 * math.pi * a) - (j * j - 0.25) / (2 * a)
                slopes[j] = -0.5 / a + (j * j - 0.25) / (2 * a * a)
            continue
        ratio = tail = 0.0
        for j in range(count + 20 + int(9 * math.sqrt(a)), 0, -1):
            ratio = a / (2 * j + a * ratio)
            tail = ratio * (1 + tail)
            if j <= count:
                slopes[j - 1] = ratio + (j - 1) / a - 1
            if j < count:
                logs[j] = math.log(ratio)
        logs[0] = -math.log1p(2 * tail)  # the coefficients sum to one
        for j in range(1, count):
            logs[j] += logs[j - 1]


def log_bessel_gradient(
    arguments: Array, count: int, logs: Array, slopes: Array, seed: Array, gradient: Array
) -> None:
    """The pullback of `log_bessel`."""
    for row in range(len(arguments)):
        gradient[row] = 0.0
        for j in range(row * count, (row + 1) * count):
            gradient[row] += seed[j] * slopes[j]


def log_bessel_in_jax(arguments: Any, count: int) -> tuple[Any]:
    """The twin of `log_bessel`. Its recurrence has a fixed length, so it is asymptotic sooner."""
    import jax
    import jax.numpy as jnp

    orders = np.arange(count)
    near = jnp.minimum(arguments, 1e5)

    def step(carry: Any, j: Any) -> Any:
        ratio = near / (2 * j + near * carry[0])
        return (ratio, ratio * (1 + carry[1])), ratio

    start = (jnp.zeros_like(near), jnp.zeros_like(near))
    (_, tail), ratios = jax.lax.scan(step, start, jnp.arange(1.0, count + 2900), reverse=True)
    steps = jnp.concatenate([-jnp.log1p(2 * tail)[None], jnp.log(ratios[: count - 1])])
    a = jnp.maximum(arguments, 1e5)[:, None]
    far = -0.5 * jnp.log(2 * np.pi * a) - (orders**2 - 0.25) / (2 * a) * (1 + 0.5 / a)
    return (jnp.where(arguments[:, None] > 1e5, far, steps.cumsum(axis=0).T).ravel(),)


def _shapes(arguments: Array, count: int) -> list[tuple[int]]:
    return [(len(arguments) * count,)] * 2


def _gradient_shapes(arguments: Array, count: int, *flattened: Array) -> list[tuple[int, ...]]:
    for values in flattened:
        require_shape(values, (len(arguments) * count,))
    return [arguments.shape]


_FORWARD = Routine(log_bessel, "f1 i0", "f1 f1", _shapes)
_BACKWARD = Routine(log_bessel_gradient, "f1 i0 f1 f1 f1", "f1", _gradient_shapes)
_LOG_BESSEL = Primitive(
    _FORWARD, _BACKWARD, results=1, gradients=1, twin="pgp.backend.bessel:log_bessel_in_jax"
)
