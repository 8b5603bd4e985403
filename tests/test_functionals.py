"""Slopes and averages, against quadrature and differences of the kernels' plain values."""

import itertools

import mpmath
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from helpers import UNCOMPILED
from numpy.testing import assert_allclose

import pgp
from pgp import bases, kernels
from pgp.inputs import Pairs, Stacked, Table
from pgp.inputs.functionals import Average, Slope, read_rows
from pgp.kernels import functionals
from pgp.parameters.functions import Function

pytestmark = pytest.mark.filterwarnings("ignore::pgp.ApproximationWarning")

POINTS = np.array([0.4, 2.2])
SLOPES = np.array([0.7, 2.6])
LOWER = np.array([0.2, 1.0, 0.5, 2.9])
UPPER = np.array([1.0, 2.8, 1.6, 2.901])

# Each takes a hyperparameter near 1.
KERNELS = {
    "ExpQuad": lambda s: kernels.ExpQuad(0.4 * s, s),
    "Matern12": lambda s: kernels.Matern12(0.4 * s),
    "Matern32": lambda s: kernels.Matern32(0.4 * s),
    "Matern52": lambda s: kernels.Matern52(0.4 * s, 2),
    "RatQuad": lambda s: kernels.RatQuad(0.5 * s, s),
    "Periodic": lambda s: kernels.Periodic(1.3 * s, s),
    "zero mean": lambda s: kernels.Periodic(1.3, s, zero_mean=True),
    "Oscillator": lambda s: kernels.Oscillator(2 * s, 2 * s),
    "Brownian": lambda s: kernels.Brownian(s, origin=-0.5),
    "finite": lambda s: kernels.Cosine(s) * kernels.Polynomial(2, center=s) + kernels.Constant(s),
    "Gibbs": lambda s: kernels.Gibbs(lambda x: s * (0.5 + x**2 / 9)),
    "Warped": lambda s: kernels.Warped(kernels.Matern52(1), lambda x: s * x + x**2 / 4),
    "Scaled": lambda s: kernels.Scaled(kernels.Matern32(s), np.cos),
    "Custom": lambda s: kernels.Custom(lambda a, b: np.exp(-abs(a - b)), s),
    "product": lambda s: kernels.Periodic(2, 1) * kernels.Matern52(s) + kernels.Linear(),
    "ChangePoint": lambda s: kernels.ChangePoint(
        kernels.Matern32(s), kernels.Constant(2), 1.3, 0.2 * s
    ),
    "finite ChangePoint": lambda s: kernels.ChangePoint(
        kernels.Constant(), kernels.Linear(), 1.3 * s, 0.2
    ),
    "Fourier": lambda s: bases.Fourier(2 * s, 3) + bases.Polynomial(2),
    "Radial": lambda s: bases.Radial([0.5, 2], 0.3 * s),
    "Spline": lambda s: bases.Spline([0, 1.3, 2, 3], sd=s),
    "Spline product": lambda s: bases.Spline([0, 1.3, 2, 3]) * bases.Fourier(3 * s, 1),
    "Functions": lambda s: bases.Functions([np.sin, lambda x: 1 / (s + x**2)]),
    "Hilbert": lambda s: bases.Hilbert(kernels.Matern52(s), (0, 3), 12),
    "Harmonic": lambda s: bases.Harmonic(kernels.Periodic(2 * s, s), 5),
    "RandomFourier": lambda s: bases.RandomFourier(kernels.ExpQuad(s), 5),
    "Nystrom": lambda s: bases.Nystrom(kernels.Matern32(s), [0, 1.3, 2, 3]),
}
ROUGH = {"Matern12", "Brownian", "Custom"}
NODES, WEIGHTS = np.polynomial.legendre.leggauss(40)


def rows_of(*sets):
    return read_rows(list(sets), Table.read)


def mixed_rows(name):
    slopes = [] if name in ROUGH else [Slope(SLOPES)]
    return rows_of(Average(LOWER, UPPER), POINTS, *slopes)


def matrix(kernel, left, right=None):
    return functionals.covariance(kernel, Pairs.matrix(left, right))


def plain(kernel, a, b):
    return kernel.covariance(Pairs.matrix(Table.read(a), Table.read(b)))


def gauss(lower, upper, kinks=()):
    """Points and weights for a mean, split at the kinks and the kernels' knots."""
    edges = np.unique(np.clip([lower, upper, 1.3, 2, *kinks], lower, upper))
    half = np.diff(edges)[:, None] / 2
    points = edges[:-1, None] + half * (NODES + 1)
    return points.ravel(), (half * WEIGHTS).ravel() / (upper - lower)


