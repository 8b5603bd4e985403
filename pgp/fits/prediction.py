"""Draws and summaries at new inputs, over the posterior draws."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pgp.conditional.gaussian import Gaussian
from pgp.conditional.mixture import mixture_summary
from pgp.core.arrays import Array, Value, ndim
from pgp.core.limits import chunks, require_memory
from pgp.covariance.low_rank import Features, LowRank
from pgp.covariance.low_rank.factor import LowRankFactor
from pgp.errors import InputError
from pgp.fits.fit import Fit
from pgp.fits.trace import Draw
from pgp.inputs import Rows, Table
from pgp.parameters.values import ANY_SIGN, NON_NEGATIVE, number
from pgp.plan.observations import row_values, value_at
from pgp.plan.sites import ObservedSite

type Noise = Callable[[Draw], tuple[Value, Value]]
"""The noise sd and the offset of the new rows, in one draw."""

_SUMMARY_ENTRIES = 20_000_000


def noise_for(fit: Fit, x: Any, new: Table, sigma: Any, offset: Any) -> Noise:
    """The fit's own sigma and offset where they carry over to new rows, or else those given."""
    data = fit.site.data if isinstance(fit.site, ObservedSite) else None
    sd = _per_draw(fit, x, new, sigma, data.sigma if data else None, "sigma", NON_NEGATIVE)
    shift = _per_draw(fit, x, new, offset, data.offset if data else 0.0, "offset", ANY_SIGN)
    return lambda draw: (sd(draw), shift(draw))


def _per_draw(
    fit: Fit, x: Any, new: Table, given: Any, fitted: Any, name: str, sign: str
) -> Callable[[Draw], Value]:
    if isinstance(given, xr.DataArray) and {"chain", "draw"} <= set(given.dims):
        posterior, values = fit.trace.posterior, given.transpose("chain", "draw", ...)
        if values.shape[2:] not in ((), (len(new),)):
            raise InputError(f"{name} must have one value for each of the {len(new)} new rows.")
        at = {
            dim: values.indexes[dim].get_indexer(posterior.indexes[dim])
            for dim in ("chain", "draw")
        }
        array = number(values.to_numpy(), name, sign, max_ndim=3)

        def lookup(draw: Draw) -> Value:
            if min(at["chain"][draw[0]], at["draw"][draw[1]]) < 0:
                raise InputError(
                    f"{name} lacks some of these draws. Predict it with the same draws=."
                )
            return array[at["chain"][draw[0]], at["draw"][draw[1]]]

        return lookup
    if given is None and (fitted is None or ndim(fitted)):
        why = (
            "A latent GP has no noise of its own"
            if fitted is None
            else f"The fit had one {name} per row"
        )
        raise InputError(f"{why}, so noisy predictions need the new rows' {name}. Pass {name}=.")
    value = fitted if given is None else row_values(given, name, sign, fit.components, x, new)
    return lambda draw: value_at(fit.trace.bind(draw)(value), new)


def draw_components(
    fit: Fit,
    new: Rows,
    names: Sequence[str],
    draws: Sequence[Draw],
    rng: np.random.Generator,
    progressbar: bool,
) -> dict[str, Array]:
    """One joint draw of the components for each posterior draw, as (draws, points) arrays."""
    size = (len(names) + 3) * len(draws) * len(new)
    require_memory(size, "These predictions", "Thin them with draws=, or use summary.")
    values = {name: np.empty((len(draws), len(new))) for name in names}
    conditionals = (conditional for _, conditional in fit.each(draws, "Predicting", progressbar))
    if _has_fixed_features(fit, new, names):
        _draw_through_weights(conditionals, new, rng, values)
        return values
    for k, conditional in enumerate(conditionals):
        for name, drawn in conditional.draws(new, names, 1, rng).items():
            values[name][k] = drawn[:, 0]
    return values


