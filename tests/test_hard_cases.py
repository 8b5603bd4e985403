"""Small inputs on which GP libraries go wrong silently. The values are from mpmath at 60 digits."""

import mpmath
import numpy as np
import pymc as pm
import pytest
from helpers import finite_differences, logp_and_gradient, trace
from numpy.testing import assert_allclose

import pgp
from pgp import GP, bases, kernels

X = np.array([0, 0.5, 1.25, 2, 3])
Y = np.array([0.25, 0.75, 1, 0.5, -0.5])
AT = np.array([0.5, 1.5])
LOGP = -4.694077670938
MEAN = [0.743708330345, 0.890917683238]
VAR = [0.009743956074509, 0.087754263975]
LINE = [lambda x: 1.0, lambda x: x]

noisy_solvers = pytest.mark.parametrize("solver", ["dense", "state_space", "blocks", "low_rank"])
exact_solvers = pytest.mark.parametrize("solver", ["dense", "state_space", "blocks"])
both_spaces = pytest.mark.parametrize(
    "space", ["weights", "kernel", "kernel, dense", "weights, dense"]
)


def close(found, expected, rtol=1e-8, atol=0.0):
    assert_allclose(found, expected, rtol=rtol, atol=atol)


class Base:
    """A Matern52 GP through `condition` and `observe`. A single group lets blocks solve it."""

    def __init__(self, solver, x=X, y=Y, ls=0.7, sd=1.0, sigma=0.1):
        def declare(ls):
            return GP("f", kernel=kernels.Matern52(ls, sd, on="x"), by="group")

        self.post = declare(ls).condition(self.at(x), y, sigma, solver=solver)
        with pm.Model() as model:
            declare(pm.Flat("ls", initval=ls)).observe("y", self.at(x), y, sigma, solver=solver)
        observed_logp, self.gradient = logp_and_gradient(model)(ls)
        self.logps = [self.post.logp, observed_logp]
        self.fit = pgp.posterior(trace(ls=[ls]), model=model)

    @staticmethod
    def at(x):
        return {"x": x, "group": "only"}

    def check(self, x, mean, variance, atol=0.0):
        summary = self.fit.summary(self.at(x))
        for found in (self.post.mean(self.at(x)), summary["mean"]):
            close(found, mean)
        for found in (self.post.var(self.at(x)), summary["sd"] ** 2):
            close(found, variance, atol=atol)


def in_space(space, functions, x, y, sigma=0.0):
    f = GP("f", basis=functions)
    f = f.in_kernel_space() if space.startswith("kernel") else f
    solver = "dense" if space.endswith("dense") else "auto"
    post = f.condition(x, y, sigma, solver=solver)
    with pm.Model() as model:
        f.observe("y", x, y, sigma, offset=0 * pm.Flat("unused"), solver=solver)
    return post, logp_and_gradient(model)(0.0)[0]


@noisy_solvers
def test_base(solver):
    base = Base(solver)
    close(base.logps, LOGP)
    close(base.gradient, 2.42168538669)
    close(base.post.loo().sum(), -3.678109302176)
    base.check(AT, MEAN, VAR)


@both_spaces
def test_the_two_views(space):
    post, observed_logp = in_space(space, [*LINE, lambda x: x**2], [0.0, 1.0], [1.0, 3.0])
    close(post.mean([2, -1]), [7, 1])
    close(post.cov([2, -1]), np.full((2, 2), 2))
    close([post.logp, observed_logp], -3.684450656689)
    # y₀ = A₀ and y₁ − y₀ ~ N(0, 2); y₁ ~ N(0, 3), so y₀ given y₁ = 3 is N(1, 2/3).
    close(post.loo(), [-0.5 * np.log(2 * np.pi * 2 / 3), -0.5 * np.log(4 * np.pi) - 1])
    if space.startswith("weights"):
        close(post.weights.mean, [1, 1, 1])
        close(post.weights.cov, [[0, 0, 0], [0, 0.5, -0.5], [0, -0.5, 0.5]], atol=1e-12)


@exact_solvers
def test_no_noise(solver):
    base = Base(solver, sigma=0.0)
    close(base.logps, -4.655894856105)
    base.check(AT, [0.75, 0.896256033054], [0, 0.079899520863], atol=1e-14)
    close(base.post.draw(Base.at(X), 3, random_seed=0), np.tile(Y, (3, 1)), atol=1e-9)


