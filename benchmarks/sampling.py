"""Whole analyses against pm.gp's, and two chains against one."""

import multiprocessing
import time
from functools import partial

import arviz as az
import numpy as np
import nutpie
import pandas as pd
import pymc as pm
import workloads as w
from harness import Row, agree, duration, empty_caches, in_new_process, seconds

import pgp

WANTED_ESS = 400
PREDICTED = 500  # draws from each of the two chains
_FORKED = []  # the compiled model, which worker processes inherit


def _run(compiled, chains, draws, tune, save_warmup=False):
    start = time.perf_counter()
    idata = nutpie.sample(
        compiled,
        draws=draws,
        tune=tune,
        chains=chains,
        cores=chains,
        seed=1,
        progress_bar=False,
        save_warmup=save_warmup,
    )
    return idata, time.perf_counter() - start


def _predict(name, side, model, idata, table):
    """Draws of births at 500 days, or of the chicks' shared curve at 100 ages."""
    births = name == "births"
    new = table[::14][:500] if births else pd.DataFrame({"day": np.linspace(0, 21, 100), "id": 1})
    if side == "pgp":
        fit = pgp.posterior(idata, model=model)
        component = None if births else "curve"
        return fit.predict(new, draws=PREDICTED, component=component, random_seed=1)["total"]
    x = new[["t" if births else "day"]].to_numpy()
    with model:
        total = sum(f.conditional(f"new_{k}", x) for k, f in enumerate(model.processes))
        rest = model["day"][new["weekday"].to_numpy()] if births else 4.6
        pm.Deterministic("total", total + rest)
        some = idata["posterior"].to_dataset().isel(draw=slice(PREDICTED))
        tree = pm.sample_posterior_predictive(some, var_names=["total"], progressbar=False)
    return tree["posterior_predictive"]["total"]


def analyse(name, side, draws, tune):
    """From the table to a prediction, with two chains: the time of each part, and the results."""
    table = getattr(w, f"{name}_table")()
    start = time.perf_counter()
    model = getattr(w, f"{name}_{side}")(table)
    compiled = nutpie.compile_pymc_model(model, var_names=[rv.name for rv in model.free_RVs])
    compiling = time.perf_counter() - start
    hyperparameters = [rv.name for rv in model.free_RVs[:5]]
    idata, sampling = _run(compiled, 2, draws, tune, save_warmup=True)
    start = time.perf_counter()
    predicted = _predict(name, side, model, idata, table)
    predicting = time.perf_counter() - start
    posterior = idata["posterior"].to_dataset()[hyperparameters]
    steps = idata["sample_stats"]["n_steps"]
    share = float(steps.sum() / (steps.sum() + idata["warmup_sample_stats"]["n_steps"].sum()))
    return {
        "compiling": compiling,
        "sampling": sampling,
        "drawing": share * sampling,
        "predicting": predicting,
        "ess": float(az.ess(posterior).to_dataarray().min()),
        "steps": float(steps.mean()),
        "divergences": int(idata["sample_stats"]["diverging"].sum()),
        "means": posterior.mean().to_dataarray().to_numpy().tolist(),
        "errors": az.mcse(posterior).to_dataarray().to_numpy().tolist(),
        "prediction": predicted.mean(("chain", "draw")).to_numpy().tolist(),
    }


def _efficiency(run):
    """Tuning counts as time, and compilation does not."""
    rate = run["ess"] / run["sampling"]
    rounded = float(f"{rate:.3g}")
    text = f"{rounded:,g} ESS/s, {run['steps']:.0f} steps a draw, {run['divergences']} divergences"
    return rate, text


def _end_to_end(run):
    """The time to `WANTED_ESS`. Draws beyond it are charged, and those that fall short added."""
    measured = run["compiling"] + run["sampling"] + run["predicting"]
    found = f"{duration(measured)} for an ESS of {run['ess']:,.0f}"
    if run["ess"] >= WANTED_ESS:
        return measured, found
    total = measured + run["drawing"] * (WANTED_ESS / run["ess"] - 1)
    return total, f"{duration(total)}, extrapolated from {found}"


def _against_pymc(name, label, peer, draws, tune):
    """The peer gets these numbers of draws. Both sides start with empty caches."""
    with empty_caches() as caches:
        ours = in_new_process(analyse, name, "pgp", 1000, 1000, environment=caches)
    with empty_caches() as caches:
        theirs = in_new_process(analyse, name, "pymc", draws, tune, environment=caches)
    gaps = np.subtract(ours["means"], theirs["means"]) / np.hypot(ours["errors"], theirs["errors"])
    if not (np.abs(gaps) <= 5).all():
        raise AssertionError(f"{label}: the two posteriors differ by {gaps} standard errors")
    agree(ours["prediction"], theirs["prediction"], 0.02, f"{label}'s prediction")
    (own, own_text), (other, other_text) = map(_end_to_end, (ours, theirs))
    workload = f"{label}, from the table to a prediction with an ESS of {WANTED_ESS}"
    yield Row(f"{workload}: speed against {peer}", own_text, other_text, other / own)
    (own, own_text), (other, other_text) = map(_efficiency, (ours, theirs))
    yield Row(f"{label}, against {peer}", own_text, other_text, own / other, least=200)
    if name == "births":
        yield Row(
            "First prediction, 1,000 draws × 500 points: speed against `pm.gp`",
            duration(ours["predicting"]),
            duration(theirs["predicting"]),
            theirs["predicting"] / ours["predicting"],
            least=5,
        )


def weight_space():
    return _against_pymc("births", "Births", "`pm.gp.HSGP`", draws=500, tune=400)


def hierarchical():
    return _against_pymc("chicks", "ChickWeight", "`pm.gp.Latent`", draws=1000, tune=1000)


def _one_chain(draws):
    return _run(_FORKED[0], 1, *draws)[1]


def two_chains():
    """Best of many short runs, since a shared machine seldom leaves both cores undisturbed.

    Two processes that share nothing show what the machine itself allows.
    """
    models = {
        "births": (w.births_pgp(w.births_table()), (2000, 1000)),
        "ChickWeight": (w.chicks_pgp(w.chicks_table()), (2000, 1000)),
        "500 groups": (w.chicks_pgp(w.chicks_table(500)), (50, 50)),
        "dense, N = 150": (w.dense_pgp(w.scattered(150), proper=True), (200, 200)),
    }
    for name, (model, draws) in models.items():
        _FORKED[:] = [nutpie.compile_pymc_model(model)]
        with multiprocessing.get_context("fork").Pool(2) as pool:
            one, two, apart = seconds(
                partial(_one_chain, draws),
                partial(_run, _FORKED[0], 2, *draws),
                partial(pool.map, _one_chain, [draws, draws], chunksize=1),
                budget=20,
            )
        yield Row(
            f"Two chains against one: {name}",
            f"{duration(two)} ({duration(apart)} as two processes)",
            duration(one),
            two / one,
            most=1.3,
        )
