"""What is particular to the Kalman filter: segments, oscillators, observed slopes and forecasts."""

import mpmath
import numpy as np
import pandas as pd
import pytensor
import pytensor.tensor as pt
import pytest
from helpers import UNCOMPILED, assert_gaussian_moments, finite_differences
from numpy.testing import assert_allclose

from pgp import InputError, PerGroup
from pgp.covariance.state_space import StateSpace, kalman
from pgp.inputs import Pairs, Table
from pgp.kernels import Brownian, Matern12, Matern32, Matern52, Oscillator
from pgp.terms import Component, total_covariance

N = 24
RNG = np.random.default_rng(0)
TIMES = np.append([1.0, 1.0, 2.0, 2.001], RNG.uniform(0, 9, N - 4))
GROUPS = np.append(["a"] * 4, RNG.choice(["a", "b"], N - 4))
TABLE = Table.read(pd.DataFrame({"t": TIMES, "g": GROUPS}))
WITH_SLOPES = TABLE.standing_for({"t": np.arange(N) % 3 == 1}, {})
DISTINCT = TABLE.take(np.arange(1, N))
PANEL = Table.read(
    pd.DataFrame({"t": np.tile([0, 1, 2, 2.1, 3, 4, 99, 100], 3), "g": list("abc" * 8)})
)
VALUES, SEEDS = RNG.normal(size=(2, N, 2))
NOISE = RNG.uniform(0.1, 0.3, N)
NEW = TABLE.like(pd.DataFrame({"t": [1.0, 0.2, 5.5, 11.0, 3.0, 3.1], "g": list("aabbcc")}))
QUALITIES = [0.02, 0.3, 0.5 - 1e-9, 0.5, 0.5 + 1e-9, 0.51, 4.0, 300.0]


def by_group(values):
    return PerGroup(values, ["a", "b"], by="g", new=0.7)


MODELS = {
    "one Matern12": (DISTINCT, lambda p: [Matern12(by_group(p[:2]), p[2], on="t")]),
    "one Matern32": (DISTINCT, lambda p: [Matern32(p[0], by_group(p[2:]), on="t")]),
    "one Matern52": (DISTINCT, lambda p: [Matern52(by_group(p[:2]), by_group(p[2:]), on="t")]),
    "chains alike": (PANEL, lambda p: [Matern52(p[0], p[1], on="t")]),
    "a sum on chains alike": (
        PANEL,
        lambda p: [Matern12(p[0], on="t"), Matern32(p[1], p[2], on="t")],
    ),
    "matern with slopes": (WITH_SLOPES, lambda p: [Matern52(by_group(p[:2]), p[2], on="t")]),
    "critical with slopes": (WITH_SLOPES, lambda p: [Oscillator(p[0], p[3] / 2, p[1], on="t")]),
    "underdamped sum": (
        DISTINCT,
        lambda p: [Matern12(p[0], p[2], on="t"), Oscillator(p[1], by_group(4 * p[2:]), on="t")],
    ),
    "too long to unroll": (
        DISTINCT,
        lambda p: [
            *(Matern52(p[0], p[2], on="t"), Matern32(by_group(p[2:]), on="t")),
            Oscillator(p[1], 4 * p[3], on="t"),
        ],
    ),
    "overdamped sum": (
        DISTINCT,
        lambda p: [Oscillator(p[0], p[3] / 7, p[1], on="t"), Brownian(p[2], on="t")],
    ),
}
POINT = np.array([1.3, 0.8, 0.6, 1.0])


def terms_of(kernels, rows, by=("g",)):
    return [
        term
        for k, kernel in enumerate(kernels)
        for term in Component(name=str(k), kernel=kernel, by=by, sum_to_zero=False).terms(rows)
    ]


def structure_of(kernels, rows, by=("g",)):
    (structure,) = StateSpace.offers(terms_of(kernels, rows, by), rows, None)
    return structure


def dense(structure):
    return total_covariance(structure.terms, Pairs.matrix(structure.rows))


def oscillator(lag, quality, period=2.0):
    """From the matrix exponential, which knows nothing of the three kinds of damping."""
    drift = mpmath.matrix([[0, 1], [-1, -1 / mpmath.mpf(quality)]])
    return mpmath.expm(drift * (2 * mpmath.pi * abs(lag) / period))[0, 0]


@pytest.mark.parametrize("quality", QUALITIES)
def test_oscillator_and_its_gradient_match_the_equation_of_motion(quality):
    lags = np.array([0.0, 1e-3, 0.1, 0.9, 4.0])
    tensor = pt.scalar("quality")
    values = Oscillator(2.0, tensor)(lags)[0]
    outputs = [values, pt.grad(values.sum(), tensor)]
    found, gradient = pytensor.function([tensor], outputs, mode=UNCOMPILED)(quality)
    with mpmath.workdps(40):
        expected = [float(oscillator(lag, quality)) for lag in lags]
        slope = mpmath.diff(lambda q: sum(oscillator(lag, q) for lag in lags), quality, h=1e-15)
    assert_allclose(found, expected, atol=1e-14)
    assert_allclose(Oscillator(2.0, quality)(lags)[0], expected, atol=1e-14)
    assert_allclose(gradient, float(slope), rtol=1e-9)