@both_spaces
def test_no_noise_and_more_points_than_functions(space):
    post, observed_logp = in_space(space, LINE, [0, 1, 2], [1, 3, 5])
    close(post.mean([3]), 7)
    close(post.var([3]), 0, atol=1e-12)
    # The density on the plane of possible data: A = (1, 2), and the area element is √6.
    close([post.logp, observed_logp], -np.log(2 * np.pi) - 2.5 - 0.5 * np.log(6))
    with pytest.raises(pgp.InputError, match="infinite"):
        post.loo()


@exact_solvers
def test_no_noise_at_a_repeated_input(solver):
    base = Base(solver, x=np.append(X, X[1]), y=np.append(Y, Y[1]), sigma=0.0)
    close(base.logps, -4.655894856105 - 0.5 * np.log(2))
    base.check(AT, [0.75, 0.896256033054], [0, 0.079899520863], atol=1e-14)


@exact_solvers
def test_noise_in_some_rows_only(solver):
    x = np.append(X, X[1])
    y = np.append(Y, 0.6)
    sigma = np.array([0.1, 0, 0.2, 0, 0.1, 0.3])
    covariance = kernels.Matern52(0.7)(x) + np.diag(sigma**2)
    precision = np.linalg.inv(covariance)
    base = Base(solver, x=x, y=y, sigma=sigma)
    alpha = precision @ y
    close(base.logps, -0.5 * (np.linalg.slogdet(2 * np.pi * covariance)[1] + y @ alpha))
    close(
        base.post.loo(),
        0.5 * (np.log(precision.diagonal() / (2 * np.pi)) - alpha**2 / precision.diagonal()),
    )


def test_no_noise_with_a_numerically_singular_kernel():
    x = np.linspace(0, 1, 50)
    f = GP("f", kernel=kernels.ExpQuad(0.7))
    post = f.condition(x, np.sin(3 * x))
    close(post.mean([0.123, 0.77]), np.sin(3 * np.array([0.123, 0.77])), atol=1e-6)
    with pytest.warns(UserWarning, match="few or no correct digits"):
        assert np.isfinite(post.logp)
    with pytest.raises(pgp.InconsistentDataError):
        f.condition(x, np.random.default_rng(0).normal(size=50))


@both_spaces
def test_impossible_data_for_a_basis(space):
    with pytest.raises(pgp.InconsistentDataError, match="sigma > 0"):
        in_space(space, LINE, [0, 1, 2], [1, 3, 6])
    with pm.Model(), pytest.raises(pgp.InconsistentDataError, match="sigma > 0"):
        GP("f", basis=bases.Polynomial(1, sd=pm.HalfNormal("sd"))).observe(
            "y", [0, 1, 2], [1, 3, 6]
        )


@exact_solvers
@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
def test_impossible_data_at_a_repeated_input(solver, unit):
    x = Base.at([0, 1, 1])
    y = unit * np.array([1, 2, 2.5])
    with pytest.raises(pgp.InconsistentDataError, match="row 1 and row 2.*sigma > 0"):
        GP("f", kernel=kernels.Matern52(1, unit), by="group").condition(x, y, solver=solver)
    with pm.Model(), pytest.raises(pgp.InconsistentDataError, match="sigma > 0"):
        GP("f", kernel=kernels.Matern52(pm.HalfNormal("ls")), by="group").observe(
            "y", x, y, solver=solver
        )


@pytest.mark.parametrize(
    "box",
    [
        lambda a, b: np.abs(a[:, None] - b) < 1,
        lambda a, b: abs(a - b) < 1,
        lambda a, b: abs(a - b.T) < 1,
    ],
)
@pytest.mark.parametrize("sigma", [0.0, 5.0])
def test_not_a_mercer_kernel(box, sigma):
    f = GP("f", kernel=kernels.Custom(box))
    x = [0, 0.6, 1.2]
    uses = [
        lambda: f.condition(x, [1, 2, 3], sigma),
        lambda: f.observe("y", x, [1, 2, 3], sigma),
        lambda: f.latent("F", x),
        lambda: f.condition([0, 1.2], [1, 2], sigma).var([0.6]),
    ]
    for use in uses:
        with pm.Model(), pytest.raises(pgp.NotMercerError, match="-0.41421356"):
            use()


