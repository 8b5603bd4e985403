"""What a user waits for in a new process: a first answer, and a first draw."""

import time
from functools import cache

import first_draws
import numpy as np
import pymc as pm
import workloads as w
from harness import Row, agree, duration, empty_caches, forked, in_new_process, restored

import pgp

# Whether each run has other data, and whether it has another kernel and prior.
RUNS = [(False, False), (False, False), (True, False), (False, True)]


def time_first_answer(side):
    x = np.array([[0, 0.5, 1.25, 2, 3]]).T
    y = np.array([0.25, 0.75, 1, 0.5, -0.5])
    new = np.array([[0.5], [1.5]])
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


def _draw_once(model):
    options = {"progressbar": False, "compute_convergence_checks": False, "random_seed": 1}
    pm.sample(1, tune=1, chains=1, model=model, **options)


def _time_structure(name, other_data, changed, size):
    """The seconds to the first draw, and the number of parameters. No name means the regression."""
    rows = first_draws.table(other_data)
    start = time.perf_counter()
    with pm.Model() as model:
        if name:
            first_draws.MODELS[name](rows, changed)
        else:
            first_draws.regression(rows, changed, size)
    _draw_once(model)
    elapsed = time.perf_counter() - start
    return elapsed, sum(value.size for value in model.initial_point().values())


def time_runs(name, sizes):
    """Each of `RUNS`, of which the later ones find in the caches just what the first left there."""
    results = [forked(_time_structure, name, *RUNS[0], sizes[0])]
    for run, size in zip(RUNS[1:], sizes[1:], strict=True):
        tries = []
        for _ in range(2):  # one try can be off by as much as the target allows
            with restored():
                tries.append(forked(_time_structure, name, *run, size))
        results.append(min(tries))
    return results


@cache
def _runs(name, sizes):
    with empty_caches() as environment:
        results = in_new_process(time_runs, name, sizes, environment=environment)
    times, sizes = zip(*results, strict=True)
    return np.array(times), sizes


def first_draw():
    for name in first_draws.MODELS:
        own, sizes = _runs(name, (None,) * len(RUNS))
        theirs, _ = _runs(None, sizes)
        ratios = own / theirs
        label = f"First draw, {name}, over a regression's"
        yield Row(
            f"{label}: nothing cached", duration(own[0]), duration(theirs[0]), ratios[0], most=1.5
        )
        yield Row(
            f"{label}: again, other data, other kernel and prior",
            ", ".join(map(duration, own[1:])),
            ", ".join(map(duration, theirs[1:])),
            ratios[1:].max(),
            most=1.25,
        )


def _time_workload(name, side):
    tables = {"births": w.births_table, "chicks": w.chicks_table, "dense": lambda: w.scattered(100)}
    data = tables[name]()
    start = time.perf_counter()
    _draw_once(getattr(w, f"{name}_{side}")(data))
    return time.perf_counter() - start


def time_cold_and_warm(name, side):
    return [forked(_time_workload, name, side) for _ in range(2)]


def compilation():
    for name in ("births", "chicks", "dense"):
        times = []
        for side in ("pgp", "pymc"):
            with empty_caches() as caches:
                times.append(in_new_process(time_cold_and_warm, name, side, environment=caches))
        for state, own, theirs in zip(("cold", "warm"), *times, strict=True):
            yield Row(
                f"Model to first draw, {name}, {state} cache: speed against `pm.gp`",
                duration(own),
                duration(theirs),
                theirs / own,
                least=1,
            )
