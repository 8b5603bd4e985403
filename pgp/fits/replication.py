"""Replicates of the data and pointwise densities, as DataTrees for ArviZ."""

from typing import Any

import numpy as np
import xarray as xr

from pgp.conditional.held_out import leave_groups_out, leave_rows_out
from pgp.core.limits import require_memory
from pgp.errors import InputError
from pgp.fits.fit import Fit
from pgp.fits.prediction import add_noise, draw_components, labelled
from pgp.inputs.rows import as_keys
from pgp.plan.sites import ObservedSite


def posterior_predictive(
    fit: Fit, draws: int | None, rng: np.random.Generator, progressbar: bool
) -> xr.DataTree:
    """New noise about draws of the fitted function."""
    site = fit.site
    if not isinstance(site, ObservedSite):
        return _through_pymc(fit, draws, rng, progressbar, log_likelihood=False)
    site.regression.require_rows("A posterior predictive check")
    positions, names = fit.trace.positions(draws), [c.name for c in fit.components]
    total = np.sum(
        list(draw_components(fit, fit.table, names, positions, rng, progressbar).values()), axis=0
    )

    def noise(draw: tuple[int, int]) -> tuple[Any, Any]:
        data = fit.trace.bind(draw)(site.data)
        return data.noise_sd(), data.offsets()

    return _tree(fit, site, draws, add_noise(total, noise, positions, rng))


def leave_one_out(
    fit: Fit, by: Any, draws: int | None, rng: np.random.Generator, progressbar: bool
) -> xr.DataTree:
    """Held-out densities and replicates for each draw of the hyperparameters."""
    site = fit.site
    if not isinstance(site, ObservedSite):
        if by is not None:
            raise InputError(
                "Leaving groups out needs F integrated out. Use observe, or refit each time."
            )
        return _through_pymc(fit, draws, rng, progressbar, log_likelihood=True)
    site.regression.require_rows("Leave-one-out")
    positions, keys, table = fit.trace.positions(draws), as_keys(by, "by"), fit.table
    require_memory(3 * len(positions) * len(table), "Leave-one-out", "Thin it with draws=.")
    members = []
    if keys:
        groups = table.groups(keys)
        members = np.split(
            np.argsort(groups.codes, kind="stable"), np.bincount(groups.codes).cumsum()[:-1]
        )
    logp, replicates = (
        np.empty((len(positions), n)) for n in (len(members) or len(table), len(table))
    )
    for k, (_, conditional) in enumerate(fit.each(positions, "Leaving out", progressbar)):
        held = (
            leave_groups_out(conditional, members, rng)
            if keys
            else leave_rows_out(conditional, rng)
        )
        logp[k], replicates[k] = held.logp, held.replicate
    tree = _tree(fit, site, draws, replicates)
    dim, coords = _row_dimension(fit, site)
    if keys:
        dim = "_".join(map(str, table.keys(keys)))
        labels = (
            groups.levels
            if len(keys) == 1
            else [", ".join(map(str, label)) for label in groups.levels]
        )
        coords = {dim: np.asarray(labels)}
    tree["log_likelihood"] = labelled(fit, {site.name: logp}, draws, dim, coords)
    return tree


def _sampled(fit: Fit, draws: int | None) -> xr.DataTree:
    """The trace's groups that stay true, thinned to the draws in use."""
    idata, kept = fit.trace.idata, fit.trace.thinned(draws)
    groups = {
        g: idata[g].to_dataset()
        for g in ("posterior", "sample_stats", "observed_data", "constant_data")
        if g in idata.children
    }
    return xr.DataTree.from_dict(
        {g: data.isel(draw=kept, missing_dims="ignore") for g, data in groups.items()}
    )


def _row_dimension(fit: Fit, site: ObservedSite) -> tuple[str, dict[str, Any]]:
    idata = fit.trace.idata
    if "observed_data" in idata.children and site.name in idata["observed_data"]:
        (dim,) = idata["observed_data"][site.name].dims
        return str(dim), {str(dim): idata["observed_data"][str(dim)].to_numpy()}
    return f"{site.name}_dim_0", {f"{site.name}_dim_0": np.arange(len(fit.table))}


def _tree(fit: Fit, site: ObservedSite, draws: int | None, replicates: Any) -> xr.DataTree:
    tree, (dim, coords) = _sampled(fit, draws), _row_dimension(fit, site)
    tree["observed_data"] = xr.Dataset({site.name: (dim, site.data.y.copy())}, coords)
    tree["posterior_predictive"] = labelled(fit, {site.name: replicates}, draws, dim, coords)
    return tree


def _through_pymc(
    fit: Fit, draws: int | None, rng: np.random.Generator, progressbar: bool, log_likelihood: bool
) -> xr.DataTree:
    """A latent GP's likelihood belongs to the model, and F is in the trace, so PyMC's are right."""
    import pymc as pm

    model, tree = fit.trace.model, _sampled(fit, draws)
    if model is None or not model.observed_RVs:
        raise InputError(
            "This needs the likelihood, which is part of the model and not of a saved latent fit. "
            "Build the whole model, and use pgp.posterior(fit.idata, model=model)."
        )
    options = {"model": model, "progressbar": progressbar, "extend_inferencedata": True}
    pm.sample_posterior_predictive(tree, random_seed=rng, **options)
    if log_likelihood:
        pm.compute_log_likelihood(tree, **options)
    return tree
