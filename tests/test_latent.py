"""Latent GPs on every structure: their prior, gradients and predictions, without a sampler."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import reference as ref
from cases import CASES, NEW, SCATTERED, THETA
from helpers import (
    UNCOMPILED,
    assert_gaussian_moments,
    draw_given,
    finite_differences,
    logp_and_gradient,
    trace,
)
from numpy.testing import assert_allclose
from scipy import stats

import pgp
from pgp import GP, bases, kernels
from pgp.covariance.base import Cost
from pgp.covariance.kronecker import Kronecker
from pgp.covariance.state_space import StateSpace


@pytest.fixture(params=CASES.values(), ids=CASES.keys())
def case(request, monkeypatch):
    """A case whose own structure looks cheapest, as it would at a larger size."""
    if structure := {"state_space": StateSpace, "kronecker": Kronecker}.get(request.param.solver):
        monkeypatch.setattr(structure, "cost", lambda self, columns=1: Cost())
    return request.param


class Latent:
    """A case's model, with its free variables flattened into one vector."""

    def __init__(self, case, centered=False):
        with pm.Model() as self.model:
            a, b, _ = pm.Flat("theta", shape=3, initval=THETA)
            values = case.declare(a, b).latent("F", case.rows, centered=centered)
            pm.Poisson("y", pt.exp(0.1 * values), observed=np.arange(len(case.rows)) % 3)
        self.free = self.model.free_RVs[1:]
        self.shapes = [rv.shape.eval(mode="FAST_COMPILE") for rv in self.free]
        self.size = sum(shape.prod() for shape in self.shapes)
        (values,) = self.model.replace_rvs_by_values([values])
        self.tensor = values
        self.values = pytensor.function(
            self.model.value_vars, values, mode=UNCOMPILED, on_unused_input="ignore"
        )

    def split(self, flat):
        parts = np.split(flat, np.cumsum([shape.prod() for shape in self.shapes])[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def loadings(self):
        return np.column_stack(
            [self.values(THETA, *self.split(unit)) for unit in np.eye(self.size)]
        )

    def fit(self, flats):
        columns = zip(*map(self.split, flats), strict=True)
        draws = {rv.name: values for rv, values in zip(self.free, columns, strict=True)}
        return pgp.posterior(trace(theta=[THETA] * len(flats), **draws), model=self.model)


def prior_covariance(case, rows):
    return sum(covariance(rows, rows) for covariance in case.truth(*THETA[:2]).values())


def test_the_prior_is_the_kernel(case):
    loadings = Latent(case).loadings()
    assert_allclose(loadings @ loadings.T, prior_covariance(case, case.rows), atol=2e-8)


def test_the_prior_has_the_gradient_of_the_kernel(case):
    """The sum over unit vectors z of (u·F(z))² is uᵀKu, whichever root of K gives F."""
    latent = Latent(case)
    u = np.random.default_rng(0).normal(size=len(case.rows))
    theta, *_ = inputs = latent.model.value_vars
    gradient = pt.grad(pt.dot(u, latent.tensor) ** 2, theta, disconnected_inputs="ignore")
    function = pytensor.function(inputs, gradient, mode=UNCOMPILED, on_unused_input="ignore")
    found = sum(function(THETA, *latent.split(unit)) for unit in np.eye(latent.size))

    def truth(theta):
        return u @ sum(k(case.rows, case.rows) for k in case.truth(*theta[:2]).values()) @ u

    assert_allclose(found, finite_differences(truth, THETA), rtol=2e-6, atol=1e-5)


def test_prediction_returns_the_fitted_values_and_extends_the_prior(case):
    latent = Latent(case)
    flats = np.random.default_rng(0).normal(size=(400, latent.size))
    fit = latent.fit(flats)
    at_data = fit.predict(case.rows, draws=2, random_seed=0)["total"].values[0]
    assert_allclose(at_data, flats[[0, -1]] @ latent.loadings().T, atol=1e-9)
    # Averaged over prior draws of the fitted part, old and new values are jointly the prior.
    new = fit.predict(NEW, random_seed=0)["total"].values[0]
    old = flats @ latent.loadings()[:6].T
    rows = pd.concat([case.rows[:6], NEW])
    assert_gaussian_moments(np.hstack([old, new]), 0, prior_covariance(case, rows))


def test_summary_and_draws_agree_given_one_draw(case):
    latent = Latent(case)
    fit = latent.fit(np.tile(np.random.default_rng(0).normal(size=latent.size), (200, 1)))
    summary, draws = fit.summary(NEW, draws=1), fit.predict(NEW, random_seed=0)["total"].values[0]
    uncertain = summary["sd"].to_numpy() > 1e-3
    for column, row in zip(draws.T[uncertain], summary[uncertain].itertuples(), strict=True):
        assert_gaussian_moments(column[:, None], row.mean, np.array([[row.sd**2]]))
    assert_allclose(draws[:, ~uncertain] - summary["mean"].to_numpy()[~uncertain], 0, atol=6e-3)


@pytest.mark.parametrize(
    "case",
    [CASES[name] for name in ("dense rough", "rough chains", "chains per group")],
    indirect=True,
)
def test_centred_density_and_prediction_need_no_nugget_when_well_conditioned(case):
    latent = Latent(case, centered=True)
    flat = np.random.default_rng(0).normal(size=latent.size) * 0.01
    values, distinct = np.unique(latent.values(THETA, *latent.split(flat)), return_index=True)
    rows = case.rows.iloc[distinct]
    truth = ref.Reference(case.truth(*THETA[:2]), rows, values, 0.0)
    logp = latent.model.compile_logp(latent.free, mode="FAST_COMPILE")
    assert_allclose(logp({"theta": THETA, "f_values": flat}), truth.logp, rtol=1e-9)

    def density(theta):
        return ref.Reference(case.truth(*theta[:2]), rows, values, 0.0).logp

    by_theta = logp_and_gradient(latent.model)(THETA, flat)[1]  # y does not depend on theta here
    assert_allclose(by_theta, finite_differences(density, THETA), rtol=1e-6, atol=1e-6)
    summary = latent.fit([flat]).summary(NEW)
    assert_allclose(summary["mean"], truth.mean(NEW), atol=1e-9)
    assert_allclose(summary["sd"] ** 2, np.diag(truth.cov(NEW)), atol=1e-9)


def test_a_centred_grid_has_the_dense_density():
    x = np.array([(a, b) for a in np.arange(20) for b in np.arange(15)], dtype=float)
    kernel = kernels.Matern32(2, on=0) * kernels.Matern12(3, 2, on=1)
    with pm.Model() as model:
        GP("f", kernel=kernel).latent("F", x, centered=True)
    values = np.random.default_rng(0).normal(size=300)
    assert_allclose(
        logp_and_gradient(model)(values)[0], stats.multivariate_normal(cov=kernel(x)).logpdf(values)
    )


def test_large_latent_models_build_no_square_matrix():
    rng, previous = np.random.default_rng(0), pgp.set_memory_limit("200MB")
    table = {"t": rng.uniform(0, 100, 50_000), "id": np.arange(50_000) // 5}
    f = GP("f", kernel=kernels.Matern32(3, on="t") + kernels.Constant()) + GP(
        "g", kernel=kernels.ExpQuad(3, on="t"), by="id"
    )
    try:
        with pm.Model():
            values = pm.draw(f.latent("F", table), random_seed=0, mode="FAST_COMPILE")
    finally:
        pgp.set_memory_limit(previous)
    assert values.shape == (50_000,) and 1 < values.std() < 2


def test_a_basis_is_shared_between_uses_and_nothing_else_is():
    basis, kernel = GP("b", basis=bases.Polynomial(2)), GP("k", kernel=kernels.ExpQuad(1))
    with pm.Model() as model:
        first, second = basis.latent("first", [0.0, 1.0]), basis.latent("second", [1.0, 2.0])
        kernel.latent("third", [0.0, 1.0])
        before = set(model.named_vars)
        for use in (
            lambda: kernel.latent("again", [2.0]),
            lambda: (GP("new", kernel=kernels.Matern12(1)) + kernel).latent("again", [2.0]),
            lambda: kernel.observe("again", [2.0], [1.0], 0.1),
            lambda: basis.observe("again", [2.0], [1.0], 0.1),
            lambda: GP("b", basis=bases.Polynomial(2)).latent("again", [2.0]),
        ):
            with pytest.raises(pgp.InputError, match="independent copy"):
                use()
        with pytest.raises(pgp.InputError, match="running a cell again"):
            GP("other", basis=bases.Polynomial(1)).latent("first", [0.0])
    assert (
        set(model.named_vars) == before == {"b_weights", "k_whitened", "first", "second", "third"}
    )
    a, b = pm.draw([first, second], mode="FAST_COMPILE")
    assert_allclose(a[1], b[0])


def test_labels_become_coordinates():
    f = GP("f", basis=bases.Polynomial(1, on="t"), by="id") + GP(
        "item", basis=bases.Indicator("item")
    )
    with pm.Model(coords={"item": [2, 1, 0]}) as model:
        (f + GP("g", kernel=kernels.ExpQuad(1, on="t"), by="region")).latent("F", SCATTERED)
    coords = {
        name: [model.coords[d] for d in dims] for name, dims in model.named_vars_to_dims.items()
    }
    assert coords["f_weights"] == [tuple("abcdef"), (0, 1)]
    assert coords["item_weights"] == [(0, 1, 2)]
    assert coords["g_whitened"][0][0] == "north, 0"


@pytest.mark.parametrize("how", ["observe", "latent", "centred"])
def test_a_failed_factorisation_is_minus_infinity_for_the_sampler(how):
    with pm.Model() as model:
        width, x = pm.Flat("width", initval=0.1), [0, 0.6, 1.2]
        f = GP("f", kernel=kernels.Custom(lambda a, b: pt.exp(-((abs(a - b) / width) ** 8))))
        variable = (
            f.observe("y", x, [1, 2, 3], 0.1)
            if how == "observe"
            else f.latent("F", x, centered=how == "centred")
        )
    logp, point = (
        model.compile_logp(mode="FAST_COMPILE"),
        {v.name: np.ones(3) for v in model.value_vars},
    )
    assert np.isfinite(logp(point | {"width": 0.1})) and logp(point | {"width": 1.0}) == -np.inf
    with pytest.raises(ValueError, match="Mercer|semi-definite|scale"):
        draw_given(variable, width, 1.0)


def test_a_gp_is_one_function_across_submodels():
    f = GP("f", kernel=kernels.ExpQuad(1))
    with pm.Model():
        with pm.Model("first"):
            f.latent("F", [0.0])
        with pm.Model("second"), pytest.raises(pgp.InputError, match="independent copy"):
            f.latent("F", [1.0])


@pytest.mark.parametrize(
    ("likelihood", "density"),
    [
        (lambda f: pm.Poisson.dist(pt.exp(f)), lambda f: stats.poisson(np.exp(f)).logpmf),
        (
            lambda f: pm.NegativeBinomial.dist(mu=pt.exp(f), alpha=3),
            lambda f: stats.nbinom(3, 3 / (3 + np.exp(f))).logpmf,
        ),
        (
            lambda f: pm.Bernoulli.dist(logit_p=f),
            lambda f: stats.bernoulli(1 / (1 + np.exp(-f))).logpmf,
        ),
        (lambda f: pm.StudentT.dist(4, mu=f), lambda f: stats.t(4, f).logpdf),
    ],
)
def test_any_likelihood(likelihood, density):
    x, y, white = np.arange(4.0), np.array([0, 1, 1, 0]), np.array([0.3, -1.0, 0.5, 2.0])
    f = GP("f", kernel=kernels.Matern52(1.5), mean=0.2)
    with pm.Model() as model:
        model.register_rv(likelihood(f.latent("F", x)), "y", observed=y)
    values = 0.2 + np.linalg.cholesky(f.kernel(x)) @ white
    expected = stats.norm.logpdf(white).sum() + density(values)(y).sum()
    assert_allclose(logp_and_gradient(model)(white)[0], expected, rtol=1e-7)
    summary = pgp.posterior(trace(f_whitened=[white]), model=model).summary([1.5, 6.0])
    assert_allclose(summary["mean"], f.condition(x, values).mean([1.5, 6.0]))


def test_groups_that_sum_to_zero_have_the_exact_conditional():
    table = pd.DataFrame({"t": [0.0, 1.0] * 3, "id": list("aabbcc")})
    new = pd.DataFrame({"t": [0.4, 2.0, 0.4], "id": ["a", "c", "new"]})
    with pm.Model():
        GP("f", kernel=kernels.Matern32(1, on="t"), by="id", sum_to_zero=True).latent("F", table)
        fit = pgp.posterior(trace(f_whitened=np.random.default_rng(0).normal(size=(1, 6))))
    values, summary = fit.summary(table)["mean"].to_numpy(), fit.summary(new)
    assert_allclose(values.reshape(3, 2).sum(axis=0), 0, atol=1e-12)
    covariance = ref.product(ref.radial("Matern32", 1), ref.centred("id", table))
    truth = ref.Reference(
        {"f": covariance}, table[:4], values[:4], 0.0
    )  # c adds nothing to a and b
    assert_allclose(summary["mean"], truth.mean(new), atol=1e-12)
    assert_allclose(summary["sd"] ** 2, np.diag(truth.cov(new)))
