"""Matérn and Brownian kernels on one column, in O(N) through their exact state-space form."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pgp.compiled import kalman
from pgp.compiled.smoother import smoother_for
from pgp.core.arrays import Array, Value, ndim, stack
from pgp.inputs import Key, Pairs, Rows, Stacked
from pgp.parameters.values import per_row
from pgp.solvers.base import Cells, NotPositiveError, Solver, Structure
from pgp.terms import INDEPENDENT, Term


def chain_of(term: Term, rows: Rows) -> tuple[tuple[Key, ...], Key] | None:
    """The grouping and column along which the term is a Markov chain, if there are any."""
    if term.coupling != INDEPENDENT or term.kernel.finite:
        return None
    form = term.kernel.state_space(rows.take(slice(0, 1)))
    # Hyperparameters must be constant along each chain.
    if form is None or not {k for by in term.reads(rows).labelled for k in rows.keys(by)} <= set(
        term.by
    ):
        return None
    return term.by, form[1]


class Chains:
    """Rows in order of group and time, with the arguments that the routines take."""

    def __init__(self, rows: Rows, by: tuple[Key, ...], key: Key, order: Array) -> None:
        self.key, self.order, self.times = key, order, rows.numbers(key)[order]
        group = rows.groups(by).codes[order] if by else np.zeros(len(order), dtype=int)
        self.starts = np.append(np.flatnonzero(np.diff(group, prepend=-1)), len(order))
        self.heads = rows.take(order[self.starts[:-1]])

    @classmethod
    def through(cls, rows: Rows, by: tuple[Key, ...], key: Key) -> "Chains":
        """Chains through all of `rows`."""
        return cls(
            rows, by, key, np.lexsort([rows.numbers(key), *([rows.groups(by).codes] if by else [])])
        )

    def parameters(self, terms: Sequence[Term]) -> tuple[Value, Value, Array]:
        """The (groups, terms) rates and sds, and the terms' orders."""
        forms: list[Any] = [term.kernel.state_space(self.heads) for term in terms]
        sds = [per_row(term.kernel.sd, self.heads) for term in terms]
        ones = np.ones(len(self.heads))
        rates, sds = (
            stack([value if ndim(value) else value * ones for value in values], axis=1)
            for values in ([form[2] for form in forms], sds)
        )
        return rates, sds, np.array([form[0] for form in forms])

    def readouts(self, terms: Sequence[Term], chosen: Sequence[Term], wrt: Key | None) -> Array:
        """(groups, state) weights that read the sum of `chosen`, or its derivative."""
        rates, sds, orders = self.parameters(terms)
        widths, tokens = np.maximum(orders, 1), {term.token for term in chosen}
        weights = np.zeros((len(rates), widths.sum()))
        for t, at in enumerate(np.cumsum(widths) - widths):
            if terms[t].token in tokens and wrt is None:
                weights[:, at] = sds[:, t]
            elif terms[t].token in tokens and wrt == self.key:
                terms[t].kernel.jet(Pairs.diagonal(self.heads), wrt)  # raises if there is none
                weights[:, at + 1] = sds[:, t] * rates[:, t]
                weights[:, at] = -weights[:, at + 1]
        return weights


