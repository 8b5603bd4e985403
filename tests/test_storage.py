"""Saving and loading fits."""

import json
import subprocess
import sys
from pathlib import Path

import arviz as az
import h5py
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import saved_example
import xarray as xr
from helpers import trace
from numpy.testing import assert_allclose
from saved_example import FUNCTIONS, NEW, TABLE

import pgp
from pgp import GP, kernels
from pgp.fits.encoding import CLASSES

FIXTURES = Path(__file__).parent / "fixtures"
both_kinds = pytest.mark.parametrize("kind", ["observed", "latent"])


@pytest.fixture
def simple(tmp_path):
    with pm.Model():
        f = GP("f", kernel=kernels.Matern32(pm.HalfNormal("ls"), on="z"))
        f.observe("y", TABLE, "y", 0.1)
        idata = trace(ls=[0.5, 1.0])
        idata["posterior"].attrs.update(settings={"a": 1}, flag=True, nothing=None)
        fit = pgp.posterior(idata)
    fit.save(tmp_path / "fit.nc")
    return fit, tmp_path / "fit.nc"


@both_kinds
def test_a_loaded_fit_gives_the_same_results_and_saves_again(kind, tmp_path):
    fit = saved_example.fit(kind)
    fit.save(tmp_path / "first.nc")
    pgp.load(tmp_path / "first.nc", FUNCTIONS).save(tmp_path / "second.nc")
    loaded = pgp.load(tmp_path / "second.nc", FUNCTIONS)
    pd.testing.assert_frame_equal(loaded.summary(NEW), fit.summary(NEW))
    xr.testing.assert_allclose(loaded.predict(NEW, random_seed=0), fit.predict(NEW, random_seed=0))


@both_kinds
def test_version_1_files_still_open(kind):
    loaded = pgp.load(FIXTURES / f"version_1_{kind}.nc", FUNCTIONS)
    expected = json.loads((FIXTURES / "version_1.json").read_text())[kind]
    assert_allclose(loaded.summary(NEW).to_numpy(), expected, rtol=1e-6)


def test_the_fixtures_cover_every_class():
    with xr.open_dataset(FIXTURES / "version_1_latent.nc", group="pgp") as group:
        description = group.attrs["description"]
    absent = {name for name in CLASSES if f'"{name}"' not in description}
    assert absent == {"kernels.Kernel", "bases.Basis", "Column"}


def test_a_new_process_predicts_without_the_model_and_arviz_opens_the_file(simple):
    fit, path = simple
    predicted = f"pgp.load({str(path)!r}).summary([0.7])['mean'][0]"
    code = f"import pgp, sys; print({predicted}, 'pymc' in sys.modules)"
    mean, imported = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert_allclose(float(mean), fit.summary([0.7])["mean"][0])
    assert imported == "False"
    assert_allclose(az.from_netcdf(path)["posterior"]["ls"], [[0.5, 1.0]])
    by_group = [f.leave_one_out("id")["log_likelihood"]["y"] for f in (fit, pgp.load(path))]
    xr.testing.assert_allclose(*by_group)


def test_functions_must_be_passed_again_and_be_the_same():
    path = FIXTURES / "version_1_observed.nc"
    with pytest.raises(pgp.InputError, match=r"missing: \['own.basis'\]"):
        pgp.load(path, {key: fn for key, fn in FUNCTIONS.items() if key != "own.basis"})
    for change in (
        {"own.basis": [np.cos, np.sin]},
        {"trend.mean": lambda x, level: level + x["z"]},
    ):
        with pytest.raises(pgp.InputError, match="other values"):
            pgp.load(path, FUNCTIONS | change)


def test_a_failed_save_leaves_the_old_file_whole(simple, monkeypatch):
    fit, path = simple
    before = path.read_bytes()

    def full_disk(self, target, **options):
        Path(target).write_bytes(b"half")
        raise OSError("no space left")

    monkeypatch.setattr(xr.DataTree, "to_netcdf", full_disk)
    with pytest.raises(OSError, match="no space"):
        fit.save(path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def edit(path, name, change):
    with h5py.File(path, "r+") as file:
        value = file["pgp"].attrs[name]
        file["pgp"].attrs[name] = change(value.decode() if isinstance(value, bytes) else value)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-200]), "truncated"),
        (lambda path: path.write_text("date,co2"), "not a netCDF"),
        (lambda path: trace(a=[1.0]).to_netcdf(path), "not written by pgp"),
        (lambda path: edit(path, "format_version", lambda _: 2), "Upgrade pgp"),
        (
            lambda path: edit(
                path, "description", lambda text: text.replace("kernels.Matern32", "os.system")
            ),
            "damaged",
        ),
    ],
)
def test_bad_files(simple, damage, message):
    damage(simple[1])
    with pytest.raises(pgp.InputError, match=message):
        pgp.load(simple[1])
