"""Dask data on a local cluster, against the same data in memory."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from helpers import UNCOMPILED, logp_and_gradient, trace
from numpy.testing import assert_allclose

import pgp
from pgp import GP, bases, kernels

da = pytest.importorskip("dask.array")
dd = pytest.importorskip("dask.dataframe")
distributed = pytest.importorskip("distributed")

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {"t": RNG.uniform(0, 10, 3000), "shop": np.sort(RNG.choice(list("abcde"), 3000))}
)
TABLE["y"] = 50 + np.sin(TABLE["t"]) + RNG.normal(0, 0.3, 3000)
TABLE["se"] = RNG.uniform(0.2, 0.4, 3000)
NEW = {"t": [1.0, 5.0, 9.0], "shop": ["e", "a", "new"]}


@pytest.fixture(scope="module", autouse=True)
def cluster():
    options = {
        "n_workers": 1,
        "threads_per_worker": 2,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with distributed.LocalCluster(**options) as local, distributed.Client(local):
        yield


def declare(ls=1.5, mean=50.0):
    trend = bases.Hilbert(kernels.ExpQuad(ls, on="t"), (0, 10), 25, 2)
    return GP("f", basis=trend, mean=mean) + GP("shop", basis=bases.Indicator("shop", 0.5))


@pytest.mark.parametrize("sigma", [0.3, "se"])
def test_a_data_frame_is_read_once_and_gives_the_same_conditional(sigma, tmp_path):
    def counted(partition):
        with (tmp_path / "reads").open("a") as log:
            log.write("x")
        return partition

    table = TABLE.assign(
        y=TABLE["y"].mask(TABLE.index < 280)
    )  # the first partition has no y at all
    lazy = dd.from_pandas(table, npartitions=11)
    with pytest.warns(UserWarning, match="280 of 3000"):
        post, truth = (
            declare().condition(x, "y", sigma)
            for x in (lazy.map_partitions(counted, meta=lazy), table)
        )
    assert (tmp_path / "reads").read_text() == "x" * 11
    assert_allclose(post.logp, truth.logp, rtol=1e-10)
    assert_allclose(post.mean(NEW), truth.mean(NEW), rtol=1e-10)
    assert_allclose(post.cov(NEW), truth.cov(NEW), atol=1e-12)
    with pytest.raises(pgp.InputError, match="needs the rows"):
        post.loo()


def test_arrays():
    f = GP("f", basis=[lambda x: 1.0, np.sin])
    x, y = TABLE[["t", "y"]].to_numpy().T
    post = f.condition(da.from_array(x, chunks=700), da.from_array(y, chunks=400), 0.3)
    assert_allclose(post.weights.mean, f.condition(x, y, 0.3).weights.mean)


def test_a_model_has_the_same_gradient_and_predictions(tmp_path):
    results = []
    theta = np.array([1.4, 49.0, 0.35])
    for x in (TABLE, dd.from_pandas(TABLE, npartitions=4)):
        with pm.Model() as model:
            ls, mean, sigma = pm.Flat("theta", shape=3)
            declare(ls, mean).observe("y", x, "y", sigma)
            pgp.posterior(trace(theta=[theta])).save(tmp_path / "fit.nc")
        results.append(
            [
                *np.hstack(logp_and_gradient(model)(theta)),
                *pgp.load(tmp_path / "fit.nc").summary(NEW)["sd"],
            ]
        )
    assert_allclose(*results, rtol=1e-8)
    leftover = pm.draw(pm.do(model, {"theta": theta})["y"], random_seed=0, mode=UNCOMPILED)[-1]
    assert_allclose(leftover, 0.35 * np.sqrt(3000), rtol=5 / np.sqrt(2 * 3000))


def test_what_cannot_be_reduced_is_refused():
    lazy = dd.from_pandas(TABLE, npartitions=2)
    with pytest.raises(pgp.InputError, match="in_weight_space"):
        GP("f", kernel=kernels.ExpQuad(1, on="t")).condition(lazy, "y", 0.3)
    with pm.Model(), pytest.raises(pgp.InputError, match="must be fixed"):
        GP("f", basis=bases.Fourier(pm.HalfNormal("period"), 2, on="t")).observe(
            "y", lazy, "y", 0.3
        )
