"""Special functions and links, on arrays or tensors, that stay accurate far in the tails."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt
from scipy import special

from pgp.core.arrays import LOG_2PI, Value, is_tensor

_FAR_TAIL = -30.0  # erfc underflows soon after, and the series is exact to rounding from here on


def log_gamma(x: Value) -> Value:
    """log Γ(x)."""
    return pt.gammaln(x) if is_tensor(x) else special.gammaln(x)


def softplus(x: Value) -> Value:
    """log(1 + eˣ)."""
    return pt.softplus(x) if is_tensor(x) else np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def log_logistic_cdf(x: Value) -> Value:
    """log 1 / (1 + e⁻ˣ)."""
    return -softplus(-x)


def log_normal_cdf(x: Value) -> Value:
    """log Φ(x)."""
    if not is_tensor(x):
        return special.log_ndtr(x)
    # Each branch sees only arguments at which it is finite, or its gradient would be NaN.
    lower = pt.where(x < 0, x, -x)
    is_far = lower < _FAR_TAIL
    tail = pt.erfc(pt.where(is_far, _FAR_TAIL, lower) / -np.sqrt(2)) / 2
    square = pt.where(is_far, lower, _FAR_TAIL) ** 2
    series = 1 - (1 - 3 * (1 - 5 * (1 - 7 / square) / square) / square) / square
    far = pt.log(series) - (square + pt.log(square) + LOG_2PI) / 2
    return pt.where(x < 0, pt.where(is_far, far, pt.log(tail)), pt.log1p(-tail))


@dataclass(frozen=True)
class Link:
    """A map from the predictor to a probability p, with p(−x) = 1 − p(x)."""

    log_probability: Callable[[Value], Value]

    def probability(self, x: Value) -> Value:
        """p(x)."""
        return (pt if is_tensor(x) else np).exp(self.log_probability(x))


LINKS = {"logit": Link(log_logistic_cdf), "probit": Link(log_normal_cdf)}
