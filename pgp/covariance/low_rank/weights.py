"""The K × K algebra that integrates out weights w ~ N(0, C).

The data enter through G = BᵀS⁻¹B and u = BᵀS⁻¹r, where the design is D = BE. Independent weights
are solved through their own precision. Correlated ones, and any for which that would cost digits,
go through T = LᵀE with G = LLᵀ, whose rows are the data compressed: they have covariance I + TCTᵀ.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from pgp.backend import small
from pgp.backend.ops import Primitive
from pgp.backend.pointers import Pointer, at
from pgp.backend.routine import Routine, inner, inner_sum, require_shape
from pgp.core.arrays import EPSILON, Array, Value, is_tensor, shape_of

_LEAST_PIVOT = 1e-7  # below this share of the diagonal, forming the precision has cost many digits
WIDE = 1e7  # the prior variance, in units of the noise, beyond which rows are rotated first
_NONE = np.zeros((0, 0))


class WeightPosterior(NamedTuple):
    """Only `logdet` carries a gradient."""

    logdet: Value
    """log |I + DᵀS⁻¹D C|."""
    mean: Value
    dual: Value
    """C⁻¹ times the mean."""
    covariance: Value
    """That of Ew, if it was asked for."""


def integrate_weights(
    gram: Value, prior: Value, projection: Value, expansion: Array | None, covariance: bool
) -> WeightPosterior:
    """The posterior for a prior that is C, or a vector of scales."""
    independent = prior.ndim == 1
    fixed = _NONE
    if independent and expansion is not None and not is_tensor(gram):
        fixed = expansion.T @ gram @ expansion
    expansion = np.zeros((0, shape_of(prior)[0])) if expansion is None else expansion
    flags = int(independent), int(covariance)
    prior = prior[None] if independent else prior
    return WeightPosterior(*_INTEGRATE(gram, prior, projection, expansion, fixed, *flags)[:4])


@inner
def _transpose(source: Pointer, target: Array, n: int, m: int) -> None:
    for i in range(n):
        for j in range(m):
            target[j * n + i] = source[i * m + j]


@inner
def _square(values: Array, out: Array, n: int, m: int) -> None:
    """Write all of BᵀB, for an n × m matrix B."""
    small.gram(values, out, n, m)
    for i in range(m):
        for j in range(i):
            out[j * m + i] = out[i * m + j]


@inner
def _apply_transposed(matrix: Pointer, vector: Pointer, out: Array, n: int, m: int) -> None:
    for j in range(m):
        out[j] = 0.0
    for i in range(n):
        row = at(matrix, i * m)
        for j in range(m):
            out[j] += row[j] * vector[i]


@inner
def _through_precision(
    scale: Pointer, projection: Array, expansion: Array, fixed: Array, wants_covariance: int,
    mean: Array, dual: Array, slope: Pointer, work: Array,
) -> float:  # fmt: skip
    """Returns the log determinant, or NaN if too few digits are left."""
    r = len(projection)
    k = len(mean)
    gram = work[0]
    covariance = work[1]
    system = work[2]
    inverse = work[3]
    expanded = work[4]
    flipped = work[5]
    small.copy(at(fixed, 0) if len(fixed) else at(gram, 0), system, k * k if len(fixed) else r * r)
    small.copy(at(projection, 0), dual, min(r, k))
    if len(expansion):
        _apply_transposed(at(expansion, 0), at(projection, 0), dual, r, k)
    if len(expansion) and (wants_covariance or not len(fixed)):
        small.copy(at(expansion, 0), expanded, r * k)
        _transpose(at(expansion, 0), flipped, r, k)
        small.multiply(flipped, gram, inverse, k, r, r)
        small.multiply(inverse, expanded, system, k, r, k)
    for i in range(k):
        row = at(system, i * k)
        for j in range(i + 1):
            row[j] *= scale[i] * scale[j]
        row[i] += 1.0
        mean[i] = row[i]
        dual[i] *= scale[i]
    accurate = small.cholesky(system, k)
    for i in range(k):
        accurate = accurate and system[i * k + i] ** 2 > _LEAST_PIVOT * mean[i]
    if not accurate:
        return math.nan
    small.solve_vector(system, dual, k, 0)
    small.solve_vector(system, dual, k, 1)
    small.invert_factor(system, k, inverse)
    for i in range(k):
        slope[i] = 1.0
        row = at(inverse, i * k)
        for j in range(i + 1):
            slope[j] -= row[j] ** 2
            row[j] *= scale[j]
    for i in range(k):
        mean[i] = dual[i] * scale[i]
        dual[i] = dual[i] / scale[i] if scale[i] else 0.0
        slope[i] = 2 * slope[i] / scale[i] if scale[i] else 0.0
    if wants_covariance and len(expansion):
        small.multiply(inverse, flipped, expanded, k, k, r)
    if wants_covariance:
        _square(expanded if len(expansion) else inverse, covariance, k, r)
    return small.log_determinant(system, k)


@inner
def _reflect(matrix: Array, mirror: Array, top: int, n: int, m: int, work: Array) -> None:
    """Apply I − vvᵀ to the rows from `top` on."""
    _apply_transposed(at(matrix, top * m), at(mirror, top), work, n - top, m)
    for i in range(top, n):
        row = at(matrix, i * m)
        for j in range(m):
            row[j] -= mirror[i] * work[j]


@inner
def _rotate(rows: Array, others: Array, prior: Array, r: int, k: int, work: Array) -> None:
    """Confine the weights with wide priors to the first rows, where they cannot swamp the rest."""
    mirror = work[r + k :]
    for top in range(r):
        small.fill(work[:k], 0.0)
        for i in range(top, r):
            for j in range(k):
                work[j] += rows[i * k + j] ** 2
        widest = 0
        for j in range(k):
            if work[j] * abs(prior[j * k + j]) > work[widest] * abs(prior[widest * k + widest]):
                widest = j
        if not work[widest] * abs(prior[widest * k + widest]) > 1:
            return
        length = math.copysign(math.sqrt(work[widest]), rows[top * k + widest])
        unit = 1 / math.sqrt(length * (length + rows[top * k + widest]))
        for i in range(top, r):
            mirror[i] = (rows[i * k + widest] + length * (i == top)) * unit
        _reflect(rows, mirror, top, r, k, work)
        _reflect(others, mirror, top, r, r, work)
        for i in range(top + 1, r):
            rows[i * k + widest] = 0.0


@inner
def _factor_gram(gram: Array, factor: Array, r: int) -> bool:
    """A design that moves may be singular, so its Gram matrix may need its rounding added back."""
    for attempt in range(5):
        small.copy(at(gram, 0), factor, r * r)
        for i in range(r if attempt else 0):
            factor[i * r + i] += r * EPSILON * 10.0 ** (attempt - 1) * gram[i * r + i] + 1e-200
        if small.cholesky(factor, r):
            return True
    return False


@inner_sum
def _through_rows(
    projection: Array,
    expansion: Array,
    wants_covariance: int,
    mean: Array,
    dual: Array,
    work: Array,
) -> float:
    """Returns the log determinant, and leaves DᵀΣ⁻¹D in the Gram matrix's place."""
    r = len(projection)
    k = len(mean)
    gram = work[0]
    covariance = work[1]
    prior = work[2]
    factor = work[3]
    rows = work[4]
    inverse = work[5]
    system = work[6]
    left = work[7]
    right = work[8]
    if not _factor_gram(gram, factor, r):
        return math.nan
    small.invert_factor(factor, r, inverse)
    for i in range(r):
        for j in range(r):
            rows[i * r + j] = left[i * r + j] = factor[j * r + i] if j >= i else 0.0
    if len(expansion):
        small.copy(at(expansion, 0), right, r * k)
        small.multiply(left, right, rows, r, r, k)
    variance = 0.0
    for i in range(r):
        for j in range(k):
            variance += rows[i * k + j] ** 2 * abs(prior[j * k + j])
    inflation = 0.0
    for i in range(r):
        for j in range(i + 1):
            inflation += inverse[i * r + j] ** 2 * gram[j * r + j]
    # The covariance is what is left of G⁻¹, or of the prior. The smaller cancels less.
    from_gram = variance > max(WIDE, inflation)
    if variance > WIDE:
        _rotate(rows, inverse, prior, r, k, left)
        _square(inverse, covariance, r, r)
    small.multiply(rows, prior, left, r, k, k)
    _transpose(at(rows, 0), right, r, k)
    small.multiply(left, right, system, r, k, r)
    for i in range(r):
        system[i * r + i] += 1.0
    if not small.cholesky(system, r):
        return math.nan
    small.solve_triangle(system, rows, r, k, 0)
    for i in range(r):
        left[i] = 0.0
        for j in range(r):
            left[i] += inverse[i * r + j] * projection[j]
    small.solve_vector(system, left, r, 0)
    _apply_transposed(at(rows, 0), at(left, 0), dual, r, k)
    _apply_transposed(at(prior, 0), at(dual, 0), mean, k, k)
    _square(rows, gram, r, k)
    if wants_covariance and from_gram:  # G⁻¹ less a sum of squares
        small.solve_triangle(system, inverse, r, r, 0)
    elif wants_covariance:  # ECEᵀ less a sum of squares
        small.copy(at(prior, 0), covariance, k * k)
        small.copy(at(prior, 0), left, k * k)
        if len(expansion):
            _transpose(at(expansion, 0), right, r, k)
            small.multiply(prior, right, left, k, k, r)
            small.copy(at(expansion, 0), right, r * k)
            small.multiply(right, left, covariance, r, k, r)
        small.multiply(rows, left, inverse, r, k, r)
    _square(inverse, left, r, r if wants_covariance else 1)
    for i in range(r * r * wants_covariance):
        covariance[i] -= left[i]
    return small.log_determinant(system, r)


