"""Small fits that between them use all that b10a41c could save.

`fixtures/version_1` was saved from these, so their data, new inputs and functions must not change.
"""

import datetime
import warnings
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pymc as pm
from helpers import UNCOMPILED, trace

import pgp
from pgp import GP, PerGroup, bases, kernels

N = 24
ROW = np.arange(N)
TABLE = pd.DataFrame(
    {
        "t": np.tile([0.2, 0.7, 1.1, 1.9, 2.4, 3.0], 4),
        "u": 1.6 + 1.4 * np.sin(2.3 * ROW),
        "v": np.repeat([0.3, 1.0, 1.4, 2.5], 6),
        "site": np.repeat(["west", "east", "north", "south"], 6),
        "region": np.repeat([2, 1], 12),
        "arm": np.tile(["b", "a", "c"], 8),
        "se": 0.2 + 0.05 * (ROW % 3),
        "shift": 0.1 * (ROW % 5),
        "y": np.sin(0.9 * ROW) + 0.05 * ROW,
    }
)
NEW = pd.DataFrame(
    {
        "t": [0.7, 1.5, 2.8, 0.4],
        "u": [0.5, 1.2, 2.9, 2.0],
        "v": [1.0, 0.6, 2.2, 1.4],
        "site": ["west", "north", "elsewhere", "east"],
        "region": [2, 1, 1, 2],
        "arm": ["a", "c", "b", "a"],
        "se": [0.1, 0.2, 0.3, 0.4],
        "shift": [0.0, 1.0, -1.0, 0.5],
    }
)
HOURS = pd.to_timedelta(31 * ROW, unit="h")
DATED = pd.DataFrame(
    {
        "date": pd.Timestamp("2024-03-15") + HOURS,
        "zoned": pd.Timestamp("2024-03-15", tz="Europe/Paris") + HOURS,
        "elapsed": HOURS,
        "month": pd.period_range("2023-01", periods=N, freq="M"),
        "day": [datetime.date(2024, 1, 1 + k) for k in range(N)],
        "quarter": pd.period_range("2023Q1", periods=4, freq="Q").repeat(6),
        "visit": pd.to_datetime(["2024-01-01", "2024-02-01"] * 12),
        "grade": pd.Categorical(["low", "high", "mid"] * 8, ["mid", "low", "none", "high"]),
        "band": pd.cut(TABLE["u"], [0, 1, 2, 4]),
        "flag": ROW % 4 == 0,
        "count": pd.array(ROW % 5, dtype="Int64"),
        "note": ["unused", None] * 12,
        "y": TABLE["y"],
    }
).set_axis(100 - ROW)
ARRAY = TABLE[["u", "v"]].to_numpy()
NEW_ARRAY = NEW[["u", "v"]].to_numpy()
SITES = ["east", "north", "south", "west"]
T = {"on": "t"}
U = {"on": "u"}
UV = {"on": ["u", "v"]}


@dataclass
class Case:
    """How to declare a fit, and what to ask of it."""

    declare: object
    new: object
    functions: dict = field(default_factory=dict)
    noise: dict = field(default_factory=dict)
    by: object = None
    leaves_out: bool = True

    def fit(self):
        """The posterior under three made-up draws."""
        with pm.Model(coords={"site": SITES}) as model, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self.declare(pm.HalfNormal("ls"), pm.HalfNormal("sd"))
            rng = np.random.default_rng(0)
            draws = {}
            for variable in model.free_RVs:
                shape = (3, *variable.shape.eval(mode=UNCOMPILED))
                positive = model.rvs_to_transforms[variable] is not None
                draws[variable.name] = rng.uniform(0.7 if positive else -1.2, 1.2, shape)
            return pgp.posterior(trace(**draws))

    def results(self, fit, components):
        """The summaries and leave-one-out densities, by name."""
        found = {name: fit.summary(self.new, component=name) for name in ["total", *components]}
        found["noise"] = fit.summary(self.new, noise=True, **self.noise)
        if self.leaves_out:
            for by in {None, self.by}:
                found[f"without {by or 'a row'}"] = fit.leave_one_out(by)["log_likelihood"]["y"]
        return {name: values.to_numpy() for name, values in found.items()}


CASES = {}


def case(new=NEW, **options):
    def register(declare):
        CASES[declare.__name__] = Case(declare, new, **options)

    return register


def latent_case(new=NEW, **options):
    return case(new, noise={"sigma": 0.3}, leaves_out=False, **options)


def each(kind, **declared):
    return sum(GP(name, **{kind: value}) for name, value in declared.items())


