"""Reads arrays, tables and `pm.Data` into columns."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from pytensor.compile import SharedVariable
from pytensor.graph.basic import Constant

from pgp.core.arrays import Array, is_tensor
from pgp.errors import InputError
from pgp.inputs.columns import as_array, as_series, read_labels, read_numbers
from pgp.inputs.rows import Groups, Key, On, Rows


class Table(Rows):
    """The user's inputs. A column is checked when it is first used, so extra ones do no harm.

    New inputs have the fit's table as their `reference`, which settles what positions mean,
    what kind each column must be and which groups are known.
    """

    def __init__(
        self,
        raw: dict[Key, pd.Series],
        index: pd.Index,
        named: bool,
        response: Key | None = None,
        aside: Iterable[Key] = (),
        reference: "Table | None" = None,
    ) -> None:
        super().__init__(self, len(index))
        self.raw, self.index, self.named, self.response = raw, index, named, response
        self.reference = self if reference is None else reference
        self.aside = tuple(aside)
        self.alias: str | None = None
        """The name of the Series that is the only column, if it had one."""
        self.used: dict[Key, None] = {}
        self.watched: list[tuple[Any, Array]] = []
        """Each `pm.Data` that was read, with the value it had."""

    @classmethod
    def read(cls, x: Any, response: Key | None = None, aside: Iterable[Key] = ()) -> "Table":
        """Read `x`. The `response` and `aside` columns are not inputs unless named in `on`."""
        watched: list[tuple[Any, Array]] = []
        raw, index, named = _split_columns(x, watched)
        table = cls(raw, index, named, response, aside)
        table.watched = watched
        if not named and len(raw) == 1 and isinstance(getattr(x, "name", None), str):
            table.alias = x.name
        return table

    def like(self, x: Any) -> "Table":
        """Read new inputs, to be matched with these."""
        fit, new = self.reference, Table.read(x)
        raw = new.raw
        if fit.named != new.named and len(new):
            wanted = list(fit.used) if fit.named else list(fit.raw)
            if new.alias is not None and new.alias in fit.raw:
                raw = {new.alias: raw[0]}
            elif fit.alias is not None and fit.alias in raw:
                raw = {0: raw[fit.alias]}
            elif len(raw) == len(wanted) == 1:
                raw = {wanted[0]: next(iter(raw.values()))}
            elif wanted and fit.named:
                raw = {} if len(raw) > 1 else {key: raw[0] for key in _sole_input(fit)}
            elif wanted:
                raise InputError(
                    f"The fit used an array of {len(wanted)} column(s) and the new inputs are a "
                    f"table of {list(raw)}. Pass an array, with the columns in the fit's order."
                )
        elif not fit.named and len(raw) != len(fit.raw) and len(new) and len(fit):
            raise InputError(
                f"The fit's inputs have {len(fit.raw)} column(s) and the new ones have "
                f"{len(raw)}. Pass an array of shape (points, {len(fit.raw)})."
            )
        if not len(new):
            raw = {key: column.iloc[:0] for key, column in fit.raw.items()}
        if not len(fit) and not fit.named:  # an empty list says nothing about the columns
            fit = Table({key: c.iloc[:0] for key, c in raw.items()}, fit.index, new.named)
        table = Table(raw, new.index, fit.named, reference=fit)
        table.watched = new.watched
        return table

    def keep(self, rows: Array) -> "Table":
        """A table of its own with only these rows: groups that lose all theirs are forgotten."""
        raw = {key: column.iloc[rows].reset_index(drop=True) for key, column in self.raw.items()}
        table = Table(raw, self.index[rows], self.named, self.response, self.aside)
        table.watched, table.alias = self.watched, self.alias
        return table

    def keys(self, on: On) -> tuple[Key, ...]:
        return self.reference.remember(("keys", on), lambda: self.reference._resolve(on))

    def kind(self, key: Key) -> str:
        return (self.reference if len(self.reference) else self)._read(key)[1]

    def numbers(self, key: Key) -> Array:
        values, kind = self._read(key)
        if len(self) and kind != self.kind(key):
            raise InputError(
                f"{self._describe(key)} held {self.kind(key)} in the fit and holds {kind} now. "
                f"Pass {self.kind(key)} in both."
            )
        return values

    def labels(self, key: Key) -> pd.Index:
        return self.remember(
            ("labels", key), lambda: read_labels(self._use(key), self._describe(key), self.index)
        )

    def holds_labels(self, key: Key) -> bool:
        column = self.reference.column(key)
        return isinstance(column.dtype, pd.CategoricalDtype) or pd.api.types.is_string_dtype(column)

    def groups(self, by: tuple[Key, ...]) -> Groups:
        return self.remember(("groups", by), lambda: self._group(self.keys(by)))

    def column(self, key: Key) -> pd.Series:
        """A column as the user gave it."""
        if key not in self.raw:
            wanted = f"a table with the columns {list(self.reference.used or [key])}"
            raise InputError(
                f"The inputs have no column {key!r}; their columns are {list(self.raw)}. "
                + ("Check the name." if self.reference is self else f"Pass {wanted}.")
            )
        return self.raw[key]

    def _use(self, key: Key) -> pd.Series:
        column = self.column(key)
        self.used[key] = None
        return column

    def _read(self, key: Key) -> tuple[Array, str]:
        return self.remember(
            ("numbers", key), lambda: read_numbers(self._use(key), self._describe(key), self.index)
        )

    def _describe(self, key: Key) -> str:
        return f"Column {key!r} of x" if self.named or len(self.raw) > 1 else "x"

    def _resolve(self, on: On) -> tuple[Key, ...]:
        names = list(self.raw)
        if on is None:
            aside = {self.response, *(self.keys(self.aside) if self.aside else ())}
            left = tuple(name for name in names if name not in aside)
            if not left or (self.named and len(left) > 1):
                raise InputError(
                    f"It is not clear which of the columns {names} are the inputs. Name them "
                    f"with on=, as in on={(left or names or ['x'])[0]!r}."
                )
            return left
        keys = []
        for key in (0 if key == self.alias else key for key in on):
            by_position = key not in self.raw and isinstance(key, int)
            keys.append(names[key] if by_position and -len(names) <= key < len(names) else key)
            self.column(keys[-1])
        if self.response is not None and self.response in keys:
            raise InputError(f"Column {self.response!r} is both y and an input. Choose another.")
        return tuple(keys)

    def _group(self, keys: tuple[Key, ...]) -> Groups:
        columns = [self.labels(key) for key in keys]
        labels = columns[0] if len(keys) == 1 else pd.MultiIndex.from_arrays(columns)
        if self.reference is self:
            levels = sort_labels(labels.unique())
            return Groups(levels.get_indexer(labels), levels)
        levels = self.reference.groups(keys).levels
        codes = levels.get_indexer(labels) if len(levels) else np.full(len(labels), -1)
        new = codes < 0
        if new.any():
            new_codes, new_levels = labels[new].factorize()
            _reject_retyped_labels(new_levels, levels, keys)
            codes[new] = len(levels) + new_codes
        return Groups(codes, levels)


def sort_labels(labels: pd.Index) -> pd.Index:
    """Labels in order, by their text where they are of mixed types."""
    try:
        return labels.sort_values()
    except TypeError:
        return labels[np.argsort([repr(label) for label in labels])]


def data_value(value: Any, watched: list[tuple[Any, Array]]) -> Any:
    """The numbers in a `pm.Data` or constant tensor. Anything else is returned as it is."""
    if isinstance(value, Constant):
        return value.data
    if isinstance(value, SharedVariable):
        watched.append((value, np.array(value.get_value())))
        return watched[-1][1]
    if is_tensor(value):
        raise InputError(
            f"{value} is a PyMC expression, but data must be numbers or a pm.Data itself. To "
            "transform the inputs by model variables, use kernels.Warped."
        )
    return value


def is_lazy(value: Any) -> bool:
    """Whether `value` is a Dask collection."""
    return type(value).__module__.split(".")[0] in ("dask", "dask_expr")


def _sole_input(fit: Table) -> list[Key]:
    """The one numeric column of a fit with groups, which a bare array then stands for."""
    numeric = [key for key in fit.used if ("numbers", key) in fit._memo]
    return numeric if len(numeric) == 1 else []


def _reject_retyped_labels(new: pd.Index, known: pd.Index, keys: tuple[Key, ...]) -> None:
    def text(label: Any) -> Any:
        if isinstance(label, tuple):
            return tuple(text(part) for part in label)
        return str(int(label) if isinstance(label, float) and label.is_integer() else label)

    twins = {text(label): label for label in known.tolist()}
    for label in new.tolist():
        if text(label) in twins:
            raise InputError(
                f"The label {label!r} in {list(keys)} was {twins[text(label)]!r} in the fit, so "
                "it would count as a new group. Convert the column to the fit's type."
            )


def _split_columns(
    x: Any, watched: list[tuple[Any, Array]]
) -> tuple[dict[Key, pd.Series], pd.Index, bool]:
    """The columns of `x`, its row labels, and whether the columns have names."""
    if is_lazy(x):
        raise InputError("Dask data can be given to condition and observe. Here, use .compute().")
    x = data_value(x, watched)
    if isinstance(x, xr.Dataset):
        x = x.to_dataframe().reset_index()
    elif not isinstance(x, pd.DataFrame | pd.Series) and hasattr(x, "columns"):
        x = {name: x[name] for name in getattr(x, "column_names", x.columns)}  # Polars, Arrow
    if isinstance(x, pd.DataFrame):
        if not x.columns.is_unique:
            raise InputError(f"x has repeated column names: {list(x.columns)}. Rename them.")
        return {name: as_series(x[name], "x") for name in x.columns}, x.index, True
    if isinstance(x, Mapping):
        return *_read_mapping(x, watched), True
    if isinstance(x, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        index = x.index if isinstance(x, pd.Series) else pd.RangeIndex(len(x))
        return {0: as_series(x, "x")}, index, False
    array = as_array(x, "x")
    if array.ndim > 2:
        raise InputError(f"x has shape {array.shape}. Reshape it to (points, columns).")
    array = array if array.ndim == 2 else array.reshape(-1, 1)
    raw = {k: as_series(array[:, k], "x") for k in range(array.shape[1])}
    return raw, pd.RangeIndex(len(array)), False


def _read_mapping(
    x: Mapping[Key, Any], watched: list[tuple[Any, Array]]
) -> tuple[dict[Key, pd.Series], pd.Index]:
    values = {name: data_value(column, watched) for name, column in x.items()}
    raw = {name: as_series(column, f"Column {name!r}") for name, column in values.items()}
    lengths = {name: len(raw[name]) for name in raw if not pd.api.types.is_scalar(values[name])}
    if len(set(lengths.values())) > 1:
        raise InputError(f"The columns of x differ in length: {lengths}. Make them equal.")
    length = max(lengths.values(), default=1)
    for name in raw.keys() - lengths.keys():
        raw[name] = raw[name].repeat(length).reset_index(drop=True)
    indexes = [column.index for column in values.values() if isinstance(column, pd.Series)]
    if any(not index.equals(indexes[0]) for index in indexes):
        raise InputError("The columns of x have different indexes. Align them in a DataFrame.")
    return raw, indexes[0] if indexes else pd.RangeIndex(length)
