"""Where the blocks lie: the tables that the routines follow, and the moves that they share.

The lower triangle of each distinct block is packed row by row. The groups that have the same block
own consecutive rows of the values, ordered by position and then by group.
"""

from typing import NamedTuple

import numpy as np

from pgp.backend import small
from pgp.backend.pointers import Pointer, at
from pgp.backend.routine import inlined, inner
from pgp.core.arrays import Array

SIZE, COUNT, FIRST, STRIDE, ENTRY, SQUARE = range(6)
ROWS, ENTRIES, SQUARES, LARGEST, MOST = range(5)


class Schedule(NamedTuple):
    """The factorisations to make, and the groups that each one serves."""

    table: Array
    """For each factor: its `SIZE`; the `COUNT` of its groups; their `FIRST` row of values and the
    `STRIDE` to the next position; its first packed `ENTRY`; and where its own `SQUARE` starts."""
    extent: Array
    """The number of `ROWS`, of packed `ENTRIES` and of entries in all `SQUARES`; the `LARGEST`
    size; and the `MOST` rows that one factor serves."""

    @classmethod
    def of(
        cls,
        sizes: Array,
        counts: Array,
        firsts: Array,
        strides: Array,
        entries: Array,
        squares: Array,
    ) -> "Schedule":
        """The schedule with these columns."""
        ends = entries + sizes * (sizes + 1) // 2, squares + sizes**2, sizes, sizes * counts
        extent = [sizes @ counts, *(column.max(initial=0) for column in ends)]
        table = np.column_stack([sizes, counts, firsts, strides, entries, squares])
        return cls(table.astype(np.int64), np.array(extent, dtype=np.int64))

    @classmethod
    def single(cls, n: int) -> "Schedule":
        """One block, for one group."""
        return cls.of(*np.array([[n], [1], [0], [1], [0], [0]]))


def offsets(lengths: Array) -> Array:
    """Where each of some consecutive runs starts."""
    return np.cumsum(lengths) - lengths


def packed_index(n: int) -> Array:
    """Where each entry of a symmetric matrix lies in its packed triangle."""
    high = np.maximum.outer(np.arange(n), np.arange(n))
    return high * (high + 1) // 2 + np.minimum.outer(np.arange(n), np.arange(n))


@inlined
def _move(source: Pointer, step: int, target: Pointer, stride: int, n: int, width: int) -> None:
    if width == 1:
        for i in range(n):
            target[i * stride] = source[i * step]
    else:
        for i in range(n):
            small.copy(at(source, i * step), at(target, i * stride), width)


@inner
def gather(values: Pointer, block: Array, m: int, out: Pointer) -> None:
    """Write a factor's rows of the (rows, m) values as one matrix, with its groups side by side."""
    width = block[COUNT] * m
    _move(at(values, block[FIRST] * m), block[STRIDE] * m, out, width, block[SIZE], width)


@inner
def scatter(matrix: Pointer, block: Array, m: int, values: Pointer) -> None:
    """The reverse of `gather`."""
    width = block[COUNT] * m
    _move(matrix, width, at(values, block[FIRST] * m), block[STRIDE] * m, block[SIZE], width)


@inner
def unpack(packed: Array, block: Array, out: Pointer) -> None:
    """Write the lower triangle of a block."""
    n = block[SIZE]
    source = at(packed, block[ENTRY])
    for i in range(n):
        small.copy(source, at(out, i * n), i + 1)
        source = at(source, i + 1)


@inlined
def variance(packed: Array, block: Array, i: int) -> float:
    """A block's i-th diagonal entry."""
    return packed[block[ENTRY] + i * (i + 3) // 2]


@inner
def add_gradient(adjoint: Pointer, block: Array, d_packed: Array, d_noise: Array) -> None:
    """Add to the gradients by the entries and the noise, from the lower triangle of ∂/∂S."""
    n = block[SIZE]
    target = at(d_packed, block[ENTRY])
    for i in range(n):
        row = at(adjoint, i * n)
        small.add(2.0, row, target, i)
        target[i] += row[i]
        d_noise[block[FIRST] + i * block[STRIDE]] += row[i]
        target = at(target, i + 1)
