"""Axes, and the inputs that go along them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pgp.core.arrays import Array
from pgp.errors import InputError
from pgp.inputs import Key, Rows, Table
from pgp.inputs.columns import DURATIONS, NUMBERS, from_days
from pgp.inputs.rows import Replaced
from pgp.terms import Component


def panels(axes: Any, count: int, columns: int, size: tuple[float, float], **sharing: Any) -> Any:
    """The given axes, or new ones, as a flat array of `count`."""
    if axes is None:
        import matplotlib.pyplot as plt

        rows = math.ceil(count / columns)
        shape = (size[0] * columns, size[1] * rows + 0.4)
        axes = plt.subplots(
            rows, columns, figsize=shape, layout="constrained", squeeze=False, **sharing
        )[1]
        for k in range(count, axes.size):
            axes.flat[k].remove()
            axes.flat[k - columns].tick_params(labelbottom=True)
    if np.size(axes) < count:
        raise InputError(f"This plot needs {count} axes, and got {np.size(axes)}.")
    return np.ravel(axes)[:count]


def single(ax: Any) -> Any:
    """The given axes, or new ones."""
    return panels(ax, 1, 1, (8, 3.4))[0]


def inputs_of(
    components: Sequence[Component], names: Sequence[str], table: Table
) -> tuple[list[Key], list[Key]]:
    """The numeric and the label columns that these components' kernels read."""
    terms = [term for c in components if c.name in names for term in c.terms(table)]
    numeric = [key for term in terms for key in term.reads(table).numeric]
    labelled = [
        key
        for term in terms
        for by in (term.by, *term.reads(table).labelled)
        if by
        for key in table.keys(by)
    ]
    return list(dict.fromkeys(numeric)), list(dict.fromkeys(labelled))


def sweep(table: Table, keys: Sequence[Key], rows: Array, points: int) -> Rows:
    """For each of `rows`, a regular grid over the range of `keys`, with its other columns kept."""
    lines = [
        np.linspace(table.numbers(key).min(), table.numbers(key).max(), points) for key in keys
    ]
    grids = [np.tile(grid.ravel(), len(rows)) for grid in np.meshgrid(*lines)]
    return Replaced(
        table.take(np.repeat(rows, points ** len(keys))), dict(zip(keys, grids, strict=True))
    )


def position(rows: Rows, key: Key) -> Any:
    """A column as it should be drawn: dates as dates, and durations in days."""
    kind = rows.kind(key)
    return (
        rows.numbers(key) if kind == DURATIONS else np.asarray(from_days(rows.numbers(key), kind))
    )


def label_axis(axis: Any, rows: Rows, key: Key) -> None:
    """Name a Matplotlib axis after its column, with short labels for dates."""
    from matplotlib import dates

    kind = rows.kind(key)
    table = rows
    while not isinstance(table, Table):
        table = table.parent
    axis.set_label_text((table.reference.alias or name_of(key)) + " (days)" * (kind == DURATIONS))
    if kind not in (NUMBERS, DURATIONS):
        axis.set_major_formatter(dates.ConciseDateFormatter(axis.get_major_locator()))


def name_of(key: Key) -> str:
    """A column's name in a figure."""
    return key if isinstance(key, str) else f"x[{key}]" if key else "x"
