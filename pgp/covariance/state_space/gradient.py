"""The pullback of the Kalman filter, which runs back along its tape.

A step's length acts on the predicted state through its differential equation, so the gradient by
a rate needs no derivative of the transition or of the process noise.
"""

import math
from typing import Any

from pgp.backend.pointers import Pointer, at, local
from pgp.backend.routine import inlined, inner, require_shape
from pgp.core.arrays import Array
from pgp.covariance.state_space.dynamics import (
    ABOVE,
    BELOW,
    DAMPING,
    DIAGONAL,
    HORIZON,
    INTENSITY,
    OSCILLATOR,
    RATE,
    SD,
    SLOPE,
    UNIT,
    VALUE,
    WIDTHS,
    describe,
    description_size,
    readout_of,
    transition_by_damping,
)
from pgp.covariance.state_space.kalman import (
    NUGGET,
    filter_chain,
    filter_shapes,
    parameters_of,
    restore,
    segment_for,
    state_size,
)
from pgp.covariance.state_space.recursions import (
    COLOUR,
    DEVIANCE,
    SOLVE,
    WHITEN,
    State,
    Sweep,
    advance,
    columns_back,
    fields,
    multiply,
    record_size,
    square_back,
    tape_steps,
)


@inlined
def _adjoints(carried: Pointer, m: int, d: int) -> tuple[Pointer, Pointer, Pointer, Pointer]:
    """Where the gradients are summed: by P, by each state's rate, by the means, by the readouts.

    Each readout's is followed by the gradient by its rows' noise.
    """
    return carried, at(carried, d * d), at(carried, d * d + d), at(carried, d * d + d + m * d)


@inlined
def _drift(chain: Pointer, v: Pointer, stride: int, i: int, d: int) -> float:
    """Entry i of Dv."""
    entry = chain[DIAGONAL * d + i] * v[i * stride]
    if i > 0:
        entry += chain[BELOW * d + i] * v[(i - 1) * stride]
    if i < d - 1:
        entry += chain[ABOVE * d + i] * v[(i + 1) * stride]
    return entry


@inner
def _through_dampings(
    sweep: Sweep, parameters: Pointer, gap: float, before: Pointer, a: Pointer,
    carried: Pointer, d_parameters: Pointer, d: int,
) -> None:  # fmt: skip
    """Add one step's gradient by the dampings, from the record `before` it.

    An oscillator's stationary covariance is I, so the prediction is A (P − I) Aᵀ + I.
    """
    p, u, means = fields(before, d)
    d_p, _, d_means, _ = _adjoints(carried, sweep.columns, d)
    precision = 1 / u[d]
    first = 0
    for t in range(len(sweep.models)):
        if sweep.models[t] == OSCILLATOR:
            x = gap * parameters[3 * t + RATE]
            changes = transition_by_damping(x, parameters[3 * t + DAMPING])
            total = 0.0
            for column in range(2):
                j = first + column
                upper = changes[column]
                lower = changes[2 + column]
                for k in range(d):
                    moved = 0.0
                    for i in range(max(k - 1, 0), d):
                        moved += a[k * d + i] * (p[i * d + j] - (i == j) - u[i] * u[j] * precision)
                    d_row = at(d_p, k * d + first)
                    total += 2 * moved * (upper * d_row[0] + lower * d_row[1])
                for c in range(sweep.columns):
                    mean = means[c * (d + 1) + j] + u[j] * precision * means[c * (d + 1) + d]
                    d_mean = at(d_means, c * d + first)
                    total += mean * (upper * d_mean[0] + lower * d_mean[1])
            d_parameters[3 * t + DAMPING] += total
        first += WIDTHS[sweep.models[t]]


