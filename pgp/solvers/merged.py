"""Repeated inputs, merged exactly: a structure sees only each cell's precision-weighted mean."""

from collections.abc import Sequence

import numpy as np

from pgp.core.arrays import Array, Value, is_tensor, join, namespace, take
from pgp.errors import InconsistentDataError
from pgp.inputs import Rows
from pgp.solvers.base import Cells, Describer, Solver
from pgp.terms import Term


class Merging:
    """Splits data into cell means and independent scatter about them, for arrays or tensors.

    `exact` marks the rows without noise. They settle their cell's mean, and repeats of them add
    nothing: the density is then the one on the data's support.
    """

    def __init__(self, cells: Cells, noise: Value, exact: Array) -> None:
        self.cells, self.exact = cells, exact
        if not cells.repeated:
            self.noise, self.logdet, self.dropped = take(noise, cells.gather), 0.0, 0
            return
        xp, copies = namespace(noise), cells.total(exact * 1.0)
        settled = copies > 0
        self.precision = ~exact / (noise + exact) if exact.any() else 1 / noise
        weight = self.precision * ~settled[cells.of_row] + exact if exact.any() else self.precision
        total = cells.total(weight)
        self.share, self.noise = weight / total[cells.of_row], ~settled / total
        self.logdet = xp.log(noise + exact).sum() + xp.log(total).sum()
        self.dropped = int(exact.sum() - settled.sum())

    def means(self, values: Value) -> Value:
        """Each cell's mean of (rows, m) values."""
        if not self.cells.repeated:
            return take(values, self.cells.gather)
        # Measuring from the cell's first row keeps equal values exactly equal to their mean.
        first = values[self.cells.first]
        return first + self.cells.total(self.share[:, None] * (values - first[self.cells.of_row]))

    def whiten(self, values: Value, means: Value, white_means: Value) -> Value:
        """The whitened means, followed by the whitened scatter."""
        if not self.cells.repeated:
            return white_means
        scatter = (values - means[self.cells.of_row]) * self.precision[:, None] ** 0.5
        return join([white_means, scatter])

    def check(self, residual: Array, describe: Describer) -> None:
        """Raise if noise-free rows with the same inputs disagree."""
        if not self.dropped or is_tensor(residual):
            return
        rows = np.flatnonzero(self.exact)
        reference = np.zeros(len(self.cells), dtype=int)
        reference[self.cells.of_row[rows[::-1]]] = rows[::-1]
        twins = reference[self.cells.of_row[rows]]
        gaps = np.abs(residual[rows] - residual[twins])
        worst = int(np.argmax(gaps))
        if gaps[worst] > 1e-12 * np.abs(residual).max():
            raise InconsistentDataError(
                f"Without noise, equal inputs must have equal y, but {describe(twins[worst])} and "
                f"{describe(rows[worst])} differ by {gaps[worst]:.3g}. Use sigma > 0."
            )


class Merged(Solver):
    """A solver on cells, seen as one on the rows."""

    def __init__(self, inner: Solver, merging: Merging) -> None:
        self.inner, self.merging, self.cells = inner, merging, merging.cells
        self.logdet, self.least_pivot = inner.logdet + merging.logdet, inner.least_pivot
        self.dropped = inner.dropped + merging.dropped

    def whiten(self, values: Array) -> Array:
        means = self.merging.means(values)
        return self.merging.whiten(values, means, self.inner.whiten(means))

    def solve(self, values: Array) -> Array:
        merging, means = self.merging, self.merging.means(values)
        solved = take(self.inner.solve(means), self.cells.scatter)
        if not self.cells.repeated:
            return solved
        scatter = (values - means[self.cells.of_row]) * merging.precision[:, None]
        # A noise-free row takes up the pull of the noisy rows in its cell.
        pull = self.cells.total(scatter)[self.cells.of_row] if merging.exact.any() else 0.0
        return scatter + merging.share[:, None] * (solved - pull)

    def inverse_diagonal(self) -> Array:
        diagonal = take(self.inner.inverse_diagonal(), self.cells.scatter)
        if not self.cells.repeated:
            return diagonal
        share, precision = self.merging.share, self.merging.precision
        others = self.cells.total(precision)[self.cells.of_row] - precision
        return (1 - share) ** 2 * precision + share**2 * (others + diagonal)

    def inverse_block(self, index: Array, size: int) -> Array:
        cell = self.cells.of_row[index]
        distinct, at = np.unique(cell, return_inverse=True)
        block = self.inner.inverse_block(distinct, len(self.cells))[np.ix_(at, at)]
        if not self.cells.repeated:
            return block
        share, precision = self.merging.share[index], self.merging.precision[index]
        total, cross = self.cells.total(self.merging.precision)[cell], np.outer(share, precision)
        within = (cell[:, None] == cell) * (np.outer(share * total, share) - cross - cross.T)
        return np.diag(precision) + within + np.outer(share, share) * block

    def predict(self, terms: Sequence[Term], new: Rows, values: Array) -> Array:
        return self.inner.predict(terms, new, self.merging.means(values))

    def variance(self, terms: Sequence[Term], new: Rows) -> Array:
        return self.inner.variance(terms, new)

    def check(self, residual: Array, describe: Describer) -> None:
        self.merging.check(residual, describe)
        if self.inner.dropped:
            labels = [describe.labels[row] for row in self.cells.first]
            self.inner.check(self.merging.means(residual[:, None])[:, 0], Describer(labels))


class Diagonal(Solver):
    """Noise alone: what is left when every term is of low rank."""

    def __init__(self, noise: Array) -> None:
        self.noise = noise

    @property
    def logdet(self) -> float:  # type: ignore[override]
        """log |S|."""
        return float(np.log(self.noise).sum())

    def whiten(self, values: Array) -> Array:
        return values / np.sqrt(self.noise)[:, None]

    def solve(self, values: Array) -> Array:
        return values / self.noise[:, None]

    def inverse_diagonal(self) -> Array:
        return 1 / self.noise
