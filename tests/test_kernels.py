"""Kernels against their closed forms, scikit-learn and pm.gp."""

import itertools

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from helpers import UNCOMPILED, finite_differences, logp_and_gradient
from numpy.testing import assert_allclose
from scipy import integrate, special, stats
from sklearn import gaussian_process as sk
from sklearn.metrics.pairwise import haversine_distances

import pgp
from pgp import GP, bases, kernels
from pgp.inputs import Pairs, Table
from pgp.inputs.functionals import Average, read_rows
from pgp.kernels import functionals

RNG = np.random.default_rng(0)
A, B = RNG.uniform(0.1, 2, (6, 2)), RNG.uniform(0.1, 2, (4, 2))
Y = RNG.normal(size=6)


def gibbs_ls(x):
    return 0.5 + x[:, 0] ** 2 + 0.1 * x[:, 1]


def gibbs(a, b):
    u, v = gibbs_ls(a[None])[0], gibbs_ls(b[None])[0]
    return 4 * 2 * u * v / (u**2 + v**2) * np.exp(-((a - b) ** 2).sum() / (u**2 + v**2))


def periodic(a, b):
    return np.exp(-2 * (np.sin(np.pi * (a - b) / [1.5, 0.8]) ** 2).sum() / 0.81)


MEAN_OVER_A_PERIOD = integrate.quad(lambda t: np.exp(-2 * np.sin(np.pi * t) ** 2 / 0.81), 0, 1)[0]

# Each takes its amplitude s, and is 4 × the formula at s = 2.
FORMULAS = {
    "RatQuad": (
        lambda s: kernels.RatQuad([s / 2, 2], s * 0.35, s),
        lambda a, b: 4 * (1 + (((a - b) / [1, 2]) ** 2).sum() / 1.4) ** -0.7,
    ),
    "Periodic": (
        lambda s: kernels.Periodic([s * 0.75, 0.8], 0.45 * s, s),
        lambda a, b: 4 * periodic(a, b),
    ),
    "zero mean": (
        lambda s: kernels.Periodic([1.5, 0.8], 0.45 * s, s, zero_mean=True),
        lambda a, b: 4 * (periodic(a, b) - MEAN_OVER_A_PERIOD**2),
    ),
    "Constant": (kernels.Constant, lambda a, b: 4),
    "Linear": (
        lambda s: kernels.Linear([s, 1], center=0.5),
        lambda a, b: ([4, 1] * (a - 0.5)) @ (b - 0.5),
    ),
    "Polynomial": (
        lambda s: kernels.Polynomial(3, s, offset=s / 4),
        lambda a, b: 4 * (0.5 + a @ b) ** 3,
    ),
    "Cosine": (
        lambda s: kernels.Cosine([s, 3], s),
        lambda a, b: 4 * np.cos(2 * np.pi * (a - b) / [2, 3]).prod(),
    ),
    "Brownian": (
        lambda s: kernels.Brownian(s, origin=-1),
        lambda a, b: 4 * (np.minimum(a, b) + 1).prod(),
    ),
    "Gibbs": (lambda s: kernels.Gibbs(lambda x: gibbs_ls(x) * s / 2, s), gibbs),
    "Warped": (
        lambda s: kernels.Warped(kernels.ExpQuad(1, s), lambda x: s * np.sin(x)),
        lambda a, b: 4 * np.exp(-2 * ((np.sin(a) - np.sin(b)) ** 2).sum()),
    ),
    "Scaled": (
        lambda s: kernels.Scaled(kernels.ExpQuad(1), lambda x: s * np.exp(x[:, 0])),
        lambda a, b: 4 * np.exp(a[0] + b[0] - ((a - b) ** 2).sum() / 2),
    ),
    "by a column": (
        lambda s: kernels.Scaled(kernels.ExpQuad(1, s, on=1), 0),
        lambda a, b: 4 * a[0] * b[0] * np.exp(-((a[1] - b[1]) ** 2) / 2),
    ),
    "Custom": (
        lambda s: kernels.Custom(lambda a, b: s**2 * np.exp(a @ b.T)),
        lambda a, b: 4 * np.exp(a @ b),
    ),
    "product": (
        lambda s: kernels.ExpQuad(1, s) * kernels.Linear(on=0),
        lambda a, b: 4 * np.exp(-((a - b) ** 2).sum() / 2) * a[0] * b[0],
    ),
    "chosen columns": (
        lambda s: (
            s**2
            * (kernels.ExpQuad([0.5, 2], on=[1, 0]) + kernels.Constant(3) * kernels.Linear(on=0))
        ),
        lambda a, b: 4 * (np.exp(-(((a - b) / [2, 0.5]) ** 2).sum() / 2) + 9 * a[0] * b[0]),
    ),
}
every_kernel = pytest.mark.parametrize("name", FORMULAS)


