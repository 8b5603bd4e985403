"""Bases: their functions, the kernels they approximate, and the errors they report."""

import re

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from helpers import finite_differences, logp_and_gradient, trace
from numpy.testing import assert_allclose

import pgp
from pgp import GP, bases, kernels

X = np.linspace(0, 10, 41)
Y = np.sin(X) + 0.1 * np.cos(7 * X)

BASES = {
    "polynomial": lambda: bases.Polynomial(2, [1, 0.5, 0.1], center=5),
    "fourier": lambda: bases.Fourier(4, 3, 0.5),
    "radial": lambda: bases.Radial([1, 4, 9], 1.5),
    "spline": lambda: bases.Spline([0, 2, 5, 10]),
    "functions": lambda: bases.Functions(
        [np.sin, lambda x: np.column_stack([np.exp(-x), np.log1p(x)])]
    ),
    "hilbert": lambda: bases.Hilbert(kernels.Matern52(1.5, 2), (0, 10), 30, 1.8),
    "harmonic": lambda: bases.Harmonic(kernels.Periodic(6, 1, zero_mean=True), 6),
    "random": lambda: bases.RandomFourier(kernels.ExpQuad(2), 20, tol=0.9),
    "nystrom": lambda: bases.Nystrom(kernels.Matern52(3), np.arange(11)),
    "combined": lambda: 2 * bases.Fourier(4, 1) * bases.Polynomial(1) + bases.Radial([3], 1),
}


def largest_error(basis, kernel, x):
    return np.abs(basis(x) @ basis(x).T - kernel(x)).max() / kernel.diag(x).max()


def test_explicit_functions():
    x = np.array([0.5, 2.0])
    assert_allclose(bases.Polynomial(2, 3)(x), 3 * x[:, None] ** [0, 1, 2])
    assert_allclose(bases.Polynomial(2)([[2, 3]]), [[1, 2, 3, 4, 6, 9]])
    assert_allclose(
        bases.Fourier(4, 1)(x),
        np.column_stack([np.cos(np.pi * x / 2), np.sin(np.pi * x / 2)]),
        atol=1e-15,
    )
    assert_allclose(bases.Radial([1], 2)(x)[:, 0], np.exp(-((x - 1) ** 2) / 8))
    assert_allclose(bases.Spline([0, 1, 2], degree=1)(x), [[0.5, 0.5, 0], [0, 0, 1]])
    assert_allclose(bases.Indicator(sd=2)(["b", "a", "b"]), [[0, 2], [2, 0], [0, 2]])


@pytest.mark.parametrize("name", BASES)
def test_the_two_spaces_agree_with_least_squares(name):
    basis, new = BASES[name](), np.array([0.3, 4.4, 9.6])
    f, features = GP("f", basis=basis), basis(X)
    covariance = np.linalg.inv(np.eye(features.shape[1]) + features.T @ features / 0.09)
    mean = covariance @ features.T @ Y / 0.09
    for solver in ("auto", "dense"):
        weights = f.condition(X, Y, 0.3, solver=solver).weights
        assert_allclose(weights.mean, mean, atol=1e-8)
        assert_allclose(weights.cov, covariance, atol=1e-8)
    post, kernel = f.condition(X, Y, 0.3), f.in_kernel_space().condition(X, Y, 0.3, solver="dense")
    assert_allclose(post.logp, kernel.logp, rtol=1e-10)
    for result in (post, kernel):
        assert_allclose(result.cov(new), basis(new) @ covariance @ basis(new).T, atol=1e-9)
        slopes = (basis(new + 1e-5) - basis(new - 1e-5)) / 2e-5
        assert_allclose(result.mean(new, wrt=0), slopes @ mean, atol=1e-6)
        assert_allclose(result.cov(new, wrt=0), slopes @ covariance @ slopes.T, atol=1e-6)


def test_a_function_with_a_jump_has_no_derivative_there():
    post = GP("f", basis=[lambda x: 1.0 * (x > 5)]).condition(X, Y, 0.3)
    assert_allclose(post.mean([2.0, 7.0], wrt=0), 0)
    with pytest.raises(pgp.InputError, match="not smooth"):
        post.mean([2.0, 5.0], wrt=0)


