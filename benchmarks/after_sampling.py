"""How long the first calls on a fit compile, against how long they compute."""

import time
from contextlib import contextmanager
from unittest.mock import patch

import first_draws
import pymc as pm
from harness import Row, duration, empty_caches, in_new_process
from numba.core.event import install_timer
from pytensor.compile.maker import FunctionMaker

import pgp


@contextmanager
def _compile_times():
    """The spans spent in Numba's compiler or building PyTensor functions. Overlaps count twice."""
    spans = []

    def timed(method):
        def wrapper(*arguments, **options):
            start = time.perf_counter()
            result = method(*arguments, **options)
            spans.append(time.perf_counter() - start)
            return result

        return wrapper

    methods = {name: timed(getattr(FunctionMaker, name)) for name in ("__init__", "create")}
    with (
        install_timer("numba:compiler_lock", spans.append),
        patch.multiple(FunctionMaker, **methods),
    ):
        yield spans


def time_first_calls(name):
    """Each call's seconds of compiling and of computing."""
    rows = first_draws.table(other_data=False)
    times = {}

    def first(function, *arguments, **options):
        start = time.perf_counter()
        with _compile_times() as spans:
            result = function(*arguments, **options)
        times[function.__name__] = (sum(spans), time.perf_counter() - start - sum(spans))
        return result

    with pm.Model() as model:
        first_draws.MODELS[name](rows, changed=False)
        options = {"chains": 2, "cores": 1, "progressbar": False, "random_seed": 1}
        idata = first(pm.sample, 500, tune=300, **options)
    if not times.pop("sample")[0] > 1:
        raise AssertionError("Sampling from empty caches compiles, but the timers missed it.")
    fit = first(pgp.posterior, idata, model=model)
    first(fit.predict, rows, progressbar=False)
    first(fit.check, progressbar=False)
    first(fit.leave_one_out, progressbar=False)
    first(fit.validate, random_seed=1, progressbar=False)
    return times


def first_calls():
    by_call = {}
    for name in first_draws.MODELS:
        with empty_caches() as environment:
            times = in_new_process(time_first_calls, name, environment=environment)
        for call, (compiling, computing) in times.items():
            by_call.setdefault(call, []).append((compiling / computing, compiling, computing, name))
    for call, results in by_call.items():
        ratio, compiling, computing, name = max(results)
        yield Row(
            f"First `{call}`: compiling over computing, at worst",
            f"{duration(compiling)} ({name})",
            duration(computing),
            ratio,
            most=1,
        )
