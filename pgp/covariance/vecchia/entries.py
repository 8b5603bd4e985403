"""The regressions under any kernel, from its values at the distinct pairs that the sets hold.

`index` has each set's packed triangle of positions in `entries`. Entry 0 is zero, for padding.
"""

import math
from typing import Any

from pgp.backend.lane_cholesky import packed
from pgp.backend.lanes import LANES, aligned
from pgp.backend.ops import Primitive
from pgp.backend.pointers import Pointer, at
from pgp.backend.routine import Routine, inner, require_shape
from pgp.backend.small import clear
from pgp.core.arrays import Array
from pgp.covariance.vecchia.cholesky import (
    is_padding,
    is_seeded,
    work_size,
    write_adjoint,
    write_regression,
)


def number_pairs(
    sets: Array, places: Array, variables: int,
    index: Array, left: Array, right: Array, count: Array, latest: Array,
) -> None:  # fmt: skip
    """List each pair once, in ascending order of `left`, which is never less than `right`.

    `places` are the flat positions in `sets`, sorted by their variable. The pair at position k of
    `left` and `right` is entry k + 1, and only the first `count` positions are written.
    """
    width = sets.shape[1]
    for variable in range(variables):
        latest[variable] = 0
    found = 0
    before = 0
    current = -1
    for position in places:
        row = position // width
        i = position % width
        if sets[row, i] != current:
            current = sets[row, i]
            before = found
        for j in range(width):
            other = sets[row, j]
            slot = packed(max(i, j)) + min(i, j)
            if is_padding(sets, row, i) or is_padding(sets, row, j):
                index[row, slot] = 0
            elif other <= current:
                if latest[other] <= before:
                    left[found] = current
                    right[found] = other
                    found += 1
                    latest[other] = found
                index[row, slot] = latest[other]
    count[0] = found


@inner
def _gather(
    entries: Array, noise: Array, index: Array, sets: Array, start: int, lower: Pointer
) -> None:
    for slot in range(index.shape[1]):
        for lane in range(LANES):
            lower[slot * LANES + lane] = entries[index[min(start + lane, len(sets) - 1), slot]]
    for lane in range(LANES):
        row = min(start + lane, len(sets) - 1)
        for place in range(sets.shape[1]):
            if not is_padding(sets, row, place):
                lower[(packed(place) + place) * LANES + lane] += noise[sets[row, place]]


def regress_entries(
    entries: Array, noise: Array, index: Array, sets: Array, sizes: Array,
    weights: Array, conditional: Array, work: Array,
) -> None:  # fmt: skip
    """The weights of each set's neighbours, and the variance that they leave."""
    lower = aligned(at(work, 0))
    for start in range(0, len(sets), LANES):
        _gather(entries, noise, index, sets, start, lower)
        write_regression(lower, start, weights, conditional)


def regress_entries_gradient(
    entries: Array, noise: Array, index: Array, sets: Array, sizes: Array,
    weights: Array, conditional: Array, unused: Array, weight_seeds: Array, variance_seeds: Array,
    d_entries: Array, d_noise: Array, work: Array,
) -> None:  # fmt: skip
    """The pullback of `regress_entries`."""
    lower = aligned(at(work, 0))
    clear(at(d_entries, 0), len(d_entries))
    clear(at(d_noise, 0), len(d_noise))
    for start in range(0, len(sets), LANES):
        if not is_seeded(start, weight_seeds, variance_seeds):
            continue
        _gather(entries, noise, index, sets, start, lower)
        write_adjoint(lower, start, sets, weights, weight_seeds, variance_seeds, d_noise)
        for slot in range(index.shape[1]):
            for lane in range(min(LANES, len(sets) - start)):
                d_entries[index[start + lane, slot]] += lower[slot * LANES + lane]


def _pair_shapes(sets: Array, places: Array, variables: int) -> list[Any]:
    triangle = math.comb(sets.shape[1] + 1, 2)
    most = min(len(sets) * triangle, math.comb(variables + 1, 2))
    return [(len(sets), triangle), (most,), (most,), (), (variables,)]


def _shapes(entries: Array, noise: Array, index: Array, sets: Array, sizes: Array) -> list[Any]:
    """`sizes` are the lengths that `index` and `sets` expect of `entries` and `noise`."""
    require_shape(entries, (sizes[0],))
    require_shape(noise, (sizes[1],))
    length, width = sets.shape
    return [(length, width - 1), (length,), work_size(width)]


def _gradient_shapes(entries: Array, noise: Array, index: Array, sets: Array, *_: Any) -> list[Any]:
    return [entries.shape, noise.shape, work_size(sets.shape[1])]


NUMBER_PAIRS = Routine(number_pairs, "i2 i1 i0", "i2 i1 i1 i0 i1", _pair_shapes)
FORWARD = Routine(regress_entries, "f1 f1 i2 i2 i1", "f2 f1 f1", _shapes)
BACKWARD = Routine(
    regress_entries_gradient, "f1 f1 i2 i2 i1 f2 f1 f1 f2 f1", "f1 f1 f1", _gradient_shapes
)
REGRESS_ENTRIES = Primitive(
    FORWARD,
    BACKWARD,
    results=2,
    gradients=2,
    twin="pgp.covariance.vecchia.jax_twins:regress_entries",
)
