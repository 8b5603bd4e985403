"""The Kalman filter for sums of Matérn and Brownian kernels, and its pullback.

The model, and the meaning of the arguments, are in `pgp.compiled.cascade`. The filter keeps its
state only at every `segment`-th row, and the pullback filters each segment again from there. A
tape of every row would leave the cache, and be paged in afresh for each gradient.

A state is a covariance followed by a mean for each column. A tape is three vectors with an entry
for each row: transitions, predicted covariances and predicted means. `noise` has one entry for
each row, or one for all.
"""

import math
from functools import cache

import numpy as np

from pgp.compiled.blocks import FLOOR, copy, fill, with_factor
from pgp.compiled.cascade import FORGOTTEN, INTENSITY, State, process_noise, transition
from pgp.compiled.memory import allocate
from pgp.compiled.ops import Primitive
from pgp.compiled.pointers import Pointer, at, local
from pgp.compiled.routine import Routine, inlined, inner
from pgp.core.arrays import Array

NUGGET, NEEDS_NUGGET = 1e-13, 1e-10
"""As in `pgp.compiled.blocks`, but smaller, since a filter loses fewer digits than a factor."""
SEGMENT = 256
WHITEN, COLOUR, DEVIANCE = range(3)

type Tape = tuple[Array, Array, Array]


@inner
def readout(orders: Array, sds: Array, h: Array) -> None:
    """Write the weights that read F from the state."""
    fill(h, 0.0)
    o = 0
    for t in range(len(orders)):
        h[o] = sds[t]
        o += max(orders[t], 1)


@inner
def _unit_variance(order: int, rate: float, end: float) -> float:
    """A term's largest variance for sd = 1, which the nugget is relative to."""
    return end - rate if order == 0 else 1.0


@inlined
def gain(p: Pointer, h: Pointer, u: Pointer, state: State) -> float:
    """Write u = Ph, and return hᵀPh."""
    d, total = len(state), 0.0
    for i in range(d):
        entry = 0.0
        for j in range(d):
            entry += p[i * d + j] * h[j]
        u[i] = entry
        total += h[i] * entry
    return total


@inlined
def step_back(a: Pointer, square: Pointer, columns: Pointer, m: int, state: State) -> None:
    """Replace a matrix X by AᵀXA, and m columns v by Aᵀv. A is upper triangular."""
    d, work = len(state), local(state, 2)
    for i in range(d):
        for j in range(d):
            for k in range(i + 1):
                work[i * d + j] += a[k * d + i] * square[k * d + j]
    for i in range(d):
        for j in range(i + 1):
            entry = 0.0
            for k in range(j + 1):
                entry += work[i * d + k] * a[k * d + j]
            square[i * d + j] = square[j * d + i] = entry
    for c in range(m):
        for i in range(d - 1, -1, -1):
            entry = 0.0
            for k in range(i + 1):
                entry += a[k * d + i] * columns[c * d + k]
            columns[c * d + i] = entry


@inner
def _steps(
    orders: Array, rate: Array, times: Array, start: int, first: int, last: int,
    tape: Tape, slot: int, state: State,
) -> None:  # fmt: skip
    """Tape the rows' transitions, and their process noise in the covariances' place."""
    size, last_gap = len(state) ** 2, -1.0
    a, q, time = at(tape[0], slot * size), at(tape[1], slot * size), at(times, 0)
    for row in range(first, last):
        gap = time[row] - time[row - 1] if row > start else math.inf
        for k in range(size):
            a[k], q[k] = (a[k - size], q[k - size]) if gap == last_gap else (0.0, 0.0)
        if gap != last_gap:
            transition(orders, rate, gap, a, state)
            process_noise(orders, rate, time[row], gap, a, q, state)
        a, q, last_gap = at(a, size), at(q, size), gap