@pytest.mark.parametrize("quality", [0.1, 0.49, 0.51, 8.0])
def test_oscillator_matches_celerite(quality):
    celerite2 = pytest.importorskip("celerite2")
    rng = np.random.default_rng(1)
    times = np.sort(rng.uniform(0, 500, 5000))
    y = rng.normal(size=len(times))
    term = celerite2.terms.SHOTerm(rho=2.0, Q=quality, sigma=1.3)
    peer = celerite2.GaussianProcess(term, times, diag=0.04)
    rows = Table.read(times)
    factor = structure_of([Oscillator(2.0, quality, 1.3)], rows, None).factor(0.04)
    logp = -0.5 * (factor.deviance(y) + len(y) * np.log(2 * np.pi))
    assert_allclose(logp, peer.log_likelihood(y), rtol=1e-10)
    new = np.linspace(-1, 501, 30)
    mean, variance = peer.predict(y, new, return_var=True)
    assert_allclose(factor.mean(rows.like(new), ["0"], y[:, None])[:, 0], mean, atol=1e-9)
    assert_allclose(factor.variance(rows.like(new), ["0"]), variance, atol=1e-9)


@pytest.mark.parametrize("quality", [0.1, 0.5, 8.0])
def test_oscillator_keeps_its_digits_in_short_steps_without_noise(quality):
    times = np.cumsum([0, 1e-7, 1e-5, 1e-4, 2e-3, 5e-3])
    with mpmath.workdps(60):
        exact = [mpmath.mpf(time) for time in times]
        matrix = mpmath.matrix([[oscillator(a - b, quality) for a in exact] for b in exact])
        expected = float(mpmath.log(mpmath.det(matrix)))
    structure = structure_of([Oscillator(2.0, quality)], Table.read(times), None)
    assert_allclose(structure.factor(0.0).logdet, expected, rtol=1e-9)


def test_oscillator_takes_a_duration_and_one_column():
    dates = pd.to_datetime(["2024-01-01 00:00", "2024-01-01 06:00"])
    assert_allclose(Oscillator("12h", 3.0)(dates)[0, 1], float(oscillator(6, 3.0, 12.0)))
    with pytest.raises(InputError, match="one column"):
        Oscillator(1.0, 3.0)(np.eye(2))
    with pytest.raises(InputError, match="quality"):
        Oscillator(1.0, 0.0)


def answers(structure, noise, values):
    """Each differentiable method's result, reduced to a number by a random cotangent."""
    factor = structure.factor(noise)
    seeds = SEEDS[: len(structure.rows)]
    deviance, solved = factor.deviance_and_solve(values[:, 0], values[:, 1])
    return [
        0.7 * deviance + (solved * seeds[:, 0]).sum(),
        factor.deviance(values[:, 0]),
        (factor.solve(values) * seeds).sum(),
        (factor.gram(values) * seeds[:2]).sum() + factor.logdet,
        (structure.root_times(values) * seeds).sum(),
    ]


def dense_answers(structure, noise, values):
    covariance = dense(structure)
    solved = np.linalg.solve(covariance + np.diag(noise), values)
    logdet = np.linalg.slogdet(covariance + np.diag(noise))[1]
    root = np.linalg.cholesky(covariance + np.diag(structure.nuggets()))
    seeds = SEEDS[: len(structure.rows)]
    return [
        0.7 * (logdet + values[:, 0] @ solved[:, 0]) + solved[:, 1] @ seeds[:, 0],
        logdet + values[:, 0] @ solved[:, 0],
        (solved * seeds).sum(),
        (values.T @ solved * seeds[:2]).sum() + logdet,
        (root @ values * seeds).sum(),
    ]


@pytest.mark.parametrize("segment", [5, N])
@pytest.mark.parametrize("name", MODELS)
def test_values_and_pullbacks(name, segment, monkeypatch):
    monkeypatch.setattr(kalman, "SEGMENT", segment)
    rows, kernels = MODELS[name]
    n = len(rows)

    def evaluate(method, point):
        structure = structure_of(kernels(point[:4]), rows)
        return method(structure, NOISE[:n] ** point[4], np.ones((n, 2)) * point[5] + VALUES[:n])

    point = np.append(POINT, [1.0, 0.3])
    tensor = pt.vector("point", shape=point.shape)
    results = evaluate(answers, tensor)
    outputs = [*results, *(pt.grad(result, tensor) for result in results)]
    found = pytensor.function([tensor], outputs, mode=UNCOMPILED)(point)
    assert_allclose(found[:5], evaluate(dense_answers, point), rtol=1e-6)
    expected = finite_differences(lambda p: np.array(evaluate(answers, p)), point)
    assert_allclose(found[5:], expected.T, rtol=1e-6, atol=1e-7)


