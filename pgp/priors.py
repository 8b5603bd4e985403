"""Priors for hyperparameters that follow the units of the data."""

from typing import Any

import numpy as np
from scipy import optimize, stats

from pgp.core.arrays import Array
from pgp.errors import InputError
from pgp.inputs import Table
from pgp.inputs.columns import read_numbers
from pgp.inputs.frames import data_value
from pgp.inputs.rows import as_keys
from pgp.inputs.series import as_series

__all__ = ["amplitude", "lengthscale"]

_TAIL = 0.01
_LEAST_RATIO = 3.0
_FEW_COLUMNS = 3


def lengthscale(name: str, x: Any, *, on: Any = None, **kwargs: Any) -> Any:
    """A prior for each column's lengthscale, in that column's units.

    For one to three columns it is an inverse gamma with 1% below the inputs' spacing and 1% beyond
    their range. Outside those limits the data say little about a lengthscale.

    For d ≥ 4 columns it is ``LogNormal(log(√d · width), 1)``. A column's width is √12 times its
    standard deviation, which is its range if it is uniform. Distances grow as √d, so this keeps
    typical rows correlated, and a column that does not matter can drop out by taking a
    lengthscale far beyond its range.

    Parameters
    ----------
    name : str
        The variable's name in the current model.
    x : inputs
        As for `GP.condition`. For dates the lengthscale is in days. Empty rows are left out.
    on : str, int or list, optional
        The columns. Several give a vector with one lengthscale for each. Pass all of a kernel's
        columns in one call, since the prior depends on how many there are.
    **kwargs
        Passed to the PyMC distribution, such as `dims`.
    """
    import pymc as pm

    table = Table.read(x).without_empty_rows()
    keys = table.keys(as_keys(on))
    columns = [table.numbers(key) for key in keys]
    for key, column in zip(keys, columns, strict=True):
        if len(column) < 2 or not np.ptp(column):
            raise InputError(
                f"Column {key!r} has no spread, so it has no lengthscale. Leave it out."
            )
    if len(keys) > _FEW_COLUMNS:
        widths = np.sqrt(12) * np.std(columns, axis=1)
        return pm.LogNormal(name, mu=np.log(np.sqrt(len(keys)) * widths), sigma=1.0, **kwargs)
    shapes, scales = np.transpose([_inverse_gamma(column, len(keys)) for column in columns])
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


def _inverse_gamma(column: Array, dimensions: int) -> tuple[float, float]:
    """The shape and scale that put one tail below the spacing and one beyond the range."""
    values = np.unique(column)
    extent = np.ptp(values)
    # In several columns, points are further apart than their values in any one.
    spacing = max(np.median(np.diff(values)), extent / len(column) ** (1 / dimensions))
    ratio = max(extent / spacing, _LEAST_RATIO)
    shape = optimize.brentq(
        lambda a: stats.gamma.isf(_TAIL, a) / stats.gamma.ppf(_TAIL, a) - ratio, 0.05, 1e3
    )
    return shape, extent * stats.gamma.ppf(_TAIL, shape)