@noisy_solvers
@pytest.mark.parametrize(("unit", "logp"), [(1e-6, 64.383475118883), (1e6, -73.771630460760)])
def test_units_of_y(solver, unit, logp):
    base = Base(solver, y=Y * unit, sd=unit, sigma=0.1 * unit)
    close(base.logps, logp)
    base.check(AT, np.multiply(MEAN, unit), np.multiply(VAR, unit**2))


@pytest.mark.parametrize("sd", [1e-6, 1e6])
@pytest.mark.parametrize("centered", [False, True])
def test_units_of_a_latent_gp(sd, centered):
    with pm.Model():
        f = GP("f", kernel=kernels.ExpQuad(0.7, sd)).latent(
            "F", np.linspace(0, 1, 50), centered=centered
        )
    draws = pm.draw(f, 1000, random_seed=0, mode="FAST_COMPILE")
    close(draws.std(axis=0), sd, rtol=4.5 / np.sqrt(2 * 1000))


@noisy_solvers
@pytest.mark.parametrize(("scale", "origin"), [(1, 1e9), (60, 1.7e9)])
def test_origin_of_x(solver, scale, origin):
    base = Base(solver, x=scale * X + origin, ls=0.7 * scale)
    close(base.logps, LOGP)
    base.check(scale * AT + origin, MEAN, VAR)


def test_julian_dates():
    post = GP("f", kernel=kernels.ExpQuad(0.7)).condition(X + 2459000, Y, 0.01)
    close(post.var([2459000.375]), 0.001710785182)


@noisy_solvers
@pytest.mark.parametrize(("sigma", "logp"), [(0.1, -1.108260035399), (1e-8, 31.136823633)])
def test_repeated_x(solver, sigma, logp):
    data = {
        "x": np.array([0, 0, 1, 1, 2.0]),
        "y": np.array([0.25, 0.25, 1, 1, 0.5]),
        "sigma": sigma,
    }
    base = Base(solver, **data)
    close(base.logps, logp)
    close(
        base.gradient,
        finite_differences(lambda ls: Base("dense", ls=ls[0], **data).post.logp, np.array([0.7])),
        1e-6,
    )


@noisy_solvers
@pytest.mark.parametrize(("ls", "logp"), [(1e-8, -5.671548691176), (1e8, -62.519910571)])
def test_extreme_lengthscale(solver, ls, logp):
    base = Base(solver, ls=ls)
    close(base.logps, logp)
    close(base.gradient, 0, atol=1e-12)


@both_spaces
def test_variance_that_cancels(space):
    x = np.arange(2000, 2010)
    post, observed_logp = in_space(space, LINE, x, 0.5 * x + 1, sigma=1e-4)
    close(post.var([2003.5]), 1.12115263e-9, rtol=1e-6)
    with mpmath.workdps(60):
        features = mpmath.matrix([[1, int(value)] for value in x])
        covariance = features * features.T + mpmath.eye(10) / 10**8
        y = features * mpmath.matrix([1, 0.5])
        logp = (
            -(mpmath.log(mpmath.det(2 * mpmath.pi * covariance)) + (y.T * covariance**-1 * y)[0])
            / 2
        )
    close([post.logp, observed_logp], float(logp))


def test_collinear_features_under_tiny_noise():
    """A constant beside indicators leaves one direction to the prior alone."""
    table = {"g": [0, 0, 1, 1]}
    y = np.array([1, 1, 2, 2.0])
    with pm.Model() as model:
        level = GP("level", kernel=kernels.Constant(pm.Flat("sd", initval=1.0)))
        (level + GP("g", basis=bases.Indicator("g"))).observe("y", table, y, 1e-8)

    def truth(sd):
        means = sd[0] ** 2 + np.eye(2)
        within = 2 * np.log(4 * np.pi * 1e-16)
        return -0.5 * (
            np.linalg.slogdet(2 * np.pi * means)[1]
            + y[::2] @ np.linalg.solve(means, y[::2])
            + within
        )

    logp, gradient = logp_and_gradient(model)(1.0)
    close(logp, truth([1.0]))
    close(gradient, finite_differences(truth, np.ones(1)), rtol=1e-6)


