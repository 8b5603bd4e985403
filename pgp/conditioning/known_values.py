"""A latent GP at new inputs, given one posterior draw of its weights and values.

The components were sampled separately, so given a draw they are independent.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pgp.conditioning.guards import require_mercer_on
from pgp.conditioning.moments import Names
from pgp.core.arrays import Array, distinct_rows
from pgp.core.limits import require_memory
from pgp.inputs import Pairs, Rows, Stacked
from pgp.plan.latent import LatentLayout
from pgp.plan.sites import GRID_VALUES, WEIGHTS, Piece
from pgp.solvers.kronecker import Kronecker
from pgp.solvers.prior import combine, draw_prior
from pgp.solvers.roots import Root
from pgp.terms import ZERO_SUM, Component, Term, total_covariance, total_mean


class KnownWeights:
    """A finite term, which is uncertain only in new groups."""

    def __init__(self, term: Term, weights: Array) -> None:
        self.term, self.weights = term, weights[:, :, None]

    def mean(self, new: Rows) -> Array:
        return self._with_new_groups(new, np.zeros)[:, 0]

    def variance(self, new: Rows) -> Array:
        if not self.term.by:
            return np.zeros(len(new))
        return self.term.covariance(Pairs.diagonal(new)) * ~new.groups(self.term.by).known

    def draw(self, new: Rows, rng: np.random.Generator) -> Array:
        return self._with_new_groups(new, rng.standard_normal)[:, 0]

    def _with_new_groups(self, new: Rows, fill: Callable[[Any], Array]) -> Array:
        known, width, _ = self.weights.shape
        extra = new.groups(self.term.by).codes.max(initial=0) + 1 - known if self.term.by else 0
        return combine(
            self.term, new, np.concatenate([self.weights, fill((max(extra, 0), width, 1))])
        )


class KnownValues:
    """Terms whose values are known on a layout's support, with the nugget they were fitted with.

    Groups that sum to zero all have the same inputs there, so predicting each from its own
    centred values is exact, and centring only scales the variance.
    """

    def __init__(
        self, terms: Sequence[Term], layout: LatentLayout, values: Array, nuggets: Array
    ) -> None:
        self.terms, self.free = terms, [term.independent() for term in terms]
        self.structure, first = layout.structure, layout.structure.cells.first
        self.values = values[first, None]
        if isinstance(self.structure, Kronecker):
            self.noise, self.solver = None, self.structure.factor_latent(self.free, nuggets)
        else:
            self.noise, self.solver = (
                nuggets[first],
                self.structure.factor(self.free, nuggets[first]),
            )

    def mean(self, new: Rows) -> Array:
        return self._with_fitted(new, self.solver.predict(self.free, new, self.values)[:, 0])

    def variance(self, new: Rows) -> Array:
        variance = self.solver.variance(self.free, new).clip(0) * (self._matches(new) < 0)
        centred = self.terms[0].coupling == ZERO_SUM
        return variance * (1 - self.terms[0].families(new)[1]) if centred else variance

    def draw(self, new: Rows, rng: np.random.Generator) -> Array:
        old, both = self.structure.rows, self._stacked(new)
        require_mercer_on(self.terms, both.plain())
        if self.noise is None:
            return self._draw_directly(new, rng)
        prior = np.sum([draw_prior(term, both, 1, rng) for term in self.terms], axis=0)
        missed = self.values - prior[: len(old)] - self._nugget_draw(self.noise, rng)[:, None]
        return self._with_fitted(
            new, (prior[len(old) :] + self.solver.predict(self.free, new, missed))[:, 0]
        )

    def _nugget_draw(self, noise: Array, rng: np.random.Generator) -> Array:
        draw = np.sqrt(noise) * rng.standard_normal(len(noise))
        term, rows = self.terms[0], self.structure.rows
        if term.coupling != ZERO_SUM:
            return draw
        order, groups = self.structure.cells.of_row, len(rows.groups(term.by).levels)
        draw[order] = term.centre(draw[order].reshape(groups, -1), rows).ravel()
        return draw

    def _draw_directly(self, new: Rows, rng: np.random.Generator) -> Array:
        """From the posterior covariance, since a grid's nuggets are not independent noise."""
        off_grid, values = np.flatnonzero(self._matches(new) < 0), self.mean(new)
        points, old = (
            new.remember((self.structure, "off"), lambda: new.take(off_grid)),
            self.structure.rows,
        )
        remedy = "Ask for fewer points off the grid, or for the summary."
        require_memory(4 * len(points) * (len(points) + len(old)), "These joint draws", remedy)
        if len(points):
            white = self.solver.whiten(total_covariance(self.free, Pairs.matrix(old, points)))
            root = Root.of(
                total_covariance(self.free, Pairs.matrix(points)) - white.T @ white
            ).factor
            values[off_grid] += root @ rng.standard_normal(root.shape[1])
        return values

    def _stacked(self, new: Rows) -> Rows:
        return new.remember((self.structure, "stacked"), lambda: Stacked(self.structure.rows, new))

    def _matches(self, new: Rows) -> Array:
        """The fitted cell that each new row repeats, or −1."""

        def find() -> Array:
            both, size = self._stacked(new), len(self.values)
            columns = [c for t in self.free for c in t.membership(both) + t.coordinates(both)]
            first, rank = distinct_rows(columns, len(both))
            return np.where(first[rank[size:]] < size, first[rank[size:]], -1)

        return new.remember((self.structure, "matches"), find)

    def _with_fitted(self, new: Rows, values: Array) -> Array:
        matches = self._matches(new)
        return np.where(matches < 0, values, self.values[matches, 0])


