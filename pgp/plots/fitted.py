"""Pictures of a fit."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from pgp.conditional.view import View
from pgp.errors import InputError
from pgp.inputs import Key, Rows
from pgp.inputs.rows import Recording, as_keys
from pgp.plots.canvas import inputs_of, label_axis, name_of, panels, position, single, sweep
from pgp.terms import Selection, select, total_mean

_POINTS, _MOST_POINTS, _MOST_PANELS = 600, 3000, 24
_FIRST_ROW = np.zeros(1, dtype=int)


def band(
    fit: Any,
    x: Any = None,
    *,
    component: Selection = None,
    wrt: Any = None,
    prob: float = 0.89,
    draws: int = 0,
    data: bool = True,
    color: Any = "C0",
    random_seed: Any = None,
    ax: Any = None,
) -> Any:
    """The posterior mean and band along one input, with the data and some draws.

    Parameters
    ----------
    fit : Posterior or Conditional
    x : inputs, optional
        Where to draw. By default, across the range of the data.
    component, wrt, prob
        As for `Posterior.summary`.
    draws : int
        How many draws of the function to add.
    data : bool
        Show the data, when the total is drawn.
    color, ax : optional
        Matplotlib's colour and axes.
    random_seed : optional
        Seeds the draws.
    """
    view, ax = _view(fit), single(ax)
    names = select(view.components, component)
    numeric, labelled = inputs_of(view.components, names, view.table)
    if not numeric and labelled:
        return _effects(ax, view, names, tuple(labelled), prob, color)
    rows = view.table.like(x) if x is not None else _along(view, names, numeric, labelled)
    key = _moving(rows, numeric or list(view.table.keys(None)))
    rows = rows.take(np.argsort(rows.numbers(key), kind="stable")).derivative(wrt)
    whole = len(names) == len(view.components)
    if data and whole and wrt is None and view.y is not None:
        _points(ax, position(view.table, key), view.y)
    _ribbon(ax, position(rows, key), view.summarise(rows, names, prob), color)
    if draws:
        values = view.sample(rows, names, draws, np.random.default_rng(random_seed))
        ax.plot(position(rows, key), values.T, color=color, linewidth=0.6, alpha=0.5)
    label = view.name if whole else " + ".join(names)
    ax.set_ylabel(label if wrt is None else f"d {label} / d {name_of(wrt)}")
    label_axis(ax.xaxis, rows, key)
    return ax


def components(fit: Any, x: Any = None, *, prob: float = 0.89, axes: Any = None) -> Any:
    """One panel for each component: a band, a curve for each group, or an effect for each label.

    The parameters are those of `band`, with one Matplotlib axes for each component.
    """
    view = _view(fit)
    axes = panels(axes, len(view.components), 1, (8, 2.1))
    for k, (ax, component) in enumerate(zip(axes, view.components, strict=True)):
        numeric, labelled = inputs_of(view.components, [component.name], view.table)
        if len(numeric) == 1 and labelled and x is None:
            first = _first_rows(view, tuple(labelled))[: 4 * _MOST_PANELS]
            rows = sweep(view.table, numeric, first, 40)
            means = (
                view.summarise(rows, [component.name], prob)["mean"]
                .to_numpy()
                .reshape(len(first), -1)
            )
            ax.plot(
                position(rows, numeric[0])[:40], means.T, color=f"C{k}", linewidth=0.8, alpha=0.7
            )
            label_axis(ax.xaxis, rows, numeric[0])
        else:
            band(fit, x, component=component.name, prob=prob, data=False, color=f"C{k}", ax=ax)
        ax.set_ylabel(component.name)
    return axes


def groups(
    fit: Any,
    x: Any = None,
    *,
    by: Any = None,
    labels: Any = None,
    prob: float = 0.89,
    axes: Any = None,
) -> Any:
    """Small multiples: the total and the data in each group.

    Parameters
    ----------
    fit, prob
        As for `band`.
    x : inputs, optional
        Where to draw, which may include new groups. By default, across the range of the data.
    by : str or list, optional
        The column of groups. By default, the GP's finest grouping.
    labels : list, optional
        The groups to show. By default, the first 24.
    axes : optional
        One Matplotlib axes for each group.
    """
    view = _view(fit)
    table, names = view.table, select(view.components, None)
    numeric, labelled = inputs_of(view.components, names, table)
    if not numeric or not (by or labelled):
        raise InputError("Small multiples need a numeric input and groups. Use band, or pass by=.")
    keys = table.keys(
        as_keys(by, "by") or (max(labelled, key=lambda k: len(table.groups((k,)).levels)),)
    )
    first = _first_rows(view, keys)
    combinations = _first_rows(view, tuple(dict.fromkeys([*keys, *labelled])))
    if x is not None:
        rows: Rows = table.like(x)
    elif len(numeric) == 1 and len(combinations) == len(first):
        rows = sweep(table, numeric, first, 60)
    else:  # the total depends on more than the group and one input, so keep to the data
        rows = table
    key, owner, fitted = _moving(rows, numeric), _labels(rows, keys), _labels(table, keys)
    shown = list(owner.unique()[:_MOST_PANELS] if labels is None else labels)
    if unknown := [label for label in shown if label not in owner]:
        raise InputError(
            f"There are no groups {unknown} to draw. Check labels=, or pass x with them."
        )
    chosen = np.flatnonzero(owner.isin(shown))
    chosen = chosen[np.argsort(rows.numbers(key)[chosen], kind="stable")]
    summary, where = view.summarise(rows.take(chosen), names, prob), position(rows, key)[chosen]
    columns = min(len(shown), max(4, math.ceil(len(shown) / 4)))
    axes = panels(axes, len(shown), columns, (2.2, 1.9), sharex=True, sharey=True)
    for k, (ax, label) in enumerate(zip(axes, shown, strict=True)):
        own, seen = owner[chosen].isin([label]), fitted.isin([label])
        if view.y is not None:
            _points(ax, position(table, key)[seen], view.y[seen])
        _ribbon(ax, where[own], summary[own], "C0" if seen.any() else "C1")
        ax.set_title(f"{', '.join(map(name_of, keys))} {label}", fontsize="small")
        ax.set_ylabel(view.name * (k % columns == 0))
        if k >= len(shown) - columns:
            label_axis(ax.xaxis, rows, key)
    return axes


def surface(fit: Any, x: Any = None, *, component: Selection = None, axes: Any = None) -> Any:
    """Maps of the posterior mean and sd over two inputs.

    The parameters are those of `band`, with two Matplotlib axes.
    """
    view = _view(fit)
    names = select(view.components, component)
    keys, labelled = inputs_of(view.components, names, view.table)
    if len(keys) != 2 or (labelled and x is None):
        raise InputError(
            f"A map needs two numeric inputs, and this GP reads {keys + labelled}. Choose a "
            "component that reads two, or pass x with the labels held fixed."
        )
    rows = sweep(view.table, keys, _FIRST_ROW, 70) if x is None else view.table.like(x)
    summary, axes = view.summarise(rows, names, 0.5), panels(axes, 2, 2, (5, 3.6))
    for ax, statistic, colours in zip(axes, ("mean", "sd"), ("viridis", "magma"), strict=True):
        # Matplotlib counts dates in days since 1970, as pgp does.
        drawn = ax.tricontourf(
            *rows.columns(tuple(keys)), summary[statistic], levels=16, cmap=colours
        )
        ax.figure.colorbar(drawn, ax=ax)
        if statistic == "sd" and len(view.table) <= _POINTS:
            ax.plot(*view.table.columns(tuple(keys)), ".", color="white", markersize=2)
        ax.set_title(f"{view.name if component is None else ' + '.join(names)}: {statistic}")
        for axis, key in zip((ax.xaxis, ax.yaxis), keys, strict=True):
            axis.update_units(position(rows, key))
            label_axis(axis, rows, key)
    return axes


def suitable(fit: Any) -> Callable[..., Any]:
    """The plot that shows this fit best."""
    view = _view(fit)
    read = [inputs_of(view.components, [c.name], view.table) for c in view.components]
    if any(numeric and labelled for numeric, labelled in read):
        return groups
    numeric, labelled = inputs_of(view.components, select(view.components, None), view.table)
    return surface if len(numeric) == 2 and not labelled else band


def _view(fit: Any) -> View:
    if not hasattr(fit, "_view"):
        raise InputError(f"This plot takes a Posterior or a Conditional, not {type(fit).__name__}.")
    return fit._view()


def _along(view: View, names: list[str], numeric: list[Key], labelled: list[Key]) -> Rows:
    """A grid on the one input; or the data's own rows, if other columns matter too."""
    if len(numeric) > 1:
        raise InputError(
            f"A band follows one input, and this GP reads {numeric}. Pass x with only one varying."
        )
    table, means = view.table, Recording(view.table.take(_FIRST_ROW))
    total_mean([component for component in view.components if component.name in names], means)
    if labelled or not numeric or means.labelled or set(means.numeric) - set(numeric):
        return table.take(np.unique(np.linspace(0, len(table) - 1, _MOST_POINTS).astype(int)))
    return sweep(table, numeric, _FIRST_ROW, int(np.clip(len(table), _POINTS, _MOST_POINTS)))


