"""Whatever columns, labels and names can be fitted can be saved."""

import datetime
import uuid
from decimal import Decimal
from fractions import Fraction

import arviz as az
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pymc as pm
import pytest
import xarray as xr
from helpers import trace
from numpy.testing import assert_allclose

import pgp
from pgp import GP, bases, kernels

Y = [0.25, 1.0, -0.5, 0.75]
X = [0.0, 0.5, 1.25, 2.0]
DATES = pd.to_datetime(["2024-04-02", "2024-03-29", "2024-03-31", "2024-03-29"]).as_unit("us")
PARIS = DATES.tz_localize("Europe/Paris")
LONG = 12_345_678_901_234_567
ORDER = [2, 0, 1, 0]


def objects(*levels):
    return pd.Series([levels[k] for k in ORDER], dtype=object)


def arrow(values, kind):
    return pd.Series(values, dtype=pd.ArrowDtype(kind))


INPUTS = {
    "zoned": pd.Series(PARIS),
    "fixed offset": pd.Series(DATES.tz_localize("+05:30")),
    "dateutil zone": pd.Series(DATES.tz_localize("dateutil/Europe/Paris")),
    "Arrow zoned": arrow(PARIS, pa.timestamp("us", "Europe/Paris")),
    "Arrow date": arrow(DATES.date, pa.date32()),
    "Arrow duration": arrow(DATES - DATES[0], pa.duration("us")),
    "Arrow decimal": arrow([Decimal(k) / 4 for k in ORDER], pa.decimal128(5, 2)),
    "Arrow integer": arrow(ORDER, pa.int16()),
    "decimal": objects(Decimal("0.1"), Decimal("2.50"), Decimal("-1")),
    "fraction": objects(Fraction(1, 3), Fraction(2), Fraction(-1, 7)),
    "datetime": objects(*PARIS.to_pydatetime()),
    "datetime64": objects(*DATES.as_unit("ns").to_numpy()),
    "timedelta": objects(*(datetime.timedelta(hours=h) for h in (-1.5, 0, 30))),
    "Timedelta": objects(*pd.to_timedelta([-1_500_000_001, 0, 10**14])),
    "periods": pd.Series(DATES.to_period("D")),
    "half precision": pd.Series(ORDER, dtype="float16"),
    "sparse": pd.Series(ORDER, dtype="Sparse[int]"),
    "nullable": pd.Series(ORDER, dtype="Float64"),
}
LABELS = {
    # One of each way in which a column is stored, and each kind of object.
    **{name: INPUTS[name] for name in ("zoned", "periods", "nullable", "Arrow date")},
    **{name: column for name, column in INPUTS.items() if column.dtype == object},
    "long": pd.Series(ORDER) + LONG,
    "nullable long": pd.Series(ORDER, dtype="Int64") + LONG,
    "unsigned": pd.Series(ORDER, dtype="uint64") + 2**63,
    "beyond 64 bits": objects(10**30, 10**30 + 1, 10**30 + 2),
    "nullable flags": pd.Series([True, False, True, False], dtype="boolean"),
    "Arrow text": arrow(["é", "a/b", "", "a/b"], pa.string()),
    "ordered": pd.Series(pd.Categorical.from_codes(ORDER, ["z", "a", "m", "unused"], True)),
    "intervals": pd.Series(pd.cut(ORDER, [-np.inf, 0, 1, np.inf])),
    "tuples": objects(("a", 1), ("a", 2), ("b", 1)),
    "mixed": objects(np.str_("a"), 1, np.float32(2.5)),
    "bytes": objects(b"\x00", b"\xff", b"a"),
    "uuid": objects(*(uuid.UUID(int=k) for k in range(3))),
    "times": objects(*(datetime.time(k) for k in range(3))),
}


@pytest.fixture
def reloaded(tmp_path):
    def reload(fit):
        fit.save(tmp_path / "fit.nc")
        return pgp.load(tmp_path / "fit.nc")

    return reload


def observed(table, idata=None, y=Y, on="x", by=None):
    with pm.Model():
        GP("f", kernel=kernels.ExpQuad(pm.HalfNormal("ls"), on=on), by=by).observe(
            "y", table, y, 0.1
        )
        return pgp.posterior(trace(ls=[0.5, 1.0]) if idata is None else idata)


