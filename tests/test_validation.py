"""`validate` passes right conditionals, fails wrong ones, and doubts short chains."""

from types import SimpleNamespace

import numpy as np
import pymc as pm
import pytest
from cases import CASES, NEW, THETA
from helpers import trace
from test_conformance import observed_model
from test_hard_cases import LINE, X, Y

import pgp
from pgp import GP, kernels

F, AT = GP("f", kernel=kernels.Matern52(0.7), mean=0.3), [0.5, 1.5, 1.7, 4.0]


@pytest.mark.parametrize(
    ("f", "x", "y", "sigma"),
    [
        (F, X, Y, 0.1),
        (F, X, Y, 0.0),
        (F, X, Y, [0, 0.1, 0, 0.2, 1e-5]),
        (GP("f", basis=[*LINE, lambda x: x**2]), [0, 1], [1, 3], 0.0),
        (GP("f", basis=[*LINE, lambda x: x**2]).in_kernel_space(), [0, 1], [1, 3], 0.0),
        (GP("f", basis=LINE), [0, 1, 2], [1, 3, 5], 0.0),
        (GP("f", kernel=kernels.Matern52(0.7, 1e-9)), X, 1e-9 * Y, 1e-10),
    ],
)
def test_right_conditionals_pass(f, x, y, sigma):
    report = pgp.validate(f, x, y, AT, sigma, random_seed=0)
    assert report.passed, report
    assert len(report.table) == 14 and report.idata["posterior"]["F"].shape == (4, 1500, 4)


@pytest.mark.parametrize("name", ["sum to zero", "moving basis", "chain"])
def test_fits_pass(name):
    fit = pgp.posterior(trace(theta=[THETA]), model=observed_model(CASES[name]))
    report = fit.validate(NEW if name != "chain" else None, random_seed=0)
    assert report.passed and CASES[name].solver in report.notes[0], report


@pytest.mark.parametrize("statistic", ["mean", "variance", "covariance"])
def test_wrong_conditionals_fail(statistic):
    post = F.condition(X, Y, 0.1)
    mean, covariance = post.mean(AT), post.cov(AT)
    if statistic == "mean":
        mean[1] += 0.15 * np.sqrt(covariance[1, 1])
    elif statistic == "variance":
        covariance[3, 3] *= 1.25
    else:
        covariance[1, 2] = covariance[2, 1] = 0.75 * covariance[1, 2]
    wrong = SimpleNamespace(mean=lambda x: mean, cov=lambda x: covariance)
    report = pgp.validate(F, X, Y, AT, 0.1, against=wrong, random_seed=0)
    assert report.verdict == "fail" and not report.passed
    assert set(report.table["statistic"][report.table["z"].abs() > report.threshold]) == {statistic}
    assert "Furthest apart" in repr(report) and "fail" in report.plot().get_title()


def test_the_sampler_does_not_use_the_conditioning_code(monkeypatch):
    monkeypatch.setattr("pgp.plan.regression.shifts", lambda *_: [])  # forgets the mean
    assert pgp.validate(F, X, Y, AT, 0.1, random_seed=0).verdict == "fail"


def test_short_chains_are_inconclusive():
    report = pgp.validate(F, X, Y, AT, 0.1, draws=30, random_seed=0)
    assert (
        report.verdict == "inconclusive" and not report.passed and "draws=" in report._repr_html_()
    )


def test_a_latent_fit_can_be_validated():
    with pm.Model():
        F.latent("F", X)
        fit = pgp.posterior(trace(f_whitened=np.random.default_rng(0).normal(size=(20, 5))))
    assert fit.validate(random_seed=0).passed
