"""How the cells fall into groups, and the groups into distinct blocks. None of it depends on θ."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from pgp.core.arrays import Array, ranges
from pgp.core.limits import CHUNK_ENTRIES
from pgp.covariance.blocks.gram import Pools
from pgp.covariance.blocks.layout import ENTRY, FIRST, SIZE, SQUARE, STRIDE, Schedule, offsets
from pgp.covariance.cells import Cells
from pgp.inputs import Key, Pairs, Rows
from pgp.terms import Term

_KEPT_DESIGNS = 4


@dataclass(frozen=True)
class Links:
    """Some new rows, each paired with the cells of a group that it is correlated with."""

    pairs: Pairs
    """By group, then by position in it, then by new row."""
    shared: Schedule
    separate: Schedule
    """Schedules that apply the factors of `Partition`'s to a value for each pair."""


class Partition:
    """A group for each level of `by`. Groups with equal inputs and precisions share a block."""

    def __init__(
        self, terms: Sequence[Term], rows: Rows, by: tuple[Key, ...], precisions: Array | None
    ) -> None:
        group = rows.groups(by).codes if by else np.zeros(len(rows), dtype=np.intp)
        memberships = [codes for term in terms for codes in term.membership(rows)]
        coordinates = [column for term in terms for column in term.coordinates(rows)]
        coordinates = list({id(column): column for column in coordinates}.values())
        cells = Cells.of([group, *memberships, *coordinates], len(rows))
        starts = np.flatnonzero(np.diff(group[cells.first], prepend=-1))
        lengths = np.diff(starts, append=len(cells))
        block = np.arange(len(starts))
        if len(starts) > 1:
            shares = [term.families(rows)[1] for term in terms if term.centred]
            columns = [column[cells.first] for column in coordinates + shares]
            for codes in memberships:
                columns.append(codes[cells.first] - np.repeat(codes[cells.first][starts], lengths))
            columns.append(np.zeros(len(cells)) if precisions is None else cells.total(precisions))
            block = _distinct_runs(columns, starts, lengths)
        self.counts = np.bincount(block)
        self.sizes = np.zeros_like(self.counts)
        self.sizes[block] = lengths
        position = np.arange(len(cells)) - np.repeat(starts, lengths)
        self.cells = cells.reordered(np.lexsort((position, np.repeat(block, lengths))))
        self.rows = rows.take(self.cells.first)
        self.block_of_group = np.sort(block)
        self._pools: deque[tuple[object, Schedule, Pools]] = deque(maxlen=_KEPT_DESIGNS)

    @cached_property
    def shared(self) -> Schedule:
        """One factor for each distinct block."""
        n = self.sizes
        firsts = offsets(n * self.counts)
        entries = offsets(n * (n + 1) // 2)
        return Schedule.of(n, self.counts, firsts, self.counts, entries, offsets(n**2))

    @cached_property
    def separate(self) -> Schedule:
        """One factor for each group."""
        if len(self.block_of_group) == len(self.sizes):
            return self.shared
        n, _, _, strides, entries, _ = self.shared.table[self.block_of_group].T
        firsts = ranges(self.shared.table[:, FIRST], self.counts)
        return Schedule.of(n, np.ones_like(n), firsts, strides, entries, offsets(n**2))

    @cached_property
    def places(self) -> Array:
        """Each cell's group, and its position in that."""
        n, _, firsts, strides, _, _ = self.separate.table.T
        group = np.repeat(np.arange(len(n)), n)
        position = ranges(np.zeros_like(n), n)
        places = np.empty((2, len(group)), dtype=np.intp)
        places[:, firsts[group] + position * strides[group]] = group, position
        return places

    @cached_property
    def leaders(self) -> Array:
        """For each cell, the one at its position in the first group with the same block."""
        group, position = self.places
        blocks = self.shared.table[self.block_of_group[group]]
        return blocks[:, FIRST] + position * blocks[:, STRIDE]

    @cached_property
    def diagonal(self) -> Array:
        """The packed entry that holds each cell's variance."""
        group, position = self.places
        return self.separate.table[group, ENTRY] + position * (position + 3) // 2

    @cached_property
    def points(self) -> tuple[Array, Array]:
        """The cells of each block's first group in turn, and where that block starts among them."""
        n = self.sizes
        cells = np.repeat(self.shared.table[:, FIRST], n)
        cells += ranges(np.zeros_like(n), n) * np.repeat(self.counts, n)
        return cells, np.repeat(offsets(n), n)

    @cached_property
    def pairs(self) -> Pairs:
        """The pairs of cells that the packed entries stand for."""
        cells, firsts = self.points
        lengths = np.arange(1, len(cells) + 1) - firsts
        return Pairs(
            self.rows, self.rows, np.repeat(cells, lengths), cells[ranges(firsts, lengths)]
        )

    def factor_of_group(self, schedule: Schedule) -> Array:
        """Each group's row in one of the two schedules."""
        groups = np.arange(len(self.block_of_group))
        return self.block_of_group if schedule is self.shared else groups

    def pools(self, design: Array | sparse.csr_array, schedule: Schedule) -> Pools:
        """The design's pools, which are kept for the latest few designs."""
        for known, its_schedule, pools in tuple(self._pools):
            if known is design and its_schedule is schedule:
                return pools
        spans = self.separate.table[:, [FIRST, SIZE, STRIDE]].tolist()
        cells = [np.arange(first, first + n * stride, stride) for first, n, stride in spans]
        pools = Pools.of(design, schedule, cells, self.factor_of_group(schedule))
        self._pools.append((design, schedule, pools))
        return pools

    def links(self, new: Rows, terms: Sequence[Term], whole: bool = False) -> Iterable[Links]:
        """The links that `terms` make, in chunks unless they are wanted `whole`."""
        groupings = frozenset(term.by for term in terms)
        groups, rows = new.remember((self, groupings), lambda: self._neighbours(new, groupings))
        ends = np.cumsum(self.separate.table[groups, SIZE])
        if len(ends) and ends[-1] <= CHUNK_ENTRIES:
            return new.remember((self, groupings, Links), lambda: [self._link(new, groups, rows)])
        return self._in_chunks(new, groups, rows, ends // (np.inf if whole else CHUNK_ENTRIES // 4))

    def _in_chunks(self, new: Rows, groups: Array, rows: Array, chunk: Array) -> Iterator[Links]:
        for number in np.unique(chunk):
            own = slice(*np.searchsorted(chunk, [number, number + 1]))
            yield self._link(new, groups[own], rows[own])

    def _neighbours(self, new: Rows, groupings: Iterable[tuple[Key, ...]]) -> tuple[Array, Array]:
        """Each pair of a group and a new row that one of the groupings joins, sorted."""
        found = [np.zeros(0, dtype=np.intp)]
        for by in groupings:  # a new row may pair a known state with another region
            own = self.rows.groups(by)
            of_level = np.full(len(own.levels) + 1, -1)
            of_level[own.codes] = self.places[0]
            group = of_level[np.minimum(new.groups(by).codes, len(own.levels))]
            found.append((group * len(new) + np.arange(len(new)))[group >= 0])
        return np.divmod(np.unique(np.concatenate(found)), max(len(new), 1))

    def _link(self, new: Rows, groups: Array, rows: Array) -> Links:
        distinct, starts, counts = np.unique(groups, return_index=True, return_counts=True)
        n, _, firsts, strides, entries, squares = self.separate.table[distinct].T
        cells = np.repeat(firsts, n) + ranges(np.zeros_like(n), n) * np.repeat(strides, n)
        widths = np.repeat(counts, n)
        left = rows[ranges(np.repeat(starts, n), widths)]
        columns = n, counts, offsets(n * counts), counts, entries
        return Links(
            Pairs(new, self.rows, left, np.repeat(cells, widths)),
            Schedule.of(*columns, self.shared.table[self.block_of_group[distinct], SQUARE]),
            Schedule.of(*columns, squares),
        )


def _distinct_runs(columns: Sequence[Array], starts: Array, lengths: Array) -> Array:
    """A code for each run of rows, in order of appearance, that equal runs share."""
    table = np.column_stack(columns).astype(float)
    seen: dict[bytes, int] = {}
    runs = (table[start : start + n].tobytes() for start, n in zip(starts, lengths, strict=True))
    return np.array([seen.setdefault(run, len(seen)) for run in runs])


def nested(rows: Rows, fine: tuple[Key, ...], coarse: tuple[Key, ...]) -> bool:
    """Whether each group of `fine` lies within one group of `coarse`."""
    if set(coarse) <= set(fine) or not fine:
        return set(coarse) <= set(fine)
    inner = rows.groups(fine).codes
    outer = rows.groups(coarse).codes
    parent = np.zeros(inner.max(initial=0) + 1, dtype=np.intp)
    parent[inner] = outer
    return bool((parent[inner] == outer).all())
