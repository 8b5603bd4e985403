"""The elementwise operations of programs, as loops over contiguous numbers."""

import math
from enum import IntEnum, auto

import numpy as np

from pgp.backend.pointers import Pointer
from pgp.backend.routine import inlined, inner


class Operation(IntEnum):
    """Truth values are the numbers 0 and 1."""

    COPY = auto()
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    CHAIN = auto()  # a cotangent times a slope: 0 where the cotangent is, even if the slope is NaN
    DIVIDE = auto()
    MAXIMUM = auto()
    LESS = auto()
    LESS_EQUAL = auto()
    EQUAL = auto()
    SWITCH = auto()
    ABS = auto()
    SQRT = auto()
    EXP = auto()
    FROM_INTEGER = auto()
    POWER = auto()
    LOG = auto()
    LOG1P = auto()
    EXPM1 = auto()
    SIN = auto()
    COS = auto()
    TANH = auto()
    SIGMOID = auto()
    SOFTPLUS = auto()
    ERF = auto()
    ERFC = auto()
    GAMMALN = auto()
    DIGAMMA = auto()
    SIGN = auto()
    FLOOR = auto()


_ROUNDER = 1.5 * 2.0**52  # adding it leaves the nearest integer in the low bits
_LN2_HIGH = 0.6931471803691238
_LN2_LOW = 1.9082149292705877e-10
_TAYLOR = tuple(1 / math.factorial(k) for k in range(13, -1, -1))
_STIRLING = (1 / 12, -691 / 32760, 1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12)


@inlined
def _power_of_two(exponent: np.int64) -> float:
    return np.int64((exponent + 1023) << 52).view(np.float64)


@inlined
def _exp(x: float) -> float:
    """exp(x) to an ulp or two, in a form that vectorises, unlike the C library's."""
    vanishes = x < -746.0
    x = 0.0 if vanishes else x  # a product that underflows is slow
    x = 710.0 if x > 710.0 else x
    shifted = _ROUNDER + x * 1.4426950408889634
    whole = shifted - _ROUNDER
    rest = (x - whole * _LN2_HIGH) - whole * _LN2_LOW
    total = 0.0
    for coefficient in _TAYLOR:
        total = total * rest + coefficient
    exponent = np.float64(shifted).view(np.int64) - np.float64(_ROUNDER).view(np.int64)
    half = exponent >> 1  # two factors reach the subnormal numbers and infinity
    return 0.0 if vanishes else total * _power_of_two(half) * _power_of_two(exponent - half)


@inlined
def _digamma(x: float) -> float:
    total = 0.0
    if x <= 0:
        total = -math.pi / math.tan(math.pi * (x - np.floor(x)))
        x = 1 - x
    while x < 10:
        total -= 1 / x
        x += 1
    series = 0.0
    for coefficient in _STIRLING:
        series = (series + coefficient) / (x * x)
    return total + math.log(x) - 0.5 / x - series


@inlined
def maximum(x: float, y: float) -> float:
    """The larger number, or NaN if either is."""
    return x if (x > y) | (x != x) else y


@inlined
def _one_at_a_time(operation: int, x: float, y: float) -> float:
    if operation == Operation.POWER:
        return x**y
    if operation == Operation.LOG:
        return math.log(x)
    if operation == Operation.LOG1P:
        return math.log1p(x)
    if operation == Operation.EXPM1:
        return math.expm1(x)
    if operation == Operation.SIN:
        return math.sin(x)
    if operation == Operation.COS:
        return math.cos(x)
    if operation == Operation.TANH:
        return math.tanh(x)
    if operation == Operation.SIGMOID:
        return 1 / (1 + math.exp(-x))
    if operation == Operation.SOFTPLUS:
        return maximum(x, 0.0) + math.log1p(math.exp(-abs(x)))
    if operation == Operation.ERF:
        return math.erf(x)
    if operation == Operation.ERFC:
        return math.erfc(x)
    if operation == Operation.GAMMALN:
        return math.lgamma(x)
    if operation == Operation.DIGAMMA:
        return _digamma(x)
    if operation == Operation.SIGN:
        return np.sign(x)
    if operation == Operation.FLOOR:
        return np.floor(x)
    return float(np.float64(x).view(np.int64))


@inner
def apply(operation: int, n: int, out: Pointer, x: Pointer, y: Pointer, z: Pointer) -> None:
    """Write `n` results. Of the operands, `x` and `y` must always be readable."""
    if operation == Operation.MULTIPLY:
        for i in range(n):
            out[i] = x[i] * y[i]
    elif operation == Operation.CHAIN:
        for i in range(n):
            product = x[i] * y[i]
            out[i] = product if x[i] != 0 else 0.0
    elif operation == Operation.ADD:
        for i in range(n):
            out[i] = x[i] + y[i]
    elif operation == Operation.SUBTRACT:
        for i in range(n):
            out[i] = x[i] - y[i]
    elif operation == Operation.DIVIDE:
        for i in range(n):
            out[i] = x[i] / y[i]
    elif operation == Operation.MAXIMUM:
        for i in range(n):
            out[i] = maximum(x[i], y[i])
    elif operation == Operation.LESS:
        for i in range(n):
            out[i] = x[i] < y[i]
    elif operation == Operation.LESS_EQUAL:
        for i in range(n):
            out[i] = x[i] <= y[i]
    elif operation == Operation.EQUAL:
        for i in range(n):
            out[i] = x[i] == y[i]
    elif operation == Operation.SWITCH:
        for i in range(n):
            chosen = y[i]
            otherwise = z[i]
            out[i] = chosen if x[i] != 0 else otherwise
    elif operation == Operation.ABS:
        for i in range(n):
            out[i] = abs(x[i])
    elif operation == Operation.SQRT:
        for i in range(n):
            out[i] = math.sqrt(x[i])
    elif operation == Operation.EXP:
        for i in range(n):
            out[i] = _exp(x[i])
    else:
        for i in range(n):
            out[i] = _one_at_a_time(operation, x[i], y[i])
