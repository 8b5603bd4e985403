"""Block-diagonal S = K + noise, factorised. A new row is correlated only with its own groups."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import sparse

from pgp.backend.ops import hold
from pgp.core.arrays import Array, Value, is_tensor, namespace, ranges
from pgp.covariance.base import Covariance, Factor, Names
from pgp.covariance.blocks.batches import solve_in_batches, suits_batches
from pgp.covariance.blocks.gram import GRAM
from pgp.covariance.blocks.layout import COUNT, FIRST, SIZE, SQUARE, Schedule, offsets
from pgp.covariance.blocks.partition import Links, Partition
from pgp.covariance.blocks.solves import DEVIANCE, FACTORISE, SOLVE, WHITEN
from pgp.inputs import Pairs, Rows
from pgp.terms import Term, total_covariance


class PackedFactor(Factor):
    """The algebra of packed blocks plus noise, which needs no rows."""

    def __init__(self, schedule: Schedule, packed: Value, noise: Value) -> None:
        self.schedule = schedule
        self.packed = packed
        self.noise = noise
        tape = FACTORISE(hold(packed), hold(noise), *schedule)
        self.inverses = tape[0]
        self._logdet = tape[1]
        if is_tensor(self.inverses):
            self.logdet = self._deviance(np.zeros(schedule.extent[0]))[0]
        else:
            self.logdet = float(tape[1])
            self.least_pivot = float(tape[2])

    def solve(self, values: Value) -> Value:
        return SOLVE(self.packed, self.noise, values, self.inverses, *self.schedule)[0]

    def quadratic(self, residual: Value) -> Value:
        return self._deviance(residual)[1]

    def deviance(self, residual: Value) -> Value:
        logdet, quadratic = self._deviance(residual)
        # A fixed determinant stays out of the graph, whose gradient then inverts nothing.
        return (logdet if is_tensor(self.logdet) else self.logdet) + quadratic

    def deviance_and_solve(self, residual: Value, vector: Value) -> tuple[Value, Value]:
        if is_tensor(self.logdet) and suits_batches(self.schedule):
            return solve_in_batches(self.packed, self.noise, residual, vector, self.schedule)
        return self.deviance(residual), self.solve(vector[:, None])[:, 0]

    def whiten(self, values: Array) -> Array:
        return WHITEN(values, self.inverses, *self.schedule)[0]

    def _deviance(self, residual: Value) -> tuple[Value, ...]:
        tape = self.inverses, self._logdet
        return DEVIANCE(self.packed, self.noise, residual, *tape, *self.schedule)[:2]


class BlockFactor(PackedFactor):
    """Holds L⁻¹ for each factor of one of the partition's two schedules."""

    def __init__(
        self,
        covariance: Covariance,
        partition: Partition,
        schedule: Schedule,
        packed: Value,
        noise: Value,
    ) -> None:
        super().__init__(schedule, packed, noise)
        self.covariance = covariance
        self.partition = partition

    def gram(self, design: Value | sparse.csr_array) -> Value:
        if is_tensor(design):
            return namespace(design).dot(design.T, self.solve(design))
        pools = self.partition.pools(design, self.schedule)
        return GRAM(self.packed, self.noise, self.inverses, *self.schedule, *pools)[0]

    def inverse_diagonal(self) -> Array:
        n = self.schedule.table[:, SIZE]
        column = ranges(np.repeat(offsets(n), n), np.repeat(n, n))
        totals = np.bincount(column, self.inverses**2)
        group, position = self.partition.places
        return totals[offsets(n)[self.partition.factor_of_group(self.schedule)[group]] + position]

    def inverse_blocks(self, groups: Sequence[Array]) -> Iterator[Array]:
        factors = self.partition.factor_of_group(self.schedule)
        for rows in groups:
            owners, positions = self.partition.places[:, rows]
            block = np.zeros((len(rows), len(rows)))
            for owner in np.unique(owners):
                own = np.flatnonzero(owners == owner)
                n, start = self.schedule.table[factors[owner], [SIZE, SQUARE]]
                columns = self.inverses[start : start + n * n].reshape(n, n)[:, positions[own]]
                block[own[:, None], own] = columns.T @ columns
            yield block

    def mean(self, new: Rows, names: Names, values: Array) -> Array:
        terms = self.terms_of(names)
        solved = self.solve(values)
        mean = np.zeros((len(new), values.shape[1]))
        for links in self.partition.links(new, terms):
            pairs = links.pairs
            cross = total_covariance(terms, pairs)
            if values.shape[1] == 1:
                mean[:, 0] += np.bincount(pairs.i, cross * solved[pairs.j, 0], len(new))
            else:
                shape = len(new), len(solved)
                mean += sparse.coo_array((cross, (pairs.i, pairs.j)), shape).tocsr() @ solved
        return mean

    def variance(self, new: Rows, names: Names) -> Array:
        terms = self.terms_of(names)
        variance = np.array(total_covariance(terms, Pairs.diagonal(new)))
        for links in self.partition.links(new, terms):
            variance -= np.bincount(links.pairs.i, self._whiten_cross(terms, links) ** 2, len(new))
        return variance

    def cross_covariance(self, new: Rows, names: Names, others: Names) -> Array:
        shared = self.terms_of(set(names) & set(others))
        covariance = np.array(total_covariance(shared, Pairs.matrix(new)))
        for links in self.partition.links(new, self.terms_of({*names, *others}), whole=True):
            left = self._whiten_cross(self.terms_of(names), links)
            right = self._whiten_cross(self.terms_of(others), links)
            for n, count, first in links.shared.table[:, [SIZE, COUNT, FIRST]].tolist():
                own = slice(first, first + n * count)
                rows = links.pairs.i[first : first + count]
                explained = left[own].reshape(n, count).T @ right[own].reshape(n, count)
                covariance[rows[:, None], rows] -= explained
        return covariance

    def _whiten_cross(self, terms: Sequence[Term], links: Links) -> Array:
        """L⁻¹ times the terms' covariance between each linked group and new row."""
        schedule = links.shared if self.schedule is self.partition.shared else links.separate
        cross = total_covariance(terms, links.pairs)
        return WHITEN(cross[:, None], self.inverses, *schedule)[0][:, 0]
