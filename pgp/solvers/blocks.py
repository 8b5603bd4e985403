"""Independent groups: a block-diagonal covariance, in which equal blocks are factored once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import lapack

from pgp.compiled import blocks as routines
from pgp.core.arrays import Array, Value, ranges
from pgp.core.limits import chunks
from pgp.inputs import Key, Pairs, Rows
from pgp.solvers.base import Cells, NotPositiveError, Solver, Structure
from pgp.terms import INDEPENDENT, Term, total_covariance

_OWN_BATCH = 100_000  # entries from which a shared block is broadcast rather than copied


@dataclass(frozen=True)
class Batch:
    """Blocks of one size: the cells of each, and which of the distinct `entries` it has."""

    cells: Array
    entries: Array
    pattern: Array


class Blocks(Structure):
    """One block for each level of `by`.

    Blocks are the same if their inputs and `precisions` are; with None, no two are.
    """

    name = "blocks"

    def __init__(
        self, terms: Sequence[Term], rows: Rows, by: tuple[Key, ...], precisions: Array | None
    ) -> None:
        self.by = by
        block = rows.groups(by).codes if by else np.zeros(len(rows), dtype=np.intp)
        grouping = [codes for term in terms for codes in term.membership(rows)]
        coordinates = [column for term in terms for column in term.coordinates(rows)]
        coordinates = list({id(column): column for column in coordinates}.values())
        cells = Cells.of([block, *grouping, *coordinates], len(rows))
        starts = np.flatnonzero(np.diff(block[cells.first], prepend=-1))
        lengths = np.diff(starts, append=len(cells))
        pattern = np.arange(len(starts))
        if precisions is not None and len(starts) > 1:
            shares = [t.families(rows)[1] for t in terms if t.coupling != INDEPENDENT]
            relative = [
                c[cells.first] - np.repeat(c[cells.first][starts], lengths) for c in grouping
            ]
            columns = [c[cells.first] for c in coordinates + shares]
            pattern = _patterns([*relative, *columns, cells.total(precisions)], starts, lengths)
        self.counts = np.bincount(pattern)
        self.sizes = np.zeros_like(self.counts)
        self.sizes[pattern] = lengths
        position = np.arange(len(cells)) - np.repeat(starts, lengths)
        self.cells = cells.reordered(np.lexsort((position, np.repeat(pattern, lengths))))
        self.rows = rows.take(self.cells.first)
        self.offsets = np.cumsum(self.sizes * self.counts) - self.sizes * self.counts
        self.reason = (
            f"{len(starts):,} independent groups by {list(by)}, the largest with "
            f"{lengths.max(initial=0):,} distinct inputs, share {len(self.sizes):,} factorisations"
        )

    @cached_property
    def pairs(self) -> Pairs:
        """The lower triangle of each distinct block, row by row."""
        position = ranges(np.zeros_like(self.sizes), self.sizes)
        offset, stride = (np.repeat(v, self.sizes) for v in (self.offsets, self.counts))
        i = np.repeat(offset + position * stride, position + 1)
        j = ranges(np.zeros_like(position), position + 1) * np.repeat(stride, position + 1)
        return Pairs(self.rows, self.rows, i, j + np.repeat(offset, position + 1))

    @cached_property
    def batches(self) -> list[Batch]:
        """The blocks arranged for batched linear algebra."""
        triangles = self.sizes * (self.sizes + 1) // 2
        packed = np.cumsum(triangles) - triangles
        alone = self.counts * self.sizes**2 > _OWN_BATCH
        keys = np.where(alone, -1 - np.arange(len(alone)), self.sizes)
        batches = []
        for key in np.unique(keys):
            members = np.flatnonzero(keys == key)
            counts, position = self.counts[members], np.arange(self.sizes[members[0]])
            first = ranges(self.offsets[members], counts)
            high, low = np.maximum.outer(position, position), np.minimum.outer(position, position)
            batches.append(
                Batch(
                    cells=first[:, None] + position * np.repeat(counts, counts)[:, None],
                    entries=packed[members][:, None, None] + high * (high + 1) // 2 + low,
                    pattern=np.repeat(np.arange(len(members)), counts),
                )
            )
        return batches

    @cached_property
    def places(self) -> Array:
        """For each cell: its batch, its block within that, and its position in the block."""
        places = np.empty((len(self.cells), 3), dtype=np.intp)
        for number, batch in enumerate(self.batches):
            places[batch.cells, 0] = number
            places[batch.cells, 1], places[batch.cells, 2] = np.indices(batch.cells.shape)
        return places

    def cost(self, columns: int) -> tuple[float, float]:
        n = self.sizes.astype(float)
        flops = (n**3 + 150 * n**2 + 2e4 + 6 * n**2 * self.counts * columns).sum()
        return flops, 6 * (n**2).sum() + 4 * len(self.cells) * columns

    def factor(self, terms: Sequence[Term], noise: Array) -> Solver:
        return BlockSolver(self, self.ingredients(terms)[0], noise)

    def ingredients(self, terms: Sequence[Term]) -> list[Value]:
        return [total_covariance(terms, self.pairs)]

    def whiten(
        self, ingredients: Sequence[Value], noise: Value | None, values: Value
    ) -> tuple[Value, Value]:
        added = np.zeros(len(self.cells)) if noise is None else noise
        return routines.WHITEN(
            ingredients[0], added, values, self.sizes, self.counts, noise is None
        )[:2]

    def colour(self, ingredients: Sequence[Value], white: Value) -> tuple[Value, Value]:
        values, nuggets, _ = routines.COLOUR(
            ingredients[0], white[:, None], self.sizes, self.counts
        )
        pattern = np.repeat(np.arange(len(self.sizes)), self.sizes * self.counts)
        diagonal = np.flatnonzero(self.pairs.i == self.pairs.j)
        variance = ingredients[0][np.repeat(diagonal, np.repeat(self.counts, self.sizes))]
        return values[:, 0], nuggets[pattern] * variance + routines.FLOOR * (nuggets[pattern] > 0)

    def neighbours(self, new: Rows, groupings: set[tuple[Key, ...]]) -> list["Neighbours"]:
        """The blocks that new rows are correlated with, through terms with these groupings."""
        links = []
        for by in groupings:  # a new row may pair a known state with another region
            groups = self.rows.groups(by)
            of_group = np.full((len(groups.levels) + 1, 2), -1)
            of_group[groups.codes] = self.places[:, :2]
            place = of_group[np.minimum(new.groups(by).codes, len(groups.levels))]
            links.append(np.column_stack([place, np.arange(len(new))])[place[:, 0] >= 0])
        numbers, blocks, rows = np.unique(np.vstack(links), axis=0).T
        found = []
        for number in np.unique(numbers):
            members, batch = np.flatnonzero(numbers == number), self.batches[number]
            for part in chunks(
                len(members), 4 * batch.cells.shape[1] ** min(2, len(batch.entries))
            ):
                at = members[part]
                pairs = Pairs(new, self.rows, rows[at][:, None], batch.cells[blocks[at]])
                found.append((number, rows[at], blocks[at], pairs))
        return found


type Neighbours = tuple[int, Array, Array, Pairs]
"""A batch's number, some new rows, their blocks in it, and the pairs between those."""


