"""Small models of every structure, each with other data and with another kernel and prior."""

import numpy as np
import pandas as pd
import pymc as pm

import pgp
from pgp import bases, kernels, likelihoods


def table(other_data):
    """Groups at shared times, which also make a grid, with scattered places and counts."""
    rng = np.random.default_rng(other_data)
    groups = 12 if other_data else 10
    times = 27 if other_data else 30
    rows = pd.DataFrame({"group": np.arange(groups).repeat(times)})
    rows["t"] = np.tile(np.sort(rng.uniform(0, 10, times)), groups)
    rows["u"] = rng.uniform(0, 10, len(rows))
    rows["v"] = rng.uniform(0, 10, len(rows))
    rows["y"] = np.sin(rows["t"]) + np.sin(rows["u"]) + rng.normal(0, 0.3, len(rows))
    rows["count"] = rng.poisson(np.exp(rows["y"]))
    return rows


def _scale(name, changed):
    return pm.Gamma(name, 2, 2) if changed else pm.HalfNormal(name, 1)


def _kernel(name, on, changed):
    kind = kernels.Matern32 if changed else kernels.Matern52
    return kind(pm.LogNormal(f"{name}_ls", 1, 0.5), pm.HalfNormal(f"{name}_sd", 1), on=on)


def _curves(changed):
    shared = pgp.GP("shared", kernel=_kernel("shared", "t", changed))
    return shared + pgp.GP("each", kernel=_kernel("each", "t", changed), by="group")


def dense(rows, changed):
    f = pgp.GP("f", kernel=_kernel("f", ["u", "v"], changed))
    f.observe("y", rows, "y", _scale("sigma", changed), solver="dense")


def weights(rows, changed):
    trend = bases.Hilbert(_kernel("trend", "u", changed), rows, m=40, c=3)
    periodic = kernels.Periodic(6.0, pm.LogNormal("ls", 0, 0.3), pm.HalfNormal("sd", 1), on="t")
    f = pgp.GP("trend", basis=trend) + pgp.GP("season", basis=bases.Harmonic(periodic, m=20))
    f += pgp.GP("level", basis=bases.Indicator(on="group"))
    f.observe("y", rows, "y", _scale("sigma", changed))


def groups(rows, changed):
    _curves(changed).observe("y", rows, "y", _scale("sigma", changed))


def state_space(rows, changed):
    f = pgp.GP("f", kernel=_kernel("f", "u", changed))
    f.observe("y", rows, "y", _scale("sigma", changed), solver="state_space")


def kronecker(rows, changed):
    kernel = _kernel("f", "t", changed) * kernels.ExpQuad(pm.LogNormal("ls", 1, 0.5), on="group")
    pgp.GP("f", kernel=kernel).observe("y", rows, "y", _scale("sigma", changed), solver="kronecker")


def vecchia(rows, changed):
    f = pgp.GP("f", kernel=_kernel("f", ["u", "v"], changed))
    f.observe("y", rows, "y", _scale("sigma", changed), solver=pgp.Vecchia(neighbours=15))


def latent(rows, changed):
    f = _curves(changed).latent("f", rows)
    pm.Normal("y", f, _scale("sigma", changed), observed=rows["y"].to_numpy())


def likelihood(rows, changed):
    counts = likelihoods.NegativeBinomial(_scale("alpha", changed))
    _curves(changed).observe("y", rows, "count", likelihood=counts)


def regression(rows, changed, size):
    """A linear regression with this many parameters."""
    x = np.random.default_rng(len(rows)).normal(size=(len(rows), size - 2))
    mean = pm.Normal("intercept") + x @ pm.Normal("slopes", shape=size - 2)
    pm.Normal("y", mean, _scale("sigma", changed), observed=rows["y"].to_numpy())


MODELS = {
    "dense": dense,
    "weight space": weights,
    "groups": groups,
    "state space": state_space,
    "Kronecker": kronecker,
    "Vecchia": vecchia,
    "`latent`": latent,
    "`likelihood=`": likelihood,
}