def test_only_chains_at_the_same_times_are_alike():
    kernels = [Matern32(1.0, on="t")]
    assert structure_of(kernels, PANEL).chains.common_length == 8
    for dropped in ([0], [0, 1, 2]):  # a shorter chain, and chains of one length at other times
        rows = PANEL.take(np.delete(np.arange(N), dropped))
        assert not structure_of(kernels, rows).chains.common_length


@pytest.mark.parametrize("kernel", [Matern12, Matern32, Matern52])
def test_one_matern_at_its_extremes(kernel):
    """With no variance it is the noise alone, and a negative noise leaves no finite deviance."""
    point = pt.vector(shape=(2,))
    factor = structure_of([kernel(1.0, point[0], on="t")], PANEL).factor(point[1] * NOISE)
    deviance, solved = factor.deviance_and_solve(*VALUES.T)
    outputs = [deviance, solved, pt.grad(deviance + solved.sum(), point)[0]]
    function = pytensor.function([point], outputs, mode=UNCOMPILED)
    found = function([0.0, 1.0])
    assert_allclose(found[0], (np.log(NOISE) + VALUES[:, 0] ** 2 / NOISE).sum())
    assert_allclose(found[1], VALUES[:, 1] / NOISE)
    assert found[2] == 0
    assert not function([0.1, -1.0])[0] < np.inf


def test_the_jax_twin_of_an_oscillator_with_slopes():
    pytest.importorskip("jax")
    tensor = pt.vector("point", shape=POINT.shape)
    kernel = Oscillator(tensor[0], by_group(tensor[1:3]), tensor[3], on="t")
    total = (structure_of([kernel], WITH_SLOPES).factor(NOISE).solve(VALUES) * SEEDS).sum()
    twin, routine = (
        pytensor.function([tensor], pt.grad(total, tensor), mode=mode)
        for mode in ("JAX", UNCOMPILED)
    )
    for qualities in ([0.5, 6.0], [0.05, 0.52]):
        point = np.array([1.3, *qualities, 0.8])
        assert_allclose(twin(point), routine(point), rtol=1e-8)


@pytest.mark.parametrize("name", MODELS)
def test_predictions_and_blocks_of_the_inverse(name):
    rows, kernels = MODELS[name]
    structure = structure_of(kernels(POINT), rows)
    n = len(rows)
    factor = structure.factor(NOISE[:n])
    inverse = np.linalg.inv(dense(structure) + np.diag(NOISE[:n]))
    groups = [np.random.default_rng(size).permutation(n)[:size] for size in (1, 3, 8, n)]
    for group, block in zip(groups, factor.inverse_blocks(groups), strict=True):
        assert_allclose(block, inverse[np.ix_(group, group)], atol=1e-10)
    new = NEW if rows.pointwise else NEW.standing_for({"t": np.arange(len(NEW)) % 2 == 0}, {})
    first = structure.terms[:1]
    prior = total_covariance(first, Pairs.matrix(new))
    cross = total_covariance(first, Pairs.matrix(new, structure.rows))
    total = total_covariance(structure.terms, Pairs.matrix(structure.rows, new))
    assert_allclose(factor.mean(new, ["0"], VALUES[:n]), cross @ inverse @ VALUES[:n], atol=1e-10)
    assert_allclose(factor.variance(new, ["0"]), np.diag(prior - cross @ inverse @ cross.T))
    found = factor.cross_covariance(new, ["0"], [term.name for term in structure.terms])
    assert_allclose(found, prior - cross @ inverse @ total, atol=1e-10)


@pytest.mark.parametrize("name", MODELS)
def test_prior_draws(name):
    rows, kernels = MODELS[name]
    structure = structure_of(kernels(POINT), rows)
    draws = structure.draw(20_000, np.random.default_rng(0))
    assert_gaussian_moments(draws.T, np.zeros(len(rows)), dense(structure))


def test_a_slope_by_another_column_is_zero():
    table = Table.read(pd.DataFrame({"t": [0.0, 1.0, 1.0], "u": [0.0, 1.0, 1.0]}))
    rows = table.standing_for({"u": np.array([False, False, True])}, {})
    structure = structure_of([Matern32(2.0, on="t")], rows, None)
    inverse = structure.factor(0.1).solve(np.eye(3))
    assert_allclose(inverse, np.linalg.inv(dense(structure) + 0.1 * np.eye(3)), atol=1e-12)
    assert not structure.draw(2, np.random.default_rng(0))[structure.cells.of_row[2]].any()


