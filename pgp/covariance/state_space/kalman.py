"""The Kalman filter over chains of rows.

Rows are sorted by group and time, and chain g owns the rows from `starts[g]` to `starts[g + 1]`.
`parameters` is (chains, terms, 3), or has one set for all chains. A row of kind k reads
`reads[k, t]` of term t. A long tape would leave the cache, so it holds only a segment of the rows;
the state is saved at the start of each, and the pullback filters each segment again from there.
"""

import math

from pgp.backend.pointers import Pointer, at
from pgp.backend.routine import inlined, inner, require_shape
from pgp.core.arrays import Array
from pgp.covariance.state_space.dynamics import WIDTHS, describe, description_size, readout_of
from pgp.covariance.state_space.recursions import (
    COLOUR,
    DEVIANCE,
    SOLVE,
    State,
    Sweep,
    advance,
    fields,
    record_size,
    smooth,
    tape_steps,
)

NUGGET = 1e-13
"""The share of its variance that each value gains in the root of a nearly singular chain."""
NEEDS_NUGGET = 1e-10
"""Nearly singular: an innovation has less than this share of the variance."""
SEGMENT = 2048
"""The most rows that are taped at once."""
_CACHED = 2**17  # a tape with this many entries stays in the cache

INPUTS = "f3 f1 f2 f1 i1 i1 i1 i2 i0 i0"
OUTPUTS = "f2 f0 f2 f0 f1 f2 f2 f1"


@inlined
def parameters_of(parameters: Array, g: int) -> Pointer:
    """Chain g's part of the parameters, or of their gradient."""
    return at(parameters, g * (len(parameters) > 1) * parameters.shape[1] * 3)


@inner
def restore(saved: Pointer, is_start: bool, current: Pointer, size: int, d: int) -> None:
    """Set the filter's state to a saved one, or to that before a chain's first row."""
    for k in range(size):
        current[k] = 0.0 if is_start else saved[k]
    fields(current, d)[1][d] = 1.0


@inner
def filter_chain(
    sweep: Sweep, parameters: Pointer, share: float, start: int, stop: int, segment: int,
    saved: Pointer, current: Pointer, tape: Pointer, out: Pointer, variances: Pointer,
    keeps_variances: bool, state: State,
) -> tuple[float, float]:  # fmt: skip
    """`advance` along one chain, a segment at a time."""
    d = len(state)
    size = 2 * d * d + (d + 1) * (sweep.columns + 1)
    total = 0.0
    least = 1.0
    first = start
    restore(current, True, current, size, d)
    while first < stop:
        slot = first % segment
        last = min(first - slot + segment, stop)
        if first > start:
            restore(current, False, at(saved, first // segment * size), size, d)
        records = at(tape, slot * sweep.record)
        tape_steps(sweep, parameters, start, first, last, records, state)
        logs, lowest = advance(sweep, share, first, last, current, records, out, state)
        for row in range(first, last if keeps_variances else first):
            variances[row] = fields(at(records, (row - first) * sweep.record), d)[1][d]
        total += logs
        least = min(least, lowest)
        first = last
    return total, least


def kalman_filter(
    parameters: Array, noise: Array, values: Array, times: Array, starts: Array, models: Array,
    kinds: Array, reads: Array, mode: int, with_variances: int,
    out: Array, logdet: Array, nuggets: Array, least: Array, variances: Array,
    saved: Array, tape: Array, work: Array, state: State,
) -> None:  # fmt: skip
    """For S = LLᵀ, write L⁻¹B, LB or S⁻¹B as `mode` says, and log |S|, which is inf on failure.

    For `DEVIANCE`, the squares of L⁻¹B are added to log |S| instead. Only `COLOUR` adds nuggets,
    one for each chain and kind of row. `least` is the least share of its prior variance that an
    innovation kept. `variances` are the innovations', or for `SOLVE` those of `smooth`.
    """
    d = len(state)
    m = values.shape[1]
    current = at(work, 0)
    scores = at(current, saved.shape[1])
    chain = at(scores, m * d)
    sweep = Sweep(noise, times, models, kinds, at(values, 0), m, mode, chain, tape.shape[1])
    logdet[0] = 0.0
    least[0] = 1.0
    for g in range(len(starts) - 1):
        own = parameters_of(parameters, g)
        describe(models, own, reads, times[starts[g + 1] - 1], chain, d)
        share = 0.0
        while True:
            total, lowest = filter_chain(
                sweep, own, share, starts[g], starts[g + 1], len(tape), at(saved, 0), current,
                at(tape, 0), at(out, 0), at(variances, 0), len(variances) > 0, state,
            )  # fmt: skip
            if mode != COLOUR or share or (lowest > NEEDS_NUGGET and math.isfinite(total)):
                break
            share = NUGGET
        logdet[0] += total
        least[0] = min(least[0], lowest)
        for kind in range(nuggets.shape[1]):
            level = readout_of(chain, kind, d)[d]
            nuggets[g, kind] = share * level if math.isfinite(total) else math.nan
        if mode == SOLVE:
            smooth(
                sweep, starts[g], starts[g + 1], at(tape, 0), at(out, 0), variances, scores, state
            )
    if not math.isfinite(logdet[0]):
        logdet[0] = math.inf


def state_size(models: Array) -> int:
    """The length of the state of a sum of terms."""
    return sum(WIDTHS[model] for model in models.tolist())


def segment_for(rows: int, record: int) -> int:
    """How many rows to tape at once. Each segment saves a state, so it may not be too short."""
    return min(rows, SEGMENT, max(_CACHED // record, 64))


def check_layout(
    parameters: Array, times: Array, starts: Array, models: Array, kinds: Array, reads: Array
) -> int:
    """The number of rows, once the arguments that describe the chains are seen to agree."""
    n = int(starts[-1])
    require_shape(parameters, (1 if len(parameters) == 1 else len(starts) - 1, len(models), 3))
    require_shape(times, (n,))
    require_shape(kinds, (1 if len(kinds) == 1 else n,))
    require_shape(reads, (None, len(models)))
    return n


def filter_shapes(
    parameters: Array, noise: Array, values: Array, times: Array, starts: Array, models: Array,
    kinds: Array, reads: Array, mode: int, with_variances: int,
) -> list[tuple[int, ...]]:  # fmt: skip
    """The shapes of `kalman_filter`'s outputs."""
    n = check_layout(parameters, times, starts, models, kinds, reads)
    require_shape(noise, (1 if len(noise) == 1 else n,))
    require_shape(values, (n, None))
    d = state_size(models)
    m = values.shape[1]
    size = record_size(d, m)
    segment = n if mode == SOLVE else segment_for(n, size)
    return [
        (0 if mode == DEVIANCE else n, m),
        (),
        (len(starts) - 1, len(reads) if mode == COLOUR else 0),
        (),
        (n if with_variances else 0,),
        (n // segment + 1, size),
        (segment, record_size(d, 0) if mode == SOLVE else size),
        (size + m * d + description_size(d, len(reads)),),
    ]