def latent(column):
    """Each group has its own weight, so a group that is lost or changes place shows."""
    with pm.Model():
        GP("f", basis=bases.Indicator("g")).latent("F", {"g": column})
        return pgp.posterior(trace(f_weights=[np.arange(1.0, 1 + column.nunique())]))


@pytest.mark.parametrize("name", INPUTS)
def test_inputs(name, reloaded):
    table = {"x": INPUTS[name]}
    fit = observed(table)
    assert_allclose(reloaded(fit).summary(table), fit.summary(table), rtol=1e-12)


@pytest.mark.parametrize("name", LABELS)
def test_labels(name, reloaded):
    table = {"g": LABELS[name]}
    fit = latent(LABELS[name])
    expected = fit.summary(table)["mean"]
    assert expected.min() == 1
    assert_allclose(reloaded(fit).summary(table)["mean"], expected)


@pytest.mark.parametrize("name", ["zoned", "dateutil zone", "Arrow zoned"])
def test_dates_keep_their_zone(name, reloaded):
    column = reloaded(observed({"x": INPUTS[name]}))._fit.table.column("x")
    assert str(column.dt.tz) == "Europe/Paris"
    assert column.tolist() == PARIS.tolist()


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(10, 2, -2, name="row"),
        pd.Index(["d", "a", "a", "c"]),
        pd.Index([LONG, None, 3, 4], dtype="Int64"),
        PARIS.rename("when"),
        pd.MultiIndex.from_arrays([list("aabb"), DATES], names=["site", None]),
    ],
)
def test_the_index_is_kept(index, reloaded):
    loaded = reloaded(observed(pd.DataFrame({"x": X}, index)))
    pd.testing.assert_index_equal(loaded._fit.table.index, index)


def test_a_polars_table_with_long_ids_and_an_empty_row(reloaded):
    table = pl.DataFrame(
        {"x": [*X, None], "id": [*(LONG + k for k in ORDER), None], "y": [*Y, None]}
    )
    with pytest.warns(UserWarning, match="1 of 5 rows"):
        fit = observed(table, y="y", by="id")
    assert_allclose(reloaded(fit).summary(table[:4]), fit.summary(table[:4]))


def test_tuples_as_column_names(reloaded):
    table = pd.DataFrame({("depth", "m"): X, ("site", ""): list("abab")})
    fit = observed(table, on=0, by=1)
    assert_allclose(reloaded(fit).summary(table), fit.summary(table))


def test_inputs_and_labels_in_the_index(reloaded):
    table = pd.DataFrame({"x": X, "site": list("abab"), "y": Y}).set_index(["site", "x"])
    fit = observed(table, y="y", by="site")
    assert_allclose(reloaded(fit).summary(table), fit.summary(table))


class Site:
    pass


def test_objects_are_refused_only_where_the_fit_needs_them(reloaded):
    sites = objects(Site(), Site(), Site())
    table = pd.DataFrame({"lists": [[1]] * 4, "sites": sites, "x": X, Site(): 1.0})
    fit = observed(table.set_axis(sites), on=2)
    assert_allclose(reloaded(fit).summary(table), fit.summary(table))
    with pytest.raises(pgp.InputError, match="A Site such as .* cannot be saved"):
        reloaded(observed(table, by="sites"))


def test_the_trace_keeps_its_names_and_labels(reloaded, tmp_path):
    pairs = pd.MultiIndex.from_tuples([("a", 1), ("b", 2)], names=["letter", "number"])
    coords = {
        "when": PARIS[:2],
        "price": [Decimal("1.50"), Decimal("2")],
        "cell": pd.Index([("a", 0), ("a", 1)], tupleize_cols=False),
    }
    posterior = trace(ls=[0.5, 1.0])["posterior"].to_dataset().assign_coords(coords)
    posterior = posterior.assign_coords(xr.Coordinates.from_pandas_multiindex(pairs, "pair"))
    for k, dim in enumerate(["a/b", "a_b", "inner::site", "pair", *coords]):
        posterior[f"inner::v{k}"] = (("chain", "draw", dim), np.full((1, 2, 2), k))
    fit = observed({"x": X}, xr.DataTree.from_dict({"posterior": posterior}))
    xr.testing.assert_identical(reloaded(fit).idata, fit.idata)
    assert az.from_netcdf(tmp_path / "fit.nc")["posterior"]["inner::v0"].dims[-1] == "a_b_"
