"""Shared ways to evaluate models and to compare draws with their exact moments."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import xarray as xr
from pytensor.compile.mode import Mode
from pytensor.graph.replace import graph_replace
from scipy import stats

UNCOMPILED = Mode(linker="py", optimizer="merge")


def logp_and_gradient(model, mode=UNCOMPILED):
    """A function of the model's value variables, in order."""
    logp = model.logp()
    outputs = [logp, *pt.grad(logp, model.value_vars, disconnected_inputs="ignore")]
    return pytensor.function(model.value_vars, outputs, mode=mode, on_unused_input="ignore")


def draw_given(variables, known, value, draws=1):
    """Draws with one of the model's variables held at a value."""
    fixed = graph_replace(variables, {known: pt.as_tensor(value, dtype="float64")}, strict=False)
    return pm.draw(fixed, draws, random_seed=0, mode=UNCOMPILED)


def finite_differences(function, point, step=1e-5):
    steps = step * np.eye(len(point))
    return np.array([(function(point + h) - function(point - h)) / (2 * step) for h in steps])


def trace(**draws):
    """A one-chain trace with the given draws, for testing without a sampler."""
    variables = {}
    for name, values in draws.items():
        array = np.asarray(values, dtype=float)[None]
        variables[name] = (
            ("chain", "draw", *(f"{name}_{k}" for k in range(array.ndim - 2))),
            array,
        )
    coords = {"chain": [0], "draw": np.arange(array.shape[1])}
    return xr.DataTree.from_dict({"posterior": xr.Dataset(variables, coords)})


def assert_gaussian_moments(draws, mean, covariance, floor=1e-6):
    """Independent (n, L) draws match within Monte Carlo error, at a false-alarm rate of 1e-5."""
    n, size = draws.shape
    limit = stats.norm.isf(1e-5 / (size * (size + 3)))
    variance, centred = np.diag(covariance).clip(0), draws - mean
    assert (np.abs(centred.mean(axis=0)) <= limit * np.sqrt(variance / n) + floor).all()
    error = np.sqrt((np.outer(variance, variance) + covariance**2) / n)
    assert (np.abs(centred.T @ centred / n - covariance) <= limit * error + floor).all()
