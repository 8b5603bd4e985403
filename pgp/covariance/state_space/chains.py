"""Rows laid out as Markov chains, and the compiled filter that runs along them."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pgp.backend.ops import Primitive
from pgp.backend.routine import Routine
from pgp.core.arrays import Array, Value, is_tensor, ndim, spread, stack
from pgp.covariance.state_space.any_size import any_filter, any_gradient
from pgp.covariance.state_space.dynamics import OMITTED, OSCILLATOR, SLOPE, VALUE
from pgp.covariance.state_space.gradient import gradient_shapes, kalman_gradient
from pgp.covariance.state_space.kalman import INPUTS, OUTPUTS, filter_shapes, kalman_filter
from pgp.inputs import Key, Pairs, Rows
from pgp.parameters.values import per_row
from pgp.terms import Term


def _filter(size: int) -> Primitive:
    taken = f"{INPUTS} {OUTPUTS} f2 f0 f2"
    forward = kalman_filter if size else any_filter
    backward = kalman_gradient if size else any_gradient
    return Primitive(
        Routine(forward, INPUTS, OUTPUTS, filter_shapes, size),
        Routine(backward, taken, "f3 f1 f2 f3 f2 f2 f1", gradient_shapes, size),
        results=3,
        gradients=3,
        twin="pgp.covariance.state_space.jax_twin:kalman_filter",
    )


FILTERS = tuple(_filter(size) for size in range(7))
"""One for a state of any size, and then those that are unrolled, which gains less as it grows."""


def filter_for(size: int) -> Primitive:
    """The filter for a state of this size."""
    return FILTERS[size if size < len(FILTERS) else 0]


class Filtered(NamedTuple):
    """The outputs of `kalman_filter`."""

    values: Value
    logdet: Value
    nuggets: Value
    least: Value
    variances: Value
    saved: Value
    tape: Value
    work: Value


def chain_of(term: Term, rows: Rows) -> tuple[tuple[Key, ...], Key] | None:
    """The grouping and column along which the term is a Markov chain, if there are any."""
    if term.scope != term.by or term.kernel.finite:
        return None
    form = term.kernel.state_space(rows.take(slice(0, 1)))
    if form is None:
        return None
    # Hyperparameters must be constant along each chain.
    labels = {key for by in term.reads(rows).labelled for key in rows.keys(by)}
    return (term.by, form[1]) if labels <= set(term.by) else None


def readings_of(rows: Rows, key: Key) -> Array:
    """What each row reads of a function of the column `key`. Slopes by other columns are 0."""
    readings = np.full(1 if rows.pointwise else len(rows), VALUE)
    for wrt, flags in rows.slope_flags.items():
        readings = np.where(flags, SLOPE if wrt == key else OMITTED, readings)
    return readings


class Chains:
    """The `order`ed rows, which are sorted by group and then by the column `key`."""

    def __init__(self, rows: Rows, by: tuple[Key, ...], key: Key, order: Array) -> None:
        self.key = key
        self.times = rows.numbers(key)[order]
        group = rows.groups(by).codes[order] if by else np.zeros(len(order), dtype=int)
        self.starts = np.append(np.flatnonzero(np.diff(group, prepend=-1)), len(order))
        self.heads = rows.take(order[self.starts[:-1]]).plain()

    def __len__(self) -> int:
        return len(self.heads)

    @cached_property
    def common_length(self) -> int:
        """The length of each chain if there are several, all at the same times; and else 0."""
        first = self.times[: self.starts[1]]
        are_alike = np.array_equal(self.starts, len(first) * np.arange(len(self) + 1))
        are_alike = are_alike and np.array_equal(self.times, np.tile(first, len(self)))
        return len(first) if len(self) > 1 and are_alike else 0

    def models(self, terms: Sequence[Term]) -> Array:
        """Each term's model."""
        forms: list[Any] = [term.kernel.state_space(self.heads) for term in terms]
        return np.array([OSCILLATOR if len(form) > 3 else form[0] for form in forms])

    def parameters(self, terms: Sequence[Term]) -> Value:
        """The terms' rates, sds and dampings: for each chain, or once if all have the same."""
        values = []
        for term in terms:
            form: Any = term.kernel.state_space(self.heads)
            values += [form[2], per_row(term.kernel.sd, self.heads), sum(form[3:], 0.0)]
        if any(map(ndim, values)):
            by_chain = stack([spread(value, len(self)) for value in values], axis=1)
            return by_chain.reshape((len(self), len(terms), 3))
        shared = stack(values) if any(map(is_tensor, values)) else np.array(values)
        return shared.reshape((1, len(terms), 3))

    def require_slopes(self, terms: Sequence[Term]) -> None:
        """Raise if any of the terms is too rough to have a slope."""
        for term in terms:
            term.kernel.jet(Pairs.diagonal(self.heads.chunk(slice(0, 1))), self.key)