def mean_against(kernel, lower, upper, points):
    """The covariance of one average with the values at `points`."""
    rules = [gauss(lower, upper, [point]) for point in points]
    left = Table.read(np.concatenate([nodes for nodes, _ in rules]))
    owner = np.repeat(np.arange(len(points)), [len(nodes) for nodes, _ in rules])
    values = kernel.covariance(Pairs(left, Table.read(points), np.arange(len(left)), owner))
    return np.bincount(owner, values * np.concatenate([weights for _, weights in rules]))


@pytest.mark.parametrize("name", KERNELS)
def test_every_kernel_against_quadrature(name):
    kernel = KERNELS[name](1.0)
    rows = mixed_rows(name)
    found = matrix(kernel, rows)
    assert_allclose(found, found.T, atol=1e-11)
    for k, interval in enumerate(zip(LOWER, UPPER, strict=True)):
        assert_allclose(found[k, 4:6], mean_against(kernel, *interval, POINTS), atol=1e-12)
        for m in range(k + 1):
            nodes, weights = gauss(LOWER[m], UPPER[m], interval)
            expected = weights @ mean_against(kernel, *interval, nodes)
            assert_allclose(found[k, m], expected, atol=1e-12)
    if name not in ROUGH:
        above, below = (rows.like(SLOPES + step) for step in (1e-6, -1e-6))
        difference = (matrix(kernel, rows, above) - matrix(kernel, rows, below)) / 2e-6
        assert_allclose(found[:, 6:], difference, rtol=1e-4, atol=1e-5)
    i, j = np.random.default_rng(0).integers(len(rows), size=(2, 3, 5))
    assert_allclose(
        functionals.covariance(kernel, Pairs(rows, rows, i, j)), found[i, j], atol=1e-11
    )


@pytest.mark.parametrize("name", KERNELS)
def test_tensors_give_the_same_values_and_their_gradient(name):
    rows = mixed_rows(name).take(np.array([0, 2, 4, -1]))
    s = pt.dscalar()
    symbolic = matrix(KERNELS[name](s), rows)
    seed = np.random.default_rng(0).normal(size=(4, 4))
    outputs = [symbolic, pt.grad((symbolic * seed).sum(), s)]
    value, gradient = pytensor.function([s], outputs, mode=UNCOMPILED)(1.1)
    below, exact, above = (matrix(KERNELS[name](at), rows) for at in (1.0999, 1.1, 1.1001))
    assert_allclose(value, exact, rtol=1e-9, atol=1e-10)
    assert_allclose(gradient, ((above - below) * seed).sum() / 2e-4, rtol=1e-5)


def test_a_graph_follows_the_prior_and_gives_nan_far_beyond_it():
    rows = rows_of(Average([0, 400], [400, 800]))
    with pm.Model():
        period = pm.LogNormal("period", np.log(300), 0.2)
        symbolic = matrix(kernels.Cosine(period) * kernels.RatQuad(500, 1), rows)
    evaluate = pytensor.function([period], symbolic, mode=UNCOMPILED)
    exact = matrix(kernels.Cosine(150) * kernels.RatQuad(500, 1), rows)
    assert_allclose(evaluate(150.0), exact, atol=1e-13)
    assert np.isnan(evaluate(3.0)).all()


def twice_integrated(name, lag):
    """An even function whose second derivative is the kernel."""
    r = abs(lag)
    if name == "ExpQuad":
        ramp = mpmath.sqrt(mpmath.pi / 2) * r * mpmath.erf(r / mpmath.sqrt(2))
        return ramp + mpmath.exp(-(r**2) / 2)
    if name == "RatQuad":
        return mpmath.sqrt(2) * r * mpmath.atan(r / mpmath.sqrt(2)) - mpmath.log(2 + r**2)
    order = {"Matern12": 1, "Matern32": 2, "Matern52": 3}[name]
    root = mpmath.sqrt(2 * order - 1)
    moments = [mpmath.gammainc(k + 1, 0, root * r) for k in range(order + 1)]
    terms = zip([3, 3, 1], moments, moments[1:], strict=False)
    return sum(c * (root * r * a - b) for c, a, b in terms) / (3 * root**2)