@case(by="site")
def stationary(ls, sd):
    each(
        "kernel",
        exp_quad=kernels.ExpQuad([ls, 2.0], sd, **UV),
        matern12=kernels.Matern12(ls, 0.3, **T),
        matern32=kernels.Matern32([0.8, 1.3], sd, **UV),
        matern52=kernels.Matern52(2 * ls, **U),
        rat_quad=kernels.RatQuad(ls, 1 + sd, 0.5, **UV),
        periodic=kernels.Periodic([2.0, 3.0], [ls, 1.5], sd, **UV),
        centred=kernels.Periodic(1 + ls, 0.8, zero_mean=True, **T),
    ).observe("y", TABLE, "y", sd / 4)


@case()
def finite(ls, sd):
    covariance = [[1.0, 0.4, 0.1], [0.4, 0.8, -0.2], [0.1, -0.2, 0.6]]
    loadings = pm.Normal("W", shape=(3, 2))
    each(
        "kernel",
        constant=kernels.Constant(sd),
        linear=kernels.Linear([sd, 0.2], center=[1.0, 1.5], **UV),
        polynomial=kernels.Polynomial(2, 0.3, offset=ls, center=sd, **U),
        cosine=kernels.Cosine(1 + ls, sd, **T),
        given=kernels.Coregion(B=covariance, labels=["c", "a", "b"], on="arm"),
        sampled=kernels.Coregion(loadings, sd, labels=["a", "b", "c"], on="arm")
        * kernels.Matern32(ls, **T),
    ).observe("y", TABLE, "y", 0.3)


def exponential(a, b):
    return np.exp(-abs(a - b))


@case(
    functions={
        "gibbs.lengthscale": lambda x, ls: ls + x,
        "warped.warping": np.log,
        "scaled.scaling": np.sqrt,
        "custom.kernel": exponential,
        "twice.scaling": [np.cos, np.exp],
    }
)
def nonstationary(ls, sd):
    short = kernels.Matern32(ls, 0.2, **T)
    each(
        "kernel",
        brownian=kernels.Brownian(sd, origin=-0.5, **UV),
        gibbs=kernels.Gibbs(lambda x: ls + x, sd, **U),
        warped=kernels.Warped(kernels.Matern52(ls), np.log, **U),
        scaled=kernels.Scaled(kernels.ExpQuad(ls, **U), np.sqrt),
        coefficient=kernels.Scaled(kernels.Matern52(ls, sd, **T), "v"),
        custom=kernels.Custom(exponential, sd, **U),
        twice=kernels.Scaled(short, np.cos) + kernels.Scaled(short, np.exp),
    ).observe("y", TABLE, "y", 0.3)


@case()
def combinations(ls, sd):
    smooth = kernels.ExpQuad(ls, **U)
    rough = kernels.Matern12(2.0, sd, **T)
    each(
        "kernel",
        sum=smooth + rough + kernels.Linear(0.2, on="v") + kernels.Constant(0.5),
        product=sd * smooth * rough * kernels.Cosine(3.0, **T),
        nested=2.0 * (smooth + kernels.Constant(sd)) * (rough + kernels.Periodic(2, ls, **T)),
    ).observe("y", TABLE, "y", 0.3)


@case(functions={"functions.basis": [np.sin, lambda x, ls: x * ls]})
def explicit_bases(ls, sd):
    each(
        "basis",
        functions=bases.Functions([np.sin, lambda x: x * ls], [sd, 0.3], **U),
        polynomial=bases.Polynomial(2, sd / 3, center=[1.0, 1.0], **UV),
        fourier=bases.Fourier(2 + ls, 2, [1.0, 0.8, 0.5, 0.3], **T),
        radial=bases.Radial([[0.5, 1.0], [2.0, 2.0], [3.0, 0.5]], [ls, 1.0], sd, **UV),
        spline=bases.Spline([0.0, 1.0, 2.0, 3.5], 2, sd, **U),
        indicator=bases.Indicator("site", sd),
        sum=bases.Polynomial(1, **T) + 0.25 * bases.Fourier(3.0, 1, sd, **U),
        product=bases.Polynomial(1, sd, on="v") * bases.Spline([0, 2, 4], 1, **T),
    ).observe("y", TABLE, "y", "se")


