"""The interface that every covariance structure provides.

A `Structure` is the part that does not depend on the hyperparameters. It works on cells: the
distinct inputs, in the order that suits it. It yields a `Solver` for NumPy results, and PyTensor
graphs for sampling.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pgp.core.arrays import Array, Value, add_at, distinct_rows, permutation, spread
from pgp.core.limits import chunks
from pgp.inputs import Rows
from pgp.terms import Term


class NotPositiveError(Exception):
    """A fast factorisation met a pivot that is not positive. The dense solver finds out why."""


class Solver:
    """A factored covariance S of some terms plus noise. Values are (cells, m) arrays."""

    logdet: float
    least_pivot: float = 1.0
    """The least share of its variance that a value kept given others: rounding grows as 1 / it."""
    dropped: int = 0
    """How many values the others determine, when S is singular."""

    def whiten(self, values: Array) -> Array:
        """Some W with WᵀW = BᵀS⁻¹B, linear in B."""
        raise NotImplementedError

    def solve(self, values: Array) -> Array:
        """S⁻¹B."""
        raise NotImplementedError

    def inverse_diagonal(self) -> Array:
        """The diagonal of S⁻¹."""
        raise NotImplementedError

    def inverse_block(self, index: Array, size: int) -> Array:
        """S⁻¹ on the rows and columns `index`, out of `size`."""
        block = np.empty((len(index), len(index)))
        for part in chunks(len(index), size):
            block[:, part] = self.solve((np.arange(size)[:, None] == index[part]) * 1.0)[index]
        return block

    def predict(self, terms: Sequence[Term], new: Rows, values: Array) -> Array:
        """K S⁻¹B, where K is the covariance of some of the terms at `new` with the data."""
        raise NotImplementedError

    def variance(self, terms: Sequence[Term], new: Rows) -> Array:
        """The variance of the sum of `terms` at `new`, given data with covariance S."""
        raise NotImplementedError

    def check(self, residual: Array, describe: "Describer") -> None:
        """Raise `InconsistentDataError` if S cannot produce the (cells,) `residual`."""


@dataclass(frozen=True)
class Describer:
    """Names the data's rows in messages."""

    labels: Sequence[object]

    def __call__(self, row: int) -> str:
        return f"row {self.labels[row]}"


@dataclass(frozen=True)
class Cells:
    """The distinct inputs among some rows: a row for each cell, and each row's cell."""

    first: Array
    of_row: Array

    @classmethod
    def of(cls, columns: Sequence[Array], length: int) -> "Cells":
        """The distinct combinations of `columns`, sorted by them."""
        return cls(*distinct_rows(columns, length))

    def __len__(self) -> int:
        return len(self.first)

    @property
    def repeated(self) -> bool:
        """Whether any cell has several rows."""
        return len(self.first) < len(self.of_row)

    @cached_property
    def gather(self) -> Array | None:
        """The index that takes per-row values to cells, for `take`."""
        return self.first if self.repeated else permutation(self.first)

    @cached_property
    def scatter(self) -> Array | None:
        """The index that takes per-cell values to rows, for `take`."""
        return permutation(self.of_row)

    def total(self, values: Value) -> Value:
        """The sum of each cell's rows."""
        return add_at(self.of_row, values, len(self))

    def reordered(self, order: Array) -> "Cells":
        """The same cells in another order."""
        rank = np.empty_like(order)
        rank[order] = np.arange(len(order))
        return Cells(self.first[order], rank[self.of_row])


class Structure:
    """The layout of some terms on some rows, with estimates of what it costs."""

    name: str
    reason: str
    cells: Cells
    rows: Rows
    """The inputs at the cells."""
    reluctance = 0.0
    """Operations that it must save to be worth compiling, which an analytic answer waits for."""

    def cost(self, columns: int) -> tuple[float, float]:
        """Floating-point operations for a gradient, and numbers held, with `columns` of values."""
        raise NotImplementedError

    def factor(self, terms: Sequence[Term], noise: Array) -> Solver:
        """Factor the covariance for fixed hyperparameters and a noise variance per cell."""
        raise NotImplementedError

    def ingredients(self, terms: Sequence[Term]) -> list[Value]:
        """The few arrays, or tensors, that the two graphs below are made from."""
        raise NotImplementedError

    def noisy_ingredients(self, terms: Sequence[Term]) -> list[Value]:
        """What `whiten` takes instead when there is noise."""
        return self.ingredients(terms)

    def whiten(
        self, ingredients: Sequence[Value], noise: Value | None, values: Value
    ) -> tuple[Value, Value]:
        """Graphs of `Solver.whiten` and `Solver.logdet`. No noise means the latent covariance."""
        raise NotImplementedError

    def deviance(self, ingredients: Sequence[Value], noise: Value, residual: Value) -> Value:
        """The graph of log |S| + rᵀS⁻¹r. The noise may be one variance for all the cells."""
        white, logdet = self.whiten(ingredients, spread(noise, len(self.cells)), residual[:, None])
        return logdet + (white**2).sum()

    def colour(self, ingredients: Sequence[Value], white: Value) -> tuple[Value, Value]:
        """The graph of latent values from (cells,) standard normals, and of each one's nugget."""
        raise NotImplementedError