def matrix(formula, left, right):
    return np.array([[formula(a, b) for b in right] for a in left], dtype=float)


@every_kernel
def test_formula(name):
    declare, formula = FORMULAS[name]
    kernel = declare(2.0)
    assert isinstance(kernel(A, B), np.ndarray)
    assert_allclose(kernel(A, B), matrix(formula, A, B), rtol=1e-10, atol=1e-12)
    assert_allclose(kernel.diag(A), np.diag(matrix(formula, A, A)), rtol=1e-10)
    s = pt.dscalar()
    assert_allclose(declare(s)(A, B).eval({s: 2.0}, mode=UNCOMPILED), kernel(A, B), atol=1e-10)


@every_kernel
def test_gradient_in_a_model(name):
    declare = FORMULAS[name][0]
    with pm.Model() as model:
        GP("f", kernel=declare(pm.Flat("s", initval=2.0))).observe("y", A, Y, 0.3)

    def evidence(s):
        return GP("f", kernel=declare(s[0])).condition(A, Y, 0.3, solver="dense").logp

    logp, gradient = logp_and_gradient(model)(2.0)
    assert_allclose(logp, evidence([2.0]), rtol=1e-9)
    assert_allclose(gradient, finite_differences(evidence, np.array([2.0])), rtol=1e-5)


@pytest.mark.parametrize("name", sorted(set(FORMULAS) - {"Brownian", "Custom"}))
def test_derivatives(name):
    post, h = (
        GP("f", kernel=FORMULAS[name][0](2.0)).condition(A, Y, 0.3, solver="dense"),
        np.array([1e-4, 0]),
    )
    both, difference = np.vstack([B + h, B - h]), np.hstack([np.eye(4), -np.eye(4)]) / 2e-4
    assert_allclose(post.mean(B, wrt=0), difference @ post.mean(both), rtol=1e-5, atol=1e-6)
    assert_allclose(
        post.cov(B, wrt=0), difference @ post.cov(both) @ difference.T, rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize(
    "kernel", [kernels.Matern12(1), kernels.Brownian(), FORMULAS["Custom"][0](1)]
)
def test_no_derivative(kernel):
    with pytest.raises(pgp.InputError, match="no derivative"):
        GP("f", kernel=kernel).condition(A, Y, 0.3).var(B, wrt=0)


def test_every_kernel_is_valid_in_two_dimensions():
    grid = np.array(list(itertools.product([0, 0.5, 1], repeat=2)))
    radial = [
        getattr(kernels, name)(0.7) for name in ("ExpQuad", "Matern12", "Matern32", "Matern52")
    ]
    for kernel in [*radial, kernels.Cosine(1), *(declare(2.0) for declare, _ in FORMULAS.values())]:
        values = np.linalg.eigvalsh(kernel(grid))
        assert values[0] >= -1e-14 * values[-1], kernel


def test_conventions():
    assert_allclose(kernels.Periodic(1, 1)([0], [0.25]), np.exp(-1))
    assert (np.diag(kernels.Matern12(0.3)(A + 1e6)) == 1).all()
    for kernel, variance in [(kernels.Matern32(1), 3), (kernels.Matern52(1), 5 / 3)]:
        assert_allclose(GP("f", kernel=kernel).condition([], []).var([0.3], wrt=0), variance)
    with pytest.raises(pgp.DomainError, match="origin="):
        kernels.Brownian()([-1.0, 1.0])


def test_coregion_follows_labels():
    covariance = np.array([[2.0, -0.5], [-0.5, 1.0]])
    kernel = kernels.Coregion(B=covariance, labels=["wind", "rain"])
    assert_allclose(kernel(["rain", "wind"]), covariance[::-1, ::-1])
    with pytest.raises(pgp.InputError, match="'snow'"):
        kernel(["snow"])
    with pytest.raises(pgp.InputError, match="-1"):
        kernels.Coregion(B=covariance)([0, -1])
    with pytest.raises(pgp.NotMercerError):
        kernels.Coregion(B=[[1, 2], [2, 1]])


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (kernels.ExpQuad([0.5, 2]), sk.kernels.RBF([0.5, 2])),
        (kernels.Matern12(0.7), sk.kernels.Matern(0.7, nu=0.5)),
        (kernels.Matern32([0.5, 2], 2), 4 * sk.kernels.Matern([0.5, 2], nu=1.5)),
        (
            kernels.Matern52(0.7) + kernels.Polynomial(1),
            sk.kernels.Matern(0.7, nu=2.5) + sk.kernels.DotProduct(),
        ),
        (kernels.RatQuad(0.7, 1.5), sk.kernels.RationalQuadratic(0.7, 1.5)),
        (kernels.Periodic(1.3, 0.8), sk.kernels.ExpSineSquared(0.8, 1.3)),
    ],
)
def test_agrees_with_scikit_learn(ours, theirs):
    x, new = (A[:, :1], B[:, :1]) if isinstance(ours, kernels.Periodic) else (A, B)
    peer = sk.GaussianProcessRegressor(theirs, alpha=0.09, optimizer=None).fit(x, Y)
    post, (mean, covariance) = (
        GP("f", kernel=ours).condition(x, Y, 0.3),
        peer.predict(new, return_cov=True),
    )
    assert_allclose(post.logp, peer.log_marginal_likelihood_value_)
    assert_allclose(post.mean(new), mean)
    assert_allclose(post.cov(new), covariance, atol=1e-10)


