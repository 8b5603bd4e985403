"""The default lengthscale prior: its stated form, and that a GP learns under it."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from helpers import UNCOMPILED
from numpy.testing import assert_allclose
from scipy import optimize, stats
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Matern

import pgp


def cdf(x, at, **kwargs):
    with pm.Model():
        prior = pgp.priors.lengthscale("ls", x, **kwargs)
    return np.exp(pm.logcdf(prior, at).eval(mode="FAST_COMPILE"))


@pytest.mark.parametrize("columns", [1, 2, 3])
def test_few_columns_have_one_percent_beyond_their_range(columns):
    x = np.random.default_rng(0).random((100, columns)) * 10.0 ** np.arange(columns)
    assert_allclose(cdf(x, np.ptp(x, axis=0)), 0.99)


@pytest.mark.parametrize("columns", [4, 50])
def test_many_columns_are_log_normal_in_their_own_units(columns):
    units = np.logspace(-6, 9, columns)
    x = (7 + (np.arange(1000)[:, None] + 0.5) / 1000) * units
    for z in (-2, 0, 1):
        assert_allclose(cdf(x, np.sqrt(columns) * units * np.exp(z)), stats.norm.cdf(z), rtol=1e-5)


def test_empty_rows_are_left_out_and_other_gaps_are_not():
    table = pd.DataFrame({"t": [0, 1, 2, 4, None], "note": [*"abcd", " "]})
    for x, on in [(table, "t"), (table["t"], None), (table.set_index("t"), "t")]:
        assert_allclose(cdf(x, 4.0, on=on), 0.99)
    with pytest.raises(pgp.InputError, match="'t'.*row 4"):
        cdf(table.assign(note="e"), 4.0, on="t")
    with pytest.raises(pgp.InputError, match="Column 3 has no spread"):
        cdf(np.column_stack([np.eye(3), np.ones(3)]), 1.0)


def test_a_gp_finds_the_two_columns_that_matter_among_thirty():
    rng = np.random.default_rng(0)
    x = rng.random((400, 30))
    truth = np.sin(6 * x[:, 0]) + 2 * x[:, 1] - 1
    y = truth[:100] + 0.1 * rng.normal(size=100)
    with pm.Model() as model:
        pgp.priors.lengthscale("ls", x[:100])
    log_prior = model.compile_fn([model.logp(), model.dlogp()], mode=UNCOMPILED)
    peer = GaussianProcessRegressor(Matern(np.ones(30), nu=2.5), alpha=0.01, optimizer=None)
    peer.fit(x[:100], y)

    def loss(log_ls):
        evidence, slope = peer.log_marginal_likelihood(log_ls, eval_gradient=True)
        prior, prior_slope = log_prior({"ls_log__": log_ls})
        return -(evidence + prior), -(slope + prior_slope)

    start = model.initial_point()["ls_log__"]
    ls = np.exp(optimize.minimize(loss, start, jac=True, method="L-BFGS-B").x)
    post = pgp.GP("f", kernel=pgp.kernels.Matern52(ls)).condition(x[:100], y, 0.1)
    assert set(np.argsort(ls)[:2]) == {0, 1}
    assert np.sqrt(np.mean((post.mean(x[100:]) - truth[100:]) ** 2)) < 0.1  # the noise's sd
