"""The exact posterior of a GP with fixed hyperparameters."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pgp.conditioning.held_out import leave_rows_out
from pgp.conditioning.mixture import mixture_summary
from pgp.conditioning.moments import Moments
from pgp.conditioning.view import View
from pgp.core.arrays import Array
from pgp.core.display import Printable, Section
from pgp.core.limits import require_memory
from pgp.errors import DomainError, InputError
from pgp.inputs import Pairs, Rows
from pgp.parameters.values import count
from pgp.plan.problem import Problem
from pgp.terms import Component, Selection, select


@dataclass(frozen=True)
class Weights:
    """The Gaussian posterior of the weights A.

    Attributes
    ----------
    mean, cov : numpy.ndarray
        Over the basis components in order. A grouped one has K weights for each sorted label.
    components : tuple of str
        The component that each weight belongs to.
    """

    mean: Array
    cov: Array
    components: tuple[str, ...]


class Conditional(Printable):
    """A GP given data, from `GP.condition`. Results are NumPy arrays and describe noise-free F.

    In every method, `component` is a name or a list of names to add up (by default, all), and
    `wrt` is a column by which to differentiate: per unit of it, or per day for dates.
    """

    def __init__(self, problem: Problem) -> None:
        self._problem, self._fit = problem, Moments(problem)

    def mean(self, x: Any, *, component: Selection = None, wrt: Any = None) -> Array:
        """The posterior mean at each of L points."""
        return self._fit.mean(self._read(x, wrt), self._names(component))

    def var(self, x: Any, *, component: Selection = None, wrt: Any = None) -> Array:
        """The posterior variance at each of L points. No L × L matrix is built."""
        return self._fit.variance(self._read(x, wrt), self._names(component))

    def cov(
        self, x: Any, *, component: Selection = None, wrt: Any = None, other: Selection = None
    ) -> Array:
        """The (L, L) posterior covariance.

        With `other`, it is the cross-covariance of `component` (rows) with `other` (columns).
        """
        new, names = self._read(x, wrt), self._names(component)
        others = names if other is None else self._names(other)
        covariance = self._fit.covariance(new, names, new, others)
        if others == names:
            covariance = (covariance + covariance.T) / 2
            np.fill_diagonal(covariance, covariance.diagonal().clip(0))
        return covariance

    def draw(
        self,
        x: Any,
        n: int = 1,
        random_seed: Any = None,
        *,
        component: Selection = None,
        wrt: Any = None,
    ) -> Array:
        """(n, L) joint posterior draws.

        Calls with the same seed and inputs share their draws, so components add up to the total.
        """
        new, names, n = self._read(x, wrt), self._names(component), count(n, "n")
        require_memory(
            (2 + len(self._fit.components)) * n * len(new), "These draws", "Ask for fewer."
        )
        drawn = [c.name for c in self._fit.components if c.name in names or _defined_at(c, new)]
        values = self._fit.draws(new, drawn, n, np.random.default_rng(random_seed))
        return np.sum([values[name] for name in names], axis=0).T

    @property
    def logp(self) -> float:
        """The log evidence. For singular noise-free data it is the density on their support."""
        return self._fit.logp

    def loo(self) -> Array:
        """log p(y_i | all other rows) for each row that has a y."""
        require_rows(self._problem, "Leave-one-out")
        fit = self._fit
        if fit.weights.rank == len(fit.rows):  # noise-free weights have no precision to downdate
            fit = Moments(replace(self._problem, solver="dense"))
        return leave_rows_out(fit, np.random.default_rng(0)).logp

    @cached_property
    def weights(self) -> Weights:
        """The posterior of the basis components' weights."""
        fit = self._fit
        terms = [term for term in fit.terms if term.is_basis]
        if not terms:
            raise InputError("This GP has no basis, so no weights. Use f.in_weight_space(domain).")
        owners = tuple(t.name for t in terms for _ in t.design_scale(fit.rows))
        require_memory(
            3 * len(owners) ** 2, "The weights' covariance", "Predict components instead."
        )
        columns = {t.token: at for t, at in zip(fit.outside, fit.low_rank.columns, strict=True)}
        if all(term.token in columns for term in terms):
            index = np.r_[tuple(columns[term.token] for term in terms)]
            root = fit.weights.root[index]
            return Weights(fit.weights.mean[index], (root * fit.weights.signs) @ root.T, owners)
        features = np.hstack([t.design(fit.rows) * t.design_scale(fit.rows) for t in terms])
        covariance = np.eye(len(owners)) - features.T @ fit.solve(features)
        return Weights(features.T @ fit.alpha, (covariance + covariance.T) / 2, owners)

    def _sections(self) -> list[Section]:
        facts = {"observations": f"{self._problem.size:,}", "solver": self._fit.layout.solver}
        return [("Conditional of " + " + ".join(self._names(None)), facts)]

    def _view(self) -> View:
        def summarise(new: Rows, names: Sequence[str], prob: float) -> pd.DataFrame:
            mean, variance = self._fit.mean(new, names), self._fit.variance(new, names)
            return mixture_summary(mean[None], variance[None], prob)

        def sample(new: Rows, names: Sequence[str], n: int, rng: np.random.Generator) -> Array:
            return np.sum(list(self._fit.draws(new, names, n, rng).values()), axis=0).T

        problem = self._problem
        y = None if problem.summary else problem.data.y
        return View(problem.components, problem.rows, "y", y, summarise, sample)

    def _read(self, x: Any, wrt: Any) -> Rows:
        return self._problem.rows.like(x).derivative(wrt)

    def _names(self, component: Selection) -> list[str]:
        return select(self._problem.components, component)


def require_rows(problem: Problem, what: str) -> None:
    """Raise if only the statistics of the data are at hand."""
    if problem.summary:
        raise InputError(
            f"{what} needs the rows, and Dask data are kept only as statistics. Predict at a "
            "sample of the rows and compare with their y, or fit a sample in memory."
        )


def _defined_at(component: Component, new: Rows) -> bool:
    """Whether the new inputs have what the component needs, such as its group labels."""
    try:
        component.mean_at(new)
        for term in component.terms(new):
            term.covariance(Pairs.diagonal(new))
    except (InputError, DomainError):
        return False
    return True
