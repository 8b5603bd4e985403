"""The distribution of some rows given all the others.

With P = S⁻¹ and α = Pr, the rows g have precision P_gg and mean y_g − P_gg⁻¹α_g. Where cancellation
has spoilt P_gg, or a group is so large that a fit costs less, the fit is made again without it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pgp.conditional.gaussian import Gaussian
from pgp.core.arrays import EPSILON, LOG_2PI, Array, take
from pgp.core.limits import require_memory
from pgp.covariance.roots import lower_factor, solve_lower
from pgp.errors import InputError
from pgp.plan.regression import Regression

_TOO_SMALL = "sigma is too small to leave rows out in float64. Use a larger sigma."
_LARGE_GROUP = 300


@dataclass(frozen=True)
class HeldOut:
    """Log densities, one for each row or group, and a replicate of each row."""

    logp: Array
    replicate: Array


def leave_rows_out(fit: Gaussian, rng: np.random.Generator) -> HeldOut:
    """Each row given the rest."""
    solved = _solved(fit)
    precision = fit.on_rows.factor.inverse_diagonal()
    if (precision <= 0).any() or np.isinf(precision).any():
        raise InputError(_TOO_SMALL)
    error = solved / precision
    logp = -0.5 * (LOG_2PI - np.log(precision) + solved * error)
    replicate = fit.data.y - error + rng.standard_normal(len(error)) / np.sqrt(precision)
    for row in np.flatnonzero(np.isnan(precision)):
        logp[row], (replicate[row],) = _refitted(fit, np.array([row]), rng)
    return HeldOut(logp, replicate)


def leave_groups_out(fit: Gaussian, groups: Sequence[Array], rng: np.random.Generator) -> HeldOut:
    """Each set of rows, jointly, given the rest."""
    solved = _solved(fit)
    flops = fit.layout.cost().flops
    refits = not fit.layout.needs_equal_noise  # a grid with a hole in it has no structure
    large = [refits and len(rows) > _LARGE_GROUP and len(rows) ** 3 > flops for rows in groups]
    small = [rows for rows, is_large in zip(groups, large, strict=True) if not is_large]
    most = max(map(len, small), default=0)
    require_memory(4 * most**2, f"Leaving out {most:,} rows at once", "Use smaller groups.")
    precisions = fit.on_rows.factor.inverse_blocks(small)
    logp = np.empty(len(groups))
    replicate = np.empty(len(fit.rows))
    for k, rows in enumerate(groups):
        precision = None if large[k] else next(precisions)
        if precision is None or np.isnan(precision).any():
            logp[k], replicate[rows] = _refitted(fit, rows, rng)
            continue
        factor = lower_factor(precision)
        if factor is None:
            raise InputError(_TOO_SMALL)
        white = solve_lower(factor, solved[rows, None])
        logp[k] = np.log(factor.diagonal()).sum() - 0.5 * (len(rows) * LOG_2PI + (white**2).sum())
        change = solve_lower(factor, rng.standard_normal(white.shape) - white, transpose=True)
        replicate[rows] = fit.data.y[rows] + change[:, 0]
    return HeldOut(logp, replicate)


def without(fit: Gaussian, rows: Array) -> Gaussian:
    """The same draw given all but these rows. Their groups stay known."""
    kept = np.setdiff1d(np.arange(len(fit.rows)), rows)
    data = fit.data.replace(
        table=fit.rows.take(kept),
        y=fit.data.y[kept],
        sigma=take(fit.data.noise_sd(), kept),
        offset=take(fit.data.offsets(), kept),
    )
    solver = fit.regression.solver
    return Gaussian(Regression(fit.components, data, "auto" if isinstance(solver, str) else solver))


def _refitted(fit: Gaussian, rows: Array, rng: np.random.Generator) -> tuple[float, Array]:
    rest = without(fit, rows)
    names = [component.name for component in fit.components]
    values = sum(rest.draws(fit.rows.take(rows), names, 1, rng).values())[:, 0]
    noise = take(fit.data.noise_sd(), rows) * rng.standard_normal(len(rows))
    logp = fit.system.log_density() - rest.system.log_density()
    return float(logp), values + take(fit.data.offsets(), rows) + noise


def _solved(fit: Gaussian) -> Array:
    """α."""
    system = fit.on_rows
    if system.factor.nullity:
        raise InputError(
            "Without noise, some rows are determined exactly by the others, so their leave-one-out "
            "density is infinite. Use sigma > 0, or drop the repeated rows."
        )
    if system.factor.least_pivot < 1e3 * EPSILON and any(term.centred for term in fit.terms):
        raise InputError(_TOO_SMALL)
    return system.factor.solve(system.residual[:, None])[:, 0]
