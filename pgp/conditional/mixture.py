"""Summaries of an equal mixture of Gaussians, one for each posterior draw."""

import numpy as np
import pandas as pd
from scipy import special

from pgp.core.arrays import Array
from pgp.errors import InputError


def mixture_summary(means: Array, variances: Array, prob: float) -> pd.DataFrame:
    """The mean, sd and equal-tailed interval at each point, from (draws, points) moments."""
    if not 0 < prob < 1:
        raise InputError(f"prob={prob!r} must lie between 0 and 1, such as 0.89.")
    mean, sd = means.mean(axis=0), np.sqrt(variances.mean(axis=0) + means.var(axis=0))
    lower, upper = (
        _quantile(means, np.sqrt(variances), p, sd) for p in ((1 - prob) / 2, (1 + prob) / 2)
    )
    return pd.DataFrame({"mean": mean, "sd": sd, "lower": lower, "upper": upper})


def _quantile(means: Array, sds: Array, level: float, scale: Array) -> Array:
    """Newton's method, falling back on bisection. The draws' own quantiles bracket the answer."""
    each = means + special.ndtri(level) * sds
    low, high = each.min(axis=0), each.max(axis=0)
    guess = np.median(each, axis=0)
    active = np.flatnonzero((high > low) & sds.any(axis=0))
    guess = np.where(sds.any(axis=0), guess, np.quantile(means, level, axis=0))
    for _ in range(100):
        if not len(active):
            break
        spread = np.maximum(sds[:, active], 1e-12 * scale[active])
        z = (guess[active] - means[:, active]) / spread
        excess = special.ndtr(z).mean(axis=0) - level
        density = (np.exp(-0.5 * z**2) / spread).mean(axis=0) / np.sqrt(2 * np.pi)
        low[active] = np.where(excess < 0, guess[active], low[active])
        high[active] = np.where(excess < 0, high[active], guess[active])
        with np.errstate(all="ignore"):
            step = guess[active] - excess / density
        inside = (step >= low[active]) & (step <= high[active])
        step = np.where(inside, step, (low[active] + high[active]) / 2)
        moved = np.abs(step - guess[active]) > 1e-9 * scale[active]
        guess[active] = step
        active = active[moved]
    return guess