@pytest.mark.parametrize(
    "kernel",
    [
        kernels.ExpQuad(0.3, 2),
        kernels.ExpQuad(30),
        kernels.Matern12(2),
        kernels.Matern32(1),
        kernels.Matern52(8),
        kernels.RatQuad(1, 0.8),
        kernels.RatQuad(1, 50),
        kernels.Periodic(3, 0.3),
        kernels.Periodic(3, 4, zero_mean=True),
        kernels.Periodic(2, 1) * kernels.ExpQuad(4) + kernels.Linear(0.1),
        kernels.Scaled(kernels.Matern52(2), np.cos) * kernels.Cosine(3),
    ],
    ids=repr,
)
@pytest.mark.parametrize("tol", [0.03, 0.005])
def test_automatic_bases_meet_the_tolerance(kernel, tol):
    basis = GP("f", kernel=kernel).in_weight_space((0, 10), tol=tol).basis
    assert largest_error(basis, kernel, np.linspace(0, 10, 701)) <= tol


@pytest.mark.parametrize(
    "kernel",
    [
        kernels.Matern32([4, 8]),
        kernels.RatQuad([3, 4], 2),
        kernels.ExpQuad([3, 5, 4]),
        kernels.Matern52([6, 8, 9]),
        kernels.Periodic([3, 4], [1, 2], zero_mean=True),
    ],
    ids=repr,
)
def test_automatic_bases_in_several_dimensions(kernel):
    x = np.random.default_rng(0).uniform(-3, 13, (600, len(kernel.ls))).clip(0, 10)
    assert (
        largest_error(GP("f", kernel=kernel).in_weight_space(x, tol=0.02).basis, kernel, x) <= 0.02
    )


def test_automatic_bases_are_not_wasteful():
    basis = GP("f", kernel=kernels.ExpQuad(1)).in_weight_space((0, 10)).basis
    with pytest.warns(pgp.ApproximationWarning):
        smaller = bases.Hilbert(kernels.ExpQuad(1), (0, 10), basis.m[0] - 2, basis.c)
    assert largest_error(smaller, kernels.ExpQuad(1), X) > 0.01


def test_automatic_bases_cover_the_bulk_of_a_prior():
    with pm.Model():
        kernel = kernels.Matern52(pm.LogNormal("ls", 0.5, 0.5), pm.HalfNormal("sd"))
        basis = GP("f", kernel=kernel).in_weight_space((0, 10)).basis
        with pytest.raises(pgp.InputError, match="pass m and c"):
            GP("g", kernel=kernels.ExpQuad(pm.HalfFlat("flat"))).in_weight_space((0, 10))
    for ls in np.exp(0.5 + 0.5 * np.array([-1.8, 0, 1.8])):
        fixed = kernels.Matern52(ls)
        assert largest_error(bases.Hilbert(fixed, (0, 10), basis.m, basis.c), fixed, X) <= 0.01


def test_hopeless_bases_name_the_alternative():
    with pytest.raises(pgp.TooLargeError, match="kernel space"):
        GP("f", kernel=kernels.Matern12(0.01)).in_weight_space((0, 10))
    with pytest.raises(pgp.InputError, match="Nystrom"):
        GP("f", kernel=kernels.Brownian()).in_weight_space((0, 10))


def test_a_constant_term_is_kept_exactly():
    basis = GP("f", kernel=kernels.ExpQuad(1) + kernels.Constant(2)).in_weight_space((0, 10)).basis
    assert_allclose(basis([0]) @ basis([0, 10]).T, [[5, 4]], atol=0.01)


@pytest.mark.parametrize("ls", [0.1, 20])
def test_a_coarse_basis_says_what_would_suffice(ls):
    kernel = kernels.ExpQuad(ls)
    with pytest.warns(pgp.ApproximationWarning) as caught:
        f = GP("f", basis=bases.Hilbert(kernel, (0, 10), 30, 1.5))
    m, c = re.search(r"Use m=(\d+), c=(\d+\.?\d*)", str(caught[0].message)).groups()
    assert largest_error(bases.Hilbert(kernel, (0, 10), int(m), float(c)), kernel, X) <= 0.01
    for use in (
        lambda: f.condition(X, Y, 0.3),
        lambda: f.observe("y", X, Y, 0.3),
        lambda: f.latent("F", X),
    ):
        with pm.Model(), pytest.warns(pgp.ApproximationWarning):
            use()


@pytest.mark.parametrize(
    "declare",
    [
        lambda: bases.Harmonic(kernels.Periodic(1, 0.2), 4),
        lambda: bases.RandomFourier(kernels.Matern32(1), 10),
        lambda: bases.Nystrom(kernels.ExpQuad(0.5), [0, 5, 10]),
    ],
)
def test_other_coarse_bases_warn(declare):
    with pytest.warns(pgp.ApproximationWarning):
        GP("f", basis=declare()).condition(X, Y, 0.3)