class LatentMoments:
    """The same questions as `Moments` answers. A piece is factored only if it is asked about."""

    def __init__(
        self,
        components: Sequence[Component],
        terms: Sequence[Term],
        pieces: Sequence[Piece],
        layouts: Sequence[LatentLayout | None],
    ) -> None:
        self.components, self.terms = components, terms
        self.pieces, self.layouts, self._known = (
            pieces,
            layouts,
            dict[int, KnownWeights | KnownValues](),
        )

    def mean(self, new: Rows, names: Names) -> Array:
        """(L,) means."""
        prior = total_mean([c for c in self.components if c.name in names], new)
        return np.sum([part.mean(new) for part in self._parts(names)], axis=0) + prior

    def variance(self, new: Rows, names: Names) -> Array:
        """(L,) variances."""
        return np.sum([part.variance(new) for part in self._parts(names)], axis=0)

    def draws(self, new: Rows, names: Names, n: int, rng: np.random.Generator) -> dict[str, Array]:
        """(L, n) draws of each component."""
        return {
            c.name: np.column_stack(
                [
                    sum(part.draw(new, rng) for part in self._parts([c.name])) + c.mean_at(new)
                    for _ in range(n)
                ]
            )
            for c in self.components
            if c.name in names
        }

    def _parts(self, names: Names) -> list[KnownWeights | KnownValues]:
        chosen = [
            k for k, piece in enumerate(self.pieces) if self.terms[piece.indexes[0]].name in names
        ]
        for k in set(chosen) - self._known.keys():
            piece, layout = self.pieces[k], self.layouts[k]
            terms = [self.terms[index] for index in piece.indexes]
            if layout is None:
                self._known[k] = KnownWeights(terms[0], piece.values)
            else:
                self._known[k] = KnownValues(terms, layout, piece.values, piece.nuggets)
        return [self._known[k] for k in chosen]


def layout_for(piece: Piece, terms: Sequence[Term], rows: Rows) -> LatentLayout | None:
    """The layout in which to predict from a piece. Saved fits do not record the fitted one."""
    if piece.kind == WEIGHTS:
        return None
    return LatentLayout([terms[k] for k in piece.indexes], rows, grid=piece.kind == GRID_VALUES)