@inner
def _retreat(
    sweep: Sweep, parameters: Pointer, damped: bool, start: int, first: int, last: int,
    before: Pointer, tape: Pointer, seed: Pointer, logdet_seed: float,
    carried: Pointer, d_parameters: Pointer, d_noise: Pointer, d_values: Pointer, state: State,
) -> None:  # fmt: skip
    """Pull back through the taped rows of a segment, which began from the state `before`."""
    d = len(state)
    m = sweep.columns
    chain = sweep.chain
    times = at(sweep.times, 0)
    noise_stride = int(len(sweep.noise) > 1)
    kind_stride = int(len(sweep.kinds) > 1)
    carried_p, d_rate, d_means, d_readouts = _adjoints(carried, m, d)
    d_p = local(state, 2)
    d_u = local(state, 1)
    d_h = local(state, 1)
    d_step = local(state, 1)
    for k in range(d * d):
        d_p[k] = carried_p[k]
    for row in range(last - 1, first - 1, -1):
        a = at(tape, (row - first) * sweep.record)
        p, u, means = fields(a, d)
        kind = sweep.kinds[row * kind_stride]
        h = readout_of(chain, kind, d)
        precision = 1 / u[d]
        root = 1.0 if sweep.mode == DEVIANCE else math.sqrt(u[d])
        d_s = precision * (logdet_seed + precision * multiply(d_p, u, d_u, state))
        for i in range(d):
            d_u[i] *= -2 * precision
            d_h[i] = d_step[i] = 0.0
        for c in range(m):
            mean = at(means, c * (d + 1))
            d_mean = at(d_means, c * d)
            weighted = mean[d] * precision
            given = 2 * logdet_seed * mean[d] if sweep.mode == DEVIANCE else seed[row * m + c]
            later = 0.0
            for i in range(d):
                later += u[i] * precision * d_mean[i]
            if sweep.mode == COLOUR:
                d_expected = given
                d_values[row * m + c] = root * (given + later)
                d_s += 0.5 * (given - later) * weighted
            else:
                direct = given * root * precision
                d_expected = -direct - later
                d_values[row * m + c] = direct + later
                d_s -= (0.5 * direct + later) * weighted
            for i in range(d):
                d_u[i] += d_mean[i] * weighted
                d_mean[i] += h[i] * d_expected
                d_h[i] += mean[i] * d_expected
                d_step[i] += d_mean[i] * _drift(chain, mean, 1, i, d)
        d_noise[row * noise_stride] = d_s
        d_readout = at(d_readouts, kind * (d + 1))
        d_readout[d] += d_s
        for i in range(d):
            d_u[i] += d_s * h[i]
        gap = times[row] - times[row - 1] if row > start else math.inf
        for i in range(d):
            for j in range(d):
                d_h[i] += p[i * d + j] * d_u[j]
                d_p[i * d + j] += 0.5 * (d_u[i] * h[j] + h[i] * d_u[j])
                d_step[i] += 2 * d_p[i * d + j] * _drift(chain, at(p, j), d, i, d)
            d_readout[i] += d_h[i] + d_s * u[i]
            if gap < chain[HORIZON * d + i]:
                d_rate[i] += gap * (d_step[i] + chain[INTENSITY * d + i] * d_p[i * d + i])
        if damped and row > start:
            for k in range(d * d):
                carried_p[k] = d_p[k]
            previous = at(a, -sweep.record) if row > first else before
            _through_dampings(sweep, parameters, gap, previous, a, carried, d_parameters, d)
        square_back(a, d_p, state)
        columns_back(a, d_means, m, state)
    for k in range(d * d):
        carried_p[k] = d_p[k]


@inner
def _collect(
    sweep: Sweep, parameters: Pointer, reads: Array, share: float, nugget_seeds: Pointer,
    carried: Pointer, d_parameters: Pointer, d: int,
) -> float:  # fmt: skip
    """Add a chain's gradient by the rates and sds, and return that by a noise in all its rows."""
    _, d_rate, _, d_readouts = _adjoints(carried, sweep.columns, d)
    d_noise = 0.0
    for kind in range(len(reads)):
        h = readout_of(sweep.chain, kind, d)
        d_h = at(d_readouts, kind * (d + 1))
        d_noise += d_h[d]
        for i in range(d if share else 0):
            d_h[i] += 2 * share * (d_h[d] + nugget_seeds[kind]) * h[i] * sweep.chain[UNIT * d + i]
    i = 0
    for t in range(len(sweep.models)):
        for kind in range(len(reads)):
            d_h = at(d_readouts, kind * (d + 1) + i)
            if reads[kind, t] == VALUE:
                d_parameters[3 * t + SD] += d_h[0]
            elif reads[kind, t] == SLOPE:
                d_scale = d_h[0] * sweep.chain[DIAGONAL * d + i] + d_h[1]
                d_parameters[3 * t + SD] += d_scale * parameters[3 * t + RATE]
                d_parameters[3 * t + RATE] += d_scale * parameters[3 * t + SD]
        for _ in range(WIDTHS[sweep.models[t]]):
            d_parameters[3 * t + RATE] += d_rate[i]
            i += 1
    return d_noise


