"""Reads the numbers, dates and classes that a CSV reader left as text, if they are unambiguous."""

import re
import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from pgp.core.arrays import Array
from pgp.errors import InputError

_MISSING = ["", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none"]
_NUMBER_WITH_COMMA = re.compile(r"[+-]?[\d. ]*,[\d,.]+")
_ZONED = r".*\d:\d\d[\d:.]*\s*(?:Z|UTC|[+-]\d\d(?::?\d\d)?)"
_CELLS_TO_GUESS_FROM = 5


def is_missing(column: pd.Series) -> pd.Series:
    """Which cells are empty, or hold a word that stands for that."""
    missing = column.isna()
    if pd.api.types.is_string_dtype(column.dtype):
        missing |= column.astype(str).str.strip().str.lower().isin(_MISSING)
    return missing


def as_word(label: object) -> str:
    """A label without its letter case and outer spaces."""
    return str(label).strip().lower()


def class_codes(column: pd.Series, labels: Sequence[object]) -> Array:
    """Each cell's position among `labels`, by its exact value or else its word, or NaN."""
    cells = column.astype(object)
    codes = pd.Index(labels, dtype=object).get_indexer(cells)
    words = pd.Index([as_word(label) for label in labels])
    unmatched = (codes < 0) & cells.notna().to_numpy()
    if words.is_unique:
        codes[unmatched] = words.get_indexer(cells[unmatched].map(as_word))
    return np.where(codes < 0, np.nan, codes)


def parse_text(cells: pd.Series, what: str, index: pd.Index) -> pd.Series:
    """Cells of text, none of them missing, as numbers or else as dates."""
    text = cells.astype(str).str.strip().str.replace("\N{MINUS SIGN}", "-")
    numbers = pd.to_numeric(text, errors="coerce")
    if numbers.notna().all():
        # `to_numeric` can be off in the last digit.
        return numbers if numbers.dtype.kind in "iu" else text.astype(object).astype(float)
    readings = _date_readings(text[numbers.isna()])
    complete = [dates for dates in readings if dates.count() == len(text)]
    if not complete:
        best = max([numbers, *readings], key=pd.Series.count).reindex(text.index)
        row = best.isna().idxmax()
        raise unreadable(cells[row], what, index[row])
    for other in complete[1:]:
        if (differs := other != complete[0]).any():
            row = differs.idxmax()
            raise InputError(
                f"{what} has {cells[row]!r} in row {index[row]}, which could be "
                f"{complete[0][row]:%d %B} or {other[row]:%d %B}. Convert the column with "
                "pd.to_datetime(..., format=...), or write dates like '2024-01-31'."
            )
    zoned = text.str.fullmatch(_ZONED)
    if zoned.any() and not zoned.all():
        raise mixed_zones(what)
    return complete[0] if zoned.all() else complete[0].dt.tz_localize(None)


def unreadable(cell: object, what: str, row: object) -> InputError:
    """The error for a cell that is not a number or date like the others in its column."""
    remedy = (
        "Correct it, or convert the column with pd.to_numeric or pd.to_datetime. If it holds "
        "labels, use it in by= or bases.Indicator."
    )
    if isinstance(cell, str) and _NUMBER_WITH_COMMA.fullmatch(cell.strip()):
        remedy = "Say what the comma means: read the file with decimal=',' or thousands=','."
    return InputError(
        f"{what} has {cell!r} in row {row}, where a real number or a date is needed, of one kind "
        f"and spelling in every row. {remedy}"
    )


def mixed_zones(what: str) -> InputError:
    """The error for dates of which only some have a time zone."""
    return InputError(
        f"{what} mixes dates with and without a time zone. Give them all one with tz_localize."
    )


def _date_readings(text: pd.Series) -> list[pd.Series]:
    """The cells as dates in UTC, once for each spelling that they might have."""
    text = text[text.str.contains(r"\d{4}")]  # not 'now', nor a year of two digits
    standard = pd.to_datetime(text, format="ISO8601", errors="coerce", utc=True)
    if standard.notna().all():
        return [standard]
    spellings = _spellings(text[standard.isna()].unique()[:_CELLS_TO_GUESS_FROM])
    others = [pd.to_datetime(text, format=form, errors="coerce", utc=True) for form in spellings]
    return [standard, *others]


def _spellings(cells: np.ndarray) -> list[str]:
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # that the day is first
        guesses = [
            guess_datetime_format(cell, dayfirst=dayfirst)
            for cell in cells
            for dayfirst in (False, True)
        ]
    forms = [form for form in guesses if form and "%Y" in form and not re.match("%Y.*%d.*%m", form)]
    return list(dict.fromkeys([*forms, *(form.replace("%B", "%b") for form in forms)]))
