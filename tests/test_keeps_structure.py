"""Centring by group and noise-free rows keep a fast structure, and agree with the dense solver."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from helpers import assert_gaussian_moments, logp_and_gradient
from numpy.testing import assert_allclose
from test_limits import allocating_under

import pgp
from pgp import GP, PerGroup, bases, kernels
from pgp.core.limits import format_bytes


def declare(kind, groups, ls=0.7):
    own = PerGroup(ls * np.linspace(1, 2, groups), range(groups)) if "PerGroup" in kind else ls
    f = GP("f", kernel=kernels.Matern32(own, on="t"), by="g", sum_to_zero="centred" in kind)
    if "curve" in kind:
        f += GP("curve", kernel=kernels.Matern52(ls, on="t"))
    return f + GP("line", basis=bases.Polynomial(1, on="t")) if "line" in kind else f


def panel(groups, times, exact):
    rng = np.random.default_rng(0)
    group, t = np.divmod(np.arange(groups * times), times)
    chosen = {"none": t < 0, "some": (group + t) % 3 == 0, "one time": t == 1, "all": t >= 0}[exact]
    return pd.DataFrame({"t": t / 2, "g": group}), rng.normal(size=len(t)), 0.1 * ~chosen


every_model = pytest.mark.parametrize(
    ("kind", "exact"),
    [
        ("centred PerGroup", "none"),
        ("centred PerGroup curve line", "some"),
        ("centred PerGroup curve", "all"),
        ("independent curve line", "some"),
        ("independent curve", "all"),
        ("centred", "some"),
        ("centred curve", "all"),
        ("centred curve line", "one time"),
    ],
)


@every_model
def test_no_square_matrix_is_built(kind, exact):
    table, y, sigma = panel(200, 20, exact)
    with allocating_under(len(y) ** 2 * 8 / 1e6 / 2):
        post = declare(kind, 200).condition(table, y, sigma)
        known = sigma[:3] == 0
        assert np.isfinite(post.logp + post.loo().sum())
        assert_allclose(post.mean(table[:3])[known], y[:3][known], atol=1e-8)


@every_model
@pytest.mark.filterwarnings("error::UserWarning")
def test_the_results_are_the_dense_ones(kind, exact):
    table, y, sigma = panel(3, 4, exact)
    f = declare(kind, 3)
    new = pd.DataFrame({"t": [0.5, 0.8, 2.5], "g": [0, 1, 2]})

    def results(solver):
        post = f.condition(table, y, sigma, solver=solver)
        assert post._gaussian.layout.name == solver
        with pm.Model() as model:
            declare(kind, 3, pm.Flat("ls", initval=0.7)).observe(
                "y", table, y, sigma, solver=solver
            )
        found = [post.logp, post.loo(), *logp_and_gradient(model)(0.7)]
        for name in (None, *f.components):
            found += [ask(new, component=name).ravel() for ask in (post.mean, post.var, post.cov)]
        return post, np.hstack(found)

    expected = results("dense")[1]
    for solver in ("blocks", "state_space"):
        post, found = results(solver)
        assert_allclose(found, expected, rtol=1e-8, atol=1e-10)
    assert_gaussian_moments(post.draw(new, 2000, 0), post.mean(new), post.cov(new))


@pytest.mark.parametrize("solver", ["dense", "blocks", "state_space", "low_rank"])
def test_the_plan_counts_the_memory_that_is_refused(solver):
    table, y, sigma = panel(40, 20, "none")
    f = declare("centred curve line", 40)
    memory = f.plan(table, sigma, solver=solver).memory
    before = pgp.set_memory_limit(0.999 * memory)
    try:
        assert "Too large" in repr(f.plan(table, sigma, solver=solver))
        with pytest.raises(pgp.TooLargeError, match=f"needs about {format_bytes(memory)}"):
            f.condition(table, y, sigma, solver=solver)
        pgp.set_memory_limit(1.001 * memory)
        assert np.isfinite(f.condition(table, y, sigma, solver=solver).logp)
    finally:
        pgp.set_memory_limit(before)
