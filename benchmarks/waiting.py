"""What a user waits for in a new process: a first answer, a first draw, a first prediction."""

import tempfile
import time

import numpy as np
import pymc as pm
import workloads as w
import xarray as xr
from harness import Row, agree, duration, empty_caches, in_new_process, restored

import pgp


def time_first_answer(side):
    x, y, new = (
        np.array([[0, 0.5, 1.25, 2, 3]]).T,
        np.array([0.25, 0.75, 1, 0.5, -0.5]),
        np.array([[0.5], [1.5]]),
    )
    start = time.perf_counter()
    if side == "pgp":
        mean = pgp.GP("f", kernel=pgp.kernels.Matern52(0.7)).condition(x, y, 0.1).mean(new)
    else:
        with pm.Model():
            marginal = pm.gp.Marginal(cov_func=pm.gp.cov.Matern52(1, 0.7))
            marginal.marginal_likelihood("y", x, y, 0.1)
            mean = marginal.predict(new, point={}, diag=True)[0]
    return time.perf_counter() - start, mean.tolist()


def first_answer():
    results = []
    for side in ("pgp", "pymc"):
        with empty_caches() as environment:
            results.append(in_new_process(time_first_answer, side, environment=environment))
    (own, ours), (theirs, mean) = results
    agree(ours, mean, 1e-5, "first answer")
    yield Row(
        "First answer on 5 points: speed against `pm.gp`",
        duration(own),
        duration(theirs),
        theirs / own,
        least=10,
    )


def time_first_draw(name, side):
    data = {"births": w.births_table, "chicks": w.chicks_table, "dense": lambda: w.scattered(100)}[
        name
    ]()
    start = time.perf_counter()
    model = getattr(w, f"{name}_{side}")(data)
    pm.sample(
        1,
        tune=1,
        chains=1,
        model=model,
        progressbar=False,
        compute_convergence_checks=False,
        random_seed=1,
    )
    return time.perf_counter() - start


def _cold_and_warm(name, side):
    with empty_caches() as environment:
        return [
            in_new_process(time_first_draw, name, side, environment=environment) for _ in range(2)
        ]


def compilation():
    for name in ("births", "chicks", "dense"):
        runs = [[_cold_and_warm(name, side) for side in ("pgp", "pymc")] for _ in range(2)]
        times = np.min(runs, axis=0)
        for state, own, theirs in zip(("cold", "warm"), *times, strict=True):
            yield Row(
                f"Model to first draw, {name}, {state} cache: speed against `pm.gp`",
                duration(own),
                duration(theirs),
                theirs / own,
                least=1,
            )


def time_prediction(side, path):
    table, idata = w.births_table(), xr.open_datatree(path).load()
    new, model = table[::14][:500], getattr(w, f"births_{side}")(table)
    start = time.perf_counter()
    if side == "pgp":
        draws = pgp.posterior(idata, model=model).predict(new, random_seed=1)["total"]
    else:
        with model:
            parts = [
                f.conditional(f"new_{k}", new[["t"]].to_numpy())
                for k, f in enumerate(model.processes)
            ]
            pm.Deterministic("total", sum(parts) + model["day"][new["weekday"].to_numpy()])
            tree = pm.sample_posterior_predictive(idata, var_names=["total"], progressbar=False)
        draws = tree["posterior_predictive"]["total"]
    return time.perf_counter() - start, draws.mean(("chain", "draw")).to_numpy().tolist()


def _first_prediction(side, path, environment):
    with restored(environment):
        return in_new_process(time_prediction, side, path, environment=environment)


def prediction():
    """Each side first samples 1,000 draws, which warms its cache as it would for a user."""
    with tempfile.TemporaryDirectory() as folder, empty_caches() as a, empty_caches() as b:
        sides = [("pgp", f"{folder}/pgp.nc", a), ("pymc", f"{folder}/pymc.nc", b)]
        for side, path, environment in sides:
            in_new_process(sample_births, side, path, environment=environment)
        runs = [[_first_prediction(*side) for side in sides] for _ in range(5)]
    (own, ours), (theirs, mean) = map(min, zip(*runs, strict=True))
    agree(ours, mean, 0.02, "prediction")
    yield Row(
        "First prediction, 1,000 draws × 500 points: speed against `pm.gp`",
        duration(own),
        duration(theirs),
        theirs / own,
        least=5,
    )


def sample_births(side, path):
    model = getattr(w, f"births_{side}")(w.births_table())
    names = [rv.name for rv in model.free_RVs]
    idata = pm.sample(
        500,
        tune=200,
        nuts={"max_treedepth": 8},
        chains=2,
        cores=2,
        model=model,
        var_names=names,
        progressbar=False,
        random_seed=1,
    )
    xr.DataTree.from_dict({"posterior": idata["posterior"].to_dataset().drop_attrs()}).to_netcdf(
        path
    )
