"""Weight space on many rows: time, and memory that does not follow N × K."""

import time

import numpy as np
import pandas as pd
from harness import Row, agree, duration, in_new_process, peak_megabytes

import pgp

CHUNK = 500_000


def _partition(number):
    rng = np.random.default_rng(number)
    t = rng.uniform(0, 10, CHUNK)
    return pd.DataFrame({"t": t, "y": np.sin(t) + rng.normal(0, 0.3, CHUNK)})


def _condition(table):
    basis = pgp.bases.Hilbert(pgp.kernels.ExpQuad(1.5), (0, 10), m=20, c=2)
    start = time.perf_counter()
    mean = pgp.GP("f", basis=basis).condition(table, "y", 0.3).mean([2.0, 7.0])
    agree(mean, np.sin([2.0, 7.0]), 2e-3, "the fitted curve")
    return time.perf_counter() - start


def in_memory(rows):
    table = pd.concat(map(_partition, range(rows // CHUNK)), ignore_index=True)
    before = peak_megabytes(reset=True)
    return _condition(table), peak_megabytes() - before


def on_a_cluster(rows):
    import dask.dataframe as dd
    from distributed import Client, LocalCluster

    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        _condition(dd.from_map(_partition, range(4)))  # so that the workers have done their imports
        seconds = _condition(dd.from_map(_partition, range(rows // CHUNK)))
        return seconds, max(client.run(peak_megabytes).values())


def beyond_memory():
    (quick, small), (slow, large) = (in_new_process(on_a_cluster, rows) for rows in (10**7, 10**8))
    yield Row(
        "Dask, K = 20, N = 10⁷ → 10⁸: time", duration(slow), duration(quick), slow / quick, most=12
    )
    yield Row(
        "Dask, N = 10⁷ → 10⁸: a worker's peak memory",
        f"{large:.0f} MB",
        f"{small:.0f} MB",
        large / small,
        most=1.5,
    )
    seconds, added = in_new_process(in_memory, 10**7)
    yield Row(
        "In memory, N = 10⁷: added memory over the N × K matrix",
        f"{added:.0f} MB, in {duration(seconds)}",
        "1600 MB",
        added / 1600,
    )
