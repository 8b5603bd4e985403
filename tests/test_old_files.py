"""Files that earlier releases saved still give what those releases computed from them."""

import json
from pathlib import Path

import pytest
from numpy.testing import assert_allclose
from saved_cases import CASES

import pgp

VERSION_1 = Path(__file__).parent / "fixtures" / "version_1"


@pytest.mark.parametrize("name", CASES)
def test_a_version_1_file_gives_its_recorded_results_and_is_saved_anew(name, tmp_path):
    case = CASES[name]
    recorded = json.loads((VERSION_1 / f"{name}.json").read_text())
    fit = pgp.load(VERSION_1 / f"{name}.nc", case.functions)
    results = case.results(fit, recorded["components"])
    assert results.keys() == recorded["results"].keys()
    # Beside known values, an sd is the root of a variance that is little more than rounding.
    floor = 1e-6 if name.startswith("latent") else 1e-9
    for key, values in results.items():
        assert_allclose(values, recorded["results"][key], rtol=1e-6, atol=floor, err_msg=key)
    fit.save(tmp_path / "fit.nc")
    again = pgp.load(tmp_path / "fit.nc", case.functions)
    assert_allclose(again.summary(case.new, noise=True, **case.noise), results["noise"], rtol=1e-12)
