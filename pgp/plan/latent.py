"""Where a latent GP's values live, and which structure holds them."""

from collections.abc import Sequence

import numpy as np

from pgp.core.arrays import Array, Value, distinct_rows, take
from pgp.core.limits import memory_limit, require_memory
from pgp.inputs import Groups, Rows
from pgp.inputs.rows import Replaced
from pgp.plan.problem import WAYS_OUT, Placed, structures
from pgp.solvers.base import Structure
from pgp.solvers.kronecker import Kronecker
from pgp.terms import ZERO_SUM, Term


class LatentLayout:
    """Some terms of one component, sampled together on `support`.

    That is the fit's rows, unless the groups sum to zero: then every group takes part in the
    average at every input, so it is all groups at all distinct inputs, before centring.
    """

    def __init__(self, terms: Sequence[Term], rows: Rows, grid: bool | None = None) -> None:
        self.term, self.rows = terms[0], rows
        self.support, self.of_row = _support(terms, rows)
        placed = [Placed(k, term.independent()) for k, term in enumerate(terms)]
        precisions = np.zeros(len(self.support))  # equal blocks get equal nuggets
        options = [
            structure
            for structure, inside in structures(placed, self.support, precisions)
            if len(inside) == len(terms) and grid in (None, isinstance(structure, Kronecker))
        ]
        self.structure: Structure = min(
            options, key=lambda s: (max(8 * s.cost(1)[1], memory_limit()), s.cost(1)[0])
        )

    @property
    def flops(self) -> float:
        """The cost of a gradient."""
        return self.structure.cost(1)[0]

    def require_memory(self) -> None:
        """Raise if the structure is too large."""
        what = f"A latent GP on {len(self.structure.cells):,} points"
        require_memory(2 * self.structure.cost(1)[1], what, WAYS_OUT)

    def on_support(self, cell_values: Value) -> Value:
        """Values on the support, centred if need be, from the structure's cells."""
        values = take(cell_values, self.structure.cells.scatter)
        if self.term.coupling != ZERO_SUM:
            return values
        groups = len(self.rows.groups(self.term.by).levels)
        return self.term.centre(values.reshape((groups, -1)), self.rows).ravel()


def _support(terms: Sequence[Term], rows: Rows) -> tuple[Rows, Array | None]:
    if terms[0].coupling != ZERO_SUM:
        return rows, None
    by, groups = terms[0].by, rows.groups(terms[0].by)
    first, point = distinct_rows([c for term in terms for c in term.coordinates(rows)], len(rows))
    size = len(groups.levels) * len(first)
    require_memory(
        20 * size, "Centring every group at every input", "Use a basis, or fewer inputs."
    )
    codes = np.repeat(np.arange(len(groups.levels)), len(first))
    tiled = rows.take(np.tile(first, len(groups.levels)))
    return Replaced(tiled, groups={by: Groups(codes, groups.levels)}), groups.codes * len(
        first
    ) + point