def integrate(
    gram: Array, prior: Array, projection: Array, expansion: Array, fixed: Array,
    independent: int, wants_covariance: int,
    logdet: Array, mean: Array, dual: Array, covariance: Array, slope: Array, work: Array,
) -> None:  # fmt: skip
    """Write the posterior, and then the gradient of `logdet` by the prior."""
    r = len(gram)
    k = len(mean)
    logdet[0] = math.nan
    small.copy(at(gram, 0), work[0], r * r)
    if independent:
        logdet[0] = _through_precision(
            at(prior, 0),
            projection,
            expansion,
            fixed,
            wants_covariance,
            mean,
            dual,
            at(slope, 0),
            work,
        )
    if math.isnan(logdet[0]):
        for i in range(k):
            for j in range(k):
                work[2, i * k + j] = prior[0, i] ** 2 * (i == j) if independent else prior[i, j]
        logdet[0] = _through_rows(projection, expansion, wants_covariance, mean, dual, work)
        for i in range(len(slope)):
            for j in range(k):
                slope[i, j] = (
                    2 * prior[0, j] * work[0, j * k + j] if independent else work[0, i * k + j]
                )
    for i in range(len(covariance)):
        for j in range(r):
            covariance[i, j] = work[1, i * r + j]


def integrate_gradient(
    gram: Array, prior: Array, projection: Array, expansion: Array, fixed: Array,
    independent: int, wants_covariance: int,
    logdet: float, mean: Array, dual: Array, covariance: Array, slope: Array, work: Array,
    seed: float, d_gram: Array, d_prior: Array,
) -> None:  # fmt: skip
    """The pullback of `integrate`. That by the Gram matrix needs the covariance."""
    for i in range(len(covariance)):
        for j in range(len(gram)):
            d_gram[i, j] = seed * covariance[i, j]
    for i in range(len(prior)):
        for j in range(len(mean)):
            d_prior[i, j] = seed * slope[i, j]


def _shapes(
    gram: Array, prior: Array, projection: Array, expansion: Array, fixed: Array, *flags: Any
) -> list[tuple[int, ...]]:
    independent, wants_covariance = flags
    r = len(gram)
    k = prior.shape[1]
    require_shape(gram, (r, r) if len(expansion) else (k, k))
    require_shape(prior, (1 if independent else k, k))
    require_shape(projection, (r,))
    require_shape(expansion, (r if len(expansion) else 0, k))
    require_shape(fixed, (k, k) if len(fixed) else (0, 0))
    room = (max(r, k) + 2) ** 2
    return [(), (k,), (k,), (r * wants_covariance, r), prior.shape, (9, room)]


_INPUTS = "f2 f2 f1 f2 f2 i0 i0"
_OUTPUTS = "f0 f1 f1 f2 f2 f2"
_INTEGRATE = Primitive(
    Routine(integrate, _INPUTS, _OUTPUTS, _shapes),
    Routine(
        integrate_gradient, f"{_INPUTS} {_OUTPUTS} f0", "f2 f2", lambda g, p, *_: [g.shape, p.shape]
    ),
    results=1,
    gradients=2,
    twin="pgp.covariance.low_rank.jax_twins:integrate",
)
