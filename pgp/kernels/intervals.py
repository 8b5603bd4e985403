"""The distribution of the lag x − x′, for x and x′ uniform on two intervals.

It is a trapezoid. Cut at its corners and at 0, where kernels have their kink, it is a few
segments with a linear weight. Sums over those have no cancellation, whatever the widths.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pgp.core.arrays import Array, Value, add_at, is_tensor, namespace, ranges
from pgp.inputs import Key, Pairs, Rows

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(8)
_NODES = (_NODES + 1) / 2
_TWO_NODES = (0.5 - 3**0.5 / 6, 0.5 + 3**0.5 / 6)
_TOWARDS_NEAR = _WEIGHTS / 2 * (1 - _NODES)
_TOWARDS_FAR = _WEIGHTS / 2 * _NODES


def widths_of(rows: Rows, key: Key) -> Array:
    """The width of each row's interval in the column: 0 for a point."""
    return rows.widths[key] if key in rows.widths else np.zeros(len(rows))


@dataclass(frozen=True)
class Lags:
    """Segments on which the lag is ``sign * (near + t * length)``, for t from 0 to 1.

    The density of t runs from `near_weight` to `far_weight`. Each belongs to one of `count` pairs.
    """

    count: int
    pair: Array
    sign: Array
    near: Array
    length: Array
    near_weight: Array
    far_weight: Array

    @classmethod
    def between(cls, flat: Pairs, key: Key) -> "Lags":
        """For a list of pairs, each with an interval on at least one side."""
        widths = flat.spread(*(widths_of(side, key) for side in flat.sides))
        return cls.of(flat.lags((key,))[0], *widths)

    @classmethod
    def of(cls, gap: Array, left: Array, right: Array) -> "Lags":
        """For intervals of widths `left` and `right`, whose lower ends differ by `gap`."""
        narrow = np.minimum(left, right)
        wide = np.maximum(left, right)
        # The trapezoid's top, rise and fall: a start, a length, and the height at either end.
        sides = [(gap + (narrow - right), wide - narrow, 1.0, 1.0)]
        if narrow.any():
            sides += [(gap - right, narrow, 0.0, 1.0), (gap + (wide - right), narrow, 1.0, 0.0)]
        segments = []
        for start, whole, first, last in sides:
            below = np.clip(-start, 0, whole)
            for sign, length, outer in ((-1.0, below, first), (1.0, whole - below, last)):
                pair = np.flatnonzero(length)
                near = start[pair] if sign > 0 else -(start[pair] + whole[pair])
                inner = first + (last - first) * (below[pair] / whole[pair])
                share = length[pair] / wide[pair]
                signs = np.full(len(pair), sign)
                weights = (inner * share, outer * share)
                segments.append((pair, signs, np.maximum(near, 0), length[pair], *weights))
        return cls(len(gap), *map(np.concatenate, zip(*segments, strict=True)))

    def integrate(
        self,
        function: Callable[[Value], Value],
        tails: Callable[[Value], tuple[Value, Value]],
        unit: Value,
    ) -> Value:
        """Each segment's share of the mean of ``function(|lag| / unit)``.

        `tails` gives the function's first two integrals to infinity. Their differences cancel on
        segments shorter than `unit`, and there eight Gauss points are exact to rounding.
        """
        near = self.near / unit
        length = self.length / unit

        def by_gauss(at: Array | slice) -> Value:
            values = function(near[at][:, None] + length[at][:, None] * _NODES)
            inner, outer = (values.dot(rule) for rule in (_TOWARDS_NEAR, _TOWARDS_FAR))
            return self.near_weight[at] * inner + self.far_weight[at] * outer

        def by_tails(at: Array | slice) -> Value:
            step = namespace(length).maximum(length[at], 0.5)
            inner, outer = map(tails, (near[at], near[at] + step))
            mean = (inner[1] - outer[1]) / step
            total = self.near_weight[at] * (inner[0] - mean)
            return (total + self.far_weight[at] * (mean - outer[0])) / step

        if is_tensor(length) and np.array_equal(self.near_weight, self.far_weight):
            # A graph takes both branches. One difference cancels so little that two points do.
            inner, outer = (function(near + length * node) for node in _TWO_NODES)
            mean = (tails(near)[0] - tails(near + length)[0]) / length
            return self.near_weight * namespace(mean).where(
                length < 2e-3, (inner + outer) / 2, mean
            )
        if is_tensor(length):
            every = slice(None)
            return namespace(length).where(length < 1, by_gauss(every), by_tails(every))
        short = length < 1
        shares = np.empty(len(length))
        shares[short] = by_gauss(short)
        shares[~short] = by_tails(~short)
        return shares

    def totals(self, shares: Value) -> Value:
        """The sum over each pair's segments."""
        return add_at(self.pair, shares, self.count)


def cut(start: Array, length: Array, breaks: Array) -> tuple[Array, Array, Array]:
    """Split intervals at the `breaks` inside them.

    Returns each part's interval, and its offset and size as shares of that interval.
    """
    breaks = np.unique(breaks)
    first = np.searchsorted(breaks, start, side="right")
    counts = np.maximum(np.searchsorted(breaks, start + length) - first, 0) + 1
    owner = np.repeat(np.arange(len(start)), counts)
    after = ranges(first, counts)
    inner = after > first[owner]
    offset = np.zeros(len(owner))
    offset[inner] = (breaks[after[inner] - 1] - start[owner[inner]]) / length[owner[inner]]
    end = np.where(np.roll(inner, -1), np.roll(offset, -1), 1.0)
    return owner, offset, end - offset