def _has_fixed_features(fit: Fit, new: Rows, names: Sequence[str]) -> bool:
    """Whether F at the new rows is one matrix times the weights, in every posterior draw."""
    if not isinstance(fit.site, ObservedSite):
        return False
    covariance = fit.site.regression.planner.covariance
    if not isinstance(covariance, LowRank) or covariance.inner.terms or not covariance.fixed:
        return False
    groupings = {term.by for term in covariance.terms if term.name in names and term.by}
    finite = all(term.kernel.finite for term in covariance.terms)
    return finite and all(new.groups(by).known.all() for by in groupings)


def _draw_through_weights(
    conditionals: Iterable[Gaussian], new: Rows, rng: np.random.Generator, values: dict[str, Array]
) -> None:
    """Fill `values` by one matrix product for all the draws."""
    drawn = []
    for k, conditional in enumerate(conditionals):
        factor = conditional.factor
        assert isinstance(factor, LowRankFactor)
        mean = factor.weights(conditional.system.residual[:, None])[:, 0]
        weights = mean + factor.root @ rng.standard_normal(factor.root.shape[1])
        drawn.append(weights * np.concatenate(factor.loadings))
        for component in conditional.components:
            if component.name in values:
                values[component.name][k] = component.mean_at(new)
    coefficients = np.array(drawn)
    for design, columns in zip(factor.covariance.designs, factor.slices, strict=True):
        assert isinstance(design, Features)
        name = design.term.name
        for rows in chunks(len(new), max(coefficients.shape)) if name in values else ():
            values[name][:, rows] += coefficients[:, columns] @ design.matrix_at(new, rows).T


def add_noise(total: Array, noise: Noise, draws: Sequence[Draw], rng: np.random.Generator) -> Array:
    """New observations about (draws, points) values of F."""
    observed = np.asarray(rng.standard_normal(total.shape))
    for k, draw in enumerate(draws):
        sd, offset = noise(draw)
        observed[k] = total[k] + offset + sd * observed[k]
    return observed


def summarise(
    fit: Fit,
    new: Rows,
    names: Sequence[str],
    draws: Sequence[Draw],
    prob: float,
    noise: Noise | None,
    progressbar: bool,
) -> pd.DataFrame:
    """The mixture's summary at each new row."""
    mixture_summary(np.zeros((1, 0)), np.zeros((1, 0)), prob)  # checks prob before the work
    step, tables = max(1, _SUMMARY_ENTRIES // len(draws)), []
    for start in range(0, max(len(new), 1), step):
        part = slice(start, min(start + step, len(new)))
        rows = new.take(part)
        means, variances = np.empty((2, len(draws), len(rows)))
        for k, (draw, conditional) in enumerate(fit.each(draws, "Summarising", progressbar)):
            sd, offset = (
                np.broadcast_to(v, len(new))[part] for v in (noise(draw) if noise else (0, 0))
            )
            means[k] = conditional.mean(rows, names) + offset
            variances[k] = conditional.variance(rows, names) + sd**2
        tables.append(mixture_summary(means, variances, prob))
    return pd.concat(tables, ignore_index=True)


def labelled(
    fit: Fit, values: dict[str, Array], draws: int | None, dim: str, coords: dict[str, Any]
) -> xr.Dataset:
    """(draws, points) arrays as a Dataset over (chain, draw, `dim`)."""
    posterior, kept = fit.trace.posterior, fit.trace.thinned(draws)
    shape = (posterior.sizes["chain"], len(kept))
    sample = {"chain": posterior["chain"].to_numpy(), "draw": posterior["draw"].to_numpy()[kept]}
    variables = {
        name: (("chain", "draw", dim), v.reshape(*shape, v.shape[-1])) for name, v in values.items()
    }
    return xr.Dataset(variables, coords=sample | coords)


def point_coordinates(new: Table, taken: Sequence[str]) -> dict[str, Any]:
    """The rows' index, and the columns that were read, as coordinates along `point`."""
    plain = new.index.nlevels == 1 and new.index.is_unique
    coords: dict[str, Any] = {"point": new.index.to_numpy() if plain else np.arange(len(new))}
    for key in new.used:
        name = str(key) if new.named else "x" if len(new.raw) == 1 else f"x{key}"
        if name not in (*taken, "point", "chain", "draw"):
            coords[name] = ("point", np.asarray(new.column(key)))
    return coords
