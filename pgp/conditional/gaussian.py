"""A regression with numbers for its hyperparameters. One factorisation serves every question."""

from functools import cached_property

import numpy as np

from pgp.conditional.guards import require_mercer_on
from pgp.core.arrays import EPSILON, Array
from pgp.core.limits import chunks, require_memory
from pgp.covariance import noise_free
from pgp.covariance.base import Covariance, Factor, Names, rows_then
from pgp.covariance.dense.factor import WELL_POSED
from pgp.errors import InconsistentDataError, NotMercerError, warn
from pgp.inputs import Pairs, Rows
from pgp.parameters.binding import Bind, unchanged
from pgp.plan.planner import holds_features
from pgp.plan.regression import Regression, System
from pgp.plan.simulator import PriorSimulator
from pgp.terms import total_covariance, total_mean


class Gaussian:
    """The evidence, and the means, variances and joint draws of any sum of components."""

    def __init__(self, regression: Regression, bind: Bind = unchanged) -> None:
        self.regression = regression
        self.bind = bind
        self.rows = regression.rows
        self.components = bind(regression.components)
        self.terms = bind(regression.terms)
        self.data = bind(regression.data)
        require_mercer_on(self.terms, self.rows)
        self.layout, self.system = self._solve()
        self.factor = self.system.factor
        if self.factor.nullity:
            size = np.linalg.norm(regression.observed) + np.linalg.norm(self.system.residual)
            labels = getattr(self.rows, "index", ())
            noise_free.require_reachable(self.factor, self.system.residual, size, labels)

    @cached_property
    def on_rows(self) -> System:
        """The system on the data's own rows, which `system` may have reduced."""
        if self.system.covariance.rows is self.rows:
            return self.system
        return self.regression.on_rows(self.layout, self.bind)

    @property
    def logp(self) -> float:
        """The log density of the data, on their support if that is a subspace."""
        finite = all(term.kernel.finite for term in self.terms)
        exact = self.layout.name == "state_space" or (finite and not np.any(self.system.noise))
        dropped = self.factor.nullity > self.layout.nullity(self.data.exact())
        if not exact and (dropped or self.factor.least_pivot < 1e3 * EPSILON):
            warn(
                "The covariance is singular to float64 precision, so logp has few or no correct "
                "digits. Use a larger sigma."
            )
        return float(self.system.log_density())

    def mean(self, new: Rows, names: Names) -> Array:
        """(L,) posterior means."""
        prior = total_mean([c for c in self.components if c.name in names], new)
        return self.factor.mean(new, names, self.system.residual[:, None])[:, 0] + prior

    def variance(self, new: Rows, names: Names) -> Array:
        """(L,) posterior variances, without any L × L matrix."""
        self._require_mercer(new, names)
        variance = self.factor.variance(new, names)
        if variance.min(initial=0) < 0 and any(term.is_custom for term in self.terms):
            prior = total_covariance(self.factor.terms_of(names), Pairs.diagonal(new))
            if (variance < -1e-6 * np.abs(prior)).any():
                raise NotMercerError(
                    f"The custom kernel gives the variance {variance.min():.8g} at a new input, so "
                    "it is not a Mercer kernel. Build it from sums and products of valid kernels."
                )
        return variance.clip(0)

    def covariance(self, new: Rows, names: Names, others: Names) -> Array:
        """The posterior covariance of one sum of components with another."""
        require_memory(4 * len(new) ** 2, "This covariance", "Use .var, or fewer points.")
        self._require_mercer(new, names)
        return self.factor.cross_covariance(new, names, others)

    def draws(self, new: Rows, names: Names, n: int, rng: np.random.Generator) -> dict[str, Array]:
        """(L, n) joint draws of each component."""
        self._require_mercer(new, names)
        residual = self.system.residual[:, None]
        batches = [
            self.factor.draw(
                new, names, residual.repeat(at.stop - at.start, 1), PriorSimulator(rng)
            )
            for at in chunks(n, (len(new) + len(residual)) / 2)
        ]
        return {
            c.name: np.hstack([batch[c.name] for batch in batches])
            + np.reshape(c.mean_at(new), (-1, 1))
            for c in self.components
            if c.name in names
        }

    def _solve(self) -> tuple[Covariance, System]:
        """The planned covariance, unless rounding would spoil it and a more careful one would not."""
        regression = self.regression
        planner = regression.planner
        layout = planner.covariance
        system = regression.system(layout, self.bind)
        if holds_features(layout) and not planner.noise_free and _shaky(system.factor):
            careful = planner.features_apart
            if careful and _sound((better := regression.system(careful, self.bind)).factor):
                return careful, better
        needs_pivots = planner.noise_free and layout.name in ("blocks", "kronecker")
        doubtful = not _sound(system.factor) or (needs_pivots and _shaky(system.factor))
        if doubtful and regression.in_memory and planner.plain:
            layout = planner.plain
            system = regression.system(layout, self.bind)
        if not _sound(system.factor):
            raise InconsistentDataError(
                "The covariance of the data is singular, and too large for the dense solver that "
                "handles that case. Use sigma > 0, or a larger sigma."
            )
        return layout, system

    def _require_mercer(self, new: Rows, names: Names) -> None:
        custom = [term for term in self.terms if term.is_custom and term.name in names]
        if custom:
            require_mercer_on(custom, rows_then(self.rows, new.plain()))


def _sound(factor: Factor) -> bool:
    return bool(np.isfinite(factor.logdet))


def _shaky(factor: Factor) -> bool:
    return not _sound(factor) or factor.least_pivot < WELL_POSED
