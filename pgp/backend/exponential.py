"""exp and log to an ulp or two, in forms that vectorise, unlike the C library's."""

import math

import numpy as np

from pgp.backend.routine import inlined

ROUNDER = 1.5 * 2.0**52
"""Adding it leaves the nearest integer in the low bits."""
LOG2_E = 1.4426950408889634
LN2_HIGH = 0.6931471803691238
LN2_LOW = 1.9082149292705877e-10
TAYLOR = tuple(1 / math.factorial(k) for k in range(13, -1, -1))
NEGLIGIBLE = 230.0
"""exp(−230) is 1e-100; smaller numbers would end as slow subnormals."""
_ATANH = tuple(2 / k for k in range(21, 1, -2))
_ROOT_HALF = int(np.float64(math.sqrt(0.5)).view(np.int64))
_TINY = 2.0**-1022


@inlined
def _power_of_two(exponent: np.int64) -> float:
    return np.int64((exponent + 1023) << 52).view(np.float64)


@inlined
def _split_exp(x: float) -> tuple[float, np.int64]:
    """exp(x) as a number near 1 and an exponent of 2."""
    shifted = ROUNDER + x * LOG2_E
    whole = shifted - ROUNDER
    rest = (x - whole * LN2_HIGH) - whole * LN2_LOW
    total = 0.0
    for coefficient in TAYLOR:
        total = total * rest + coefficient
    return total, np.float64(shifted).view(np.int64) - np.float64(ROUNDER).view(np.int64)


@inlined
def exp(x: float) -> float:
    """exp(x)."""
    vanishes = x < -746.0
    x = 0.0 if vanishes else x  # a product that underflows is slow
    total, exponent = _split_exp(710.0 if x > 710.0 else x)
    half = exponent >> 1  # two factors reach the subnormal numbers and infinity
    return 0.0 if vanishes else total * _power_of_two(half) * _power_of_two(exponent - half)


@inlined
def decay(s: float) -> float:
    """exp(−s) for s ≥ 0, and exactly 0 past `NEGLIGIBLE`."""
    total, exponent = _split_exp(-s)
    return 0.0 if s >= NEGLIGIBLE else total * _power_of_two(exponent)


@inlined
def log(x: float) -> float:
    """log(x), from x = 2ᵏ (1 + f) with 1 + f between √½ and √2."""
    is_subnormal = x < _TINY
    bits = np.float64(x * (2.0**54 if is_subnormal else 1.0)).view(np.int64)
    exponent = (bits - _ROOT_HALF) >> 52
    f = np.int64(bits - (exponent << 52)).view(np.float64) - 1
    k = np.int64(np.float64(ROUNDER).view(np.int64) + exponent).view(np.float64) - ROUNDER
    k -= 54.0 if is_subnormal else 0.0
    s = f / (2 + f)  # log(1 + f) is 2 atanh(s), and 2s is f − sf
    series = 0.0
    for coefficient in _ATANH:
        series = (series + coefficient) * (s * s)
    result: float = k * LN2_HIGH + (f + (s * (series - f) + k * LN2_LOW))
    result = result if x < math.inf else x
    result = -math.inf if x == 0 else result
    return math.nan if x < 0 else result


@inlined
def log1p(x: float) -> float:
    """log(1 + x), corrected for what the sum rounds away."""
    total = 1 + x
    lost = (x - (total - 1)) / total
    return log(total) + (lost if lost == lost else 0.0)
