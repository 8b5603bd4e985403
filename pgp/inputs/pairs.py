"""Pairs of rows at which a kernel is evaluated."""

import math
from dataclasses import dataclass, replace

import numpy as np

from pgp.core.arrays import Array, Value, is_tensor, join, namespace
from pgp.core.limits import chunks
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

    @property
    def is_dense(self) -> bool:
        """Whether the whole matrix costs little more than these pairs."""
        return len(self.left) * len(self.right) <= 4 * math.prod(self.shape)

    def flat(self) -> "Pairs":
        """The same pairs in one list."""
        i, j = np.broadcast_arrays(self.i, self.j)
        return Pairs(self.left, self.right, i.ravel(), j.ravel())

    def compact(self, part: slice) -> "Pairs":
        """Some of a list of pairs, over just the rows that they use."""
        left, i = np.unique(self.i[part], return_inverse=True)
        right, j = np.unique(self.j[part], return_inverse=True)
        return Pairs(self.left.take(left), self.right.take(right), i, j)

    def inner_products(self, left: Value, right: Value) -> Value:
        """For each pair, the inner product of its row of `left` with its row of `right`."""
        if self.is_matrix:
            return namespace(left, right).dot(left, right.T)
        if is_tensor(left) or is_tensor(right):
            return (left[self.i] * right[self.j]).sum(axis=-1)
        if self.is_dense:
            return (left @ right.T)[self.i, self.j]
        flat = self.flat()
        products = [
            np.einsum("nk,nk->n", left[flat.i[part]], right[flat.j[part]])
            for part in chunks(len(flat.i), left.shape[1])
        ]
        return join(products).reshape(self.shape)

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
