"""Kernels that depend only on the scaled distance r between two points."""

import math
import operator
from functools import reduce
from typing import Any

import numpy as np
from scipy import special

from pgp.core.arrays import LOG_2PI, Array, Value, is_tensor, namespace
from pgp.errors import InputError
from pgp.inputs import Key, Pairs, Rows
from pgp.inputs.rows import as_keys
from pgp.kernels.base import Jet, Kernel, RadialForm, at_pairs
from pgp.parameters.values import (
    NON_NEGATIVE,
    POSITIVE,
    PerGroup,
    length,
    number,
    parameter,
    per_column,
)

_FAR = 1e3  # exp(−r) is 0 by then, and capping r keeps inf × 0 out


class RadialKernel(Kernel):
    """sd² times a profile of r, where r² = Σ (Δ_j / ls_j)²."""

    ls: Value
    timed: tuple[int, ...]
    order: int | None = None
    shown: tuple[str, ...] = ("ls", "sd")

    def __init__(self, ls: Any, sd: Any = 1.0, *, on: Any = None) -> None:
        ls, timed = length(ls, "ls")
        super().__init__(ls=ls, sd=parameter(sd, "sd", NON_NEGATIVE), on=as_keys(on), timed=timed)

    def lengthscales(self, rows: Rows) -> list[Value]:
        """The lengthscale of each column."""
        return per_column(self.ls, "ls", rows, self.on, self.timed)

    def covariance(self, pairs: Pairs) -> Value:
        return at_pairs(self.sd, pairs) ** 2 * self.profile(self._distance(pairs))

    def jet(self, pairs: Pairs, wrt: Key) -> Jet:
        keys = pairs.left.keys(self.on)
        if wrt not in keys or isinstance(self, Matern12):
            return super().jet(pairs, wrt)
        ls = at_pairs(self.lengthscales(pairs.left)[keys.index(wrt)], pairs)
        r, lag = self._distance(pairs), pairs.lags((wrt,))[0] / ls
        variance, (decay, bend) = at_pairs(self.sd, pairs) ** 2, self.derivatives(r)
        left = -variance * decay * lag / ls
        return Jet(
            variance * self.profile(r), left, -left, variance * (decay - bend * lag**2) / ls**2
        )

    def radial_form(self, rows: Rows) -> RadialForm | None:
        lengthscales = self.lengthscales(rows)
        by_group = any(isinstance(value, PerGroup) for value in (*lengthscales, self.sd))
        if self.order is None or by_group or not rows.pointwise:
            return None
        return RadialForm(self.order, rows.columns(self.on), lengthscales, self.sd)

    def profile(self, r: Value) -> Value:
        """The correlation at distance `r`."""
        raise NotImplementedError

    def derivatives(self, r: Array) -> tuple[Array, Array]:
        """The profile with −(1/r) d/dr applied once and twice."""
        raise NotImplementedError

    def log_spectrum(self, squared_frequency: Value, dimensions: int) -> Value:
        """The log spectral density of the profile, for angular frequency and ls = 1."""
        raise NotImplementedError

    def precision_draws(self, random: np.random.RandomState, size: int) -> Array:
        """Draws of τ, where the profile is a mixture of exp(−τ r² / 2)."""
        raise NotImplementedError

    def _distance(self, pairs: Pairs) -> Value:
        scales = [at_pairs(ls, pairs) for ls in self.lengthscales(pairs.left)]
        lags = pairs.lags(self.on)
        if len(lags) == 1:
            return abs(lags[0]) / abs(scales[0])
        squares = (lag**2 / ls**2 for lag, ls in zip(lags, scales, strict=True))
        total = reduce(operator.add, squares)
        if not is_tensor(total):
            return np.sqrt(total)
        xp = namespace(total)  # the root has no gradient at 0, where the kernel's is 0
        return xp.where(total <= 0, 0.0, xp.sqrt(xp.where(total <= 0, 1.0, total)))


class ExpQuad(RadialKernel):
    """The squared exponential sd² exp(−r² / 2): infinitely smooth functions.

    Parameters
    ----------
    ls : float, tensor, duration, PerGroup or one per column
        The lengthscale: r² = Σ (Δ_j / ls_j)².
    sd : float, tensor or PerGroup
        The standard deviation of the functions.
    on : str, int or list, optional
        The input columns.
    """

    order = 0

    def profile(self, r: Value) -> Value:
        return namespace(r).exp(-0.5 * r**2)

    def derivatives(self, r: Array) -> tuple[Array, Array]:
        return self.profile(r), self.profile(r)

    def log_spectrum(self, squared_frequency: Value, dimensions: int) -> Value:
        return 0.5 * (dimensions * LOG_2PI - squared_frequency)

    def precision_draws(self, random: np.random.RandomState, size: int) -> Array:
        return np.ones(size)

    def factors(self, rows: Rows) -> tuple[Kernel, ...]:
        columns = zip(rows.keys(self.on), self.lengthscales(rows), strict=True)
        return tuple(
            self.replace(ls=ls, sd=1.0 if k else self.sd, on=(key,), timed=())
            for k, (key, ls) in enumerate(columns)
        )


