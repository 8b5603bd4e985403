"""The periodic kernel."""

import math
import operator
from functools import reduce
from typing import Any

import numpy as np

from pgp.compiled.bessel import log_scaled_bessel
from pgp.core.arrays import Value, namespace
from pgp.inputs import Key, Pairs, Rows
from pgp.inputs.rows import as_keys
from pgp.kernels.base import Jet, Kernel, at_pairs
from pgp.parameters.values import NON_NEGATIVE, POSITIVE, length, parameter, per_column, per_row


class Periodic(Kernel):
    """sd² exp(−2 sin²(πΔ / period) / ls²), a product over columns.

    Parameters
    ----------
    period : float, tensor, duration, PerGroup or one per column
        The period, in the units of the inputs.
    ls : float, tensor, PerGroup or one per column
        The smoothness within a period. It has no unit, and is twice `pm.gp.cov.Periodic`'s.
    sd : float, tensor or PerGroup
        The amplitude.
    zero_mean : bool
        Drop the constant term, which is otherwise confounded with a trend. The rest is not
        rescaled, so the variance falls below sd².
    on : str, int or list, optional
        The input columns.
    """

    period: Value
    ls: Value
    zero_mean: bool
    timed: tuple[int, ...]
    shown = ("period", "ls", "sd")

    def __init__(
        self, period: Any, ls: Any, sd: Any = 1.0, *, zero_mean: bool = False, on: Any = None
    ) -> None:
        period, timed = length(period, "period")
        super().__init__(
            period=period,
            ls=parameter(ls, "ls", POSITIVE, max_ndim=1),
            sd=parameter(sd, "sd", NON_NEGATIVE),
            zero_mean=bool(zero_mean),
            on=as_keys(on),
            timed=timed,
        )

    def axes(self, rows: Rows) -> list[tuple[Key, Value, Value]]:
        """Each column with its period and lengthscale."""
        periods = per_column(self.period, "period", rows, self.on, self.timed)
        scales = per_column(self.ls, "ls", rows, self.on, ())
        return list(zip(rows.keys(self.on), periods, scales, strict=True))

    def covariance(self, pairs: Pairs) -> Value:
        correlation = self._correlation(pairs)
        if self.zero_mean:
            correlation = correlation - self._constant(pairs)
        return at_pairs(self.sd, pairs) ** 2 * correlation

    def jet(self, pairs: Pairs, wrt: Key) -> Jet:
        for key, period, ls in self.axes(pairs.left):
            if key == wrt:
                frequency, sharpness = (
                    2 * np.pi / at_pairs(period, pairs),
                    at_pairs(ls, pairs) ** -2,
                )
                angle = frequency * pairs.lags((key,))[0]
                full = at_pairs(self.sd, pairs) ** 2 * self._correlation(pairs)
                left = -full * sharpness * frequency * np.sin(angle)
                both = (
                    full
                    * sharpness
                    * frequency**2
                    * (np.cos(angle) - sharpness * np.sin(angle) ** 2)
                )
                return Jet(self.covariance(pairs), left, -left, both)
        return super().jet(pairs, wrt)

    def factors(self, rows: Rows) -> tuple[Kernel, ...]:
        if self.zero_mean:
            return (self,)
        return tuple(
            self.replace(period=period, ls=ls, sd=1.0 if k else self.sd, on=(key,), timed=())
            for k, (key, period, ls) in enumerate(self.axes(rows))
        )

    def _correlation(self, pairs: Pairs) -> Value:
        terms = []
        for key, period, ls in self.axes(pairs.left):
            angle = math.pi * pairs.lags((key,))[0] / at_pairs(period, pairs)
            terms.append(namespace(angle).sin(angle) ** 2 / at_pairs(ls, pairs) ** 2)
        total = reduce(operator.add, terms)
        return namespace(total).exp(-2 * total)

    def _constant(self, pairs: Pairs) -> Value:
        scales = (per_row(ls, pairs.left) for _, _, ls in self.axes(pairs.left))
        log = reduce(operator.add, (log_scaled_bessel(ls**-2, 1)[..., 0] for ls in scales))
        return namespace(log).exp(log[pairs.i] if log.ndim else log)
