"""The view of the inputs that kernels and solvers work with."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pgp.core.arrays import Array, Value, join
from pgp.errors import InputError
from pgp.inputs.columns import NUMBERS

type Key = Any
"""A column's name or position."""
type On = tuple[Key, ...] | None


def as_keys(on: Any, what: str = "on") -> On:
    """One or several column names or positions, as a tuple."""
    if on is None:
        return None
    keys = tuple(on) if isinstance(on, list | tuple | range | np.ndarray | pd.Index) else (on,)
    valid = all(isinstance(key, str | int | np.integer) for key in keys)
    if not keys or not valid or len(set(keys)) < len(keys):
        raise InputError(f"{what}={on!r} must name one or more columns, each once.")
    return tuple(str(key) if isinstance(key, str) else int(key) for key in keys)


@dataclass(frozen=True)
class Groups:
    """Each row's group. Codes below ``len(levels)`` are groups seen in the fit."""

    codes: Array
    levels: pd.Index

    @property
    def known(self) -> Array:
        """Which rows belong to a group seen in the fit."""
        return self.codes < len(self.levels)


class Rows:
    """Checked inputs. This class passes every question to `parent`; subclasses change a few.

    Where `wrt` is set, the rows marked by `differentiated` stand for the derivative of F by
    that column rather than for F.
    """

    wrt: Key | None = None
    differentiated: Any = False

    def __init__(self, parent: "Rows", length: int) -> None:
        self.parent, self.length = parent, length
        self._memo: dict[Hashable, Any] = {}

    def __len__(self) -> int:
        return self.length

    @property
    def pointwise(self) -> bool:
        """Whether every row stands for F at a point, rather than for a slope or an average."""
        return self.wrt is None

    def keys(self, on: On) -> tuple[Key, ...]:
        """The columns that `on` selects."""
        return self.parent.keys(on)

    def kind(self, key: Key) -> str:
        """Whether the column holds numbers, dates or durations."""
        return self.parent.kind(key)

    def numbers(self, key: Key) -> Value:
        """A column in float64."""
        return self.parent.numbers(key)

    def labels(self, key: Key) -> pd.Index:
        """A column of labels."""
        return self.parent.labels(key)

    def holds_labels(self, key: Key) -> bool:
        """Whether the column holds text or categories."""
        return self.parent.holds_labels(key)

    def groups(self, by: tuple[Key, ...]) -> Groups:
        """The groups formed by the columns `by`."""
        return self.parent.groups(by)

    def columns(self, on: On) -> list[Value]:
        """The columns that `on` selects, in float64."""
        return [self.numbers(key) for key in self.keys(on)]

    def remember[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Compute something about these rows only once."""
        if key not in self._memo:
            self._memo[key] = compute()
        return self._memo[key]

    def forget(self) -> None:
        """Free what is remembered now, rather than when the collector finds its cycles."""
        self._memo.clear()

    def take(self, index: Array | slice) -> "Rows":
        """Some of the rows."""
        whole = isinstance(index, slice) and index.indices(self.length) == (0, self.length, 1)
        return self if whole else _Subset(self, index)

    def chunk(self, part: slice) -> "Rows":
        """Like `take`, but the same object each time, so that what it remembers is kept."""
        return self.remember(("chunk", part.start, part.stop), lambda: self.take(part))

    def plain(self) -> "Rows":
        """The same rows, standing for F itself."""
        return self if self.wrt is None else self.remember("plain", lambda: Rows(self, self.length))

    def derivative(self, wrt: Key | None) -> "Rows":
        """The same rows, standing for the derivative by the column `wrt`."""
        if wrt is None:
            return self
        rows = Rows(self, self.length)
        rows.wrt, rows.differentiated = self.keys(as_keys(wrt, "wrt"))[0], True
        rows.numbers(rows.wrt)
        return rows


class _Subset(Rows):
    def __init__(self, parent: Rows, index: Array | slice) -> None:
        length = len(range(len(parent))[index] if isinstance(index, slice) else index)
        super().__init__(parent, length)
        self.index, self.wrt = index, parent.wrt
        flags = parent.differentiated
        self.differentiated = flags[index] if np.ndim(flags) else flags

    def numbers(self, key: Key) -> Value:
        return self.remember(("numbers", key), lambda: self.parent.numbers(key)[self.index])

    def labels(self, key: Key) -> pd.Index:
        return self.remember(("labels", key), lambda: self.parent.labels(key)[self.index])

    def groups(self, by: tuple[Key, ...]) -> Groups:
        whole = self.parent.groups(by)
        return self.remember(("groups", by), lambda: Groups(whole.codes[self.index], whole.levels))


class Stacked(Rows):
    """The rows of the fit followed by new ones."""

    def __init__(self, old: Rows, new: Rows) -> None:
        super().__init__(old, len(old) + len(new))
        self.new, self.wrt = new, new.wrt
        if new.wrt is not None:
            self.differentiated = np.arange(len(self)) >= len(old)

    def numbers(self, key: Key) -> Value:
        parts = (self.parent, self.new)
        return self.remember(("numbers", key), lambda: join([p.numbers(key) for p in parts]))

    def labels(self, key: Key) -> pd.Index:
        return self.parent.labels(key).append(self.new.labels(key))

    def groups(self, by: tuple[Key, ...]) -> Groups:
        old, new = self.parent.groups(by), self.new.groups(by)
        return Groups(np.concatenate([old.codes, new.codes]), old.levels)


class Replaced(Rows):
    """Rows in which some numeric columns, or the groups, have other values."""

    def __init__(
        self,
        parent: Rows,
        numbers: Mapping[Key, Value] | None = None,
        groups: Mapping[tuple[Key, ...], Groups] | None = None,
    ) -> None:
        super().__init__(parent, len(parent))
        self._numbers, self._groups = numbers or {}, groups or {}
        self.wrt, self.differentiated = parent.wrt, parent.differentiated

    def numbers(self, key: Key) -> Value:
        return self._numbers[key] if key in self._numbers else self.parent.numbers(key)

    def groups(self, by: tuple[Key, ...]) -> Groups:
        return self._groups[by] if by in self._groups else self.parent.groups(by)


class Transformed(Rows):
    """Rows whose numeric inputs are new columns, named by position."""

    def __init__(self, parent: Rows, columns: Sequence[Value]) -> None:
        super().__init__(parent, len(parent))
        self._columns = columns

    def keys(self, on: On) -> tuple[Key, ...]:
        positions = tuple(range(len(self._columns)))
        if on is not None and not set(on) <= set(positions):
            raise InputError(
                f"The kernel inside Warped has on={list(on)}, but it sees only the warped "
                f"columns {list(positions)}. Put on= on Warped itself."
            )
        return positions if on is None else on

    def kind(self, key: Key) -> str:
        return NUMBERS

    def numbers(self, key: Key) -> Value:
        return self._columns[key]


class Recording(Rows):
    """Notes which columns are read, which is the only way to know for users' functions."""

    def __init__(self, parent: Rows) -> None:
        super().__init__(parent, len(parent))
        self.numeric: dict[Key, None] = {}
        self.labelled: dict[tuple[Key, ...], None] = {}

    def numbers(self, key: Key) -> Value:
        self.numeric[key] = None
        return self.parent.numbers(key)

    def labels(self, key: Key) -> pd.Index:
        self.labelled[(key,)] = None
        return self.parent.labels(key)

    def groups(self, by: tuple[Key, ...]) -> Groups:
        self.labelled[by] = None
        return self.parent.groups(by)
