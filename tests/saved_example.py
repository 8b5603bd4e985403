"""Models that between them use every class a file can hold. The fixtures were saved from these."""

import numpy as np
import pandas as pd
import pymc as pm
from helpers import trace

import pgp
from pgp import GP, bases, kernels

TABLE = pd.DataFrame(
    {
        "date": pd.date_range("2024-01-01", periods=12, freq="36h", tz="Europe/Paris"),
        "z": np.linspace(0.1, 2, 12),
        "id": pd.Categorical(list("abc") * 4),
        "output": [0, 1] * 6,
        "y": np.sin(np.arange(12)),
    }
)
NEW = TABLE[3:7].assign(z=[0.3, 0.9, 1.0, 1.7], id=["a", "c", "new", "b"])
FUNCTIONS = {
    "own.basis": [np.sin, np.cos],
    "varying.lengthscale": np.exp,
    "varying.warping": np.log,
    "varying.scaling": np.sqrt,
    "varying.kernel": lambda a, b: np.exp(-abs(a - b)),
    "trend.mean": lambda x, level: level * x["z"],
}


def declare(ls, level):
    k = kernels
    b = bases
    z = {"on": "z"}
    fn = FUNCTIONS
    radial = (
        k.Matern12(1, **z)
        + k.Matern32(ls, **z)
        + k.RatQuad(1, 2, **z) * k.Periodic("3D", 1, on="date")
    )
    finite = k.Constant(0.5) + k.Linear(**z) + k.Polynomial(2, **z) + k.Cosine(2, **z)
    varying = (
        k.Gibbs(fn["varying.lengthscale"], **z)
        + k.Warped(k.ExpQuad(1), fn["varying.warping"], **z)
        + k.Scaled(k.Brownian(**z), fn["varying.scaling"])
        * k.Coregion([1.0, 0.5], 0.1, on="output")
        + k.Custom(fn["varying.kernel"], **z)
    )
    explicit = (
        b.Polynomial(1, **z) * b.Fourier(3, 1, **z)
        + b.Radial([1.0], 1, **z)
        + b.Spline([0, 1, 3], **z)
    )
    sampled = b.RandomFourier(k.ExpQuad(1, **z), 5, tol=0.99) + b.Nystrom(
        k.ExpQuad(3, **z), [0, 1, 2]
    )
    trend = k.Matern52(5 * ls, on="date") + k.Periodic("7D", 2, zero_mean=True, on="date")
    return (
        GP("trend", kernel=trend, mean=lambda x: level * x["z"]).in_weight_space(TABLE, m=30, c=3)
        + GP("radial", kernel=radial + finite, by="id", sum_to_zero=True)
        + GP("varying", kernel=varying)
        + GP(
            "each",
            kernel=k.Matern32(pgp.PerGroup({"a": ls, "b": 2.0, "c": 3.0}, new=1.0), **z),
            by="id",
        )
        + GP("explicit", basis=explicit + sampled).in_kernel_space()
        + GP("own", basis=b.Functions(fn["own.basis"], **z))
        + GP("effect", basis=b.Indicator("id", 0.3))
    )


def fit(kind):
    with pm.Model() as model:
        ls = pm.HalfNormal("ls")
        level = pm.Normal("level")
        if kind == "observed":
            declare(ls, level).observe("y", TABLE, "y", sigma=ls / 4)
        else:
            declare(ls, level).latent("F", TABLE)
    rng = np.random.default_rng(0)
    free = {
        rv.name: rng.normal(size=(2, *rv.shape.eval(mode="FAST_COMPILE"))) for rv in model.free_RVs
    }
    return pgp.posterior(trace(**free | {"ls": [0.8, 1.1]}), model=model)
