"""What each low-level device of the back end buys: a whole gradient without it and with it."""

import numpy as np
import pytensor
import pytensor.tensor as pt
from gradients import CHICKS, DENSE
from harness import Row, agree, duration, forked, seconds
from workloads import chicks_pgp, chicks_table, dense_pgp, scattered

from pgp.backend import program, small
from pgp.core.arrays import INTERPRETED

# The constants that switch each device off. Routines that read them are compiled again.
SWITCHES = {
    "The LLVM tile": (small, {"ROWS": 10**9}),
    "Loops in place of LAPACK": (
        small,
        {"SMALL": 0, "IN_PLACE": 0, "_FEW_PRODUCTS": -1, "_QUICK_FACTOR": 0},
    ),
    "Huge pages": (program, {"_WORTH_HUGE_PAGES": np.inf}),
}
WORKLOADS = {
    "5,000 groups": lambda: (chicks_pgp(chicks_table(5000)), np.log(CHICKS)),
    "5,000 groups at any times": lambda: (
        chicks_pgp(chicks_table(5000, True), True),
        np.log(CHICKS),
    ),
    "dense, N = 150": lambda: (dense_pgp(scattered(150)), [np.log(DENSE)]),
    "dense, N = 2,000": lambda: (dense_pgp(scattered(2000)), [np.log(DENSE)]),
}
PAIRS = [
    ("The LLVM tile", "5,000 groups at any times"),
    ("Loops in place of LAPACK", "5,000 groups"),
    ("Huge pages", "dense, N = 2,000"),
]


def time_gradient(workload, without):
    if without:
        module, constants = SWITCHES[without]
        for name, value in constants.items():
            assert hasattr(module, name)
            setattr(module, name, value)
    model, point = WORKLOADS[workload]()
    logp = model.logp()
    outputs = [logp, *pt.grad(logp, model.value_vars)]
    function = pytensor.function(model.value_vars, outputs, mode=INTERPRETED)
    return seconds(lambda: function(*point), budget=1.0), np.hstack(function(*point))


def fast_paths():
    for device, workload in PAIRS:
        runs = [[forked(time_gradient, workload, off) for off in (None, device)] for _ in range(3)]
        agree(runs[0][0][1], runs[0][1][1], 1e-6, device)
        own, without = np.min([[elapsed for elapsed, _ in run] for run in runs], axis=0)
        label = f"{device}, {workload}: speed against pgp without"
        yield Row(label, duration(own), duration(without), without / own, least=1.1)
