"""A switch from one kernel to another."""

from typing import Any

import numpy as np
from scipy import special

from pgp.core.arrays import Array, Value, is_tensor, join, namespace
from pgp.core.tree import describe_call
from pgp.errors import InputError
from pgp.inputs import Key, Pairs, Rows
from pgp.inputs.columns import NUMBERS
from pgp.inputs.rows import as_keys
from pgp.kernels.base import Jet, Kernel, Sum, by_side
from pgp.kernels.nonstationary import require_kernel
from pgp.parameters.values import (
    ANY_SIGN,
    PerGroup,
    length,
    parameter,
    per_column,
    per_row,
    positions,
    require_kind,
)


class ChangePoint(Kernel):
    """F = (1 − s) F₁ + s F₂ for independent F₁ and F₂, where s = logistic((x − at) / width).

    Parameters
    ----------
    before, after : Kernel
        The kernels of F₁ and F₂.
    at : float, date, tensor or PerGroup
        Where the two have equal weight. On dates, a number or tensor counts days from 1970.
    width : float, duration, tensor or PerGroup
        The switch goes from 12% to 88% within two widths either side of `at`.
    on : str or int, optional
        The column along which it switches. By default, the one that the kernels name.

    Examples
    --------
    >>> from pgp.kernels import Matern32
    >>> kernel = ChangePoint(Matern32("90D"), Matern32("10D"), at="2020-03-15", width="7D")
    """

    before: Kernel
    after: Kernel
    at: Value
    at_kind: str
    transition: Value
    """The argument `width`, under a name that leaves the method `width` free."""
    timed: tuple[int, ...]
    positive = ("transition",)

    def __init__(
        self, before: Kernel, after: Kernel, at: Any, width: Any, *, on: Any = None
    ) -> None:
        kind = NUMBERS
        if not is_tensor(at) and not isinstance(at, PerGroup):
            at, kind = positions(at, "at")
        width, timed = length(width, "width")
        super().__init__(
            before=require_kernel(before, self),
            after=require_kernel(after, self),
            at=parameter(at, "at", ANY_SIGN),
            at_kind=kind,
            transition=parameter(width, "width", ANY_SIGN),
            timed=timed,
            on=as_keys(on) or _named_columns(before, after) or None,
        )
        if self.on is not None:
            _sole(self.on)

    def __repr__(self) -> str:
        shown = self.replace(width=self.transition)
        return describe_call(shown, "before", "after", "at", "width")

    @property
    def finite(self) -> bool:
        return self.before.finite and self.after.finite

    def covariance(self, pairs: Pairs) -> Value:
        weights = map(pairs.spread, *map(self._weights, pairs.sides))
        sides = zip((self.before, self.after), weights, strict=True)
        before, after = (a * b * kernel.covariance(pairs) for kernel, (a, b) in sides)
        return before + after

    def jet(self, pairs: Pairs, wrt: Key) -> Jet:
        weights = map(pairs.spread, *map(self._weights, pairs.sides))
        slopes = map(pairs.spread, *map(self._weight_slopes, pairs.sides, by_side(wrt)))
        sides = zip((self.before, self.after), weights, slopes, strict=True)
        before, after = (
            Jet(a * b, da * b, a * db, da * db).times(kernel.jet(pairs, wrt))
            for kernel, (a, b), (da, db) in sides
        )
        return before.plus(after)

    def breaks(self, rows: Rows, key: Key) -> list[Array]:
        fixed = isinstance(self.at, float) and rows.keys(self.on) == (key,)
        return super().breaks(rows, key) + ([np.array([self.at])] if fixed else [])

    def features(self, rows: Rows) -> Value:
        sides = zip((self.before, self.after), self._weights(rows), strict=True)
        return join([weight[:, None] * kernel.features(rows) for kernel, weight in sides], axis=1)

    def slopes(self, rows: Rows, wrt: Key) -> Value:
        kernels = (self.before, self.after)
        sides = zip(kernels, self._weights(rows), self._weight_slopes(rows, wrt), strict=True)
        blocks = [
            slope[:, None] * kernel.features(rows) + weight[:, None] * kernel.slopes(rows, wrt)
            for kernel, weight, slope in sides
        ]
        return join(blocks, axis=1)

    def scale(self, rows: Rows) -> Value:
        return Sum([self.before, self.after]).scale(rows)

    def width(self, rows: Rows) -> int:
        return Sum([self.before, self.after]).width(rows)

    def rescaled(self, factor: Value) -> Kernel:
        return self.replace(before=self.before.rescaled(factor), after=self.after.rescaled(factor))

    def _weights(self, rows: Rows) -> tuple[Value, Value]:
        """1 − s and s at each row."""
        key = _sole(rows.keys(self.on))
        require_kind(rows, key, self.at_kind, "at")
        (width,) = per_column(self.transition, "width", rows, self.on, self.timed)
        distance = (rows.numbers(key) - per_row(self.at, rows)) / per_row(width, rows)
        logistic = namespace(distance).sigmoid if is_tensor(distance) else special.expit
        return logistic(-distance), logistic(distance)

    def _weight_slopes(self, rows: Rows, wrt: Key) -> tuple[Value, Value]:
        before, after = self._weights(rows)
        moving = float(rows.keys(self.on) == (wrt,))
        rise = moving * before * after / per_row(self.transition, rows)
        return -rise, rise


def _named_columns(*kernels: Kernel) -> tuple[Key, ...]:
    """The columns of numbers that the kernels select with ``on=``."""
    named = [key for k in kernels for key in k.on or _named_columns(*k.children())]
    labelled = {key for kernel in kernels for key in kernel.label_columns()}
    return tuple(key for key in dict.fromkeys(named) if key not in labelled)


def _sole(keys: tuple[Key, ...]) -> Key:
    if len(keys) > 1:
        raise InputError(f"ChangePoint switches along one of {list(keys)}. Select it with on=.")
    return keys[0]