@pytest.mark.parametrize("name", ["ExpQuad", "Matern12", "Matern32", "Matern52", "RatQuad"])
def test_tiny_huge_and_distant_intervals(name):
    lower = np.array([0, 0, 0.5, -1e6, 0, 8, 1e6, 3e6])
    upper = lower + np.array([1e-12, 0.999, 1.001, 2e6, 1e9, 1e-6, 1e6, 2])
    kernel = kernels.RatQuad(1, 1) if name == "RatQuad" else getattr(kernels, name)(1)
    found = matrix(kernel, rows_of(Average(lower, upper)))
    with mpmath.workdps(60):
        ends = [(mpmath.mpf(a), mpmath.mpf(b)) for a, b in zip(lower, upper, strict=True)]
        expected = np.array(
            [
                float(
                    mpmath.fdot(
                        [1, 1, -1, -1],
                        [twice_integrated(name, lag) for lag in (b - c, a - d, a - c, b - d)],
                    )
                    / ((b - a) * (d - c))
                )
                for (a, b), (c, d) in itertools.product(ends, ends)
            ]
        ).reshape(found.shape)
    sds = np.sqrt(np.diag(expected))
    # The first interval is as good as a point, which prediction treats by another formula.
    wide = [1, 2, 3, 4, 6, 7]
    at_zero = matrix(kernel, rows_of(Average(lower[wide], upper[wide])), Table.read([5e-13]))
    assert_allclose(at_zero[:, 0], expected[wide, 0], atol=1e-15, rtol=1e-12)
    assert_allclose(found / np.outer(sds, sds), expected / np.outer(sds, sds), atol=1e-13, rtol=0)


@pytest.mark.parametrize(
    "kernel",
    [
        kernels.Matern52([0.7, 1.5]),
        kernels.RatQuad([0.7, 1.5], 2),
        kernels.Periodic([1.5, 2], [1, 0.7]),
        kernels.Gibbs(lambda x: 1 + x[:, 0] * x[:, 1] / 4),
        kernels.Warped(kernels.ExpQuad(1), lambda x: x * x[:, ::-1] + x),
        kernels.Scaled(kernels.ExpQuad(1, on=1), 0) + kernels.Polynomial(2) * kernels.ExpQuad(2),
        kernels.Oscillator(2, 3, on=0) * kernels.Matern52(1, on=1),
        kernels.OnSphere(kernels.Matern52(200)),
        kernels.ChangePoint(kernels.ExpQuad(1), kernels.Linear(), 1, 0.3, on=1),
    ],
    ids=lambda kernel: type(kernel).__name__,
)
def test_functionals_of_different_columns(kernel):
    a, b = np.random.default_rng(0).uniform(0.2, 2, (2, 3, 2))
    rows = rows_of(Slope(a, 0), Slope(b, 1), Average(a, a[:, 0] + 0.5, on=0))
    found = matrix(kernel, rows)
    u, v = 1e-4 * np.eye(2)
    mixed = sum(p * q * plain(kernel, a + p * u, b + q * v) for p in (1, -1) for q in (1, -1))
    assert_allclose(found[:3, 3:6], mixed / 4e-8, rtol=1e-5, atol=1e-6)
    slopes = [
        plain(kernel, a + [t, 0], b + v) - plain(kernel, a + [t, 0], b - v) for t in (NODES + 1) / 4
    ]
    assert_allclose(found[6:, 3:6], np.tensordot(WEIGHTS, slopes, 1) / 4e-4, rtol=1e-6, atol=1e-7)
    assert_allclose(found, found.T, atol=1e-9)


def test_boxes():
    lower = np.array([[0, 0.5], [0.5, 0]])
    rows = rows_of(Average(lower, lower + [1, 2]))
    grid = np.array(list(itertools.product((NODES[:] + 1) / 2, NODES + 1)))
    weights = np.outer(WEIGHTS, WEIGHTS).ravel() / 4
    for kernel in (
        kernels.ExpQuad([0.7, 1.5], 2) * kernels.Cosine(3, on=1),
        kernels.Polynomial(3),
        bases.Radial([[1, 1]], 0.8) + bases.Functions(lambda x: np.exp(x[:, 0] * x[:, 1])),
    ):
        expected = weights @ plain(kernel, lower[0] + grid, lower[1] + grid) @ weights
        assert_allclose(matrix(kernel, rows)[0, 1], expected, rtol=1e-12)
    with pytest.raises(pgp.InputError, match=r"cannot average.*product"):
        matrix(kernels.Matern52(1), rows)


def test_groups_and_covariates_come_from_lower():
    lower = pd.DataFrame({"t": [0.0, 0.5, 0.0], "site": list("aab"), "dose": [2, 3, 1]})
    rows = rows_of(Average(lower, [1, 2, 3], on="t"))
    ls = pgp.PerGroup({"a": 0.5, "b": 2.0}, by="site")
    for declare in (kernels.Matern32, lambda ls, on: kernels.Periodic(2.5, ls, on=on)):
        found = matrix(kernels.Scaled(declare(ls, on="t"), "dose"), rows)
        for chosen, value in (([0, 1], 0.5), ([2], 2.0)):
            own = rows.take(np.array(chosen))
            expected = matrix(declare(value, on="t"), own)
            block = np.ix_(chosen, chosen)
            assert_allclose(matrix(declare(ls, on="t"), rows)[block], expected)
            assert_allclose(found[block], expected * np.outer(*[lower.dose[chosen]] * 2))


