"""The Fourier coefficients of the periodic kernel, which are scaled Bessel functions."""

import math
from typing import Any

import numpy as np
import pytensor.tensor as pt
from scipy import special

from pgp.compiled.ops import Primitive
from pgp.compiled.pointers import at
from pgp.compiled.routine import Routine
from pgp.core.arrays import Array, Value, is_tensor, shape_of

_ASYMPTOTIC = 1e6


def log_scaled_bessel(argument: Value, count: int) -> Value:
    """log(exp(−a) I_j(a)) for j below `count`, along a new last axis."""
    if is_tensor(argument):
        logs: Any = _LOG_BESSEL(pt.atleast_1d(argument).ravel(), count)
        return logs[0].reshape((*shape_of(argument), count)) if argument.ndim else logs[0]
    a, order = np.asarray(argument, dtype=float)[..., None], np.arange(count)
    with np.errstate(divide="ignore"):
        far = -0.5 * np.log(2 * np.pi * a) - (order**2 - 0.25) / (2 * a)
        return np.where(a > _ASYMPTOTIC, far, np.log(special.ive(order, a)))


def log_bessel(arguments: Array, count: int) -> tuple[Array, Array]:
    """The logs and their slopes, flattened. The ratios I_j / I_(j−1) cannot underflow."""
    all_logs, all_slopes = np.empty(len(arguments) * count), np.empty(len(arguments) * count)
    for row in range(len(arguments)):
        a, logs, slopes = (
            max(arguments[row], 1e-300),
            at(all_logs, row * count),
            at(all_slopes, row * count),
        )
        if not a <= _ASYMPTOTIC:
            for j in range(count):
                logs[j] = -0.5 * math.log(2 * math.pi * a) - (j * j - 0.25) / (2 * a)
                slopes[j] = -0.5 / a + (j * j - 0.25) / (2 * a * a)
            continue
        ratio, tail = 0.0, 0.0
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
    return all_logs, all_slopes


def log_bessel_gradient(
    arguments: Array, count: int, logs: Array, slopes: Array, seed: Array
) -> tuple[Array]:
    """The pullback of `log_bessel`."""
    gradient = np.empty(len(arguments))
    for row in range(len(arguments)):
        gradient[row] = 0.0
        for j in range(row * count, (row + 1) * count):
            gradient[row] += seed[j] * slopes[j]
    return (gradient,)


_LOG_BESSEL = Primitive(
    Routine(log_bessel, "f1 i0", "f1 f1"),
    Routine(log_bessel_gradient, "f1 i0 f1 f1 f1", "f1"),
    twin="log_bessel",
)
