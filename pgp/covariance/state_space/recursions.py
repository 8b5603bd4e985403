"""The Kalman filter's and smoother's loops over rows, unrolled for a state of known size.

The filter leaves a record of each row on a tape: the transition A that led to it, the predicted
covariance P, u = Ph, the innovation's variance s, and for each column of the values the predicted
mean and the innovation. A filtered state is kept as a record with u = 0 and s = 1.
"""

import math
from typing import NamedTuple

from pgp.backend.pointers import Pointer, at, local
from pgp.backend.routine import inlined, inner
from pgp.backend.small import with_factor
from pgp.core.arrays import Array
from pgp.covariance.state_space.dynamics import readout_of, write_step

WHITEN, COLOUR, DEVIANCE, SOLVE = range(4)

type State = tuple[int, ...] | Array
"""As long as the state. The compiler knows a tuple's length, and unrolls the loops."""


class Sweep(NamedTuple):
    """What the loops read. `noise` and `kinds` have an entry for each row, or one for all."""

    noise: Array
    times: Array
    models: Array
    kinds: Array
    values: Pointer
    columns: int
    mode: int
    chain: Pointer
    """What `describe` wrote."""
    record: int
    """The length of a record, which may stop short of the means."""


def record_size(d: int, columns: int) -> int:
    """The length of a record with this many means."""
    return 2 * d * d + (d + 1) * (columns + 1)


@inlined
def fields(record: Pointer, d: int) -> tuple[Pointer, Pointer, Pointer]:
    """Where a record has P; u followed by s; and the means, each followed by its innovation."""
    return at(record, d * d), at(record, 2 * d * d), at(record, 2 * d * d + d + 1)


@inlined
def multiply(p: Pointer, h: Pointer, u: Pointer, state: State) -> float:
    """Write u = Ph, and return hᵀPh."""
    d = len(state)
    total = 0.0
    for i in range(d):
        entry = 0.0
        for j in range(d):
            entry += p[i * d + j] * h[j]
        u[i] = entry
        total += h[i] * entry
    return total


@inlined
def square_back(a: Pointer, square: Pointer, state: State) -> None:
    """Replace a symmetric X by AᵀXA."""
    d = len(state)
    work = local(state, 2)
    for i in range(d):
        for j in range(d):
            for k in range(min(i + 2, d)):
                work[i * d + j] += a[k * d + i] * square[k * d + j]
    for i in range(d):
        for j in range(i + 1):
            entry = 0.0
            for k in range(min(j + 2, d)):
                entry += work[i * d + k] * a[k * d + j]
            square[i * d + j] = square[j * d + i] = entry


@inlined
def columns_back(a: Pointer, columns: Pointer, m: int, state: State) -> None:
    """Replace each of m vectors v by Aᵀv."""
    d = len(state)
    work = local(state, 1)
    for c in range(m):
        for i in range(d):
            work[i] = columns[c * d + i]
        for i in range(d):
            entry = 0.0
            for k in range(min(i + 2, d)):
                entry += a[k * d + i] * work[k]
            columns[c * d + i] = entry


@inner
def tape_steps(
    sweep: Sweep, parameters: Pointer, start: int, first: int, last: int, a: Pointer, state: State
) -> None:
    """Tape the rows' transitions, and their process noise in the covariances' place."""
    d = len(state)
    times = at(sweep.times, 0)
    last_gap = -1.0
    for row in range(first, last):
        gap = times[row] - times[row - 1] if row > start else math.inf
        if gap == last_gap:
            for k in range(2 * d * d):
                a[k] = a[k - sweep.record]
        else:
            for k in range(2 * d * d):
                a[k] = 0.0
            write_step(sweep.models, parameters, times[row], gap, a, at(a, d * d), d)
        a = at(a, sweep.record)
        last_gap = gap


