"""Files that releases saved still give what those releases computed from them."""

import json
from pathlib import Path

import pytest
import saved_cases_2
from numpy.testing import assert_allclose
from saved_cases import CASES

import pgp

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.mark.parametrize("name", CASES)
def test_a_version_1_file_gives_its_recorded_results_and_is_saved_anew(name, tmp_path):
    case = CASES[name]
    path = FIXTURES / "version_1" / f"{name}.nc"
    recorded = json.loads(path.with_suffix(".json").read_text())
    fit = pgp.load(path, case.functions)
    results = case.results(fit, recorded["components"])
    assert results.keys() == recorded["results"].keys()
    # Beside known values, an sd is the root of a variance that is little more than rounding.
    floor = 1e-6 if name.startswith("latent") else 1e-9
    for key, values in results.items():
        assert_allclose(values, recorded["results"][key], rtol=1e-6, atol=floor, err_msg=key)
    fit.save(tmp_path / "fit.nc")
    again = pgp.load(tmp_path / "fit.nc", case.functions)
    assert_allclose(again.summary(case.new, noise=True, **case.noise), results["noise"], rtol=1e-12)


@pytest.mark.parametrize("name", saved_cases_2.CASES)
def test_a_version_2_file_gives_its_recorded_results(name):
    case = saved_cases_2.CASES[name]
    path = FIXTURES / "version_2" / f"{name}.nc"
    recorded = json.loads(path.with_suffix(".json").read_text())
    results = case.results(pgp.load(path, case.functions))
    assert results.keys() == recorded.keys()
    for key, values in results.items():
        # Under a likelihood, moments of y come from a quadrature, which a release may refine.
        rtol = 1e-3 if case.has_likelihood and key != "total" else 1e-6
        assert_allclose(values, recorded[key], rtol=rtol, atol=1e-6, err_msg=key)