class Matern(RadialKernel):
    """A Matérn kernel of smoothness ν = order − ½."""

    order: int

    @property
    def root(self) -> float:
        """√(2ν), the decay rate per lengthscale."""
        return math.sqrt(2 * self.order - 1)

    def profile(self, r: Value) -> Value:
        xp = namespace(r)
        s = self.root * xp.minimum(r, _FAR)
        polynomial = 1.0 if self.order == 1 else 1 + s if self.order == 2 else 1 + s + s**2 / 3
        return polynomial * xp.exp(-s)

    def log_spectrum(self, squared_frequency: Value, dimensions: int) -> Value:
        nu, half = self.order - 0.5, dimensions / 2
        constant = half * math.log(4 * math.pi) + nu * math.log(2 * nu)
        constant += math.lgamma(nu + half) - math.lgamma(nu)
        return constant - (nu + half) * namespace(squared_frequency).log(2 * nu + squared_frequency)

    def precision_draws(self, random: np.random.RandomState, size: int) -> Array:
        return 1 / random.gamma(self.order - 0.5, 1 / (self.order - 0.5), size)

    def state_space(self, rows: Rows) -> tuple[int, Key, Value] | None:
        keys = rows.keys(self.on)
        if len(keys) > 1:
            return None
        (ls,) = self.lengthscales(rows)
        return self.order, keys[0], self.root / abs(at_pairs(ls, Pairs.diagonal(rows)))


class Matern12(Matern):
    """sd² exp(−r): continuous but rough functions. The parameters are those of `ExpQuad`."""

    order = 1


class Matern32(Matern):
    """sd² (1 + √3 r) exp(−√3 r): one derivative. The parameters are those of `ExpQuad`."""

    order = 2

    def derivatives(self, r: Array) -> tuple[Array, Array]:
        decay = 3 * np.exp(-self.root * r)
        return decay, self.root * decay / np.where(r > 0, r, np.inf)


class Matern52(Matern):
    """sd² (1 + √5 r + 5r²/3) exp(−√5 r): two derivatives. The parameters are those of `ExpQuad`."""

    order = 3

    def derivatives(self, r: Array) -> tuple[Array, Array]:
        decay = 5 / 3 * np.exp(-self.root * r)
        return (1 + self.root * r) * decay, 5 * decay


class RatQuad(RadialKernel):
    """The rational quadratic sd² (1 + r² / 2α)^(−α): a mixture of lengthscales.

    Parameters
    ----------
    ls, sd, on
        As for `ExpQuad`.
    alpha : float or tensor
        Small values mix a wide range of lengthscales, and large ones approach `ExpQuad`.
    """

    alpha: Value
    shown = ("ls", "alpha", "sd")

    def __init__(self, ls: Any, alpha: Any, sd: Any = 1.0, *, on: Any = None) -> None:
        super().__init__(ls, sd, on=on)
        self.__dict__["alpha"] = number(alpha, "alpha", POSITIVE)

    def profile(self, r: Value) -> Value:
        xp = namespace(r, self.alpha)
        return xp.exp(-self.alpha * xp.log1p(r**2 / (2 * self.alpha)))

    def derivatives(self, r: Array) -> tuple[Array, Array]:
        base = 1 + r**2 / (2 * self.alpha)
        return self.profile(r) / base, (1 + 1 / self.alpha) * self.profile(r) / base**2

    def log_spectrum(self, squared_frequency: Value, dimensions: int) -> Value:
        # The closed form is a Bessel function with no derivative in its order, so the mixture
        # over τ ~ Gamma(α, α) is summed by the trapezoid rule, on a grid that follows its width.
        xp = namespace(squared_frequency, self.alpha)
        logsumexp = special.logsumexp if xp is np else xp.logsumexp
        steps = np.linspace(-4.0, 2.5, 131)
        log_tau = np.sinh(steps) / (self.alpha + 0.1) ** 0.5
        log_weight = np.log(np.cosh(steps)) + self.alpha * (log_tau - xp.exp(log_tau))
        decay = squared_frequency[..., None] * xp.exp(-log_tau)
        log_terms = log_weight + 0.5 * (dimensions * (LOG_2PI - log_tau) - decay)
        return logsumexp(log_terms, axis=-1) - logsumexp(log_weight)

    def precision_draws(self, random: np.random.RandomState, size: int) -> Array:
        if is_tensor(self.alpha):
            raise InputError("RandomFourier needs RatQuad's alpha to be fixed. Use bases.Hilbert.")
        return random.gamma(self.alpha, 1 / self.alpha, size)