def test_rough_kernels_have_no_slopes_and_averages_are_declined():
    with pytest.raises(InputError, match="no derivative"):
        structure_of([Matern12(1.0, on="t")], WITH_SLOPES)
    factor = structure_of(MODELS["underdamped sum"][1](POINT), DISTINCT).factor(0.1)
    with pytest.raises(InputError, match="no derivative"):
        factor.variance(NEW.derivative("t"), ["0", "1"])
    assert (factor.variance(NEW.derivative("t"), ["1"]) > 0).all()
    averages = TABLE.standing_for({}, {"t": np.ones(N)})
    assert not list(StateSpace.offers(terms_of([Matern32(1.0, on="t")], TABLE), averages, None))


def test_averages_of_an_oscillator_are_predicted_as_the_mean_of_its_values():
    structure = structure_of([Oscillator(1.5, 3.0, on="t")], DISTINCT, None)
    factor = structure.factor(0.1)
    fine = TABLE.like(pd.DataFrame({"t": 1 + (np.arange(2000) + 0.5) / 500, "g": "a"}))
    start = TABLE.like(pd.DataFrame({"t": [1.0], "g": "a"}))
    average = start.standing_for({}, {"t": np.array([4.0])})
    expected = factor.mean(fine, ["0"], VALUES[1:]).mean(axis=0)
    assert_allclose(factor.mean(average, ["0"], VALUES[1:])[0], expected, atol=1e-5)
    expected = factor.cross_covariance(fine, ["0"], ["0"]).mean()
    assert_allclose(factor.variance(average, ["0"]), expected, rtol=1e-4)


@pytest.mark.parametrize("unit", [1.0, 1e7])
def test_nuggets_go_only_to_chains_that_need_them_whatever_the_unit(unit):
    table = Table.read(pd.DataFrame({"t": TIMES * unit, "g": GROUPS}))
    rows = table.standing_for(WITH_SLOPES.slope_flags, {})

    def structure_at(p):
        return structure_of([Matern52(by_group(p[:2] * unit), p[2], on="t")], rows)

    point = np.array([1e4, 0.1, 2.0])
    structure = structure_at(point)
    share = structure.nuggets() / np.diag(dense(structure)) / kalman.NUGGET
    smooth = GROUPS[structure.cells.first] == "a"
    assert ((share[smooth] > 0.99) & (share[smooth] < 10)).all()
    assert not share[~smooth].any()
    tensor = pt.vector("point", shape=(3,))
    weights = smooth / (structure.nuggets() + ~smooth)
    gradient = pt.grad((structure_at(tensor).nuggets() * weights).sum(), tensor)
    slopes = (smooth & structure.rows.differentiated).sum()
    expected = [-2 * slopes / point[0], 0, 2 * smooth.sum() / point[2]]
    assert_allclose(gradient.eval({tensor: point}, mode=UNCOMPILED), expected)


def test_innovations_are_forecasts_from_earlier_cells(monkeypatch):
    monkeypatch.setattr(kalman, "SEGMENT", 5)
    rows, kernels = MODELS["matern with slopes"]
    structure = structure_of(kernels(POINT), rows)
    covariance = dense(structure) + np.diag(NOISE)
    whitened, variances = structure.factor(NOISE).innovations(VALUES)
    for i in range(N):
        weights = np.linalg.solve(covariance[:i, :i], covariance[:i, i])
        assert_allclose(variances[i], covariance[i, i] - weights @ covariance[:i, i])
        assert_allclose(whitened[i] * variances[i] ** 0.5, VALUES[i] - weights @ VALUES[:i])


def test_failure_is_an_infinite_logdet_and_a_wrong_length_is_refused():
    structure = structure_of([Matern32(1.0, 0.0, on="t")], DISTINCT)
    assert structure.factor(0.0).logdet == np.inf
    assert structure.factor(np.nan).deviance(VALUES[1:, 0]) == np.inf
    with pytest.raises(ValueError, match="shape"):
        structure.factor(0.1).solve(VALUES)
    with pytest.raises(ValueError, match="shape"):
        structure.factor(NOISE).solve(VALUES[1:])


def test_a_long_state_takes_no_more_stack_with_more_rows():
    rows = Table.read(pd.DataFrame({"t": np.arange(50_000.0)}))
    values = np.sin(np.arange(len(rows)))[:, None]
    thirds = structure_of([Matern52(3.0, 3**-0.5, on="t")] * 3, rows, by=()).factor(0.1)
    whole = structure_of([Matern52(3.0, on="t")], rows, by=()).factor(0.1)
    assert_allclose(thirds.solve(values), whole.solve(values), atol=1e-9)
    assert_allclose(thirds.inverse_diagonal(), whole.inverse_diagonal())