@case()
def approximate_bases(ls, sd):
    plane = kernels.ExpQuad([2 * ls, 3.0], sd, **UV)
    points = pd.DataFrame({"u": [0.5, 1.5, 2.5, 1.0], "v": [0.5, 2.0, 1.0, 1.0]})
    each(
        "basis",
        hilbert=bases.Hilbert(kernels.Matern52(ls, sd, **T), (0, 3), 20, 2.5, tol=0.5),
        box=bases.Hilbert(plane, TABLE, [6, 5], [4.0, 5.0], tol=0.5),
        harmonic=bases.Harmonic(kernels.Periodic(2.0, ls, sd, **T), 5, tol=0.5),
        centred=bases.Harmonic(kernels.Periodic(3.0, ls, zero_mean=True, **U), 5, tol=0.5),
        random=bases.RandomFourier(kernels.Matern32(ls, sd, **UV), 12, random_seed=7, tol=0.99),
        heavy=bases.RandomFourier(kernels.RatQuad(ls, 2.0, **U), 8, tol=0.99),
        nystrom=bases.Nystrom(plane, points, tol=0.9),
    ).observe("y", TABLE, "y", 0.3)


@case()
def other_space(ls, sd):
    mixed = kernels.Matern52(2.0, sd, **T) + kernels.Linear(sd, **U) + kernels.Periodic(3, 2, **U)
    product = kernels.ExpQuad(2.0, sd, **U) * kernels.Cosine(4.0, **T)
    weights = each("kernel", mixed=mixed, product=product).in_weight_space(TABLE, tol=0.05)
    values = each(
        "basis", fourier=bases.Fourier(2 + ls, 2, **T), indicator=bases.Indicator("arm", sd)
    )
    (weights + values.in_kernel_space()).observe("y", TABLE, "y", 0.3)


@case(NEW_ARRAY)
def pymc_kernels(ls, sd):
    cov = pm.gp.cov
    each(
        "kernel",
        scaled=sd**2 * cov.ExpQuad(2, ls=[1.0, 2.0]),
        sum=cov.Matern32(2, ls=ls, active_dims=[0]) + cov.Exponential(2, ls=ls) + cov.Constant(0.3),
        product=cov.Periodic(2, 2.0, ls=ls, active_dims=[1]) * cov.RatQuad(2, 1.5, ls=ls),
        linear=cov.Linear(2, c=np.array([1.0, 0.5])),
    ).observe("y", ARRAY, TABLE["y"].to_numpy(), 0.3)


@case(by="site")
def groupings(ls, sd):
    curve = kernels.Matern52(ls, sd, **T)
    f = GP("shared", kernel=curve)
    f += GP("sites", kernel=kernels.ExpQuad(ls, 0.5, **T), by="site")
    f += GP("arms", kernel=kernels.Matern32(ls, 0.4, **U), by="arm", sum_to_zero=True)
    f += GP("nested", kernel=curve, by=["region", "arm"])
    f += GP("within", kernel=curve, by=["region", "site"], sum_to_zero=True)
    f += GP("slopes", basis=bases.Polynomial(1, sd, **U), by="site", sum_to_zero=True)
    f += GP("effects", basis=bases.Indicator("arm", sd), sum_to_zero=True)
    f += GP("cells", basis=bases.Indicator(["region", "arm"], 0.3))
    f.observe("y", TABLE, "y", 0.3)


@case(by="site")
def per_group(ls, sd):
    sampled = PerGroup(pm.HalfNormal("each", dims="site"), new=ls)
    fixed = PerGroup({"west": 0.5, "north": 1.5}, new=1.0)
    pairs = PerGroup({(1, "a"): 0.2, (2, "b"): 0.9}, new=sd)
    f = GP("curves", kernel=kernels.Matern32(sampled, fixed, **T), by="site", mean=fixed)
    f += GP("waves", kernel=kernels.Periodic(fixed, ls, 0.3, **U), by="site")
    f += GP("lines", kernel=kernels.Linear(pairs, **U), by=["region", "arm"])
    f += GP("effects", basis=bases.Indicator("site", sampled))
    sigma = PerGroup(pm.HalfNormal("sigma", dims="site") / 3, SITES, by="site", new=0.2)
    offset = PerGroup({"a": 1.0, "b": -1.0, "c": sd}, by="arm")
    f.observe("y", TABLE, "y", sigma, offset=offset)


@case(functions={"fixed.mean": np.square, "sampled.mean": lambda x, sd: sd * x["shift"] + x})
def means(ls, sd):
    curve = kernels.Matern32(ls, 0.5, **T)
    f = GP("number", kernel=curve, mean=1.5) + GP("variable", kernel=curve, mean=-sd)
    f += GP("fixed", kernel=curve, mean=np.square)
    f += GP("sampled", kernel=curve, mean=lambda x: sd * x["shift"] + x)
    f += GP("levels", kernel=curve, mean=PerGroup({1: 0.5, 2: ls}, by="region"))
    f.observe("y", TABLE, "y", "se", offset="shift")


