"""A Gaussian stand-in for a likelihood: one pseudo-observation of each row's predictor.

It is fitted by expectation propagation. Sampling corrects for it, so a poor one costs only speed.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pgp.core.arrays import Array, Value, ndim, spread
from pgp.core.tree import Node
from pgp.covariance.base import Covariance, Factor
from pgp.inputs import Pairs
from pgp.likelihoods.base import Likelihood
from pgp.likelihoods.quadrature import Gaussians, tilt
from pgp.terms import total_covariance

_LEAST_PRECISION = 1e-5  # as a share of the cavity's; an outlier's would be negative
_RESOLVED = 1e-10  # the least share of the noise that survives subtracting it
_CONVERGED = 0.05  # standard deviations


class StandIn(Node):
    """Pseudo-observations and their variances, apart from how they follow the likelihood."""

    pseudo: Value
    noise: Value
    """One variance a row, or one for all if the covariance needs that."""
    predictor: Value
    """The predictors at which the likelihood's information is taken."""
    powers: Value
    """The variances go as these powers of the likelihood's `scales`."""

    @classmethod
    def of(cls, given: "GivenParameters", sites: Gaussians, cavities: Gaussians) -> "StandIn":
        """The stand-in that has these `sites` at the given parameters."""
        noise = sites.variance[0] if given.covariance.needs_equal_noise else sites.variance
        unit = cls(
            pseudo=0.0,
            noise=np.ones_like(noise),
            predictor=cavities.times(sites).mean.clip(-50, 50),
            powers=given.powers(sites, cavities),
        )
        origin, variance = unit.at(given.likelihood, given.y)
        return unit.replace(pseudo=sites.mean - origin, noise=np.asarray(noise / variance))

    def at(self, likelihood: Likelihood, y: Array) -> tuple[Value, Value]:
        """The pseudo-observations and variances for the likelihood's parameters."""
        variance = likelihood.pseudo_variance(self.predictor)
        if ndim(variance) > ndim(self.noise):
            variance = variance.mean()
        for k, scale in enumerate(likelihood.scales()):
            variance = variance * scale ** self.powers[k]
        return self.pseudo + likelihood.pseudo_origin(y), self.noise * variance


@dataclass(frozen=True)
class GivenParameters:
    """The model of the predictor and of y, with numbers for every parameter."""

    covariance: Covariance
    shift: Value
    """The predictor's prior mean: the components' means and the offset."""
    likelihood: Likelihood
    """With each parameter as one value, or one a row."""
    y: Array

    def sites(self, stand_in: StandIn) -> Gaussians:
        """The stand-in at these parameters."""
        pseudo, noise = stand_in.at(self.likelihood, self.y)
        return Gaussians(pseudo, spread(noise, len(self.y)))

    def prior(self) -> Gaussians:
        """Each predictor's prior."""
        pairs = Pairs.diagonal(self.covariance.rows)
        variance = spread(total_covariance(self.covariance.terms, pairs), len(self.y))
        return Gaussians(spread(self.shift, len(self.y)), variance)

    def factor(self, sites: Gaussians) -> Factor:
        """K + the sites' variances."""
        equal = self.covariance.needs_equal_noise
        return self.covariance.factor(sites.variance[0] if equal else sites.variance)

    def cavities(self, sites: Gaussians, factor: Factor | None = None) -> Gaussians:
        """Each predictor's distribution given the other rows' sites."""
        factor = factor or self.factor(sites)
        if not np.isfinite(factor.logdet):
            raise np.linalg.LinAlgError("The covariance is not positive definite at these values.")
        variance = 1 / factor.inverse_diagonal()
        mean = sites.mean - variance * factor.solve((sites.mean - self.shift)[:, None])[:, 0]
        variance = np.maximum(variance - sites.variance, _RESOLVED * sites.variance)
        if (alone := np.isnan(variance)).any():  # the others say next to nothing about these
            prior = self.prior()
            mean = np.where(alone, prior.mean, mean)
            variance = np.where(alone, prior.variance, variance)
        return Gaussians(mean, variance)

    def first_sites(self) -> Gaussians:
        """Sites that would be right if the rows were independent."""
        prior = self.prior()
        prior = Gaussians(prior.mean, np.where(prior.variance > 0, prior.variance, 1.0))
        return self._matched(prior, prior, prior)[0]

    def refined(self, sites: Gaussians, sweeps: int) -> tuple[Gaussians, Gaussians]:
        """The sites after damped parallel updates, and their cavities."""
        step = 0.8
        previous = np.inf
        cavities = self.cavities(sites)
        for _ in range(sweeps):
            target, change = self._matched(cavities, cavities.times(sites), sites)
            if change < _CONVERGED:
                break
            step = step / 2 if change > previous else min(0.8, 1.5 * step)
            previous = change
            precision = (1 - step) / sites.variance + step / target.variance
            mean = sites.mean + step / target.variance / precision * (target.mean - sites.mean)
            sites = Gaussians(mean, 1 / precision)
            cavities = self.cavities(sites)
        return sites, cavities

    def powers(self, sites: Gaussians, cavities: Gaussians) -> Array:
        """How the sites' total precision falls with each of the likelihood's `scales`."""

        def precision(index: int, log_factor: float) -> float:
            changed = replace(self, likelihood=self.likelihood.rescaled(index, np.exp(log_factor)))
            return (1 / changed._matched(cavities, cavities.times(sites), sites)[0].variance).sum()

        count = len(self.likelihood.scales())
        ratios = [precision(k, -0.1) / precision(k, 0.1) for k in range(count)]
        return np.clip(np.log(ratios) / 0.2, -2, 2)

    def _matched(
        self, cavities: Gaussians, guess: Gaussians, otherwise: Gaussians
    ) -> tuple[Gaussians, float]:
        """Sites that give the likelihood's moments, and how far those are from `guess`."""
        tilted = tilt(partial(self.likelihood.log_density, self.y), cavities, guess).moments()
        with np.errstate(all="ignore"):
            precision = 1 / tilted.variance - 1 / cavities.variance
            known = np.isfinite(precision) & (cavities.variance > _RESOLVED * otherwise.variance)
            precision = np.maximum(precision, _LEAST_PRECISION / cavities.variance)
            precision = np.where(known, precision, 1 / otherwise.variance)
            if self.covariance.needs_equal_noise:
                precision = np.full(len(precision), precision.mean())
            mean = tilted.mean + (tilted.mean - cavities.mean) / cavities.variance / precision
            sites = Gaussians(np.where(known, mean, otherwise.mean), 1 / precision)
            # Errors add up over rows that share a value, so each is weighed by its site alone.
            change = (sites.mean - guess.mean) / sites.variance
            change -= (otherwise.mean - guess.mean) / otherwise.variance
            ratio = otherwise.variance / sites.variance
            typical = np.maximum(precision, np.median(precision))
            distance = change**2 / typical + ((ratio - 1) / otherwise.variance / typical) ** 2
        return sites, float(np.sqrt(np.where(known, distance, 0.0).mean()))
