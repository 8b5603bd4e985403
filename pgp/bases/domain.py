"""Regions and points of the input space that a basis fixes at construction."""

from typing import Any

import numpy as np

from pgp.core.arrays import EPSILON, Array, is_tensor
from pgp.errors import DomainError, InputError
from pgp.inputs import On, Rows, Table
from pgp.inputs.columns import NUMBERS, from_days
from pgp.inputs.rows import Replaced
from pgp.parameters.values import positions, require_kind


def read_points(points: Any, on: On, what: str) -> tuple[Array, tuple[str, ...]]:
    """The columns `on` of some inputs, as an (M, d) array, and the kind of each."""
    table = (points if isinstance(points, Table) else Table.read(points)).without_empty_rows()
    by_position = on is not None and all(isinstance(k, int) and k < len(table.raw) for k in on)
    keys = table.keys(on if table.named or by_position else None)
    if not len(table) or (on is not None and len(keys) != len(on)):
        raise InputError(f"{what} must hold at least one point, with a column for each of on={on}.")
    return np.column_stack([table.numbers(key) for key in keys]), tuple(map(table.kind, keys))


def rows_at(points: Array, rows: Rows, on: On) -> Rows:
    """Rows like the first of `rows`, but with `points` in the columns `on`."""
    copies = rows.plain().take(np.zeros(len(points), dtype=int))
    return Replaced(copies, dict(zip(rows.keys(on), points.T, strict=True)))


def read_domain(domain: Any, on: On, dimensions: int) -> tuple[Array, Array, tuple[str, ...]]:
    """The corners of the box that is `domain`: ``(lo, hi)``, or inputs to span."""
    if isinstance(domain, tuple) and len(domain) == 2:
        if np.size(domain[0]) != np.size(domain[1]):
            raise InputError("The lo and hi of the domain differ in length. Give one per column.")
        ends = zip(*(end if np.ndim(end) else [end] * dimensions for end in domain), strict=True)
        read = [positions(list(pair), "domain") for pair in ends]
        if on is not None and len(read) > len(on) and all(isinstance(key, int) for key in on):
            read = [read[key] for key in on]
        lo, hi = np.array([values for values, _ in read]).T
        kinds = tuple(kind for _, kind in read)
    else:
        points, kinds = read_points(domain, on, "domain")
        lo = points.min(axis=0)
        hi = points.max(axis=0)
    if (hi <= lo).any():
        raise InputError(
            f"The domain runs from {lo.tolist()} to {hi.tolist()}. It needs lo < hi in every "
            "column: pass (lo, hi), or inputs that span the fit and the predictions."
        )
    return lo, hi, kinds


def require_inside(
    rows: Rows, on: On, kinds: tuple[str, ...], what: str, box: tuple[Array, Array] | None = None
) -> None:
    """Raise unless the columns `on` match `what` in number and kind, and lie within `box`."""
    keys = rows.keys(on)
    if len(keys) != len(kinds):
        raise InputError(
            f"The basis's {what} has {len(kinds)} column(s), and the inputs have {list(keys)}. "
            f"Select columns with on=, or give {what} for each."
        )
    for k, key in enumerate(keys):
        require_kind(rows, key, kinds[k], what)
        column = rows.numbers(key)
        if box is None or not len(rows):
            continue
        if is_tensor(column):
            raise InputError(f"A basis with a fixed {what} cannot follow inputs that are random.")
        lo, hi = (corner[k] for corner in box)
        highest = (column + rows.widths.get(key, 0.0)).max()
        slack = 4 * EPSILON * max(abs(lo), abs(hi))
        if column.min() < lo - slack or highest > hi + slack:
            ends = np.array([lo, hi, min(lo, column.min()), max(hi, highest)])
            kind = rows.kind(key)
            shown = [f"{e:.12g}" if kind == NUMBERS else f"'{e}'" for e in from_days(ends, kind)]
            raise DomainError(
                f"Column {key!r} goes beyond the basis's {what} ({shown[0]}, {shown[1]}), where "
                f"the basis is not valid. Widen the {what} to at least ({shown[2]}, {shown[3]}) "
                "when you declare it, and fit again."
            )
