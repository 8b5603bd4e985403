"""Matches group labels, and flags those that differ only in case, spacing, Unicode form or type."""

import datetime
import decimal
import re
import unicodedata
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from pgp.core.arrays import Array
from pgp.errors import InputError, warn

_INVISIBLE = dict.fromkeys(map(ord, "\u00ad\u200b\u200c\u200d\u200e\u200f\u2060\ufeff"))
_SPACE_BESIDE_TEXT = re.compile(r"(?<!\d) | (?!\d)")  # "plot 1 2" is not "plot 12"
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]\d{1,3})?")
_DATE = re.compile(r"\d{4}(-?q[1-4]|-\d\d(-\d\d([t ]\d\d:[\d:.+z-]+)?)?)")
_TRUTHS = {"true": 1, "false": 0}


def match_labels(
    found: pd.Index,
    known: pd.Index | Sequence[Any],
    what: str,
    where: str = "the fit",
    *,
    booleans_are_numbers: bool = False,
) -> Array:
    """The position in `known` of each label in `found`, or -1 for one that is unlike them all.

    A label that is nearly a known one is an `InputError`. In its message, `what` names the column
    and `where` the owner of `known`. The labels of several columns come as a `MultiIndex`.
    """
    if not isinstance(known, pd.Index):
        known = pd.Index(list(known), tupleize_cols=isinstance(found, pd.MultiIndex))
    if not len(found) or not len(known):
        return np.full(len(found), -1, dtype=np.intp)
    if isinstance(found, pd.MultiIndex):
        return _match_combinations(found, known, what, where, booleans_are_numbers)
    codes, distinct = found.factorize()
    kinds = {distinct.dtype.kind, known.dtype.kind}
    if booleans_are_numbers and "b" in kinds and kinds <= set("biuf"):
        positions = known.astype(float).get_indexer(distinct.astype(float))
    elif len(kinds) > 1 and kinds <= set("iuf"):  # a common type would round long integers
        positions = known.astype(object).get_indexer(distinct.astype(object))
    else:
        positions = known.get_indexer(distinct)
    if (positions < 0).any():
        _refuse_near(distinct[positions < 0], known, what, where)
    return positions[codes]


def warn_of_spellings(levels: pd.Index, what: str) -> None:
    """Warn if two of these distinct labels look like spellings of one."""
    if not _may_vary(levels):
        return
    first: dict[Hashable, Any] = {}
    pairs = []
    for label in levels.tolist():
        twin = first.setdefault(_meaning(label), label)
        if twin is not label:
            pairs.append((twin, label))
    if pairs:
        more = f", and {len(pairs) - 1} more such pair(s)" if len(pairs) > 1 else ""
        warn(
            f"{what} has both {_both(*pairs[0], 'and')}{more}. They differ only in case, spacing, "
            "Unicode form or type, and count as separate groups. Spell them alike if they are "
            "one group, or rename one if they are not."
        )


def sort_labels(labels: pd.Index) -> pd.Index:
    """Labels in order, by their text where they are of mixed types."""
    try:
        return labels.sort_values()
    except TypeError:
        return labels[np.argsort([repr(label) for label in labels])]


def fold_text(text: str) -> str:
    """`text` without its case, spacing and Unicode form."""
    return _SPACE_BESIDE_TEXT.sub("", _tidy(text))


def _tidy(text: str) -> str:
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text.casefold()).translate(_INVISIBLE)
    return " ".join(text.casefold().split())


def _match_combinations(
    found: pd.MultiIndex, known: pd.Index, what: str, where: str, booleans_are_numbers: bool
) -> Array:
    if known.nlevels != found.nlevels:
        raise InputError(
            f"{what} needs labels of {found.nlevels} values each, and {where} has {known[0]!r}. "
            "Give each label as a tuple, with a value for each column."
        )
    known_codes = []
    found_codes = []
    for k in range(found.nlevels):
        codes, levels = known.get_level_values(k).factorize()
        column = found.get_level_values(k)
        known_codes.append(codes)
        found_codes.append(
            match_labels(column, levels, what, where, booleans_are_numbers=booleans_are_numbers)
        )
    return pd.MultiIndex.from_arrays(known_codes).get_indexer(
        pd.MultiIndex.from_arrays(found_codes)
    )


def _refuse_near(unknown: pd.Index, known: pd.Index, what: str, where: str) -> None:
    if unknown.dtype == known.dtype and not _may_vary(known):
        return
    twins = dict(zip(_meanings(known, unknown), range(len(known)), strict=True))
    for k, meaning in enumerate(_meanings(unknown, known)):
        if meaning in twins:
            pair = _both(unknown.tolist()[k], known.tolist()[twins[meaning]], "which was")
            raise InputError(
                f"{what} has the label {pair} in {where}. They differ only in case, spacing, "
                "Unicode form or type, so it would count as another group. Give both the same "
                "spelling and type, or rename it if it is another group."
            )


def _may_vary(labels: pd.Index) -> bool:
    """Whether labels of this type can be written in more than one way."""
    return pd.api.types.is_string_dtype(labels.dtype)  # text, or any Python objects


def _meanings(labels: pd.Index, others: pd.Index) -> list[Hashable]:
    """The meaning of each label, at the coarser resolution of `labels` and `others`."""
    if isinstance(labels, pd.DatetimeIndex) and isinstance(others, pd.PeriodIndex):
        labels = labels.tz_localize(None).to_period(others.freq)
    elif labels.dtype == np.float64 and others.dtype == np.float32:
        labels = labels.astype(np.float32)
    return [_meaning(label) for label in (labels.array if labels.dtype.kind == "f" else labels)]


def _meaning(label: Any) -> Hashable:
    """A value that all the spellings of a label share."""
    if isinstance(label, bytes):
        label = label.decode(errors="replace")
    if isinstance(label, str):
        return _meaning_of_text(_tidy(label))
    if isinstance(label, float | np.floating):
        return decimal.Decimal(str(label))
    if isinstance(label, pd.Period):
        return label.start_time
    if isinstance(label, datetime.date | np.datetime64):
        return pd.Timestamp(label).tz_localize(None)
    if isinstance(label, tuple):
        return tuple(map(_meaning, label))
    if isinstance(label, int | np.integer | np.bool_):
        return int(label)
    return label if isinstance(label, decimal.Decimal) else fold_text(str(label))


def _meaning_of_text(text: str) -> Hashable:
    if not text[:1].isalpha():
        if _NUMBER.fullmatch(text):
            return decimal.Decimal(text)
        if _DATE.fullmatch(text) and pd.notna(
            date := pd.to_datetime(text.upper(), errors="coerce")
        ):
            return date.tz_localize(None)
    return _SPACE_BESIDE_TEXT.sub("", text) if " " in text else _TRUTHS.get(text, text)


def _both(first: Any, second: Any, link: str) -> str:
    """Two labels, with their code points as well if they would look the same in print."""
    text = f"{first!r}{'' if link == 'and' else ','} {link} {second!r}"
    looks = {unicodedata.normalize("NFC", repr(label)) for label in (first, second)}
    return text if len(looks) > 1 else f"{text} ({first!a} and {second!a})"
