"""What must hold for any model: seeded searches over kernels, bases, groups and noise."""

import io
from dataclasses import dataclass

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pymc as pm
import reference as ref
from helpers import finite_differences, logp_and_gradient
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import pgp
from pgp import GP, bases, kernels

SOLVERS = ["auto", "dense", "low_rank", "blocks", "state_space", "kronecker"]
sizes = st.floats(0.3, 3)


@dataclass
class Part:
    kind: str
    ls: float
    sd: float
    on: tuple
    by: str | None
    sum_to_zero: bool

    def declare(self, name, x_unit=1.0, y_unit=1.0, origin=0.0):
        ls = self.ls * x_unit
        sd = self.sd * y_unit
        on = self.on[0]
        grouping = {"by": self.by, "sum_to_zero": self.sum_to_zero and bool(self.by)}
        if self.kind == "bumps":
            return GP(
                name,
                basis=bases.Radial(origin + np.arange(3) * self.unit(x_unit), ls, sd, on=on),
                **grouping,
            )
        if self.kind == "Periodic":
            return GP(name, kernel=kernels.Periodic(ls, 1.0, sd, on=on), **grouping)
        return GP(name, kernel=getattr(kernels, self.kind)(ls, sd, on=list(self.on)), **grouping)

    @staticmethod
    def unit(x_unit):
        return x_unit if isinstance(x_unit, float) else 1.0  # the centres stay put in a gradient

    def truth(self, table):
        on = self.on[0]
        if self.kind == "bumps":
            own = ref.features(
                lambda x: (
                    self.sd * np.exp(-0.5 * ((x[[on]].to_numpy() - np.arange(3)) / self.ls) ** 2)
                )
            )
        elif self.kind == "Periodic":
            own = ref.periodic(self.ls, 1.0, self.sd, on)
        else:
            own = ref.radial(self.kind, self.ls, self.sd, self.on)
        if not self.by:
            return own
        return ref.product(
            own, ref.centred(self.by, table) if self.sum_to_zero else ref.same(self.by)
        )


parts = st.builds(
    Part,
    st.sampled_from([*ref.PROFILES, "Periodic", "bumps"]),
    sizes,
    sizes,
    st.sampled_from([("t",), ("t",), ("u",), ("t", "u")]),
    st.sampled_from([None, None, "id", "item"]),
    st.booleans(),
)


@dataclass
class Model:
    parts: list
    table: pd.DataFrame
    new: pd.DataFrame
    sigma: object

    def declare(self, **units):
        return sum(part.declare(f"f{k}", **units) for k, part in enumerate(self.parts))

    def reference(self):
        truths = {f"f{k}": part.truth(self.table) for k, part in enumerate(self.parts)}
        return ref.Reference(truths, self.table, self.table["y"], self.sigma)

    def conditionals(self):
        for solver in SOLVERS:
            try:
                yield self.declare().condition(self.table, "y", self.sigma, solver=solver)
            except pgp.InputError as error:
                assert "does not apply" in str(error) and solver not in ("auto", "dense")


@st.composite
def models(draw):
    rng = np.random.default_rng(draw(st.integers(0, 10**6)))
    n = draw(st.integers(1, 24))

    def rows(n, steps, groups):  # eighths, so that inputs repeat and survive a change of origin
        inputs = {"t": rng.integers(0, steps, n) * 3 / 8, "u": rng.integers(0, 3, n) / 2}
        labels = {"id": rng.integers(0, groups, n), "item": rng.choice(list("pq"), n)}
        return pd.DataFrame(inputs | labels | {"y": rng.normal(size=n)})

    table = rows(n, draw(st.sampled_from([2, 6, 30])), 3)
    if draw(st.booleans()):
        grid = table[["t"]].drop_duplicates().merge(table[["u"]].drop_duplicates(), how="cross")
        table = rows(len(grid), 2, 3).assign(**grid)
    level = draw(st.floats(0.05, 2))
    sigma = level * rng.uniform(0.5, 2, len(table)) if draw(st.booleans()) else level
    return Model(draw(st.lists(parts, min_size=1, max_size=3)), table, rows(5, 12, 5), sigma)


@given(models())
def test_every_solver_agrees_with_the_reference(model):
    truth = model.reference()
    for post in model.conditionals():
        assert_allclose(post.logp, truth.logp, rtol=1e-8)
        assert_allclose(post.loo(), truth.loo(), rtol=1e-6, atol=1e-8)
        assert_allclose(post.mean(model.new), truth.mean(model.new), atol=1e-7)
        assert_allclose(post.cov(model.new), truth.cov(model.new), atol=1e-7)
        assert_allclose(
            post.var(model.new, component="f0"), np.diag(truth.cov(model.new, ["f0"])), atol=1e-7
        )


@given(models())
def test_the_two_spaces_agree(model):
    f = model.declare()
    weights = f.condition(model.table, "y", model.sigma)
    kernel = f.in_kernel_space().condition(model.table, "y", model.sigma, solver="dense")
    assert_allclose(weights.logp, kernel.logp, rtol=1e-9)
    assert_allclose(weights.cov(model.new), kernel.cov(model.new), atol=1e-8)


