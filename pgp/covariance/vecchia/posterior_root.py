"""A sparse root that comes close to that of F given pseudo-observations.

The posterior's precision is the prior's plus a diagonal. Eliminating the variables from last to
first, and dropping what falls outside the prior's pattern, gives its incomplete Cholesky factor.
Only the excess E over the prior's precision is accumulated, since the prior's own entries can be
so large that they would swamp it.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from pgp.backend.ops import Primitive
from pgp.backend.pointers import at
from pgp.backend.routine import Routine, inner, require_shape
from pgp.backend.small import clear
from pgp.core.arrays import Array, Value
from pgp.covariance.vecchia.triangle import Triangle


@inner
def _mark(sets: Array, i: int, places: Array) -> None:
    """Note the place of each neighbour of i. Other variables keep a place past the last."""
    for place in range(sets.shape[1]):
        places[sets[i, place]] = place


@inner
def _unmark(sets: Array, i: int, places: Array) -> None:
    for place in range(sets.shape[1]):
        places[sets[i, place]] = sets.shape[1] - 1


def absorb_precisions(
    weights: Array, variances: Array, precisions: Array, sets: Array, order: Array,
    excess: Array, diagonal: Array, places: Array, work: Array,
) -> None:  # fmt: skip
    """Each variable's row of E as it is eliminated: on its neighbours, and on the diagonal.

    Take a variable with weights b and variance d, whose row of E is g with e on the diagonal. With
    s = 1 / (1 + e d), its new variance is s d and its new weights are c = s (b − d g). It adds
    b hᵀ + g cᵀ to its neighbours' E, where h = s (e b + g).
    """
    length, count = weights.shape
    h = at(work, 0)
    c = at(work, count + 1)
    clear(h, len(work))
    clear(at(excess, 0), excess.size)
    for i in range(length):
        diagonal[i] = precisions[i]
        places[i] = count
    for step in range(length):
        i = order[length - 1 - step]
        e = max(diagonal[i], precisions[i])  # as it would be with nothing dropped
        s = 1 / (1 + e * variances[i])
        diagonal[i] = e
        for a in range(count):
            h[a] = s * (e * weights[i, a] + excess[i, a])
            c[a] = s * (weights[i, a] - variances[i] * excess[i, a])
        _mark(sets, i, places)
        for a in range(count):
            p = sets[i, a]
            if p == i:
                continue
            b = weights[i, a]
            g = excess[i, a]
            diagonal[p] += b * h[a] + g * c[a]
            places[p] = count  # its own padding takes nothing
            row = at(excess, p * count)
            for t in range(count):
                place = places[np.uint64(sets[p, t])]
                row[t] += b * h[place] + g * c[place]
            places[p] = a
        _unmark(sets, i, places)


def absorb_precisions_gradient(
    weights: Array, variances: Array, precisions: Array, sets: Array, order: Array,
    excess: Array, diagonal: Array, unused_places: Array, unused_work: Array,
    excess_seeds: Array, diagonal_seeds: Array,
    d_weights: Array, d_variances: Array, d_precisions: Array, d_excess: Array,
    places: Array, work: Array,
) -> None:  # fmt: skip
    """The pullback of `absorb_precisions`."""
    length, count = weights.shape
    h = at(work, 0)
    c = at(h, count + 1)
    d_h = at(c, count + 1)
    d_c = at(d_h, count + 1)
    clear(h, len(work))
    for i in range(length):
        places[i] = count
    for i in order:
        e = diagonal[i]
        d = variances[i]
        s = 1 / (1 + e * d)
        for a in range(count):
            h[a] = s * (e * weights[i, a] + excess[i, a])
            c[a] = s * (weights[i, a] - d * excess[i, a])
            d_h[a] = 0.0
            d_c[a] = 0.0
        _mark(sets, i, places)
        for a in range(count):
            p = sets[i, a]
            d_b = 0.0
            d_g = 0.0
            if p != i:
                b = weights[i, a]
                g = excess[i, a]
                seed = d_precisions[p] if diagonal[p] > precisions[p] else 0.0
                d_b = seed * h[a]
                d_g = seed * c[a]
                d_h[a] += seed * b
                d_c[a] += seed * g
                places[p] = count
                for t in range(count):
                    place = places[np.uint64(sets[p, t])]
                    seed = d_excess[p, t]
                    d_b += seed * h[place]
                    d_g += seed * c[place]
                    d_h[place] += seed * b
                    d_c[place] += seed * g
                places[p] = a
            d_weights[i, a] = d_b
            d_excess[i, a] = d_g + excess_seeds[i, a]
        _unmark(sets, i, places)
        d_log_s = 0.0
        d_e = 0.0
        d_d = 0.0
        for a in range(count):
            d_log_s += d_h[a] * h[a] + d_c[a] * c[a]
            d_e += d_h[a] * weights[i, a]
            d_d -= d_c[a] * excess[i, a]
            d_weights[i, a] += s * (e * d_h[a] + d_c[a])
            d_excess[i, a] += s * (d_h[a] - d * d_c[a])
        d_precisions[i] = diagonal_seeds[i] + s * (d_e - d_log_s * d)
        d_variances[i] = s * (d_d - d_log_s * e)


def _shapes(weights: Array, variances: Array, precisions: Array, sets: Array, _: Any) -> list[Any]:
    length, width = sets.shape
    require_shape(weights, (length, width - 1))
    require_shape(variances, (length,))
    require_shape(precisions, (length,))
    return [weights.shape, (length,), (length,), (2 * width,)]


def _gradient_shapes(weights: Array, *_: Any) -> list[Any]:
    length, count = weights.shape
    return [weights.shape, (length,), (length,), weights.shape, (length,), (4 * (count + 1),)]


FORWARD = Routine(absorb_precisions, "f2 f1 f1 i2 i1", "f2 f1 i1 f1", _shapes)
BACKWARD = Routine(
    absorb_precisions_gradient,
    "f2 f1 f1 i2 i1 f2 f1 i1 f1 f2 f1",
    "f2 f1 f1 f2 i1 f1",
    _gradient_shapes,
)
ABSORB = Primitive(
    FORWARD,
    BACKWARD,
    results=2,
    gradients=3,
    twin="pgp.covariance.vecchia.jax_twins:absorb_precisions",
)


def roughening(variances: Value, precisions: Value) -> Value:
    """A noise that is small beside both the prior's variances and the pseudo-observations'."""
    return 0.01 * variances / (10 + variances * precisions.mean())


def posterior_root(prior: Triangle, rough: Triangle, precisions: Value) -> Triangle:
    """The Gaussian on the prior's pattern whose precision is close to the posterior's.

    E comes from `rough`, the prior with its `roughening`. A smooth kernel's own weights are large
    and of both signs, and would amplify what is dropped until the elimination overflows.
    """
    excess, diagonal, *_ = ABSORB(
        rough.weights, rough.variances, precisions, rough.sets, rough.order
    )
    shrinkage = 1 / (1 + diagonal * prior.variances)
    variances = shrinkage * prior.variances
    weights = shrinkage[:, None] * prior.weights - variances[:, None] * excess
    return replace(prior, weights=weights, variances=variances)