@pytest.mark.parametrize(
    "kernel",
    [kernels.ExpQuad([1, 2], 2), kernels.Matern12(1), kernels.Matern52(1), kernels.RatQuad(1, 0.5)],
)
def test_random_features_follow_the_spectrum(kernel):
    x = np.random.default_rng(0).uniform(0, 3, (10, 2))
    assert largest_error(bases.RandomFourier(kernel, 40_000), kernel, x) < 5 / np.sqrt(40_000)


@pytest.mark.parametrize("outside", [12.5, 15, -0.1])
def test_outside_the_domain(outside):
    for basis in (bases.Hilbert(kernels.ExpQuad(1), (0, 10), 30, 1.5), bases.Spline([0, 5, 10])):
        with pytest.raises(pgp.DomainError, match=f"Widen.*{outside}"):
            GP("f", basis=basis).condition(X, Y, 0.3).var([outside])


def test_a_domain_of_dates():
    days = pd.date_range("2020-01-01", periods=41, freq="D")
    f = GP("f", kernel=kernels.ExpQuad("5D")).in_weight_space(("2020-01-01", "2020-03-01"))
    plain = GP("f", kernel=kernels.ExpQuad(5)).in_weight_space((0, 60))
    assert_allclose(f.condition(days, Y, 0.3).logp, plain.condition(np.arange(41), Y, 0.3).logp)
    with pytest.raises(pgp.DomainError, match="2020-04-01"):
        f.condition(days, Y, 0.3).mean(pd.to_datetime(["2020-04-01"]))


@pytest.mark.filterwarnings("ignore::pgp.ApproximationWarning")
@pytest.mark.parametrize(
    ("declare", "scales"),
    [
        (lambda ls: bases.Hilbert(kernels.ExpQuad(ls), (0, 10), 112, 3.2), [3.6, 4.3, 5.0]),
        (lambda ls: bases.Hilbert(kernels.RatQuad(2, ls), (0, 10), 40, 3), [0.5, 30.0]),
        (lambda ls: bases.Harmonic(kernels.Periodic(3, ls), 150), [0.05, 1.0, 30.0]),
        (lambda ls: bases.RandomFourier(kernels.ExpQuad(ls), 10), [2.0]),
        (lambda ls: bases.Nystrom(kernels.Matern32(ls), [0, 3, 6, 9]), [2.0]),
    ],
)
def test_gradients_survive_a_spectrum_that_underflows(declare, scales):
    x, y = X[::4], Y[::4]
    with pm.Model() as model:
        GP("f", basis=declare(pm.Flat("ls", initval=1.0))).observe("y", x, y, 0.3)

    def evidence(ls):
        return GP("f", basis=declare(ls[0])).condition(x, y, 0.3, solver="dense").logp

    function = logp_and_gradient(model)
    for ls in scales:
        logp, gradient = function(ls)
        assert_allclose(logp, evidence([ls]), rtol=1e-9)
        assert_allclose(
            gradient, finite_differences(evidence, np.array([ls]), 1e-4 * ls), rtol=1e-5, atol=1e-8
        )


def test_chosen_columns_keep_their_place():
    rng = np.random.default_rng(0)
    x = np.column_stack([100 + rng.uniform(0, 3, 30), rng.uniform(0, 3, 30)])
    for kernel in (kernels.ExpQuad(1, on=1), 3 * kernels.ExpQuad([0.5, 2], on=[1, 0])):
        f = GP("f", kernel=kernel).in_weight_space(x)
        assert largest_error(f.basis, kernel, x) <= 0.01
        with pm.Model() as model:
            f.latent("F", x)
        weights = rng.normal(size=f.basis(x).shape[1])
        fit = pgp.posterior(trace(f_weights=[weights]), model=model)
        assert_allclose(fit.predict(x[:3])["total"][0, 0], f.basis(x)[:3] @ weights)


def test_indicators_give_a_new_label_the_prior_in_either_space():
    f = GP("f", basis=bases.Indicator("id", 2))
    within_a_sum = GP("f", kernel=f.in_kernel_space().kernel + kernels.Constant(0))
    for process in (
        f,
        f.in_kernel_space(),
        f.in_kernel_space().in_weight_space((0, 1)),
        within_a_sum,
    ):
        post = process.condition({"id": ["a", "b"]}, [1.0, 2.0], 1.0)
        assert_allclose(
            post.cov({"id": ["a", "z", "z"]}), [[0.8, 0, 0], [0, 4, 4], [0, 4, 4]], atol=1e-12
        )