@pytest.mark.parametrize(
    "declare",
    [
        lambda c, s: s**2 * c.ExpQuad(2, [0.5, s]) + c.Constant(0.5) + 0.3,
        lambda c, s: c.Matern52(2, s, active_dims=[1]) * c.Periodic(2, 1.3, s, active_dims=[0]),
        lambda c, s: c.Matern32(2, ls_inv=s) + c.Matern12(2, s) + c.Exponential(2, s),
        lambda c, s: c.RatQuad(2, 1.5, s) + c.Linear(2, 0.5),
        lambda c, s: (
            c.Polynomial(2, 0.5, 2, s)
            + c.ScaledCov(2, c.ExpQuad(2, s), lambda x, k: k * x[:, 0], 2.0)
        ),
    ],
)
def test_pymc_covariances_keep_their_values(declare):
    # pm.gp adds 1e-12 under the root of each distance, which moves Matern12 by 1e-6.
    fixed = declare(pm.gp.cov, 0.8)
    assert_allclose(
        GP("f", kernel=fixed).kernel(A, B), fixed(A, B).eval(mode=UNCOMPILED), atol=1e-9
    )
    results = []
    for ours in (True, False):
        with pm.Model() as model:
            covariance = declare(pm.gp.cov, pm.Flat("s", initval=0.8))
            if ours:
                GP("f", kernel=covariance).observe("y", A, Y, 0.3)
            else:
                pm.gp.Marginal(cov_func=covariance).marginal_likelihood("y", A, Y, 0.3, jitter=0.0)
        results.append(logp_and_gradient(model, "FAST_COMPILE")(0.8))
    assert_allclose(*results, rtol=1e-4)


def test_white_noise_is_not_a_kernel():
    with pytest.raises(pgp.InputError, match="sigma="):
        GP("f", kernel=pm.gp.cov.ExpQuad(1, 1.0) + pm.gp.cov.WhiteNoise(0.1))


