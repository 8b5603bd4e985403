"""Every solver against the naive reference: evidence, gradients, moments, draws, held-out rows."""

import itertools

import numpy as np
import pymc as pm
import pytest
from cases import CASES, NEW, THETA
from helpers import (
    assert_gaussian_moments,
    draw_given,
    finite_differences,
    logp_and_gradient,
    trace,
)
from numpy.testing import assert_allclose

import pgp
from pgp.covariance.base import Cost
from pgp.covariance.kronecker import Kronecker
from pgp.covariance.state_space import StateSpace

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES.keys())
both_solvers = pytest.mark.parametrize("solver", [None, "dense"], ids=["own", "dense"])


def observed_model(case):
    with pm.Model() as model:
        a, b, s = pm.Flat("theta", shape=3, initval=THETA)
        sigma = case.noise(s, case.rows)
        case.declare(a, b).observe("y", case.rows, case.y, sigma, solver=case.solver)
    return model


@every_case
@both_solvers
def test_evidence_and_leave_one_out(case, solver):
    post, truth = case.conditional(solver), case.reference()
    assert_allclose(post.logp, truth.logp, rtol=1e-10)
    assert_allclose(post.loo(), truth.loo(), rtol=1e-8)


@every_case
@both_solvers
def test_moments_of_the_total_and_of_components(case, solver):
    post, truth = case.conditional(solver), case.reference()
    for names in (None, *([name] for name in truth.components)):
        expected = truth.cov(NEW, names)
        assert_allclose(post.mean(NEW, component=names), truth.mean(NEW, names), atol=1e-9)
        assert_allclose(post.var(NEW, component=names), np.diag(expected), atol=1e-9)
        assert_allclose(post.cov(NEW, component=names), expected, atol=1e-9)
    for a, b in itertools.permutations(truth.components, 2):
        assert_allclose(post.cov(NEW, component=a, other=b), truth.cov(NEW, [a], [b]), atol=1e-9)


@every_case
def test_derivatives(case):
    post, truth, wrt = case.conditional(), case.reference(), case.smooth_in
    if wrt is None:
        with pytest.raises(pgp.InputError, match="no derivative"):
            post.mean(NEW, wrt="t")
        return
    # Matern32's second derivative has a kink, which limits the reference's finite differences.
    expected = truth.cov(NEW, wrt=wrt)
    assert_allclose(post.mean(NEW, wrt=wrt), truth.mean(NEW, wrt=wrt), atol=1e-5)
    assert_allclose(post.cov(NEW, wrt=wrt), expected, atol=3e-3)
    assert_allclose(post.var(NEW, wrt=wrt), np.diag(post.cov(NEW, wrt=wrt)), atol=1e-8)
    draws = post.draw(NEW, 4000, random_seed=0, wrt=wrt)
    assert_gaussian_moments(draws, post.mean(NEW, wrt=wrt), post.cov(NEW, wrt=wrt))


@every_case
def test_draws_are_joint_across_components(case):
    post, truth = case.conditional(), case.reference()
    names = list(truth.components)
    parts = [post.draw(NEW, 4000, random_seed=0, component=name) for name in names]
    assert_allclose(sum(parts), post.draw(NEW, 4000, random_seed=0), atol=1e-12)
    mean = np.concatenate([truth.mean(NEW, [name]) for name in names])
    covariance = np.block([[truth.cov(NEW, [a], [b]) for b in names] for a in names])
    assert_gaussian_moments(np.hstack(parts), mean, covariance)


@every_case
def test_the_observed_variable_has_the_evidence_and_its_gradient(case):
    logp, gradient = logp_and_gradient(observed_model(case))(THETA)
    assert_allclose(logp, case.reference().logp, rtol=1e-10)
    expected = finite_differences(lambda theta: case.reference(theta).logp, THETA)
    assert_allclose(gradient, expected, rtol=1e-6, atol=1e-6)


@every_case
def test_leaving_groups_out_matches_refitting(case):
    fit = pgp.posterior(trace(theta=[THETA]), model=observed_model(case))
    found = fit.leave_one_out(by="id", random_seed=0)["log_likelihood"]["y"]
    groups = [np.flatnonzero(case.rows["id"] == label) for label in found["id"].values]
    assert_allclose(found.values[0, 0], case.reference().loo(groups), rtol=1e-8)


@every_case
def test_prior_predictive_draws(case):
    model = observed_model(case)
    draws = draw_given(model["y"], model["theta"], THETA, 300)
    white = np.linalg.solve(np.linalg.cholesky(case.reference().covariance), draws.T).T
    assert_gaussian_moments(white, 0, np.eye(len(case.rows)))
    assert_gaussian_moments(white.reshape(-1, 1), 0, np.eye(1))


@pytest.mark.parametrize("name", ["chain", "chains per group", "grid", "outputs on a grid"])
@pytest.mark.parametrize("wrt", [None, "t"])
def test_draws_through_the_samplers_for_large_problems(name, wrt, monkeypatch):
    for structure in (StateSpace, Kronecker):
        monkeypatch.setattr(structure, "cost", lambda self, columns=1: Cost())
    post = CASES[name].conditional()
    draws = post.draw(NEW, 4000, random_seed=0, wrt=wrt)
    assert_gaussian_moments(draws, post.mean(NEW, wrt=wrt), post.cov(NEW, wrt=wrt))


@every_case
def test_chunking_changes_nothing(case, monkeypatch):
    monkeypatch.setattr("pgp.core.limits.CHUNK_ENTRIES", 40)
    post, truth = case.conditional(), case.reference()
    assert_allclose(post.loo(), truth.loo())
    assert_allclose(post.mean(NEW), truth.mean(NEW), atol=1e-9)
    assert_allclose(post.var(NEW), np.diag(truth.cov(NEW)), atol=1e-9)
    assert_allclose(post.cov(NEW), truth.cov(NEW), atol=1e-9)


@every_case
def test_jax_computes_and_differentiates_the_same_density(case):
    jax = pytest.importorskip("jax")
    from pymc.sampling.jax import get_jaxified_logp

    model = observed_model(case)
    expected = logp_and_gradient(model)(THETA)
    logp, (gradient,) = jax.jit(jax.value_and_grad(get_jaxified_logp(model)))([THETA])
    assert_allclose([logp, *gradient], np.hstack(expected), rtol=1e-7)
