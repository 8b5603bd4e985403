"""The distinct inputs, their order and their neighbours: all that no hyperparameter changes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pgp.core.arrays import Array
from pgp.core.limits import require_memory
from pgp.covariance.cells import Cells
from pgp.covariance.vecchia.geometry import WITHIN_GROUP, Space, spaces_of, typical_scales
from pgp.covariance.vecchia.neighbours import (
    Search,
    coarse_to_fine,
    earlier_neighbours,
    local_order,
)
from pgp.covariance.vecchia.regression import Regressions
from pgp.covariance.vecchia.triangle import sweep_order
from pgp.inputs import Rows
from pgp.terms import Term


def cells_of(terms: Sequence[Term], rows: Rows) -> Cells:
    """The inputs at which the sum of `terms` has a value of its own."""
    columns = [c for term in terms for c in term.membership(rows) + term.coordinates(rows)]
    return Cells.of(list({id(column): column for column in columns}.values()), len(rows))


@dataclass(frozen=True, eq=False)
class Layout:
    """Rows are stored with nearby ones together, and conditioned on one another in `order`."""

    cells: Cells
    rows: Rows
    scales: Array
    spaces: list[Space]

    @classmethod
    def of(cls, terms: Sequence[Term], rows: Rows, scales: Sequence[float] | None) -> "Layout":
        """The layout for these scales, or else for the terms' own."""
        cells = cells_of(terms, rows)
        distinct = rows.take(cells.first)
        lengths = typical_scales(terms, distinct) if scales is None else np.array(scales, float)
        spaces = spaces_of(terms, distinct, lengths)
        cells = cells.reordered(local_order(np.hstack([s.points(distinct) for s in spaces])))
        return cls(cells, rows.take(cells.first), lengths, spaces)

    def points(self, rows: Rows) -> list[Array]:
        """Some rows in each space."""
        return rows.remember(("points", self), lambda: [s.points(rows) for s in self.spaces])

    @cached_property
    def order(self) -> Array:
        """The rows, from coarse to fine."""
        return coarse_to_fine(np.hstack(self.points(self.rows)))

    @cached_property
    def searches(self) -> list[Search]:
        """The rows in each space, ready to be searched."""
        return [Search(points, self.order, WITHIN_GROUP) for points in self.points(self.rows)]

    def regressions(self, count: int) -> Regressions:
        """Each row with its `count` nearest earlier rows. They are searched for only once."""

        def search() -> Regressions:
            length = len(self.rows)
            require_memory(
                4 * length * (count + 1),
                f"Vecchia with {count} neighbours on {length:,} inputs",
                "Use fewer neighbours.",
            )
            neighbours = earlier_neighbours(self.points(self.rows), self.order, count)
            return Regressions(np.column_stack([neighbours, np.arange(length)]), self.rows)

        return self.rows.remember(("regressions", self, count), search)

    def sweep_order(self, count: int) -> Array:
        """The order in which triangular solves visit the rows."""
        key = ("sweep order", self, count)
        return self.rows.remember(key, lambda: sweep_order(self.regressions(count).sets))
