"""One central posterior draw, and its model on a sample of the rows."""

import numpy as np

from pgp.core.arrays import Array, take
from pgp.core.tree import tensors_in
from pgp.fits.fit import Fit
from pgp.fits.trace import Draw
from pgp.plan.observations import Observations
from pgp.plan.regression import Regression
from pgp.plan.sites import ObservedSite
from pgp.terms import Component


def central_draw(fit: Fit) -> Draw:
    """The draw whose hyperparameters are nearest their medians, among a hundred."""
    draws = fit.trace.about(100)
    tensors = tensors_in(fit.components)
    if not tensors:
        return draws[-1]
    values = np.array(
        [np.concatenate([np.ravel(v) for v in fit.trace.evaluate(tensors, d)]) for d in draws]
    )
    ranks = values.argsort(axis=0).argsort(axis=0)
    return draws[int(np.abs(ranks - len(draws) / 2).sum(axis=1).argmin())]


def sampled_rows(fit: Fit, most: int) -> Array:
    """At most so many of the rows, at random, since a stride could alias a season."""
    return np.sort(np.random.default_rng(0).permutation(len(fit.table))[:most])


def sample_data(fit: Fit, draw: Draw, kept: Array) -> Observations:
    """The data of some rows, with one draw's numbers.

    `latent` has no data, so its fitted values stand in, as uncertain as they are.
    """
    if isinstance(fit.site, ObservedSite):
        fit.site.regression.require_rows("This check")
    table = fit.table.keep(kept)
    table.used = dict(fit.table.used)
    if fit.site.data is None:
        names = [component.name for component in fit.components]
        rows = fit.table.take(kept)
        values = np.array([fit.at(own).mean(rows, names) for own in fit.trace.about(40)])
        sigma = np.maximum(values.std(axis=0), 1e-3 * values.std())
        return Observations(table=table, y=values.mean(axis=0), sigma=sigma, offset=0.0, kept=None)
    data = fit.trace.bind(draw)(fit.site.data)
    sigma = take(data.noise_sd(), kept)
    offset = take(data.offsets(), kept)
    return data.replace(table=table, y=data.y[kept], sigma=sigma, offset=offset, kept=None)


def sample_regression(
    fit: Fit, draw: Draw, most: int, components: tuple[Component, ...] | None = None
) -> Regression:
    """One draw's Gaussian regression on a sample of the rows. A likelihood gives its stand-in."""
    kept = sampled_rows(fit, most)
    data = sample_data(fit, draw, kept)
    if fit.likelihood is not None:
        sites = fit.given(draw)[0].sites(fit.stand_in)[kept]
        data = data.replace(y=sites.mean, sigma=np.sqrt(sites.variance))
    return Regression(fit.trace.bind(draw)(components or fit.components), data)