@given(
    models(),
    st.sampled_from([2.0**-30, 1.0, 2.0**20]),
    st.sampled_from([1e-9, 1.0, 1e9]),
    st.sampled_from([0, 2**30]),
)
def test_order_origin_and_units_do_not_matter(model, x_unit, y_unit, shift):
    def moved(rows):
        return rows.assign(
            t=(rows["t"] + shift) * x_unit, u=(rows["u"] + shift) * x_unit, y=rows["y"] * y_unit
        )

    plain = model.declare().condition(model.table, "y", model.sigma)
    order = np.random.default_rng(0).permutation(len(model.table))
    sigma = model.sigma[order] if np.ndim(model.sigma) else model.sigma
    f = model.declare(x_unit=x_unit, y_unit=y_unit, origin=shift * x_unit)
    post = f.condition(moved(model.table).iloc[order], "y", sigma * y_unit)
    assert_allclose(post.logp + len(order) * np.log(y_unit), plain.logp, rtol=1e-8, atol=1e-8)
    assert_allclose(post.mean(moved(model.new)) / y_unit, plain.mean(model.new), atol=1e-7)
    assert_allclose(post.var(moved(model.new)) / y_unit**2, plain.var(model.new), atol=1e-7)


LIBRARIES = {
    "pandas": lambda frame: frame,
    "pandas, indexed": lambda frame: frame.set_index(["t", "id"]),
    "pandas, nullable": pd.DataFrame.convert_dtypes,
    "pandas on Arrow": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "polars": pl.from_pandas,
    "polars, lazy": lambda frame: pl.from_pandas(frame).lazy(),
    "arrow": pa.table,
    "records": pd.DataFrame.to_records,
    "lists": lambda frame: frame.to_dict("list"),
    "series": lambda frame: dict(frame.items()),
    "xarray": pd.DataFrame.to_xarray,
    "csv": lambda frame: pd.read_csv(io.StringIO(frame.to_csv())),
}
ORIGIN = pd.Timestamp("2024-03-29")
TIMES = {  # how a number of days is written, and what that adds to it
    "number": (lambda days: days, 0),
    "date": (lambda days: ORIGIN + pd.to_timedelta(days, unit="D"), 19811),
    "zoned": (
        lambda days: (
            ORIGIN.tz_localize("UTC").tz_convert("Europe/Paris") + pd.to_timedelta(days, unit="D")
        ),
        19811,
    ),
}


@given(
    models(),
    st.sampled_from(list(LIBRARIES)),
    st.sampled_from(list(LIBRARIES)),
    st.sampled_from(list(TIMES)),
    st.sampled_from([1e-6, 1.0, 1e6]),
    st.randoms(),
)
def test_any_library_in_any_order_unit_and_origin(model, fitted, asked, times, y_unit, random):
    write_time, origin = TIMES[times]

    def written(rows, library):
        rows = rows.assign(t=write_time(rows["t"]), u=rows["u"] + origin, id=rows["id"] + 10**16)
        return LIBRARIES[library](rows.assign(y=rows["y"] * y_unit))

    order = random.sample(range(len(model.table)), len(model.table))
    table = model.table.assign(se=model.sigma * y_unit).iloc[order]
    f = model.declare(y_unit=y_unit, origin=origin)
    post = f.condition(written(table, fitted), "y", "se")
    new = written(model.new, asked)
    truth = model.reference()
    assert_allclose(post.logp + len(order) * np.log(y_unit), truth.logp, rtol=1e-8, atol=1e-8)
    assert_allclose(post.mean(new) / y_unit, truth.mean(model.new), atol=1e-7)
    assert_allclose(post.cov(new) / y_unit**2, truth.cov(model.new), atol=1e-7)


@given(models(), st.sampled_from([0.0, 1e-12, 1e-7]))
def test_variances_are_never_negative_and_vanish_at_exact_data(model, sigma):
    f = model.declare()
    y = f.condition(model.table, "y", 1.0).draw(model.table, 1, random_seed=0)[0]
    post = f.condition(model.table, y, sigma)
    assert (post.var(model.new) >= 0).all() and (post.var(model.table) >= 0).all()
    assert_allclose(post.var(model.table), 0, atol=1e-9)
    assert_allclose(post.mean(model.table), y, atol=1e-5)


@settings(max_examples=25)
@given(models())
def test_gradients_match_finite_differences(model):
    def evidence(theta):
        changed = [
            Part(**vars(p) | {"ls": p.ls * theta[0], "sd": p.sd * theta[1]}) for p in model.parts
        ]
        return Model(changed, model.table, model.new, model.sigma * theta[2]).reference().logp

    with pm.Model() as pymc_model:
        a, b, s = pm.Flat("theta", shape=3, initval=np.ones(3))
        model.declare(x_unit=a, y_unit=b).observe("y", model.table, "y", model.sigma * s)
    logp, gradient = logp_and_gradient(pymc_model)(np.ones(3))
    assert_allclose(logp, evidence(np.ones(3)), rtol=1e-8)
    assert_allclose(gradient, finite_differences(evidence, np.ones(3), 1e-6), rtol=1e-4, atol=1e-4)