@inner
def advance(
    sweep: Sweep, share: float, first: int, last: int,
    current: Pointer, a: Pointer, out: Pointer, state: State,
) -> tuple[float, float]:  # fmt: skip
    """Filter rows whose steps are taped from `a` on, with a nugget of this share of the variance.

    It returns their part of log |S|, or of the deviance, and the least share that an innovation
    kept. A row with infinite noise is not observed, and its result is minus its innovation.
    """
    d = len(state)
    m = sweep.columns
    p = local(state, 2)
    ahead = local(state, 2)
    work = local(state, 2)
    u = local(state, 1)
    moved = local(state, 1)
    covariance, _, means = fields(current, d)
    keeps_means = sweep.record > 2 * d * d + d + 1
    noise_stride = int(len(sweep.noise) > 1)
    kind_stride = int(len(sweep.kinds) > 1)
    logs = squares = 0.0
    product = least = 1.0
    for k in range(d * d):
        p[k] = covariance[k]
    for row in range(first, last):
        taped, taped_u, taped_means = fields(a, d)
        for i in range(d):
            for j in range(d):
                entry = 0.0
                for k in range(max(i - 1, 0), d):
                    entry += a[i * d + k] * p[k * d + j]
                work[i * d + j] = entry
        for i in range(d):
            for j in range(i + 1):
                entry = taped[i * d + j]
                for k in range(max(j - 1, 0), d):
                    entry += work[i * d + k] * a[j * d + k]
                ahead[i * d + j] = ahead[j * d + i] = entry
        h = readout_of(sweep.chain, sweep.kinds[row * kind_stride], d)
        noise = at(sweep.noise, row * noise_stride)[0] + share * h[d]
        s = multiply(ahead, h, u, state) + noise
        precision = 1 / s
        if not s > least * h[d]:
            least = s / h[d]
        logs, product = with_factor(logs, product, s)
        taped_u[d] = s
        for i in range(d):
            taped_u[i] = u[i]
            for j in range(d):
                taped[i * d + j] = ahead[i * d + j]
                p[i * d + j] = ahead[i * d + j] - u[i] * u[j] * precision
        if h[d + 1] and s < math.inf:  # the observed state's row need not cancel
            for i in range(d):
                p[i] = p[i * d] = ahead[i] * noise * precision
        root = 1.0 if sweep.mode == DEVIANCE else math.sqrt(s)
        scale = root * precision if s < math.inf else -1.0
        for c in range(m):
            mean = at(means, c * (d + 1))
            expected = 0.0
            for i in range(d):
                entry = 0.0
                for k in range(max(i - 1, 0), d):
                    entry += a[i * d + k] * mean[k]
                moved[i] = entry
                expected += h[i] * entry
            value = sweep.values[row * m + c]
            innovation = value * root if sweep.mode == COLOUR else value - expected
            if sweep.mode == DEVIANCE:
                squares += innovation * innovation * precision
            else:
                coloured = expected + innovation
                out[row * m + c] = coloured if sweep.mode == COLOUR else innovation * scale
            for i in range(d):
                mean[i] = moved[i] + u[i] * precision * innovation
            if keeps_means:
                taped_means[c * (d + 1) + d] = innovation
                for i in range(d):
                    taped_means[c * (d + 1) + i] = moved[i]
        a = at(a, sweep.record)
    for k in range(d * d):
        covariance[k] = p[k]
    return logs + math.log(product) + squares, least


@inner
def smooth(
    sweep: Sweep, first: int, last: int, tape: Pointer,
    out: Pointer, variances: Array, scores: Pointer, state: State,
) -> None:  # fmt: skip
    """Run back along a chain, turning L⁻¹B into S⁻¹B and forecasts into posterior means.

    `variances`, unless it is empty, gets the diagonal of S⁻¹ and the posterior variances. Then each
    record is left with the T, w and v of `joint_blocks` in the places of A, P and u.
    """
    d = len(state)
    m = sweep.columns
    curvature = local(state, 2)
    curved = local(state, 1)
    kind_stride = int(len(sweep.kinds) > 1)
    for k in range(m * d):
        scores[k] = 0.0
    for row in range(last - 1, first - 1, -1):
        a = at(tape, row * sweep.record)
        weights, u, _ = fields(a, d)
        h = readout_of(sweep.chain, sweep.kinds[row * kind_stride], d)
        observed = u[d] < math.inf
        precision = 1 / u[d]
        root = math.sqrt(precision)
        for c in range(m):
            later = 0.0
            for i in range(d):
                later += u[i] * scores[c * d + i]
            if observed:
                solved = out[row * m + c] = out[row * m + c] * root - later * precision
                for i in range(d):
                    scores[c * d + i] += h[i] * solved
            else:
                out[row * m + c] += later
        columns_back(a, scores, m, state)
        if not len(variances):
            continue
        explained = multiply(curvature, u, curved, state)
        diagonal = precision + explained * precision * precision
        prior = 0.0
        for i in range(d):
            prior += h[i] * u[i]
            weights[i] = curved[i] * precision - diagonal * h[i] if observed else h[i] - curved[i]
            curved[i] *= precision
        variances[row] = diagonal if observed else prior - explained
        for i in range(d):
            for j in range(d):
                curvature[i * d + j] += h[i] * (diagonal * h[j] - curved[j]) - curved[i] * h[j]
        square_back(a, curvature, state)
        columns_back(a, weights, 1, state)
        if observed:
            for i in range(d):
                u[i] *= precision
                curved[i] = h[i]
            columns_back(a, curved, 1, state)
            for i in range(d):
                for j in range(d):
                    a[i * d + j] -= u[i] * curved[j]