def test_declarations_are_immutable():
    f = GP("f", kernel=kernels.Matern52([1.0, 2.0]))
    for change in (
        lambda: setattr(f, "name", "g"),
        lambda: setattr(f.kernel, "ls", 2),
        lambda: f.kernel.ls.fill(3),
    ):
        with pytest.raises((AttributeError, ValueError)):
            change()


class Cauchy(kernels.ExpQuad):
    def profile(self, r):
        return 1 / (1 + r**2)


class Heavier:
    def profile(self, r):
        return super().profile(r) ** 0.5


class HeavierMatern(Heavier, kernels.Matern32):
    pass


def shifted(parent):
    class Shifted(parent):
        def covariance(self, pairs):
            return super().covariance(pairs) + 0.5

    return Shifted


class Squared(bases.Fourier):
    def features(self, rows):
        return super().features(rows) ** 2


SUBCLASSES = {
    "profile": lambda: Cauchy(0.7),
    "mixin": lambda: HeavierMatern(0.7),
    "Matern52": lambda: shifted(kernels.Matern52)(0.7),
    "Periodic": lambda: shifted(kernels.Periodic)(1.3, 1),
    "Linear": lambda: shifted(kernels.Linear)(),
    "Constant": lambda: shifted(kernels.Constant)() * kernels.Matern12(1),
}


@pytest.mark.parametrize("name", SUBCLASSES)
def test_a_subclass_with_its_own_formula_loses_the_fast_paths(name):
    kernel = SUBCLASSES[name]()
    x = A[:, 0]
    rows = Table.read(x)
    assert kernel.radial_form(rows) is None
    assert kernel.state_space(rows) is None
    assert kernel.may_be_invalid
    assert_allclose((4 * kernel)(x), 4 * kernel(x))
    assert_allclose(np.prod([factor(A) for factor in kernel.factors(Table.read(A))], 0), kernel(A))
    post = GP("f", kernel=kernel).condition(x, Y, 0.3)
    assert_allclose(
        post.logp, stats.multivariate_normal(cov=kernel(x) + 0.09 * np.eye(6)).logpdf(Y)
    )
    average = Pairs.matrix(read_rows(Average(0, 2), Table.read), rows.take(slice(1)))
    expected = integrate.quad(lambda t: kernel([t], x[:1])[0, 0], 0, 2, points=x[:1])[0] / 2
    assert_allclose(functionals.covariance(kernel, average), expected, rtol=1e-9)
    with pytest.raises(pgp.InputError, match="no derivative"):
        post.var(x, wrt=0)
    for approximate in (
        lambda: bases.Hilbert(kernel, (0, 2), 20),
        lambda: bases.RandomFourier(kernel, 20),
        lambda: bases.Harmonic(kernel, 20),
        lambda: GP("f", kernel=kernel).in_weight_space((0, 2)),
    ):
        with pytest.raises(pgp.InputError, match="Nystrom"):
            approximate()


def test_a_subclass_keeps_what_it_leaves_alone_or_declares_again():
    class Named(kernels.Matern32):
        pass

    class Smooth(Cauchy):
        def derivatives(self, r):
            return 2 / (1 + r**2) ** 2, 8 / (1 + r**2) ** 3

    rows = Table.read(A[:, 0])
    assert Named(1).radial_form(rows).order == 2
    assert not Named(1).may_be_invalid
    assert_allclose(Smooth(1).jet(Pairs.diagonal(rows), 0).both, 2)
    features = Squared(3, 2)(A[:, 0])
    assert_allclose(Squared(3, 2).covariance(Pairs.matrix(rows)), features @ features.T)
    with pytest.raises(pgp.InputError, match="no derivative"):
        Squared(3, 2).slopes(rows, 0)


def test_declarations_reach_inner_kernels():
    ls, alpha, width, at = (pt.dscalar() for _ in range(4))
    inner = kernels.RatQuad(ls, alpha, on="t") * kernels.Coregion(B=np.eye(2), on="output")
    kernel = kernels.ChangePoint(inner, kernels.Constant(), at, width)
    symbolic = [value for value in kernel.positive_parameters() if not isinstance(value, float)]
    assert set(symbolic) == {ls, alpha, width}
    assert kernel.label_columns() == ("output",)
    assert (kernels.Periodic(1, 1) * (kernels.ExpQuad(1) + kernels.Cosine(1))).stationary
    assert not inner.stationary
    assert not kernel.may_be_invalid
    assert (kernel + kernels.Custom(np.minimum)).may_be_invalid