def _patterns(columns: Sequence[Array], starts: Array, lengths: Array) -> Array:
    """A code for each block that is shared by blocks with equal rows."""
    table, seen = np.column_stack(columns).astype(float), dict[bytes, int]()
    signatures = (
        table[start : start + n].tobytes() for start, n in zip(starts, lengths, strict=True)
    )
    return np.array([seen.setdefault(signature, len(seen)) for signature in signatures])


class BlockSolver(Solver):
    """Holds L⁻¹ for each distinct block."""

    def __init__(self, structure: Blocks, packed: Array, noise: Array) -> None:
        self.structure, self.logdet, self.inverses = structure, 0.0, []
        for batch in structure.batches:
            blocks, diagonal = packed[batch.entries], np.arange(batch.cells.shape[1])
            first = np.searchsorted(batch.pattern, np.arange(len(blocks)))
            blocks[:, diagonal, diagonal] += noise[batch.cells[first]]
            try:
                factors = np.linalg.cholesky(blocks)
            except np.linalg.LinAlgError as error:
                raise NotPositiveError from error
            pivots = factors[:, diagonal, diagonal] ** 2
            self.logdet += np.log(pivots)[batch.pattern].sum()
            self.least_pivot = min(self.least_pivot, (pivots / blocks[:, diagonal, diagonal]).min())
            self.inverses.append(np.array([lapack.dtrtri(f, lower=1)[0] for f in factors]))

    def whiten(self, values: Array) -> Array:
        return self._multiply(values, transpose=False)

    def solve(self, values: Array) -> Array:
        return self._multiply(self.whiten(values), transpose=True)

    def inverse_diagonal(self) -> Array:
        diagonal = np.empty(len(self.structure.cells))
        for batch, inverses in zip(self.structure.batches, self.inverses, strict=True):
            diagonal[batch.cells] = (inverses**2).sum(axis=1)[batch.pattern]
        return diagonal

    def inverse_block(self, index: Array, size: int) -> Array:
        places, block = self.structure.places[index], np.zeros((len(index), len(index)))
        owners = places[:, 0] * size + places[:, 1]
        for owner in np.unique(owners):
            at, (number, member) = np.flatnonzero(owners == owner), divmod(owner, size)
            columns = self._inverse(number, np.array([member]))[0][:, places[at, 2]]
            block[at[:, None], at] = columns.T @ columns
        return block

    def predict(self, terms: Sequence[Term], new: Rows, values: Array) -> Array:
        solved, result = self.solve(values), np.zeros((len(new), values.shape[1]))
        for _, rows, _, pairs in self._neighbours(terms, new):
            cross = total_covariance(terms, pairs)
            for part in chunks(values.shape[1], cross.size):
                np.add.at(result[:, part], rows, (cross[:, None] @ solved[:, part][pairs.j])[:, 0])
        return result

    def variance(self, terms: Sequence[Term], new: Rows) -> Array:
        variance = total_covariance(terms, Pairs.diagonal(new)).copy()
        for number, rows, blocks, pairs in self._neighbours(terms, new):
            white = self._inverse(number, blocks) @ total_covariance(terms, pairs)[:, :, None]
            np.subtract.at(variance, rows, (white**2).sum(axis=(1, 2)))
        return variance

    def _neighbours(self, terms: Sequence[Term], new: Rows) -> list[Neighbours]:
        groupings = {term.by for term in terms}
        key = (self.structure, frozenset(groupings))
        return new.remember(key, lambda: self.structure.neighbours(new, groupings))

    def _inverse(self, number: int, blocks: Array | slice) -> Array:
        inverses = self.inverses[number]
        return (
            inverses
            if len(inverses) == 1
            else inverses[self.structure.batches[number].pattern[blocks]]
        )

    def _multiply(self, values: Array, transpose: bool) -> Array:
        result = np.empty(values.shape)
        for number, batch in enumerate(self.structure.batches):
            inverse = self._inverse(number, slice(None))
            result[batch.cells] = (inverse.mT if transpose else inverse) @ values[batch.cells]
        return result