def kalman_gradient(
    parameters: Array, noise: Array, values: Array, times: Array, starts: Array, models: Array,
    kinds: Array, reads: Array, mode: int, with_variances: int,
    out: Array, logdet: float, nuggets: Array, least: float, variances: Array,
    saved: Array, tape: Array, used: Array, seed: Array, logdet_seed: float, nugget_seeds: Array,
    d_parameters: Array, d_noise: Array, d_values: Array,
    paired: Array, own_saved: Array, own_tape: Array, work: Array, state: State,
) -> None:  # fmt: skip
    """The pullback of `kalman_filter`.

    That of `SOLVE` for a cotangent G is the gradient of ⟨L⁻¹G, L⁻¹B⟩. So B and G are whitened side
    by side in `paired`, and each result is the other's cotangent.
    """
    d = len(state)
    n, m = values.shape
    solves = mode == SOLVE
    columns = 2 * m if solves else m
    size = own_saved.shape[1]
    source = at(paired, 0) if solves else at(values, 0)
    white = at(paired, n * columns)
    seeds = white if solves else at(seed, 0)
    d_source = at(white, n * columns) if solves else at(d_values, 0)
    checkpoints = at(own_saved, 0) if solves else at(saved, 0)
    scratch = at(own_tape, 0)
    segment = len(own_tape)
    current = at(work, 0)
    carried = at(current, size)
    carried_size = d * d + d + columns * d + len(reads) * (d + 1)
    chain = at(carried, carried_size)
    mode = WHITEN if solves else mode
    sweep = Sweep(noise, times, models, kinds, source, columns, mode, chain, size)
    quickest = COLOUR if mode == COLOUR else DEVIANCE  # which leaves the same tape
    again = Sweep(noise, times, models, kinds, source, columns, quickest, chain, size)
    damped = False
    for t in range(len(models)):
        damped |= models[t] == OSCILLATOR
    for k in range(d_parameters.size):
        at(d_parameters, 0)[k] = 0.0
    for row in range(n if solves else 0):
        for c in range(m):
            source[row * columns + c] = values[row, c]
            source[row * columns + m + c] = seed[row, c]
    d_all = 0.0
    for g in range(len(starts) - 1):
        start = starts[g]
        last = starts[g + 1]
        own = parameters_of(parameters, g)
        d_own = parameters_of(d_parameters, g)
        share = NUGGET if mode == COLOUR and nuggets[g, 0] else 0.0
        describe(models, own, reads, times[last - 1], chain, d)
        for k in range(carried_size):
            carried[k] = 0.0
        if solves:
            filter_chain(
                sweep, own, share, start, last, segment,
                checkpoints, current, scratch, white, white, False, state,
            )  # fmt: skip
            for row in range(start, last):
                for k in range(row * columns, row * columns + m):
                    white[k], white[k + m] = white[k + m], white[k]
        if not m and not logdet_seed:  # only the nuggets were used
            for row in range(start, min(last, len(noise))):
                d_noise[row] = 0.0
            last = start
        while last > start:
            first = max((last - 1) // segment * segment, start)
            before = at(checkpoints, first // segment * size)
            records = at(scratch if solves else at(tape, 0), first % segment * size)
            # The tape still holds the segment that was filtered last.
            if first < (starts[g + 1] - 1 if solves else n - 1) // segment * segment:
                records = scratch
                restore(before, first == start, current, size, d)
                tape_steps(again, own, start, first, last, records, state)
                advance(again, share, first, last, current, records, d_source, state)
            _retreat(
                sweep, own, damped, start, first, last, before, records, seeds, logdet_seed,
                carried, d_own, at(d_noise, 0), d_source, state,
            )  # fmt: skip
            last = first
        own_seeds = at(nugget_seeds, g * len(reads))
        d_all += _collect(sweep, own, reads, share, own_seeds, carried, d_own, d)
    if len(noise) == 1:
        d_noise[0] = d_all
    for row in range(n if solves else 0):
        for c in range(m):
            d_values[row, c] = d_source[row * columns + c]


def gradient_shapes(*arguments: Any) -> list[tuple[int, ...]]:
    """The shapes of `kalman_gradient`'s outputs."""
    parameters, noise, values, _, _, models, _, reads, mode, _, *taken = arguments
    shapes = filter_shapes(*arguments[:10])
    for value, shape in zip(taken, shapes + shapes[:3], strict=True):
        require_shape(value, shape)
    n, m = values.shape
    d = state_size(models)
    solves = mode == SOLVE
    columns = 2 * m if solves else m
    size = record_size(d, columns)
    segment = segment_for(n, size)
    carried = d * d + d + columns * d + len(reads) * (d + 1)
    return [
        parameters.shape,
        noise.shape,
        values.shape,
        (3 if solves else 0, n, columns),
        (n // segment + 1 if solves else 0, size),
        (segment, size),
        (size + carried + description_size(d, len(reads)),),
    ]