class StateSpace(Structure):
    """One chain for each level of `by`."""

    name = "state_space"
    reluctance = 1e7

    def __init__(self, terms: Sequence[Term], rows: Rows, by: tuple[Key, ...], key: Key) -> None:
        self.by, self.key = by, key
        self.cells = Cells.of([*terms[0].membership(rows), rows.numbers(key)], len(rows))
        self.rows = rows.take(self.cells.first)
        self.chains = Chains(self.rows, by, key, np.arange(len(self.cells)))
        self.orders = self.chains.parameters(terms)[2]
        self.size = int(np.maximum(self.orders, 1).sum())
        self.reason = (
            f"a Kalman filter with {self.size} state(s) runs along {len(self.cells):,} distinct "
            f"values of {key if isinstance(key, str) else 'the input'}"
            + (f" in {len(self.chains.heads):,} groups" if by else "")
        )

    def cost(self, columns: int) -> tuple[float, float]:
        n, d = len(self.cells), self.size
        flops = n * (2000 + 60 * d**3 + 40 * d**2 * columns)
        return flops, 2 * n * (d * d + (d + 3) * columns + 4)

    def factor(self, terms: Sequence[Term], noise: Array) -> Solver:
        return KalmanSolver(self, terms, noise)

    def ingredients(self, terms: Sequence[Term]) -> list[Value]:
        return list(self.chains.parameters(terms)[:2])

    def whiten(
        self, ingredients: Sequence[Value], noise: Value | None, values: Value
    ) -> tuple[Value, Value]:
        return self._filter(ingredients, noise, values, kalman.WHITEN)[:2]

    def deviance(self, ingredients: Sequence[Value], noise: Value, residual: Value) -> Value:
        noise = noise if ndim(noise) else stack([noise])
        return self._filter(ingredients, noise, residual[:, None], kalman.DEVIANCE)[1]

    def colour(self, ingredients: Sequence[Value], white: Value) -> tuple[Value, Value]:
        values, _, nuggets, *_ = self._filter(ingredients, None, white[:, None], kalman.COLOUR)
        lengths = np.diff(self.chains.starts)
        return values[:, 0], nuggets[np.repeat(np.arange(len(lengths)), lengths)]

    def _filter(self, ingredients: Sequence[Value], noise: Value, values: Value, mode: int) -> Any:
        added = np.zeros(1) if noise is None else noise
        layout = (self.chains.times, self.chains.starts, self.orders)
        return kalman.filter_for(self.size)(
            *ingredients, added, values, *layout, mode, noise is None, kalman.SEGMENT
        )


class KalmanSolver(Solver):
    """Runs the filter, and the smoother, for each question."""

    def __init__(self, structure: StateSpace, terms: Sequence[Term], noise: Array) -> None:
        self.structure, self.terms, self.noise = structure, terms, noise
        self._nothing = np.zeros((len(noise), 0))
        _, self.logdet, _, self.least_pivot, *_ = self._filter(
            structure.chains, noise, self._nothing
        )
        if not np.isfinite(self.logdet):
            raise NotPositiveError

    def whiten(self, values: Array) -> Array:
        return self._filter(self.structure.chains, self.noise, values)[0]

    def solve(self, values: Array) -> Array:
        return self._smooth(self.structure.chains, self.noise, values, (), None)[0]

    def inverse_diagonal(self) -> Array:
        return self._smooth(self.structure.chains, self.noise, self._nothing, (), None)[1]

    def predict(self, terms: Sequence[Term], new: Rows, values: Array) -> Array:
        return self._at(terms, new, values)[0]

    def variance(self, terms: Sequence[Term], new: Rows) -> Array:
        return self._at(terms, new, self._nothing)[1]

    def _at(self, terms: Sequence[Term], new: Rows, values: Array) -> tuple[Array, Array]:
        """Means and variance at `new`, which join the chains as rows with infinite noise."""
        layout, n = self.structure, len(self.noise)
        chains = new.remember(
            layout, lambda: Chains.through(Stacked(layout.rows, new), layout.by, layout.key)
        )
        is_new, source = chains.order >= n, np.minimum(chains.order, n - 1)
        noise = np.where(is_new, np.inf, self.noise[source])
        _, _, means, variance = self._smooth(chains, noise, values[source], terms, new.wrt)
        at = np.empty(len(new), dtype=np.intp)
        at[chains.order[is_new] - n] = np.flatnonzero(is_new)
        return means[at], variance[at]

    def _filter(
        self, chains: Chains, noise: Array, values: Array, taped: bool = False
    ) -> tuple[Any, ...]:
        rates, sds, orders = chains.parameters(self.terms)
        layout, segment = (
            (chains.times, chains.starts, orders),
            len(noise) if taped else kalman.SEGMENT,
        )
        run = kalman.filter_for(self.structure.size).forward
        return run(rates, sds, noise, values, *layout, kalman.WHITEN, 0, segment)

    def _smooth(
        self, chains: Chains, noise: Array, values: Array, chosen: Sequence[Term], wrt: Key | None
    ) -> tuple[Any, ...]:
        rates, sds, orders = chains.parameters(self.terms)
        white, *_, covariances, means = self._filter(chains, noise, values, taped=True)
        layout, readouts = (
            (chains.times, chains.starts, orders),
            chains.readouts(self.terms, chosen, wrt),
        )
        run = smoother_for(self.structure.size)
        return run(rates, sds, noise, white, *layout, covariances, means, readouts)
