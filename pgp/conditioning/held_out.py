"""The distribution of some rows given all the others, without refitting.

With P = Σ⁻¹ and α = P r, the rows g have precision P_gg and mean y_g − P_gg⁻¹ α_g.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pgp.conditioning.factored import Factored
from pgp.core.arrays import EPSILON, LOG_2PI, Array
from pgp.core.limits import require_memory
from pgp.errors import InputError
from pgp.solvers.roots import solve_lower, triangle
from pgp.solvers.weights import WeightPosterior

_CANCELLED = 1e-6  # the share of S⁻¹ that P must keep for Woodbury's subtraction to be trusted
_TOO_SMALL = "sigma is too small to leave rows out in float64. Use a larger sigma."


@dataclass(frozen=True)
class HeldOut:
    """Log densities, one for each row or group, and a replicate of each row."""

    logp: Array
    replicate: Array


def leave_rows_out(fit: Factored, rng: np.random.Generator) -> HeldOut:
    """Each row given the rest."""
    _require_densities(fit)
    structured = fit.solver.inverse_diagonal()
    precision = structured.copy()
    for part, pulls in _pulls(fit):
        precision[part] -= pulls**2 @ fit.weights.signs
    with np.errstate(divide="ignore", invalid="ignore"):
        miss, variance = fit.alpha / precision, 1 / precision
    for row in np.flatnonzero(precision < _CANCELLED * structured):
        factor, (miss[row],) = _refitted_by_offsets(fit, np.array([row]))
        variance[row] = factor[0, 0] ** 2
    if not (variance > 0).all() or not np.isfinite(variance).all():
        raise InputError(_TOO_SMALL)
    logp = -0.5 * (LOG_2PI + np.log(variance) + miss**2 / variance)
    return HeldOut(logp, fit.data.y - miss + np.sqrt(variance) * rng.standard_normal(len(miss)))


def leave_groups_out(fit: Factored, groups: Sequence[Array], rng: np.random.Generator) -> HeldOut:
    """Each set of rows, jointly, given the rest."""
    _require_densities(fit)
    pulls = np.vstack([pull for _, pull in _pulls(fit)])
    logp, replicate = np.empty(len(groups)), np.empty(len(fit.rows))
    for number, rows in enumerate(groups):
        white = rng.standard_normal(len(rows))
        held = _with_structure if fit.layout.structure else _without_structure
        logdet, quadratic, miss, scatter = held(fit, rows, pulls[rows], white)
        logp[number] = -0.5 * (len(rows) * LOG_2PI + logdet + quadratic)
        replicate[rows] = fit.data.y[rows] - miss + scatter
    return HeldOut(logp, replicate)


type Group = tuple[float, float, Array, Array]
"""A group's log determinant, quadratic form, distance from its mean, and a draw about zero."""


def _with_structure(fit: Factored, rows: Array, pulls: Array, white: Array) -> Group:
    require_memory(
        4 * len(rows) ** 2, f"Leaving out {len(rows):,} rows at once", "Use smaller groups."
    )
    structured = _factor(fit.solver.inverse_block(rows, len(fit.rows)))
    share = solve_lower(structured, pulls)
    kept = np.eye(len(rows)) - (share * fit.weights.signs) @ share.T
    if pulls.size and np.linalg.eigvalsh(kept)[0] < _CANCELLED:
        factor, miss = _refitted_by_offsets(fit, rows)
        quadratic = (solve_lower(factor, miss[:, None]) ** 2).sum()
        return np.log(factor.diagonal() ** 2).sum(), quadratic, miss, factor @ white
    factor = structured @ _factor(kept) if pulls.size else structured
    half = solve_lower(factor, fit.alpha[rows, None])
    miss, scatter = solve_lower(factor, np.column_stack([half, white]), transpose=True).T
    return -2 * np.log(factor.diagonal()).sum(), (half**2).sum(), miss, scatter


def _without_structure(fit: Factored, rows: Array, pulls: Array, white: Array) -> Group:
    """The covariance is noise plus low rank, so a large group needs no square matrix."""
    sd = np.sqrt(fit.noise[rows])
    vectors, values, _ = np.linalg.svd(pulls * sd[:, None], full_matrices=False)
    kept = 1 - values**2
    if kept.min(initial=1) > _CANCELLED:
        pull = sd * fit.alpha[rows]
        miss = sd * (pull + vectors @ ((1 / kept - 1) * (pull @ vectors)))
    else:
        features, root, miss = _refitted(fit, rows)
        vectors, values, _ = np.linalg.svd(features @ root / sd[:, None], full_matrices=False)
        kept = 1 / (1 + values**2)
    along = (miss / sd) @ vectors
    quadratic = ((miss / sd - vectors @ along) ** 2).sum() + kept @ along**2
    scatter = sd * (white + vectors @ ((kept**-0.5 - 1) * (white @ vectors)))
    return 2 * np.log(sd).sum() - np.log(kept).sum(), quadratic, miss, scatter


def _refitted(fit: Factored, rows: Array) -> tuple[Array, Array, Array]:
    """For rows that alone settle a weight: their Φ, the root without them, and their miss."""
    weight = fit.noise**-0.5
    weight[rows] = 0.0
    posterior = WeightPosterior.given(
        fit.all_features * weight[:, None], fit.residual * weight, fit.low_rank.signs
    )
    features = fit.all_features[rows]
    return features, posterior.root, fit.residual[rows] - features @ posterior.mean


def _refitted_by_offsets(fit: Factored, rows: Array) -> tuple[Array, Array]:
    """For rows that alone settle a weight: their covariance's Cholesky factor, and their miss.

    Giving each row a free offset takes it out of the fit, and needs no new factor of S.
    """
    n, size = len(fit.rows), len(rows)
    require_memory(4 * n * size, f"Leaving out {size:,} rows at once", "Use smaller groups.")
    values = np.column_stack([np.arange(n)[:, None] == rows, fit.all_features, fit.residual])
    own, values[rows, size:] = values[rows, size:], 0.0
    upper = triangle(fit.solver.whiten(values))
    posterior = WeightPosterior.given(upper[size:, size:-1], upper[size:, -1], fit.low_rank.signs)
    given_weights = solve_lower(upper[:size, :size].T, np.eye(size))
    own += given_weights.T @ upper[:size, size:]  # less what the other rows predict through S
    spread, adds = own[:, :-1] @ posterior.root, posterior.signs > 0
    factor = triangle(np.vstack([spread[:, adds].T, given_weights])).T
    taken = solve_lower(factor, spread[:, ~adds])
    miss = own[:, -1] - own[:, :-1] @ posterior.mean
    return factor @ _factor(np.eye(size) - taken @ taken.T), miss


def _factor(matrix: Array) -> Array:
    try:
        return np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError as error:
        raise InputError(_TOO_SMALL) from error


def _pulls(fit: Factored) -> Iterator[tuple[slice, Array]]:
    """Chunks of V, where P = S⁻¹ − V · signs · Vᵀ."""
    if fit.layout.structure:
        spread = fit.all_features @ fit.weights.root
        yield slice(None), fit.solver.solve(spread) if spread.size else spread
        return
    for part, features in fit.features():
        yield part, features @ fit.weights.root / fit.noise[part, None]


def _require_densities(fit: Factored) -> None:
    if fit.weights.least_kept < 1e3 * EPSILON:
        raise InputError(_TOO_SMALL)
    if fit.rank < len(fit.rows):
        raise InputError(
            "Without noise, some rows are determined exactly by the others, so their leave-one-out "
            "density is infinite. Use sigma > 0, or drop the repeated rows."
        )