def test_leaving_out_a_row_that_alone_settles_a_weight():
    post = GP("g", basis=bases.Indicator()).condition(["a", "a", "b"], [1.0, 1.0, 2.0], 1e-8)
    close(post.loo()[2], -0.5 * np.log(2 * np.pi) - 2)


@noisy_solvers
def test_noise_per_row(solver):
    base = Base(solver, sigma=[0.1, 0.2, 0.3, 0.4, 0.5])
    close(base.logps, -4.943292878705)
    with pytest.raises(pgp.InputError, match="Pass sigma="):
        base.fit.predict(Base.at(X), noise=True)
    noisy = base.fit.summary(Base.at(AT), noise=True, sigma=[1.0, 2.0])
    close(noisy["sd"] ** 2, base.post.var(Base.at(AT)) + [1, 4])


@pytest.mark.parametrize("solver", ["dense", "state_space", "low_rank"])
def test_components(solver):
    f = GP("slow", kernel=kernels.ExpQuad(2)) + GP("fast", kernel=kernels.Matern52(0.7))
    post = f.condition(X, Y, 0.1, solver=solver)
    close(
        [post.var([0.5], component=name)[0] for name in f.components],
        [0.38173687294, 0.38973232728],
    )
    close(post.cov([0.5], component="slow", other="fast"), -0.38086018420)
    total = sum(post.draw([0.5], 20_000, random_seed=0, component=name) for name in f.components)
    close(total.var(), 0.00974883182, rtol=4.5 * np.sqrt(2 / 20_000))


@noisy_solvers
def test_one_point(solver):
    close(Base(solver, x=X[:1], y=Y[:1]).logps, -0.954854292691)


@pytest.mark.parametrize("sigma", [0.0, 0.1])
def test_no_points(sigma):
    kernel = kernels.Matern52(0.7)
    basis = bases.Polynomial(1)
    post = (GP("f", kernel=kernel, mean=2.0) + GP("g", basis=basis)).condition([], [], sigma)
    assert post.logp == 0 and post.loo().shape == (0,)
    close(post.mean(AT), [2, 2])
    close(post.cov(AT), kernel(AT) + basis(AT) @ basis(AT).T)
    close(post.weights.cov, np.eye(2))
    assert post.draw(AT, 3).shape == (3, 2) and post.mean([]).shape == (0,)


def test_a_lengthscale_a_million_times_the_spacing():
    rng = np.random.default_rng(0)
    x = np.cumsum(rng.integers(1, 3, 40)).astype(float)
    y = 1 + 1e-6 * x + rng.normal(0, 1e-6, 40)
    with mpmath.workdps(60):

        def evidence(ls):
            r = [[mpmath.sqrt(5) * abs(a - b) / ls for a in x] for b in x]
            matrix = mpmath.matrix(
                [[(1 + s + s * s / 3) * mpmath.exp(-s) for s in row] for row in r]
            )
            matrix += mpmath.eye(40) * mpmath.mpf(1e-6) ** 2
            quadratic = (mpmath.matrix(y).T * mpmath.lu_solve(matrix, mpmath.matrix(y)))[0]
            return -(mpmath.log(mpmath.det(2 * mpmath.pi * matrix)) + quadratic) / 2

        logp = evidence(10**6)
        slope = (evidence(10**6 + 1) - evidence(10**6 - 1)) / 2
    base = Base("state_space", x=x, y=y, ls=1e6, sigma=1e-6)
    close(base.logps, float(logp))
    close(base.gradient, float(slope), rtol=1e-5)


def test_too_large_is_refused_at_once():
    x = np.random.default_rng(0).random((200_000, 3))
    f = GP("f", kernel=kernels.Matern52(1))
    for use in (
        lambda: f.condition(x, x[:, 0], 0.1),
        lambda: f.observe("y", x, x[:, 0], 0.1),
        lambda: f.latent("F", x),
    ):
        with pm.Model(), pytest.raises(pgp.TooLargeError, match=r"[\d.]+ TB.*in_weight_space"):
            use()
    assert "Too large" in repr(f.plan(x))
