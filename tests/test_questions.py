"""Slopes and averages at the front door, against quadrature of kernels written out here."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from helpers import (
    UNCOMPILED,
    assert_gaussian_moments,
    finite_differences,
    logp_and_gradient,
)
from numpy.testing import assert_allclose
from scipy import special, stats

import pgp
from pgp import Average, Slope, bases, kernels
from pgp.inputs import Pairs, Table
from pgp.inputs.functionals import read_rows
from pgp.kernels import functionals

X = np.array([0.0, 0.5, 1.25, 2.0, 3.0])
Y = np.array([0.25, 0.75, 1.0, 0.5, -0.5])
AT = np.array([0.7, 2.6])
DY = np.array([0.4, -1.1])
LOWER = np.array([0.2, 1.0])
UPPER = np.array([1.0, 3.5])
MEANS = np.array([0.8, 0.1])
SETS = [X, Slope(AT), Average(LOWER, UPPER)]
RESPONSES = [Y, DY, MEANS]
SIGMAS = [0.1, 0.3, 0.05]
NODES, WEIGHTS = np.polynomial.legendre.leggauss(200)


def stencil(*sets):
    """Points, and the matrix that takes F there to what the rows stand for."""
    rows = []
    for item in sets:
        if isinstance(item, Slope):
            steps = 1e-3 * np.array([-2, -1, 1, 2])
            rows += [(x + steps, np.array([1, -8, 8, -1]) / 12e-3) for x in item.x]
        elif isinstance(item, Average):
            ends = zip(item.lower, item.upper, strict=True)
            rows += [(a + (b - a) * (NODES + 1) / 2, WEIGHTS / 2) for a, b in ends]
        else:
            rows += [([x], [1.0]) for x in item]
    row = np.concatenate([np.full(len(weights), k) for k, (_, weights) in enumerate(rows)])
    points, weights = map(np.concatenate, zip(*rows, strict=True))
    return points, (row == np.arange(len(rows))[:, None]) * weights


def matern52(a, b, ls=0.7):
    r = np.sqrt(5) * np.abs(a[:, None] - b) / ls
    return (1 + r + r**2 / 3) * np.exp(-r)


def cubic(a, b):
    return np.vander(a, 4) @ np.vander(b, 4).T


class Truth:
    def __init__(self, kernel, sets, responses, sigmas, mean=np.zeros_like):
        self.kernel = kernel
        self.prior_mean = mean
        self.sets = sets
        sd = np.concatenate([np.full(len(y), s) for y, s in zip(responses, sigmas, strict=True)])
        self.covariance = self.between(sets, sets) + np.diag(sd**2)
        self.y = np.concatenate(responses)
        self.location = self.prior(sets)
        self.logp = stats.multivariate_normal(self.location, self.covariance).logpdf(self.y)

    def prior(self, sets):
        points, weights = stencil(*sets)
        return weights @ self.prior_mean(points)

    def between(self, left, right):
        (a, u), (b, v) = stencil(*left), stencil(*right)
        return u @ self.kernel(a, b) @ v.T

    def given(self, new):
        cross = self.between(new, self.sets)
        gain = np.linalg.solve(self.covariance, cross.T).T
        mean = self.prior(new) + gain @ (self.y - self.location)
        return mean, self.between(new, new) - gain @ cross.T


NEW = [np.array([0.3, 4.0]), Slope([1.1]), Average([0.0, 2.5], [3.0, 2.75])]
MODELS = {
    "dense": (dict(kernel=kernels.Matern52(0.7)), matern52),
    "low_rank": (dict(basis=bases.Polynomial(3)), cubic),
}


@pytest.mark.parametrize("solver", MODELS)
@pytest.mark.parametrize("mean", [1.5, np.sin])
@pytest.mark.parametrize("chosen", [[0, 1, 2], [0, 1], [1], [2], [2, 0]])
def test_conditioning_on_any_sets(solver, mean, chosen):
    declared, kernel = MODELS[solver]
    sets, responses, sigmas = ([items[k] for k in chosen] for items in (SETS, RESPONSES, SIGMAS))
    function = mean if callable(mean) else lambda x: np.full(len(x), mean)
    truth = Truth(kernel, sets, responses, sigmas, function)
    given = (sets, responses, sigmas) if len(sets) > 1 else (sets[0], responses[0], sigmas[0])
    fit = pgp.GP("f", **declared, mean=mean).condition(*given, solver=solver)
    expected, covariance = truth.given(NEW)
    assert_allclose(fit.logp, truth.logp, atol=1e-5)
    assert_allclose(fit.mean(NEW), expected, atol=1e-5)
    assert_allclose(fit.cov(NEW), covariance, atol=1e-5)
    assert_allclose(fit.var(NEW), covariance.diagonal(), atol=1e-5)
    assert_gaussian_moments(fit.draw(NEW, 2000, 0), expected, covariance)


def test_the_slope_of_one_exact_value_in_closed_form():
    fit = pgp.GP("f", kernel=kernels.ExpQuad(1.0)).condition(Slope([0.0]), [2.0])
    assert_allclose(fit.mean(X), 2 * X * np.exp(-(X**2) / 2), atol=1e-12)
    fit = pgp.GP("f", kernel=kernels.ExpQuad(1.0)).condition([0.0], [2.0])
    mean = 2 * np.sqrt(np.pi / 2) * special.erf(3 / np.sqrt(2)) / 3
    assert_allclose(fit.mean(Average(0.0, 3.0)), [mean], rtol=1e-12)


def test_a_plain_list_is_still_one_set_of_rows():
    f = pgp.GP("f", kernel=kernels.ExpQuad(1.0))
    rows = [[0.0, 1.0], [2.0, 0.5]]
    listed = f.condition(rows, [1.0, 2.0], [0.1, 0.2])
    assert listed.logp == f.condition(np.array(rows), np.array([1, 2]), np.array([0.1, 0.2])).logp


def test_tables_with_groups_named_columns_and_missing_y():
    f = pgp.GP("f", kernel=kernels.Matern52(0.7, on="t"), by="site")
    values = pd.DataFrame({"t": [*X, 9.0], "site": "a", "y": [*Y, np.nan], "note": "text"})
    slopes = pd.DataFrame({"t": AT, "site": "a", "dy": DY, "sd": 0.3})
    means = pd.DataFrame({"t": [5.0, *LOWER], "site": "b"})
    sets = [values, Slope(slopes), Average(means, [6.0, *UPPER])]
    with pytest.warns(UserWarning, match="missing in 2 of 11"):
        fit = f.condition(
            sets, ["y", "dy", [np.nan, *MEANS]], [0.1, "sd", pgp.PerGroup({"b": 0.05})]
        )
    a = Truth(matern52, SETS[:2], RESPONSES[:2], SIGMAS[:2])
    b = Truth(matern52, SETS[2:], RESPONSES[2:], SIGMAS[2:])
    assert_allclose(fit.logp, a.logp + b.logp, atol=1e-5)
    asked = [Slope({"t": [1.1], "site": "b"}), Average({"t": [0.0], "site": "a"}, [3.0])]
    expected = [b.given([Slope([1.1])])[0][0], a.given([Average([0.0], [3.0])])[0][0]]
    assert_allclose(fit.mean(asked), expected, atol=1e-5)


def test_yearly_totals_inform_a_daily_curve():
    starts = pd.date_range("2000-01-01", periods=5, freq="YS")
    lengths = np.diff(starts) / pd.Timedelta("1D")
    totals = np.array([400.0, 900.0, 650.0, 100.0])
    f = pgp.GP("f", kernel=kernels.Matern52("400D", on="date"))
    fit = f.condition(Average(starts[:-1], starts[1:]), totals / lengths)
    noons = pd.date_range("2000-01-01 12:00", "2003-12-31 12:00")
    assert_allclose(
        pd.Series(fit.mean({"date": noons})).groupby(noons.year).sum(), totals, rtol=1e-5
    )
    assert_allclose(fit.var(Average(starts[1], starts[3])), 0, atol=1e-12)


def test_slopes_keep_the_state_space_and_averages_the_weights():
    long = np.linspace(0, 100, 5000)
    assert (
        pgp.GP("f", kernel=kernels.Matern32(1.0)).plan([long, Slope(long)]).solver == "state_space"
    )
    plan = pgp.GP("f", basis=bases.Fourier(9.0, 4)).plan([long, Average(long, long + 1)], [1, 2])
    assert "reduced once" in plan.reason


@pytest.mark.parametrize(
    ("x", "y", "sigma", "message"),
    [
        (SETS, [Y, DY], 0.1, "3 sets of rows and y has 2"),
        (SETS, RESPONSES, [0.1, 0.2], "3 sets of rows and sigma has 2"),
        (SETS, [Y, Y, MEANS], 0.1, r"y has shape \(5,\) and x has 2 rows"),
        (SETS, RESPONSES, [0.1, -1, 0.1], "sigma is -1"),
        (Slope(pd.Series(AT)), pd.Series(DY)[::-1], 0.1, "different indexes"),
        ([{"t": X, "y": Y}, Slope({"t": AT})], "y", 0.1, "no column 'y'"),
        ([{"t": X, "y": Y}, Slope({"t": AT})], ["y", "y"], 0.1, "Set 1 of x has nothing"),
    ],
)
def test_bad_sets_are_refused(x, y, sigma, message):
    with pytest.raises(pgp.InputError, match=message):
        pgp.GP("f", kernel=kernels.Matern52(0.7)).condition(x, y, sigma)


@pytest.mark.parametrize("solver", ["dense", "state_space"])
def test_a_rough_kernel_has_no_slope(solver):
    f = pgp.GP("f", kernel=kernels.Matern12(0.7))
    with pytest.raises(pgp.InputError, match="no derivative"):
        f.condition(SETS[:2], RESPONSES[:2], 0.1, solver=solver)
    with pytest.raises(pgp.InputError, match="no derivative"):
        f.condition(X, Y, 0.1, solver=solver).mean(Slope(AT))
    with pm.Model(), pytest.raises(pgp.InputError, match="no derivative"):
        f.observe("y", SETS[:2], RESPONSES[:2], 0.1, solver=solver)


def test_a_kernel_takes_plain_inputs():
    with pytest.raises(pgp.InputError, match="cannot be used here"):
        kernels.Matern52(0.7)(X, Slope(AT))


@pytest.mark.parametrize(
    ("solver", "slope_sd"), [("dense", 0.3), ("dense", 0.0), ("low_rank", 0.3), ("auto", 0.0)]
)
def test_observing_sets_with_random_hyperparameters(solver, slope_sd):
    def truth(point):
        def kernel(a, b):
            return matern52(a, b, point[0]) if solver == "dense" else point[0] ** 2 * cubic(a, b)

        responses = [Y - 0.2, DY, MEANS + 0.1]
        sigmas = [point[1], slope_sd, 0.05]
        return Truth(kernel, SETS, responses, sigmas, lambda x: np.full(len(x), point[2])).logp

    with pm.Model() as model:
        a, sigma, level = pm.Flat("a", initval=1), pm.Flat("s", initval=1), pm.Flat("level")
        declared = {"basis": bases.Polynomial(3, sd=a)}
        declared = {"kernel": kernels.Matern52(a)} if solver == "dense" else declared
        pgp.GP("f", **declared, mean=level).observe(
            "y", SETS, RESPONSES, [sigma, slope_sd, 0.05], offset=[0.2, 0, -0.1], solver=solver
        )
    point = np.array([0.8, 0.2, 0.4])
    logp, *gradient = logp_and_gradient(model)(*point)
    assert_allclose(logp, truth(point), rtol=1e-5)
    assert_allclose(gradient, finite_differences(truth, point, 1e-4), rtol=1e-3)


@pytest.mark.parametrize("ls", [1e-3, 0.3, 300.0, 600.0, 1e9])
def test_graphs_average_between_a_point_and_an_interval_at_any_lengthscale(ls):
    rows = read_rows(Average([0.0], [1.0]), Table.read)
    pairs = Pairs.matrix(Table.read([0.25, 1.5]), rows)
    symbol = pt.dscalar()
    graph = functionals.covariance(kernels.Matern12(symbol), pairs)
    inside = -np.expm1(-0.25 / ls) - np.expm1(-0.75 / ls)
    outside = -np.exp(-0.5 / ls) * np.expm1(-1 / ls)
    found = graph.eval({symbol: ls}, mode=UNCOMPILED)[:, 0]
    assert_allclose(found, ls * np.array([inside, outside]), rtol=1e-12)


def test_a_likelihood_on_averages_keeps_the_prior_of_those_rows():
    sets = [X[:2], Average(LOWER, UPPER)]
    with pm.Model() as model:
        f = pgp.GP("f", kernel=kernels.Matern52(0.7))
        f.observe("y", sets, [[0, 2], [5, 1]], likelihood=pgp.likelihoods.Poisson())
    truth = Truth(matern52, sets, [X[:2], MEANS], [0, 0])
    draws = pm.draw(model["y_f"], 1500, random_seed=0, mode=UNCOMPILED)
    assert_gaussian_moments(draws, truth.location, truth.covariance)


def test_latent_slopes_and_averages_have_their_prior():
    with pm.Model():
        values = pgp.GP("f", kernel=kernels.Matern52(0.7), mean=1.0).latent("v", SETS)
    truth = Truth(matern52, SETS, RESPONSES, [0, 0, 0], np.ones_like)
    draws = pm.draw(values, 1500, random_seed=0, mode=UNCOMPILED)
    assert_gaussian_moments(draws, truth.location, truth.covariance)


@pytest.mark.parametrize("solver", ["auto", "dense"])
def test_an_indicator_sums_to_zero(solver):
    table = pd.DataFrame({"site": list("abcab"), "y": Y})
    f = pgp.GP("f", basis=bases.Indicator("site", sd=2.0), sum_to_zero=True)
    fit = f.condition(table, "y", 0.3, solver=solver)
    prior = 4 * (np.eye(3) - 1 / 3)
    cross = prior[:, [0, 1, 2, 0, 1]]
    covariance = cross[[0, 1, 2, 0, 1]] + 0.09 * np.eye(5)
    sites = {"site": list("abc")}
    assert_allclose(fit.logp, stats.multivariate_normal(cov=covariance).logpdf(Y))
    assert_allclose(fit.mean(sites), cross @ np.linalg.solve(covariance, Y))
    assert_allclose(fit.draw(sites, 5, 0).sum(axis=1), 0, atol=1e-12)
    assert_allclose(fit.var({"site": ["new"]}), [4.0])
    with pm.Model() as model:
        sd = pm.Flat("sd", initval=1)
        f = pgp.GP("f", basis=bases.Indicator("site", sd=sd), sum_to_zero=True)
        f.observe("y", table, "y", 0.3, solver=solver)
    assert_allclose(logp_and_gradient(model)(2.0)[0], fit.logp)


def test_a_latent_indicator_sums_to_zero():
    with pm.Model():
        values = pgp.GP("f", basis=bases.Indicator(), sum_to_zero=True).latent("v", list("abca"))
    draws = pm.draw(values, 3, random_seed=0, mode=UNCOMPILED)
    assert_allclose(draws[:, :3].sum(axis=1), 0, atol=1e-12)
    assert draws.std() > 0.1


def test_a_kernel_as_sigma_points_to_a_component():
    f = pgp.GP("f", kernel=kernels.Matern52(0.7))
    for sigma in (kernels.Matern12(0.1), pm.gp.cov.WhiteNoise(0.1)):
        with pm.Model(), pytest.raises(pgp.InputError, match="add it as a component"):
            f.observe("y", X, Y, sigma)
