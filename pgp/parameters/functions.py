"""Users' own functions of the inputs: how they are called, checked and differentiated."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor.tensor as pt

from pgp.core.arrays import EPSILON, Array, Value, folded, is_tensor, namespace, stack
from pgp.core.tree import Node
from pgp.errors import InputError
from pgp.inputs import Key, On, Rows
from pgp.inputs.rows import Replaced

type Resolver = Callable[["Function", tuple[Any, ...], Callable[[], Value]], Value]
"""Gives the numbers, in one posterior draw, for what a function returns on given rows."""


class Columns(np.ndarray):
    """What a function receives: the selected inputs, which also lend ``x["name"]``."""

    rows: Rows | None = None

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str) or self.rows is None:
            return np.asarray(self)[key]
        (name,) = self.rows.keys((key,))
        if self.rows.holds_labels(name):
            return self.rows.labels(name).to_numpy()
        return self.rows.numbers(name).copy()

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()] if return_scalar else np.asarray(array)


class Function(Node):
    """A user's function. It may return arrays, or tensors that involve model variables."""

    function: Callable[..., Any]
    role: str
    resolver: Resolver | None

    def __init__(self, function: Any, role: str) -> None:
        if not callable(function):
            raise InputError(f"The {role} must be a function of the inputs, not {function!r}.")
        super().__init__(function=function, role=role, resolver=None)

    def __repr__(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__).strip("<>")

    def call(self, key: tuple[Any, ...], compute: Callable[[], Value]) -> Value:
        """The result of `compute`, which calls the function. `key` identifies the call."""
        return compute() if self.resolver is None else self.resolver(self, key, compute)

    def matrix(self, rows: Rows, on: On) -> Value:
        """The function's values, with a row for each input."""
        return self.call((rows, on), lambda: self._evaluate(rows, on))

    def vector(self, rows: Rows, on: On) -> Value:
        """The function's one value for each input."""
        values = self.matrix(rows, on)
        if not is_tensor(values) and values.shape[1] != 1:
            raise InputError(
                f"The {self.role} {self!r} returned shape {values.shape} for {len(rows)} inputs. "
                "It must return one value for each."
            )
        return values[:, 0]

    def slopes(self, rows: Rows, on: On, wrt: Key) -> Array:
        """The derivative of `matrix` by the column `wrt`."""
        shifted = rows.remember(("shifted", wrt), lambda: _shifted(rows, wrt))
        estimates = [
            (self.matrix(above, on) - self.matrix(below, on)) / width[:, None]
            for above, below, width in shifted
        ]
        size = np.abs(self.matrix(rows, on))
        slopes, error = _extrapolate(estimates, [size / w[:, None] for _, _, w in shifted])
        typical = np.abs(slopes).max(axis=0, initial=0) + size.max(axis=0, initial=0) / _reach(
            rows, wrt
        )
        if not (error <= 1e-7 * typical).all():
            raise InputError(
                f"The {self.role} {self!r} is not smooth enough in {wrt!r} at these inputs for its "
                "derivative to be found. Ask for the derivative of the other components."
            )
        return slopes

    def _evaluate(self, rows: Rows, on: On) -> Value:
        result = self.function(argument(rows, on))
        if isinstance(result, list | tuple) and any(map(is_tensor, result)):
            result = pt.stack(result)
        result = folded(result)
        values: Any = (
            result.astype("float64") if is_tensor(result) else np.array(result, dtype=float)
        )
        xp = namespace(values)
        if values.ndim == 0:
            values = xp.broadcast_to(values, (len(rows),))
        if values.ndim == 1:
            values = values[:, None]
        found = values.type.shape if is_tensor(values) else values.shape
        if values.ndim != 2 or found[0] not in (len(rows), None):
            raise InputError(
                f"The {self.role} {self!r} returned shape {found} for {len(rows)} inputs. It must "
                "return one value, or one row of values, for each."
            )
        if not is_tensor(values) and not np.isfinite(values).all() and type(rows) is not _Shifted:
            row = int(np.argmax(~np.isfinite(values).all(axis=1)))
            raise InputError(
                f"The {self.role} {self!r} is not finite at the input "
                f"{[float(column[row]) for column in rows.columns(on)]}. Keep the inputs where it "
                "is defined."
            )
        return values


def argument(rows: Rows, on: On) -> Value:
    """The selected columns as a function receives them: 1-D for one column, else (N, d)."""
    columns = rows.columns(on) if on != () else [np.full(len(rows), np.nan)]
    values = columns[0] if len(columns) == 1 else stack(columns, axis=1)
    if is_tensor(values):
        return values
    lent = np.array(values).view(Columns)
    lent.rows = rows
    return lent


class _Shifted(Replaced):
    """Rows moved by a trial step, which may leave the region where a function is defined."""


_SHRINK = 2.3  # not a whole number, so that no period is stepped over at every size
_STEPS = 24


def _reach(rows: Rows, wrt: Key) -> float:
    column = rows.numbers(wrt)
    return float(np.ptp(column) or np.abs(column).max() or 1.0) if len(rows) else 1.0


def _shifted(rows: Rows, wrt: Key) -> list[tuple[Rows, Rows, Array]]:
    column, shifted = rows.numbers(wrt), list[tuple[Rows, Rows, Array]]()
    reach = max(_reach(rows, wrt), 1e-3 * np.abs(column).max(initial=0))
    for k in range(_STEPS):
        above, below = column + reach / _SHRINK**k, column - reach / _SHRINK**k
        shifted.append((_Shifted(rows, {wrt: above}), _Shifted(rows, {wrt: below}), above - below))
    return shifted


def _extrapolate(estimates: list[Array], rounding: list[Array]) -> tuple[Array, Array]:
    """Richardson-extrapolate central differences; each entry takes its steadiest step."""
    table = np.array(estimates)
    for order in (2, 4, 6):
        table = table[1:] + (table[1:] - table[:-1]) / (_SHRINK**order - 1)
    change = np.abs(np.diff(table, axis=0))
    error = np.maximum(change[1:], change[:-1]) + 4 * EPSILON * np.array(rounding[4:-1])
    # A large step can look steady by missing a narrow feature, so it must agree with the
    # smaller ones to within their own errors.
    error, values = np.nan_to_num(error, nan=np.inf), table[1:-1]
    best, least = values[-1], error[-1]
    for value, bound in zip(values[-2::-1], error[-2::-1], strict=True):
        better = (bound < least) & ~(np.abs(value - best) > 10 * least)
        best, least = np.where(better, value, best), np.where(better, bound, least)
    return best, least