def test_means():
    rows = rows_of(POINTS, Slope(SLOPES), Average(LOWER, UPPER))
    means = (np.cos(LOWER) - np.cos(UPPER)) / (UPPER - LOWER)
    expected = np.concatenate([np.sin(POINTS), np.cos(SLOPES), means])
    assert_allclose(functionals.mean(Function(np.sin, "mean"), rows, None), expected, atol=1e-11)
    s = pt.dscalar()
    symbolic = functionals.mean(Function(lambda x: pt.sin(s * x), "mean"), rows, None)
    assert_allclose(symbolic.eval({s: 1.0}, mode=UNCOMPILED), expected, atol=1e-11)
    step = Function(lambda x: x > 0.3, "mean")
    assert_allclose(functionals.mean(step, rows_of(Average(0, 1)), None), 0.7, atol=1e-13)
    assert_allclose(rows.constant_weight, [1, 1, 0, 0, 1, 1, 1, 1])


def test_what_cannot_be_done_is_an_error():
    for name in ROUGH:
        with pytest.raises(pgp.InputError, match="no derivative"):
            matrix(KERNELS[name](1.0), rows_of(Slope([1.0])), rows_of(Average(0, 2)))
    with pytest.raises(pgp.InputError, match="did not converge"):
        functionals.mean(Function(lambda x: np.sin(1e7 * x), "mean"), rows_of(Average(0, 1)), None)
    for name in ("Spline", "Hilbert"):
        with pytest.raises(pgp.DomainError, match="3.5"):
            matrix(KERNELS[name](1.0), rows_of(Average(2, 3.5)))


def test_dates_are_bounds():
    years = pd.date_range("2019-01-01", periods=3, freq="YS")
    frame = pd.DataFrame({"day": years[:-1], "site": ["a", "b"]})
    days = rows_of(Average([0, 365], [365, 731]))
    expected = matrix(kernels.Matern52(100), days)
    for average in (
        Average(years[:-1], years[1:]),
        Average(["2019-01-01", "2020-01-01"], ["2020-01-01", "2021-01-01"]),
        Average(frame, frame.assign(day=years[1:])),
        Average(frame, years[1:]),
    ):
        rows = read_rows(average, lambda x: Table.read(x, aside=["site"] * (x is frame)))
        assert_allclose(matrix(kernels.Matern52("100D"), rows), expected)


def test_sets_join_in_one_table():
    first = pd.DataFrame({"t": [0.0, 1.0], "u": 0.0, "site": ["b", "a"]})
    second = {"t": [2.0], "u": [1.0], "site": ["c"]}
    rows = rows_of(first, Slope(second, "u"), Average(first, [0.0, 4.0], on="t"), Slope(first, "t"))
    assert rows.sizes == (2, 1, 2, 2)
    assert rows.groups(("site",)).codes.tolist() == [1, 0, 2, 1, 0, 1, 0]
    assert not rows.only_slopes
    kernel = kernels.ExpQuad(1, on=["t", "u"])
    whole = matrix(kernel, rows)
    assert_allclose(whole[3], whole[0])  # an interval of no width is its point
    index = np.array([6, 4, 2])
    for chosen in (rows.take(index), rows.keep(index)):
        assert_allclose(matrix(kernel, chosen), whole[np.ix_(index, index)])
    new = read_rows([Slope(second, "u"), first], rows.like)
    assert new.only_slopes
    assert new.groups(("site",)).codes.tolist() == [2, 1, 0]
    assert_allclose(matrix(kernel, Stacked(rows, new))[:7, 7:], whole[:, [2, 0, 1]])
    assert rows_of(Average(0, [1, 2, 3])).widths[0].tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: Average([0, 2], [1, 1]), "from 2 to 1 in row 1"),
        (lambda: Average([0, 2], [1, np.nan]), "from 2 to nan"),
        (lambda: Average([0, 2], [1, np.inf]), "inf"),
        (lambda: Average([0, 1], [1, 2, 3]), "2 lower and 3 upper"),
        (lambda: Average([0], pd.to_datetime(["2020-01-01"])), "one kind"),
        (lambda: Average({"a": [0], "b": [0]}, [1]), "on= to Average"),
        (lambda: Average(pd.Series([0, 1]), pd.Series([2, 3])[::-1]), "indexes"),
        (lambda: Slope([[0, 1]]), "wrt= to Slope"),
        (lambda: Slope({"a": ["north"]}, "a"), "north"),
        (lambda: Slope([0], "t"), "no column"),
        (lambda: Slope(Average(0, 1)), "plain inputs"),
        (lambda: [[[0, 1]], Slope([0])], "same"),
    ],
)
def test_bad_rows(declare, message):
    with pytest.raises(pgp.InputError, match=message):
        read_rows(declare(), Table.read)
