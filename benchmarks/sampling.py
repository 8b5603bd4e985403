"""Whole sampling runs: effective samples per second, and two chains against one."""

import multiprocessing
import time
from functools import partial

import arviz as az
import numpy as np
import nutpie
import workloads as w
from harness import Row, duration, seconds

_FORKED = []  # the compiled model, which worker processes inherit


def _run(compiled, chains=1, draws=1000, tune=1000):
    start = time.perf_counter()
    idata = nutpie.sample(
        compiled,
        draws=draws,
        tune=tune,
        chains=chains,
        cores=chains,
        seed=1,
        progress_bar=False,
        save_warmup=False,
    )
    return idata, time.perf_counter() - start


def _efficiency(workload, ours, theirs):
    """Two chains of 1,000 draws after 1,000 of tuning, on each side. Tuning counts as time."""
    names, results = [rv.name for rv in ours.free_RVs], []
    for model in (ours, theirs):
        idata, elapsed = _run(nutpie.compile_pymc_model(model, var_names=names), chains=2)
        ess = min(float(value) for value in az.ess(idata, var_names=names).data_vars.values())
        stats = idata["sample_stats"]
        steps, divergences = float(stats["n_steps"].mean()), int(stats["diverging"].sum())
        rate = float(f"{ess / elapsed:.3g}")
        text = f"{rate:,g} ESS/s, {steps:.0f} steps a draw, {divergences} divergences"
        results.append((idata["posterior"], ess / elapsed, text))
    (a, ours_rate, ours_text), (b, their_rate, their_text) = results
    for name in names:
        error = np.hypot(az.mcse(a[name]), az.mcse(b[name]))
        if abs(a[name].mean() - b[name].mean()) > 5 * error:
            raise AssertionError(f"{workload}: the two posteriors of {name} differ")
    return Row(workload, ours_text, their_text, ours_rate / their_rate, least=200)


def weight_space():
    table = w.births_table()
    yield _efficiency("Births, against `pm.gp.HSGP`", w.births_pgp(table), w.births_pymc(table))


def hierarchical():
    table = w.chicks_table()
    yield _efficiency(
        "ChickWeight, against `pm.gp.Latent`", w.chicks_pgp(table), w.chicks_pymc(table)
    )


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
                budget=75,
            )
        yield Row(
            f"Two chains against one: {name}",
            f"{duration(two)} ({duration(apart)} as two processes)",
            duration(one),
            two / one,
            most=1.3,
        )
