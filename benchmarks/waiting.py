"""What a user waits for in a new process: a first answer, and a first draw."""

import time

import first_draws
import numpy as np
import pymc as pm
import workloads as w
from harness import (
    Row,
    agree,
    duration,
    empty_caches,
    forked,
    in_new_process,
    restore_caches,
    save_caches,
)

import pgp

# Whether each run has other data, and whether it has another kernel and prior.
RUNS = [(False, False), (False, False), (True, False), (False, True)]
TRIES = 3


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


def time_runs(name):
    """Seconds for the model and for the regression in each of `RUNS`, over `TRIES` of the later.

    The sides take turns, since the machine's speed drifts by more than the target allows. Each
    later run finds in the caches just what its own side's first run left there.
    """

    def timed(side, run, size):
        is_first = run == 0
        restore_caches("empty" if is_first else side)
        result = forked(_time_structure, name if side == "GP" else None, *RUNS[run], size)
        if is_first:
            save_caches(side)
        return result

    def pair(run):
        own, size = timed("GP", run, None)
        return own, timed("regression", run, size)[0]

    save_caches("empty")
    return [[pair(run) for _ in range(TRIES if run else 1)] for run in range(len(RUNS))]


def _median_pair(pairs):
    return sorted(pairs, key=lambda pair: pair[0] / pair[1])[len(pairs) // 2]


def first_draw():
    for name in first_draws.MODELS:
        with empty_caches() as environment:
            runs = in_new_process(time_runs, name, environment=environment)
        own, theirs = np.transpose([_median_pair(pairs) for pairs in runs])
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
