"""Pairs of rows at which a kernel is evaluated."""

from dataclasses import dataclass, replace

import numpy as np

from pgp.core.arrays import Array, Value
from pgp.inputs.rows import On, Rows


@dataclass(frozen=True)
class Pairs:
    """Row `i` of `left` with row `j` of `right`, for index arrays that broadcast.

    One formula then serves a whole matrix, its diagonal and the entries of many small blocks.
    """

    left: Rows
    right: Rows
    i: Array
    j: Array
    is_matrix: bool = False

    @classmethod
    def matrix(cls, left: Rows, right: Rows | None = None) -> "Pairs":
        """Every row of `left` with every row of `right`, or of itself."""
        right = left if right is None else right
        return cls(left, right, np.arange(len(left))[:, None], np.arange(len(right))[None], True)

    @classmethod
    def diagonal(cls, rows: Rows) -> "Pairs":
        """Each row with itself."""
        return cls(rows, rows, np.arange(len(rows)), np.arange(len(rows)))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the result."""
        return np.broadcast_shapes(self.i.shape, self.j.shape)

    @property
    def sides(self) -> tuple[Rows, Rows]:
        """The left and right rows."""
        return self.left, self.right

    def spread(self, left: Value, right: Value) -> tuple[Value, Value]:
        """Per-row values of the two sides, arranged to broadcast over the pairs."""
        if self.is_matrix:
            return left[:, None], right[None, :]
        return left[self.i], right[self.j]

    def columns(self, on: On) -> list[tuple[Value, Value]]:
        """The two sides' values of each column."""
        sides = zip(self.left.columns(on), self.right.columns(on), strict=True)
        return [self.spread(left, right) for left, right in sides]

    def lags(self, on: On) -> list[Value]:
        """Differences in each column, taken before any scaling so that the origin cancels."""
        return [left - right for left, right in self.columns(on)]

    def over(self, left: Rows, right: Rows) -> "Pairs":
        """The same pairs of other inputs."""
        return replace(self, left=left, right=right)