def _moving(rows: Rows, keys: list[Key]) -> Key:
    """The first of the columns that varies."""
    return next((key for key in keys if np.ptp(rows.numbers(key))), keys[0])


def _first_rows(view: View, by: tuple[Key, ...]) -> Any:
    return np.unique(view.table.groups(by).codes, return_index=True)[1]


def _labels(rows: Rows, keys: tuple[Key, ...]) -> pd.Index:
    return (
        rows.labels(keys[0])
        if len(keys) == 1
        else pd.MultiIndex.from_arrays([rows.labels(k) for k in keys])
    )


def _effects(
    ax: Any, view: View, names: list[str], by: tuple[Key, ...], prob: float, color: Any
) -> Any:
    rows = view.table.take(_first_rows(view, by))
    summary, labels = view.summarise(rows, names, prob), [str(label) for label in _labels(rows, by)]
    ax.vlines(labels, summary["lower"], summary["upper"], color=color)
    ax.plot(labels, summary["mean"], "o", color=color, markersize=4)
    ax.set(xlabel=", ".join(map(name_of, by)), ylabel=" + ".join(names))
    return ax


def _points(ax: Any, where: Any, y: Any) -> None:
    """A few points go on top of the band, and a crowd beneath it."""
    size, alpha, layer = (5, 0.9, 4) if len(y) < 500 else (1.5, 0.5, 2)
    style = {"markersize": size, "alpha": alpha, "zorder": layer, "rasterized": len(y) > 5000}
    ax.plot(where, y, ".", color="0.2", **style)


def _ribbon(ax: Any, where: Any, summary: pd.DataFrame, color: Any) -> None:
    ax.fill_between(
        where, summary["lower"], summary["upper"], color=color, alpha=0.25, linewidth=0, zorder=2.5
    )
    ax.plot(where, summary["mean"], color=color, linewidth=1.2, zorder=3)
