"""Priors for hyperparameters that follow the units of the data."""

from typing import Any

import numpy as np
from scipy import optimize, stats

from pgp.errors import InputError
from pgp.inputs import Table
from pgp.inputs.columns import as_series, read_numbers
from pgp.inputs.rows import as_keys
from pgp.inputs.table import data_value

__all__ = ["amplitude", "lengthscale"]

_TAIL = 0.01
_LEAST_RATIO = 3.0


def lengthscale(name: str, x: Any, *, on: Any = None, **kwargs: Any) -> Any:
    """An inverse gamma prior with 1% below the inputs' spacing and 1% beyond their range.

    Outside those limits the data say nothing about a lengthscale.

    Parameters
    ----------
    name : str
        The variable's name in the current model.
    x : inputs
        As for `GP.condition`. For dates the lengthscale is in days.
    on : str, int or list, optional
        The columns. Several give a vector with one lengthscale for each.
    **kwargs
        Passed to `pm.InverseGamma`, such as `dims`.
    """
    import pymc as pm

    table, shapes, scales = Table.read(x), [], []
    keys = table.keys(as_keys(on))
    for key in keys:
        values = np.unique(table.numbers(key))
        if len(values) < 2:
            raise InputError(
                f"Column {key!r} has no spread, so it has no lengthscale. Leave it out."
            )
        # In several columns, points are further apart than their values in any one.
        extent = np.ptp(values)
        spacing = max(np.median(np.diff(values)), extent / len(table) ** (1 / len(keys)))
        ratio = max(extent / spacing, _LEAST_RATIO)
        shape = optimize.brentq(
            lambda a, r=ratio: stats.gamma.isf(_TAIL, a) / stats.gamma.ppf(_TAIL, a) - r, 0.05, 1e3
        )
        shapes.append(shape)
        scales.append(extent * stats.gamma.ppf(_TAIL, shape))
    return pm.InverseGamma(name, alpha=np.squeeze(shapes), beta=np.squeeze(scales), **kwargs)


def amplitude(name: str, y: Any, **kwargs: Any) -> Any:
    """A half-normal prior whose scale is the standard deviation of `y`, for an `sd` or `sigma`.

    Parameters
    ----------
    name : str
        The variable's name in the current model.
    y : array-like
        The responses, on the scale of the GP. Missing values are ignored.
    **kwargs
        Passed to `pm.HalfNormal`, such as `dims`.
    """
    import pymc as pm

    column = as_series(data_value(y, []), "y")
    values = read_numbers(column, "y", column.index, allow_missing=True)[0]
    values = values[~np.isnan(values)]
    if len(values) < 2 or not np.ptp(values):
        raise InputError("y has no spread to take a scale from. Choose the prior by hand.")
    return pm.HalfNormal(name, sigma=values.std(), **kwargs)
