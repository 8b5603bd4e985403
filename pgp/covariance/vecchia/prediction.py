"""Prediction from the nearest rows, and joint draws that also look at earlier new points.

A mean or a variance at a new point does not depend on the other new points. Every component uses
the same neighbours, so their means add up.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy import sparse

from pgp.core.arrays import EPSILON, Array, Value
from pgp.core.limits import require_memory
from pgp.covariance.base import Names
from pgp.covariance.vecchia.layout import Layout
from pgp.covariance.vecchia.neighbours import (
    coarse_to_fine,
    earlier_neighbours,
    local_order,
    nearest_neighbours,
    ranks,
)
from pgp.covariance.vecchia.regression import Regressions
from pgp.covariance.vecchia.triangle import Triangle, sparse_rows, sweep_order
from pgp.errors import NotMercerError
from pgp.inputs import Pairs, Rows
from pgp.terms import Term, total_covariance

_DRAW_NUGGET = 1e-12
"""The share of its variance added to a drawn value, without which close points are singular."""


class _Targets:
    """New rows, stored with nearby ones together, and the sets in which each is regressed."""

    def __init__(self, layout: Layout, new: Rows, neighbours: int) -> None:
        self._layout = layout
        self._neighbours = neighbours
        self._joint: dict[int, tuple[Regressions, Array, Array]] = {}
        self.count = min(2 * neighbours, len(layout.rows))
        self._require_memory(len(new) * self.count, len(new))
        points = np.hstack(layout.points(new))
        stored = np.lexsort(points.T)  # so that ties do not depend on the order of the rows
        stored = stored[local_order(points[stored])]
        self.rows = new.take(stored)
        self.position = ranks(stored)
        self._spaces = [points[stored] for points in layout.points(new)]
        nearest = nearest_neighbours(layout.trees, self._spaces, self.count)
        sets = np.column_stack([nearest, len(layout.rows) + np.arange(len(new))])
        self.marginal = Regressions(sets, layout.rows, self.rows, 1)

    def joint(self, copies: int) -> tuple[Regressions, Array, Array]:
        """The regressions of several sums of components; and their sets and order without data."""
        if copies not in self._joint:
            self._joint[copies] = self._lay_out(copies)
        return self._joint[copies]

    def _lay_out(self, copies: int) -> tuple[Regressions, Array, Array]:
        length = len(self.rows)
        count = min(self._neighbours, length - 1)
        self._require_memory(copies * length * (self.count + 2 * copies * (count + 1)), length)
        order = coarse_to_fine(np.hstack(self._spaces))
        own = np.arange(length)[:, None]
        points = np.hstack([earlier_neighbours(self._spaces, order, count), own])
        offsets = length * np.arange(copies)
        # A variable sees every sum at the earlier points, and the earlier sums at its own.
        candidates = (points[:, :, None] + offsets).reshape(length, -1)
        is_earlier = np.repeat(points != own, copies, axis=1)
        blocks = []
        for copy, offset in enumerate(offsets):
            usable = is_earlier.copy()
            usable[:, count * copies : count * copies + copy] = True
            blocks.append(np.where(usable, candidates, own + offset))
        among_new = np.vstack(blocks)
        data = self._layout.rows
        sets = np.hstack([np.tile(self.marginal.sets[:, :-1], (copies, 1)), among_new + len(data)])
        regressions = Regressions(sets, data, self.rows, copies)
        return regressions, among_new, sweep_order(among_new)

    def _require_memory(self, weights: int, length: int) -> None:
        what = f"Prediction at {length:,} points from {self.count} neighbours"
        require_memory(3 * weights, what, "Predict at fewer points at a time.")


class Predictor:
    """The posterior at new rows, for one set of hyperparameters."""

    def __init__(
        self, terms: Sequence[Term], layout: Layout, neighbours: int, noise: Value
    ) -> None:
        self._terms = terms
        self._layout = layout
        self._neighbours = neighbours
        self._noise = noise
        self._last: tuple[Rows, frozenset[str], sparse.csr_array, Array] | None = None

    @cached_property
    def variances(self) -> Array:
        """The prior variance at each row of the data."""
        return total_covariance(self._terms, Pairs.diagonal(self._layout.rows))

    def mean(self, new: Rows, names: Names, values: Array) -> Array:
        """The posterior mean, with each column of `values` as the data."""
        if not len(new) or not self._present(names):
            return np.zeros((len(new), values.shape[1]))
        return (self._krige(new, names)[0] @ values)[self._targets(new).position]

    def variance(self, new: Rows, names: Names) -> Array:
        """The posterior variance."""
        if not len(new) or not self._present(names):
            return np.zeros(len(new))
        return self._krige(new, names)[1][self._targets(new).position]

    def cross_covariance(self, new: Rows, names: Names, others: Names) -> Array:
        """The covariance of joint draws, scaled to agree with `variance` where it applies."""
        left = self._present(names)
        right = self._present(others)
        if not len(new) or not left or not right:
            return np.zeros((len(new), len(new)))
        selections = [chosen for chosen in (left & right, left - right, right - left) if chosen]
        require_memory(
            4 * len(selections) * len(new) ** 2,
            f"The covariance at {len(new):,} points",
            "Use fewer points, or joint draws.",
        )
        errors = self._errors(new, selections)
        columns = np.vstack([np.eye(len(new)) * (chosen <= right) for chosen in selections])
        blocks = errors.covariance_times(columns).reshape(len(selections), len(new), len(new))
        position = self._targets(new).position
        covariance = blocks[[chosen <= left for chosen in selections]].sum(axis=0)
        covariance = covariance[np.ix_(position, position)]
        if left == right:
            diagonal = covariance.diagonal()
            variance = np.maximum(self.variance(new, left), 0)
            ratio = np.sqrt(variance / np.where(diagonal > 0, diagonal, np.inf))
            covariance *= ratio * ratio[:, None]
        return covariance

    def draw(
        self, new: Rows, names: Names, values: Array, rng: np.random.Generator
    ) -> dict[str, Array]:
        """A joint draw of each component about its `mean`, for each column of `values`."""
        drawn = sorted(self._present(names))
        means = {name: self.mean(new, [name], values) for name in drawn}
        if not len(new) or not drawn:
            return means
        white = rng.standard_normal((len(drawn) * len(new), values.shape[1]))
        errors = self._errors(new, [[name] for name in drawn]).root_times(white)
        position = self._targets(new).position
        blocks = zip(drawn, np.split(errors, len(drawn)), strict=True)
        return {name: means[name] + block[position] for name, block in blocks}

    def _present(self, names: Names) -> frozenset[str]:
        return frozenset(term.name for term in self._terms if term.name in names)

    def _targets(self, new: Rows) -> _Targets:
        key = ("vecchia targets", self._layout, self._neighbours)
        return new.remember(key, lambda: _Targets(self._layout, new, self._neighbours))

    def _regress(
        self, regressions: Regressions, selections: Sequence[Names], nuggets: Array
    ) -> tuple[Array, Array]:
        # These sets are larger than those that the fit factorised, so noise-free data get as much
        # noise as rounding would add anyway.
        rounding = 2 * regressions.sets.shape[1] * EPSILON * self.variances
        noise = np.concatenate([np.maximum(self._noise, rounding), nuggets])
        weights, variances = regressions(self._terms, noise, selections)
        if np.isnan(variances).any():
            raise NotMercerError(
                "The covariance of a new point's neighbours is not positive definite. If the "
                "kernel is your own, check that it is valid; otherwise give the data some noise."
            )
        return weights, variances

    def _krige(self, new: Rows, names: Names) -> tuple[sparse.csr_array, Array]:
        """The weights on the data and the variances, kept since the two are asked for in turn."""
        names = self._present(names)
        if self._last is None or self._last[0] is not new or self._last[1] != names:
            self._last = None  # frees the last weights first
            regressions = self._targets(new).marginal
            weights, variances = self._regress(regressions, [names], np.zeros(len(new)))
            matrix = sparse_rows(weights, regressions.sets[:, :-1], len(self._layout.rows))
            self._last = (new, names, matrix, variances)
        return self._last[2:]

    def _errors(self, new: Rows, selections: Sequence[Names]) -> Triangle:
        """The joint distribution of the selections about their means, one after another."""
        targets = self._targets(new)
        regressions, sets, order = targets.joint(len(selections))
        diagonal = Pairs.diagonal(targets.rows)
        priors = [
            total_covariance([term for term in self._terms if term.name in names], diagonal)
            for names in selections
        ]
        nuggets = _DRAW_NUGGET * np.concatenate(priors)
        weights, variances = self._regress(regressions, selections, nuggets)
        return Triangle(weights[:, targets.count :], np.maximum(variances, 0), sets, order)