@pytest.mark.parametrize(
    "wrap",
    [
        lambda k: kernels.Warped(k, np.sqrt, on="x"),
        lambda k: kernels.Warped(kernels.Scaled(kernels.Warped(k, np.log1p), np.cos), abs, on="x"),
        lambda k: kernels.OnSphere(k, ["x", "z"], radius=60),
        lambda k: kernels.ChangePoint(kernels.Warped(k, np.sqrt, on="x"), kernels.Constant(), 1, 1),
    ],
)
def test_hyperparameters_by_group_inside_other_kernels(wrap):
    frame = pd.DataFrame({"x": A[:, 0], "z": A[:, 1], "site": list("ababab"), "y": Y})
    scales = {"a": 0.4, "b": 2.0}
    kernel = wrap(kernels.Matern52(pgp.PerGroup(scales)))
    post = GP("f", kernel=kernel, by="site").condition(frame, "y", 0.3)
    for site, rows in frame.groupby("site"):
        own = GP("f", kernel=wrap(kernels.Matern52(scales[site]))).condition(rows, "y", 0.3)
        assert_allclose(post.mean(rows), own.mean(rows))
        assert_allclose(post.var(rows, wrt="x"), own.var(rows, wrt="x"))


def test_on_sphere_sees_the_chord():
    rng = np.random.default_rng(0)
    places = rng.uniform([-180, -90], [180, 90], (30, 2))
    arcs = haversine_distances(np.radians(places[:, ::-1]))
    kernel = kernels.OnSphere(kernels.Matern12(3000, 2) + kernels.Constant())
    assert_allclose(kernel(places), 4 * np.exp(-2 * 6371 * np.sin(arcs / 2) / 3000) + 1)
    form = kernel.addends()[0].radial_form(Table.read(places))
    assert_allclose(np.linalg.norm(form.columns, axis=0), 6371)
    same = kernels.OnSphere(kernels.Matern12(1e-9))(
        [[180, 12.3], [17, 90], [-3, -90], [350, 5]], [[-180, 12.3], [99, 90], [140, -90], [-10, 5]]
    )
    assert (same == np.eye(4)).all()
    with pytest.raises(pgp.InputError, match=r"latitude.*swapped"):
        kernel(places[:, ::-1])
    with pytest.raises(pgp.InputError, match="two columns"):
        kernel(places[:, 0])


def test_change_point():
    before = kernels.Matern32(5)
    after = kernels.Linear(0.1, center="2020-01-01")
    days = pd.date_range("2020-01-01", periods=9, freq="D")
    rise = special.expit((np.arange(9) - 3) / 0.5)
    expected = np.outer(1 - rise, 1 - rise) * before(days) + np.outer(rise, rise) * after(days)
    kernel = kernels.ChangePoint(before, after, "2020-01-04", "12h")
    assert_allclose(kernel(days), expected)
    assert_allclose((4 * kernel)(days), 4 * expected)
    basis = GP("f", kernel=kernel).in_weight_space(days, tol=1e-3).basis(days)
    assert_allclose(basis @ basis.T, expected, atol=1e-3)
    with pytest.raises(pgp.InputError, match="same kind"):
        kernel([0.0, 1.0])
    with pytest.raises(pgp.InputError, match="width"):
        kernels.ChangePoint(before, after, 0, 0)


def test_near_labels_flags_and_empty_rows():
    with pytest.raises(pgp.InputError, match="'Wind'.*'wind'"):
        kernels.Coregion(B=np.eye(2), labels=["wind", "rain"])(["Wind"])
    with pytest.raises(pgp.InputError, match="True or False"):
        kernels.Periodic(1, 1, zero_mean="False")
    f = GP("f", kernel=kernels.ExpQuad(1))
    padded = f.in_weight_space([0, 3, np.nan]).basis
    assert_allclose(padded([1.0]), f.in_weight_space([0, 3]).basis([1.0]))