def smooth_and_line(ls, sd):
    return GP("f", kernel=kernels.Matern52(ls, sd, **U)) + GP("g", kernel=kernels.Linear(**T))


PER_ROW = {"sigma": [0.1, 0.2, 0.3, 0.4], "offset": [1.0, 0.0, 0.5, -1.0]}


@case(noise=PER_ROW)
def fixed_per_row(ls, sd):
    smooth_and_line(ls, sd).observe("y", TABLE, TABLE["y"], TABLE["se"], offset=TABLE["shift"])


@case(noise=PER_ROW)
def sampled_per_row_with_missing_y(ls, sd):
    y = TABLE["y"].mask(ROW % 7 == 2)
    sigma = sd * TABLE["se"].to_numpy()
    smooth_and_line(ls, sd).observe("y", TABLE, y, sigma, offset=ls * TABLE["shift"].to_numpy())


@case()
def noise_free(ls, sd):
    GP("f", kernel=kernels.Matern12(ls, sd, **U)).observe("y", TABLE, "y", 0.0, offset=ls)


@case()
def partly_noise_free(ls, sd):
    table = TABLE.assign(se=TABLE["se"].where(ROW % 6 > 0, 0.0))
    smooth_and_line(ls, sd).observe("y", table, "y", "se", offset=0.5)


@case(DATED.iloc[[1, 8, 15, 22]], by="grade")
def dates_and_labels(ls, sd):
    f = each(
        "kernel",
        dates=kernels.Matern32("36h", sd, on="date"),
        zoned=kernels.Periodic("7D", ls, on="zoned") * kernels.ExpQuad(20 * ls, on="zoned"),
        durations=kernels.Brownian(0.1, origin=pd.Timedelta(days=-1), on="elapsed"),
        periods=kernels.ExpQuad(["90D", 3.0], 0.5, on=["month", "count"]),
        days=kernels.Linear(0.1, center="2024-01-10", on="day"),
        visits=kernels.Coregion([1.0, 0.5], 0.2, labels=DATED["visit"][:2], on="visit"),
    )
    f += each(
        "basis",
        spline=bases.Spline(["2024-03-01", "2024-04-01", "2024-05-01"], on="date"),
        bumps=bases.Radial(DATED["zoned"][::8], "5D", on="zoned"),
        box=bases.Hilbert(kernels.ExpQuad("10D", on="elapsed"), DATED, 12, 3.0),
        quarters=bases.Indicator("quarter", PerGroup({DATED["quarter"].iloc[9]: 0.2}, new=sd)),
        bands=bases.Indicator(["band", "flag"], 0.3),
    )
    f += GP("grades", kernel=kernels.Matern12("3D", 0.3, on="date"), by="grade")
    f.observe("y", DATED, "y", 0.3)


@case([0.4, 1.3, 3.5])
def bare_list(ls, sd):
    GP("f", kernel=kernels.Matern52(ls, sd)).observe("y", list(TABLE["t"]), list(TABLE["y"]), 0.3)


@case(NEW)
def named_series(ls, sd):
    GP("f", kernel=kernels.ExpQuad(ls, sd, **U)).observe("y", TABLE["u"], TABLE["y"], 0.3)


@case(np.array([[0.5, 1.0], [2.0, 2.0], [1.0, 7.0]]))
def array_with_groups(ls, sd):
    x = pm.Data("x", TABLE[["u", "region"]].to_numpy())
    y = pm.Data("data", TABLE["y"].to_numpy())
    GP("f", kernel=kernels.Matern32(ls, sd), by=1).observe("y", x, y, pm.Data("sigma", 0.3))


@case()
def solver_dense(ls, sd):
    smooth_and_line(ls, sd).observe("y", TABLE.to_dict("list"), "y", 0.3, solver="dense")


@case()
def solver_low_rank(ls, sd):
    f = GP("f", basis=bases.Fourier(4.0, 3, sd, **U), mean=ls)
    f.observe("y", TABLE, "y", ls / 3, solver="low_rank")


@case(by="site")
def solver_blocks(ls, sd):
    f = GP("f", kernel=kernels.ExpQuad(ls, sd, **U), by="site") + GP("g", kernel=kernels.Constant())
    f.observe("y", TABLE, "y", 0.3, solver="blocks")


@case()
def solver_state_space(ls, sd):
    smooth_and_line(ls, sd).observe("y", TABLE, "y", 0.3, solver="state_space")


