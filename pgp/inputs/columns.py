"""Reads one column as numbers or as labels."""

import datetime
import decimal
import numbers
from typing import Any

import numpy as np
import pandas as pd

from pgp.core.arrays import Array
from pgp.errors import InputError

NUMBERS, DATES, ZONED_DATES, DURATIONS = "numbers", "dates", "dates with a time zone", "durations"
_DATE_TYPES = (datetime.date, np.datetime64, pd.Period)
_DURATION_TYPES = (datetime.timedelta, np.timedelta64)


def as_series(values: Any, what: str) -> pd.Series:
    """A private copy of one column, without an index."""
    if isinstance(values, np.ma.MaskedArray):
        return as_series(values.data, what).mask(np.ma.getmaskarray(values).ravel())
    if not isinstance(values, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        values = as_array(values, what)
        if values.ndim > 2 or (values.ndim == 2 and values.shape[1] != 1):
            raise InputError(f"{what} has shape {values.shape}. Give it as a single column.")
        values = values.ravel()
    return pd.Series(values, copy=True).reset_index(drop=True)


def as_array(values: Any, what: str) -> Array:
    """`values` as an array, without turning numbers that sit beside text into text."""
    try:
        array = np.asanyarray(values)
    except ValueError as error:
        raise InputError(f"{what} has rows of different lengths. Make it rectangular.") from error
    if array.dtype.kind in "US" and not isinstance(values, np.ndarray):
        return np.asarray(values, dtype=object)
    return array


def read_numbers(
    column: pd.Series, what: str, index: pd.Index, allow_missing: bool = False
) -> tuple[Array, str]:
    """The column in float64, with times in days, and the kind of values it held."""
    values, kind = _convert(_with_native_dtype(column, what, index), what)
    bad = np.isinf(values) if allow_missing else ~np.isfinite(values)
    if bad.any():
        row = int(np.argmax(bad))
        raise InputError(
            f"{what} has {column.iloc[row]} in row {index[row]} ({bad.sum()} such in all). "
            "Drop or fill those rows."
        )
    return values, kind


def read_labels(column: pd.Series, what: str, index: pd.Index) -> pd.Index:
    """The column as plain labels: a categorical's order and unused levels play no part."""
    missing = column.isna().to_numpy()
    if missing.any():
        raise InputError(
            f"{what} has no label in row {index[int(np.argmax(missing))]} ({missing.sum()} such "
            "in all). Drop those rows or give them a label."
        )
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.astype(column.dtype.categories.dtype)
    return pd.Index(column, tupleize_cols=False)


def from_days(days: Array, kind: str) -> Any:
    """Undo the conversion of dates and durations to days."""
    if kind == NUMBERS:
        return days
    elapsed = pd.to_timedelta(np.round(days * 86_400e6).astype("int64").astype("m8[us]"))
    if kind == DURATIONS:
        return elapsed
    dates = pd.DatetimeIndex(np.datetime64(0, "us") + elapsed.to_numpy())
    return dates.tz_localize("UTC") if kind == ZONED_DATES else dates


def _with_native_dtype(column: pd.Series, what: str, index: pd.Index) -> pd.Series:
    """Turn a column of Python objects into numbers, dates or durations."""
    if isinstance(column.dtype, pd.CategoricalDtype) or column.dtype.kind == "U":
        column = column.astype(object)
    if isinstance(column.dtype, pd.PeriodDtype):
        return column.dt.to_timestamp()
    if column.dtype.kind in "biufmM":
        return column
    present = column[column.notna()]
    first = present.iloc[0] if len(present) else 0.0
    expected: Any = (numbers.Real, decimal.Decimal, np.bool_)
    for family in (_DATE_TYPES, _DURATION_TYPES):
        expected = family if isinstance(first, family) else expected
    for row, value in present.items():
        if not isinstance(value, expected):
            raise InputError(
                f"{what} has {value!r} in row {index[row]}, where a real number or a date is "
                "needed. Convert it with pd.to_numeric or pd.to_datetime; if it holds labels, "
                "use it in by= or bases.Indicator."
            )
    if expected is _DURATION_TYPES:
        return pd.to_timedelta(column)
    if expected is not _DATE_TYPES:
        return present.astype(float).reindex(column.index)
    zoned = {getattr(value, "tzinfo", None) is not None for value in present}
    if len(zoned) > 1:
        raise InputError(
            f"{what} mixes dates with and without a time zone. Give them all one with tz_localize."
        )
    stamps = column.map(lambda value: getattr(value, "start_time", value))
    return pd.to_datetime(stamps, utc=zoned.pop())


def _convert(column: pd.Series, what: str) -> tuple[Array, str]:
    if column.dtype.kind in "mM":
        kind = DURATIONS if column.dtype.kind == "m" else DATES
        if kind == DATES and column.dt.tz is not None:
            column, kind = column.dt.tz_convert("UTC").dt.tz_localize(None), ZONED_DATES
        times = column.to_numpy()
        tick = np.ones((), dtype=f"m8[{np.datetime_data(times.dtype)[0]}]")
        per_day = np.timedelta64(1, "D") // tick
        days, rest = np.divmod(times.view("int64"), per_day)
        return np.where(np.isnat(times), np.nan, days + rest / per_day), kind
    values = column.to_numpy(dtype=float, na_value=np.nan, copy=True)
    beyond_float = column.dtype.kind in "iu" and bool((np.abs(values) > 2.0**53).any())
    if beyond_float and len(np.unique(values)) < column.nunique():
        raise InputError(
            f"{what} has integers too large for float64 to tell apart. Subtract an origin first."
        )
    return values, NUMBERS