@inner
def _advance(
    weights: Array, single: bool, noise: Array, nugget: float, values: Array, first: int, last: int,
    colour: bool, current: Array, tape: Tape, slot: int, out: Pointer, state: State,
) -> tuple[float, float]:  # fmt: skip
    """Filter rows whose steps are taped. Returns the innovations' log |S| and least variance."""
    d, m, stride = len(state), values.shape[1], int(len(noise) > 1)
    p, ahead, work = local(state, 2), local(state, 2), local(state, 2)
    h, u, moved = local(state, 1), local(state, 1), local(state, 1)
    a, taped, means = (
        at(tape[0], slot * d * d),
        at(tape[1], slot * d * d),
        at(tape[2], slot * m * d),
    )
    mean, value, logs, product, smallest = (
        at(current, d * d),
        at(values, first * m),
        0.0,
        1.0,
        math.inf,
    )
    for i in range(d):
        h[i] = weights[i]
        for j in range(d):
            p[i * d + j] = current[i * d + j]
    for row in range(first, last):
        for i in range(d):
            for j in range(d):
                entry = 0.0
                for k in range(i, d):
                    entry += a[i * d + k] * p[k * d + j]
                work[i * d + j] = entry
        for i in range(d):
            for j in range(i + 1):
                entry = taped[i * d + j]
                for k in range(j, d):
                    entry += work[i * d + k] * a[j * d + k]
                ahead[i * d + j] = ahead[j * d + i] = entry
        variance = at(noise, row * stride)[0] + nugget
        s = gain(ahead, h, u, state) + variance
        precision, root, smallest = 1 / s, math.sqrt(s), smallest if s > smallest else s
        logs, product = with_factor(logs, product, s)
        for i in range(d):
            for j in range(d):
                taped[i * d + j] = ahead[i * d + j]
                p[i * d + j] = ahead[i * d + j] - u[i] * u[j] * precision
        if single and s < math.inf:  # the observed state's row need not cancel
            for i in range(d):
                p[i] = p[i * d] = ahead[i] * variance * precision
        for c in range(m):
            expected = 0.0
            for i in range(d):
                entry = 0.0
                for k in range(i, d):
                    entry += a[i * d + k] * mean[c * d + k]
                moved[i] = entry
                expected += h[i] * entry
            surprise = value[c] * root if colour else value[c] - expected
            out[c] = expected + surprise if colour else surprise / root
            for i in range(d):
                means[c * d + i], mean[c * d + i] = moved[i], moved[i] + u[i] * precision * surprise
        a, taped, means = at(a, d * d), at(taped, d * d), at(means, m * d)
        value, out = at(value, m), at(out, m)
    for k in range(d * d):
        current[k] = p[k]
    return logs + math.log(product), smallest