@case()
def solver_kronecker(ls, sd):
    f = GP("f", kernel=kernels.Matern32(ls, sd, **T) * kernels.ExpQuad(1.0, on="v"))
    f.observe("y", TABLE, "y", 0.3, solver="kronecker")


@case(leaves_out=False)
def dask_statistics(ls, sd):
    import dask.dataframe as dd

    f = GP("f", basis=bases.Hilbert(kernels.ExpQuad(ls, sd, **U), (0, 3), 15, 3), mean=sd)
    f += GP("sites", basis=bases.Indicator("site", 0.5))
    f += GP("slopes", kernel=kernels.Linear(sd, **T) + kernels.Constant(), by="arm")
    f.observe("y", dd.from_pandas(TABLE, npartitions=3), "y", "se")


def weighted(ls, sd):
    f = GP("waves", basis=bases.Fourier(2 + ls, 2, sd, **T), mean=sd)
    f += GP("slopes", basis=bases.Polynomial(1, sd, **U), by="site")
    f += GP("centred", basis=bases.Spline([0, 4], 2, **U), by=["region", "arm"], sum_to_zero=True)
    f += GP("effects", basis=bases.Indicator("site", PerGroup({"west": sd}, new=0.5)))
    return f + GP("finite", kernel=kernels.Linear(sd, **UV) + kernels.Cosine(3.0, **T))


def valued(ls, sd):
    f = GP("dense", kernel=kernels.RatQuad(ls, 2.0, sd, **UV), mean=0.5)
    f += GP("repeats", kernel=kernels.ExpQuad(ls / 2, **T))
    f += GP("blocks", kernel=kernels.ExpQuad(ls / 3, sd, **T), by="site")
    f += GP("each", kernel=kernels.Matern12(PerGroup({"west": ls}, new=2.0), **U), by="site")
    mixed = kernels.Matern12(ls, **U) + kernels.Linear(sd, **T) + kernels.Periodic(2, ls, **T)
    return f + GP("mixed", kernel=mixed)


def summing_to_zero(ls, sd):
    f = GP("arms", kernel=kernels.Matern32(ls, sd, **T), by="arm", sum_to_zero=True)
    mixed = kernels.Matern12(ls, **U) + kernels.Constant(sd)
    return f + GP("nested", kernel=mixed, by=["region", "site"], sum_to_zero=True)


@latent_case()
def latent_weights(ls, sd):
    weighted(ls, sd).latent("y", TABLE)


@latent_case()
def latent_values(ls, sd):
    valued(ls, sd).latent("y", TABLE)


@latent_case()
def latent_summing_to_zero(ls, sd):
    summing_to_zero(ls, sd).latent("y", TABLE)


@latent_case()
def latent_centred(ls, sd):
    f = weighted(ls, sd) + summing_to_zero(ls, sd)
    f += GP("dense", kernel=kernels.Matern12(ls, sd, **UV))
    f.latent("y", TABLE, centered=True)


@latent_case()
def latent_nuggets(ls, sd):
    """Kernels so smooth that their matrices are singular to working precision."""
    f = GP("dense", kernel=kernels.ExpQuad(3 * ls, sd, **U))
    f += GP("blocks", kernel=kernels.ExpQuad(20 * ls, **U), by="region")
    f.latent("y", TABLE)


@latent_case()
def latent_grid(ls, sd):
    t, v = np.meshgrid(np.linspace(0, 3, 18), np.linspace(0, 3, 15))
    order = np.argsort(np.sin(np.arange(t.size)))
    f = GP("f", kernel=kernels.Matern32(ls, sd, **T) * kernels.ExpQuad(ls, on="v"))
    f.latent("y", {"t": t.ravel()[order], "v": v.ravel()[order]})


@latent_case()
def latent_state_space(ls, sd):
    rows = np.arange(420)
    table = {"t": 1.5 + 1.5 * np.sin(rows % 400), "region": 1 + rows % 2, "site": "west"}
    f = GP("series", kernel=kernels.Matern32(ls / 9, sd, **T) + kernels.Matern12(ls, **T))
    f += GP("regions", kernel=kernels.Matern32(ls / 20, **T), by="region")
    f.latent("y", table)


@latent_case()
def latent_split_sum(ls, sd):
    """Two series on different columns, which are far cheaper apart than together."""
    rows = np.arange(420)
    table = {"t": 1.5 + 1.5 * np.sin(rows), "u": 1.5 + 1.5 * np.cos(1.7 * rows)}
    kernel = kernels.Matern12(ls, sd, **T) + kernels.Constant(sd) + kernels.Matern12(ls, **U)
    GP("f", kernel=kernel).latent("y", table)
