"""The data's covariance at fixed hyperparameters, factored: Σ = S + Φ J Φᵀ."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from pgp.conditioning.guards import require_mercer_on
from pgp.core.arrays import EPSILON, LOG_2PI, Array, ndim
from pgp.errors import InconsistentDataError, warn
from pgp.parameters.binding import Bind, unchanged
from pgp.plan.problem import Layout, Problem, shifts
from pgp.solvers.base import Describer, NotPositiveError, Solver
from pgp.solvers.dense import WELL_POSED
from pgp.solvers.low_rank import Loaded, accumulate, designs
from pgp.solvers.merged import Diagonal, Merged, Merging
from pgp.solvers.roots import triangle
from pgp.solvers.weights import WeightPosterior


class Factored:
    """A problem with numbers for its hyperparameters. One factorisation serves every question."""

    def __init__(self, problem: Problem, bind: Bind = unchanged) -> None:
        self.problem, self.rows = problem, problem.rows
        self.components, self.terms, self.data = bind(
            (problem.components, problem.terms, problem.data)
        )
        self.noise = np.broadcast_to(np.square(self.data.noise_sd()), len(self.rows))
        require_mercer_on(self.terms, self.rows)
        self.layout, self.solver = self._factor()
        self.inside = [placed.bound(self.terms) for placed in self.layout.inside]
        self.outside = [placed.bound(self.terms) for placed in self.layout.outside]
        self.low_rank = Loaded(self.layout.parts, self.outside)
        if self.solver.dropped:
            self.solver.check(self.residual, Describer(self.rows.index))
        self.weights, self._logdet = self._weigh()
        # What a negative weight takes away, the structure first adds, so its rounding remains.
        if EPSILON * np.abs(self.weights.mean[self.low_rank.signs < 0]).max(initial=0) > 1e-4:
            warn(
                "The groups' average is far from zero, and sum_to_zero leaves it to a tiny sigma, "
                "so the means have few or no correct digits. Add a shared component, or use a "
                "larger sigma."
            )

    @cached_property
    def residual(self) -> Array:
        """y less the means and the offset."""
        return self.data.y - sum(shifts(self.components, self.data))

    @property
    def rank(self) -> int:
        """The dimension of the data's support, which is N unless they are free of noise."""
        return (
            self.problem.size - self.solver.dropped
            if self.weights.rank is None
            else self.weights.rank
        )

    @property
    def logp(self) -> float:
        """The log density of the data, on their support if that is a subspace."""
        inner = getattr(self.solver, "inner", self.solver)
        exactly_singular = all(term.kernel.finite for term in self.terms) and not self.noise.any()
        lost = inner.dropped or inner.least_pivot < 1e3 * EPSILON
        lost = lost and not exactly_singular and self.layout.solver != "state_space"
        if lost or self.weights.least_kept < 1e3 * EPSILON:
            warn(
                "The covariance is singular to float64 precision, so logp has few or no correct "
                "digits (means and variances are not affected). Use a larger sigma."
            )
        return float(-0.5 * (self.rank * LOG_2PI + self._logdet + self.weights.quadratic))

    def features(self) -> Iterator[tuple[slice, Array]]:
        """Φ on the fit's rows, in chunks."""
        for part, design in designs(self.layout.parts, self.outside, len(self.rows)):
            yield part, self.low_rank.load(design)

    @cached_property
    def all_features(self) -> Array:
        """Φ whole, which only a layout with a structure needs."""
        return np.vstack([features for _, features in self.features()])

    def less_features(self, values: Array, weights: Array) -> Array:
        """B − Φw."""
        if self.layout.structure:
            return values - self.all_features @ weights
        return np.vstack([values[part] - features @ weights for part, features in self.features()])

    def weights_for(self, values: Array) -> Array:
        """The weights' posterior mean if the residual were each column of `values`."""
        if not self.outside:
            return np.zeros((0, values.shape[1]))
        solved = self.solver.solve(values)
        return self.weights.spread(
            np.sum([features.T @ solved[part] for part, features in self.features()], axis=0)
        )

    def solve(self, values: Array) -> Array:
        """Σ⁻¹B."""
        return self.solver.solve(self.less_features(values, self.weights_for(values)))

    @cached_property
    def unexplained(self) -> Array:
        """The residual less its low-rank part, as one column."""
        return self.less_features(self.residual[:, None], self.weights.mean[:, None])

    @cached_property
    def alpha(self) -> Array:
        """Σ⁻¹ times the residual."""
        return self.solver.solve(self.unexplained)[:, 0]

    def _weigh(self) -> tuple[WeightPosterior, float]:
        """The weights' posterior and log |Σ|."""
        problem, signs = self.problem, self.low_rank.signs
        if self.layout.structure or not len(self.rows):
            white = self.solver.whiten(np.column_stack([self.all_features, self.residual]))
            upper, logdet = triangle(white), self.solver.logdet
            weights = WeightPosterior.given(upper[:, :-1], upper[:, -1], signs)
            return weights, logdet + weights.logdet
        noise_free = bool(problem.exact.any())
        if problem.compresses(self.layout) and not problem.shifts_by_row:
            statistics, sd = problem.statistics(self.layout), self.data.noise_sd()
            level = 1.0 if ndim(sd) or noise_free else abs(sd)
            scalar = problem.scalar_shift(self.components, self.data)
            design, z = (value / level for value in statistics.centred(scalar))
            logdet = statistics.logdet + 2 * statistics.rows * np.log(level)
            size = np.linalg.norm(statistics.triangle[:, -1])
        else:
            sd = np.sqrt(self.noise + noise_free)[:, None]
            blocks = designs(self.layout.parts, self.outside, len(self.rows))
            upper = accumulate(np.column_stack([d, self.residual[at]]) / sd[at] for at, d in blocks)
            design, z, logdet = upper[:, :-1], upper[:, -1], 2 * np.log(sd).sum()
            size = np.linalg.norm(self.data.y)
        features = self.low_rank.load(design)
        if noise_free:
            weights = WeightPosterior.on_subspace(features, z, float(size + np.linalg.norm(z)))
        else:
            weights = WeightPosterior.given(features, z, signs)
        return weights, logdet + weights.logdet

    def _factor(self) -> tuple[Layout, Solver]:
        """The planned layout, unless rounding would spoil it and a more careful one would not."""
        problem = self.problem
        layout, solver = problem.layout, self._try(problem.layout)
        if _shaky(solver) and layout.holds_features and not problem.exact.any():
            careful = problem.alternative("features")
            if careful and _sound(better := self._try(careful), careful):
                assert better is not None
                return careful, better
        needs_pivots = problem.exact.any() and layout.solver in ("blocks", "kronecker")
        doubtful = not _sound(solver, layout) or (needs_pivots and _shaky(solver))
        if doubtful and (plain := problem.alternative("plain")):
            layout, solver = plain, self._try(plain)
        if solver is None or not _sound(solver, layout):
            raise InconsistentDataError(
                "The covariance of the data is singular, and too large for the dense solver that "
                "handles that case. Use sigma > 0, or a larger sigma."
            )
        return layout, solver

    def _try(self, layout: Layout) -> Solver | None:
        if layout.structure is None:
            return Diagonal(self.noise)
        merging = Merging(layout.structure.cells, self.noise, self.noise == 0)
        terms = [placed.bound(self.terms) for placed in layout.inside]
        try:
            return Merged(layout.structure.factor(terms, merging.noise), merging)
        except NotPositiveError:
            return None


def _sound(solver: Solver | None, layout: Layout) -> bool:
    """Woodbury's identity needs a structure that can be inverted."""
    return solver is not None and not (solver.dropped and layout.outside)


def _shaky(solver: Solver | None) -> bool:
    return solver is None or solver.least_pivot < WELL_POSED or solver.dropped > 0
