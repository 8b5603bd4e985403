"""Simulation-based calibration, with the model compiled once for all the data sets."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pytensor
import xarray as xr
from scipy import stats

from pgp.core.display import Printable, Section
from pgp.core.progress import tracked
from pgp.errors import InputError
from pgp.parameters.values import count

FALSE_ALARM_RATE = 1e-3
_THINNING = 5


@dataclass(frozen=True, repr=False)
class Calibration(Printable):
    """The result of `pgp.calibrate`.

    Attributes
    ----------
    ranks : xarray.DataTree
        In its group "prior_sbc", the share of posterior draws below each true value. Pass it to
        ``az.plot_ecdf_pit``.
    table : pandas.DataFrame
        For each variable, the smallest p-value of the tests that its ranks are uniform (in
        location and in spread), corrected for their number.
    passed : bool
        Whether no test rejects. A right model fails once in a thousand runs.
    divergences : int
        Divergent transitions over all the fits.
    """

    ranks: xr.DataTree
    table: pd.DataFrame
    passed: bool
    divergences: int

    def _sections(self) -> list[Section]:
        runs = self.ranks["prior_sbc"].sizes["draw"]
        verdict = "pass" if self.passed else "fail"
        return [
            (
                f"Calibration over {runs} data sets: {verdict} ({self.divergences} divergences)",
                self.table,
            )
        ]


def calibrate(
    model: Any,
    simulations: int = 200,
    *,
    var_names: Sequence[str] | None = None,
    simulator: Any = None,
    draws: int = 500,
    tune: int = 400,
    random_seed: Any = None,
    progressbar: bool = True,
) -> Calibration:
    """Draw data sets from the prior, fit each, and test that the true values rank uniformly.

    Parameters
    ----------
    model : pymc.Model
        With continuous free variables and at least one observed variable.
    simulations : int
        The number of data sets.
    var_names : list of str, optional
        The variables to rank. By default, the free ones.
    simulator : pymc.Model, optional
        Another model, with the same variable names, to draw the data from.
    draws, tune : int
        The length of each fit's one chain. Every fifth draw is ranked.
    random_seed : int or numpy.random.Generator, optional
        Seeds the data and the fits.
    progressbar : bool
        Show progress if the work is long.
    """
    import nutpie
    import pymc as pm

    if not model.observed_RVs:
        raise InputError("Calibration needs an observed variable. Add the likelihood to the model.")
    rng, observed = np.random.default_rng(random_seed), [rv.name for rv in model.observed_RVs]
    names = list(var_names or (rv.name for rv in model.free_RVs))
    source = simulator or model
    if missing := [name for name in names + observed if name not in source.named_vars]:
        raise InputError(f"The model that simulates has no variables {missing}. Check var_names.")
    drawn = pm.draw(
        [source[name] for name in names + observed],
        count(simulations, "simulations", 2),
        random_seed=rng,
    )
    truth = dict(zip(names + observed, drawn, strict=True))
    slots = {
        name: pytensor.shared(truth[name][0], name=f"{name}_simulated", shape=truth[name][0].shape)
        for name in observed
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*already observed")
        compiled = nutpie.compile_pymc_model(pm.observe(model, slots), var_names=names)
    ranks, divergences = {name: np.empty(truth[name].shape) for name in names}, 0
    for k in tracked(range(simulations), "Calibrating", progressbar):
        with_data = compiled.with_data(
            **{slot.name: truth[name][k] for name, slot in slots.items()}
        )
        fit = nutpie.sample(
            with_data,
            draws=draws,
            tune=tune,
            chains=1,
            seed=int(rng.integers(2**31)),
            progress_bar=False,
            save_warmup=False,
        )
        divergences += int(fit["sample_stats"]["diverging"].sum())
        for name in names:
            kept = fit["posterior"][name].to_numpy()[0, ::_THINNING]
            # Spreading each rank over its own slot makes it exactly uniform on (0, 1).
            ranks[name][k] = ((kept < truth[name][k]).sum(axis=0) + rng.random(kept.shape[1:])) / (
                len(kept) + 1
            )
    tests = 2 * sum(values[0].size for values in ranks.values())
    table = pd.DataFrame(
        {"p-value": {name: min(1.0, tests * _least_p(values)) for name, values in ranks.items()}}
    )
    dims = {name: ("chain", "draw", *fit["posterior"][name].dims[2:]) for name in names}
    dataset = xr.Dataset({name: (dims[name], values[None]) for name, values in ranks.items()})
    dataset = dataset.assign_coords({dim: np.arange(size) for dim, size in dataset.sizes.items()})
    passed = bool(table["p-value"].min() > FALSE_ALARM_RATE)
    return Calibration(xr.DataTree.from_dict({"prior_sbc": dataset}), table, passed, divergences)


def _least_p(ranks: Any) -> float:
    """Folding the ranks turns a posterior that is too narrow or wide into a shift."""
    return min(
        float(stats.kstest(u, "uniform", axis=0).pvalue.min())
        for u in (ranks, np.abs(2 * ranks - 1))
    )
