"""Declarations and columns as JSON and arrays. Decoding builds only pgp's own classes."""

import datetime
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from pgp import bases, kernels
from pgp.bases.base import Expanded, Induced
from pgp.core.arrays import Array, is_tensor
from pgp.core.tree import Node
from pgp.errors import InputError
from pgp.kernels.base import Product, Sum
from pgp.parameters.functions import Function
from pgp.parameters.values import PerGroup
from pgp.plan.observations import Column
from pgp.plan.sites import Piece
from pgp.terms import Component

# These names, and the fields of these classes, are part of the file format.
CLASSES: dict[str, type[Node]] = {
    **{f"kernels.{name}": getattr(kernels, name) for name in kernels.__all__},
    **{f"bases.{name}": getattr(bases, name) for name in bases.__all__},
    **{
        kind.__name__: kind
        for kind in (Sum, Product, Expanded, Induced, PerGroup, Column, Component, Piece)
    },
}
_NAMES = {kind: name for name, kind in CLASSES.items()}
_TIMES: dict[str, tuple[type, Callable[[str], Any]]] = {
    "timestamp": (datetime.datetime, pd.Timestamp),
    "date": (datetime.date, datetime.date.fromisoformat),
    "duration": (pd.Timedelta, pd.Timedelta),
}


def encode(value: Any, outside: Callable[[Any], Any]) -> Any:
    """JSON for `value`. Tensors and users' functions go where `outside` puts them."""
    if is_tensor(value) or isinstance(value, Function):
        return {"outside": outside(value)}
    if isinstance(value, Node) and type(value) in _NAMES:
        return {
            "class": _NAMES[type(value)],
            "fields": {k: encode(v, outside) for k, v in vars(value).items()},
        }
    if isinstance(value, tuple):
        return [encode(item, outside) for item in value]
    if isinstance(value, np.ndarray):
        return {"outside": outside(value)} if value.ndim else value.item()
    if isinstance(value, np.bool_ | np.integer | np.floating):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, pd.Period):
        return {"period": [value.ordinal, value.freqstr]}
    if isinstance(value, pd.Interval):
        return {"interval": encode((value.left, value.right, value.closed), outside)}
    for tag, (kind, _) in _TIMES.items():
        if isinstance(value, kind):
            return {tag: value.isoformat()}  # type: ignore[attr-defined]
    raise InputError(
        f"A {type(value).__name__} such as {value!r} cannot be saved. Use numbers, text or dates "
        "as labels, and kernels.Custom or bases.Functions for formulas of your own."
    )


def decode(value: Any, outside: Callable[[Any], Any]) -> Any:
    """The inverse of `encode`."""
    if isinstance(value, list):
        return tuple(decode(item, outside) for item in value)
    if not isinstance(value, dict):
        return value
    if "class" in value:
        node = object.__new__(CLASSES[value["class"]])
        vars(node).update({name: decode(field, outside) for name, field in value["fields"].items()})
        return node
    ((tag, content),) = value.items()
    if tag == "outside":
        return outside(content)
    if tag == "period":
        return pd.Period(ordinal=content[0], freq=content[1])
    return pd.Interval(*decode(content, outside)) if tag == "interval" else _TIMES[tag][1](content)


def encode_column(column: pd.Series) -> tuple[dict[str, Any], Array]:
    """A description of the column, and numbers from which it can be rebuilt."""
    dtype = column.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "biuf":
        return {"form": "numbers"}, column.to_numpy()
    if dtype.kind in "mM":
        zoned = getattr(dtype, "tz", None) is not None
        times = (column.dt.tz_convert("UTC").dt.tz_localize(None) if zoned else column).to_numpy()
        return {"form": "times", "dtype": str(times.dtype), "zoned": zoned}, times.view("int64")
    codes, levels = pd.factorize(column)
    description = {"form": "labels", "categorical": isinstance(dtype, pd.CategoricalDtype)}
    return description | {"levels": encode(tuple(levels.tolist()), _nothing_outside)}, codes


def decode_column(description: dict[str, Any], values: Array) -> pd.Series:
    """The inverse of `encode_column`."""
    if description["form"] == "numbers":
        return pd.Series(values)
    if description["form"] == "times":
        times = pd.Series(values.astype("int64").view(description["dtype"]))
        return times.dt.tz_localize("UTC") if description["zoned"] else times
    levels = pd.Series(list(decode(description["levels"], _nothing_outside)))
    column = levels.reindex(values).reset_index(drop=True)
    return column.astype("category") if description["categorical"] else column


def _nothing_outside(value: Any) -> Any:
    raise InputError(f"A label must be a number, text or a date, not {value!r}.")