def kalman_filter(
    rates: Array, sds: Array, noise: Array, values: Array, times: Array, starts: Array,
    orders: Array, mode: int, stabilise: int, segment: int, state: State,
) -> tuple[Array, float, Array, float, Array, Array, Array]:  # fmt: skip
    """L⁻¹B, or LB for `COLOUR`, and log |S|, which is inf on failure.

    For `DEVIANCE`, the first is empty and its sum of squares is added to the second. Then come
    each group's nugget variance, the least share of the prior variance that an innovation kept,
    the states at the segments' starts, and the last segment's predicted covariances and means.
    A row with infinite noise is not observed.
    """
    d, (n, m) = len(state), values.shape
    span, kept, size = min(segment, n), 0 if mode == DEVIANCE else n, d * d + m * d
    out, nuggets = allocate(max(kept, span) * m), np.empty(len(starts) - 1)
    tape = allocate(span * d * d), allocate(span * d * d), allocate(span * m * d)
    saved, current, h = np.empty((n // segment + 1) * size), np.empty(size), np.empty(d)
    logdet, least = 0.0, 1.0
    for g in range(len(starts) - 1):
        rate, level, nuggets[g] = rates[g], FLOOR, 0.0
        readout(orders, sds[g], h)
        for t in range(len(orders)):
            level += sds[g, t] ** 2 * _unit_variance(orders[t], rate[t], times[starts[g + 1] - 1])
        for attempt in range(1 + stabilise):
            fill(current, 0.0)
            total, smallest, first = 0.0, math.inf, starts[g]
            while first < starts[g + 1]:
                slot = first % segment
                last, written = min(first - slot + segment, starts[g + 1]), first * m * (kept > 0)
                copy(current, saved[first // segment * size :], size if slot == 0 else 0)
                _steps(orders, rate, times, starts[g], first, last, tape, slot, state)
                logs, lowest = _advance(
                    h, len(orders) == 1, noise, nuggets[g], values, first, last, mode == COLOUR,
                    current, tape, slot, at(out, written), state,
                )  # fmt: skip
                for k in range(0 if kept else (last - first) * m):
                    logs += out[k] ** 2
                total, smallest, first = total + logs, min(smallest, lowest), last
            if attempt == stabilise or (smallest > NEEDS_NUGGET * level and math.isfinite(total)):
                logdet, least = logdet + total, min(least, smallest / level)
                break
            nuggets[g] = NUGGET * level
    logdet = logdet if math.isfinite(logdet) else math.inf
    return out[: kept * m].reshape(kept, m), logdet, nuggets, least, saved, tape[1], tape[2]


@inner
def _retreat(
    chain: Array, noise: Array, nugget: float, values: Array, times: Array,
    start: int, first: int, last: int, mode: int, tape: Tape, seed: Array, logdet_seed: float,
    carried: Array, d_noise: Array, d_values: Array, state: State,
) -> float:  # fmt: skip
    """Pull back through taped rows, and return the gradient by their nugget.

    `chain` is from `_describe`. `carried` holds the gradients by each state's readout and by its
    rate, and then the state's adjoint. A step's length acts on the predicted covariance through
    its Lyapunov equation, so the process noise need not be differentiated.
    """
    d, m, stride, d_nugget = len(state), values.shape[1], int(len(noise) > 1), 0.0
    h, rate, feed, intensity = at(chain, 0), at(chain, d), at(chain, 2 * d), at(chain, 3 * d)
    u, d_u, d_h, d_rate = local(state, 1), local(state, 1), local(state, 1), local(state, 1)
    d_x, d_p, d_mean = local(state, 1), local(state, 2), at(carried, 2 * d + d * d)
    for k in range(d * d):
        d_p[k] = carried[2 * d + k]
    for row in range(last - 1, first - 1, -1):
        p, means = at(tape[1], (row - first) * d * d), at(tape[2], (row - first) * m * d)
        value, given, d_value = at(values, row * m), at(seed, row * m), at(d_values, row * m)
        s = gain(p, h, u, state) + at(noise, row * stride)[0] + nugget
        precision, root = 1 / s, 1.0 if mode == DEVIANCE else math.sqrt(s)
        d_s = precision * (logdet_seed + precision * gain(d_p, u, d_u, state))
        for i in range(d):
            d_u[i], d_x[i] = -2 * precision * d_u[i], 0.0
        for c in range(m):
            mean, pull, surprise = at(means, c * d), 0.0, value[c]
            for i in range(d):
                pull += u[i] * d_mean[c * d + i] * precision
                surprise -= h[i] * mean[i]
            if mode == COLOUR:
                surprise, d_expected = root * value[c], given[c]
                d_value[c] = root * (d_expected + pull)
                d_s += 0.5 * (d_expected - pull) * surprise * precision
            else:
                direct = 2 * logdet_seed * surprise if mode == DEVIANCE else given[c] * root
                d_value[c] = direct * precision + pull
                d_expected = -direct * precision - pull
                d_s -= (0.5 * direct * precision + pull) * surprise * precision
            for i in range(d):
                d_u[i] += d_mean[c * d + i] * surprise * precision
                d_mean[c * d + i] += h[i] * d_expected
                d_h[i] += mean[i] * d_expected
                d_x[i] += d_mean[c * d + i] * (feed[i] * mean[min(i + 1, d - 1)] - mean[i])
        at(d_noise, row * stride)[0], d_nugget = d_s, d_nugget + d_s
        for i in range(d):
            d_u[i] += d_s * h[i]
        gap = at(times, row)[0] - at(times, row)[-1] if row > start else math.inf
        for i in range(d):
            d_h[i] += d_s * u[i]
            for j in range(d):
                d_h[i] += p[i * d + j] * d_u[j]
                d_p[i * d + j] += 0.5 * (d_u[i] * h[j] + h[i] * d_u[j])
                d_x[i] += (
                    2 * d_p[i * d + j] * (feed[i] * p[min(i + 1, d - 1) * d + j] - p[i * d + j])
                )
            if gap * rate[i] < FORGOTTEN:
                d_rate[i] += gap * (d_x[i] + intensity[i] * d_p[i * d + i])
        step_back(at(tape[0], (row - first) * d * d), d_p, d_mean, m, state)
    for i in range(d):
        carried[i] += d_h[i]
        carried[d + i] += d_rate[i]
    for k in range(d * d):
        carried[2 * d + k] = d_p[k]
    return d_nugget


@inner
def _describe(orders: Array, rates: Array, sds: Array, chain: Array) -> None:
    """Write each state's readout, its rate, whether the next feeds it, and its noise intensity."""
    d, i = len(chain) // 4, 0
    readout(orders, sds, chain)
    for t in range(len(orders)):
        for left in range(max(orders[t], 1), 0, -1):
            chain[d + i] = rates[t] if orders[t] else math.inf
            chain[2 * d + i], chain[3 * d + i] = (
                (1.0, 0.0) if left > 1 else (0.0, INTENSITY[orders[t]])
            )
            i += 1


def kalman_filter_gradient(
    rates: Array, sds: Array, noise: Array, values: Array, times: Array, starts: Array,
    orders: Array, mode: int, stabilise: int, segment: int,
    out: Array, logdet: float, nuggets: Array, least: float, saved: Array, covariances: Array,
    means: Array, seed: Array, logdet_seed: float, state: State,
) -> tuple[Array, Array, Array, Array]:  # fmt: skip
    """The pullback of `kalman_filter`."""
    d, (n, m) = len(state), values.shape
    span, size, d_all = min(segment, n), d * d + m * d, 0.0
    d_rates, d_sds = np.empty(rates.shape), np.empty(sds.shape)
    d_noise, d_values = allocate(len(noise)), allocate(n * m)
    tape = allocate(span * d * d), allocate(span * d * d), allocate(span * m * d)
    current, carried, chain = np.empty(size), np.empty(2 * d + size), np.empty(4 * d)
    unused = np.empty(span * m)
    for g in range(len(starts) - 1):
        rate, d_nugget, last = rates[g], 0.0, starts[g + 1]
        _describe(orders, rate, sds[g], chain)
        fill(carried, 0.0)
        while last > starts[g]:
            first = max((last - 1) // segment * segment, starts[g])
            fill(current, 0.0)
            copy(saved[first // segment * size :], current, size if first > starts[g] else 0)
            _steps(orders, rate, times, starts[g], first, last, tape, 0, state)
            _advance(
                chain, len(orders) == 1, noise, nuggets[g], values, first, last, mode == COLOUR,
                current, tape, 0, at(unused, 0), state,
            )  # fmt: skip
            d_nugget += _retreat(
                chain, noise, nuggets[g], values, times, starts[g], first, last, mode, tape,
                seed, logdet_seed, carried, d_noise, d_values, state,
            )  # fmt: skip
            last = first
        o, d_all = 0, d_all + d_nugget
        for t in range(len(orders)):
            unit = _unit_variance(orders[t], rate[t], times[starts[g + 1] - 1])
            d_sds[g, t], d_rates[g, t] = carried[o], 0.0
            d_sds[g, t] += 2 * NUGGET * d_nugget * sds[g, t] * unit if nuggets[g] else 0.0
            for i in range(o, o + orders[t]):
                d_rates[g, t] += carried[d + i]
            o += max(orders[t], 1)
    if len(noise) == 1:
        d_noise[0] = d_all
    return d_rates, d_sds, d_noise, d_values.reshape(n, m)


@cache
def filter_for(size: int) -> Primitive:
    """The filter for a state of this size."""
    inputs, outputs = "f2 f2 f1 f2 f1 i1 i1 i0 i0 i0", "f2 f0 f1 f0 f1 f1 f1"
    return Primitive(
        Routine(kalman_filter, inputs, outputs, size),
        Routine(kalman_filter_gradient, f"{inputs} {outputs} f2 f0", "f2 f2 f1 f2", size),
        twin="kalman_filter",
    )
