"""The two ways into validation: from a GP and its data, and from a fit."""

from typing import Any

import numpy as np

from pgp.conditional.gaussian import Gaussian
from pgp.core.arrays import Array, take
from pgp.core.tree import tensors_in
from pgp.fits.fit import Fit
from pgp.fits.trace import Draw
from pgp.inputs import Rows
from pgp.inputs.rows import Replaced
from pgp.plan.observations import Observations
from pgp.plan.regression import Regression
from pgp.plan.sites import ObservedSite
from pgp.process import GP
from pgp.terms import Component
from pgp.validation.comparison import Validation, compare

_DEFAULT_POINTS = 12


def validate(
    f: GP,
    x: Any,
    y: Any,
    x_new: Any,
    sigma: Any = 0.0,
    *,
    against: Any = None,
    random_seed: Any = None,
    draws: int = 1500,
) -> Validation:
    """Test an analytic conditional against NUTS on the latent model.

    The sampler works on the weights of a basis, or on the joint values of a kernel, and uses none
    of the conditioning code. With ``sigma=0`` it holds the observed values fixed.

    Parameters
    ----------
    f : GP
        With fixed hyperparameters.
    x, y, sigma
        The data, as for `GP.condition`.
    x_new
        Where the means, variances and covariances are compared.
    against : optional
        Any object with ``mean(x_new)`` and ``cov(x_new)``. By default, f's own conditional.
    random_seed : int or numpy.random.Generator, optional
        Seeds the sampler.
    draws : int
        Draws in each of four chains. Four times as many halve the error that can be detected.
    """
    own = f.condition(x, y, sigma)  # also makes the checks on the data
    regression = own._regression
    claimed = own if against is None else against
    regression.require_rows("Validation")
    new = regression.rows.like(x_new)
    return compare(regression, new, claimed.mean(x_new), claimed.cov(x_new), draws, random_seed)


def validate_fit(fit: Fit, x_new: Any, rows: int, draws: int, random_seed: Any) -> Validation:
    """Validate the conditional of a central posterior draw, on at most `rows` rows."""
    draw = central_draw(fit)
    regression = sample_regression(fit, draw, rows)
    new = _between(regression) if x_new is None else regression.rows.like(x_new)
    gaussian = Gaussian(regression)
    names = [component.name for component in regression.components]
    data = (
        "rows"
        if isinstance(fit.site, ObservedSite)
        else "fitted values, with their posterior sd as noise"
    )
    note = (
        f"Checked the {gaussian.layout.name} solver with the values of chain {draw[0]}, draw "
        f"{draw[1]}, on {len(regression.rows):,} of the {len(fit.table):,} {data}."
    )
    claimed = gaussian.mean(new, names), gaussian.covariance(new, names, names)
    return compare(regression, new, *claimed, draws, random_seed, [note])


def central_draw(fit: Fit) -> Draw:
    """The draw whose hyperparameters are nearest their medians, among a hundred."""
    draws, tensors = fit.trace.about(100), tensors_in(fit.components)
    if not tensors:
        return draws[-1]
    values = np.array(
        [np.concatenate([np.ravel(v) for v in fit.trace.evaluate(tensors, d)]) for d in draws]
    )
    ranks = values.argsort(axis=0).argsort(axis=0)
    return draws[int(np.abs(ranks - len(draws) / 2).sum(axis=1).argmin())]


def sample_regression(
    fit: Fit, draw: Draw, most: int, components: tuple[Component, ...] | None = None
) -> Regression:
    """One draw's Gaussian regression on a sample of the rows.

    A latent GP has no Gaussian data, so its fitted values stand in, as uncertain as they are.
    """
    site, size, bind = fit.site, len(fit.table), fit.trace.bind(draw)
    kept = np.sort(
        np.random.default_rng(0).permutation(size)[:most]
    )  # a stride could alias a season
    if isinstance(site, ObservedSite):
        site.regression.require_rows("This check")
        data = bind(site.data)
        y, sigma, offset = data.y, data.noise_sd(), data.offsets()
    else:
        y, sigma = _fitted_values(fit)
        offset = 0.0
    values = {"y": y[kept], "sigma": take(sigma, kept), "offset": take(offset, kept)}
    table = fit.table.keep(kept)
    table.used = dict(fit.table.used)
    data = Observations(table=table, kept=None, **values)
    regression = Regression(bind(components or fit.components), data)
    if isinstance(site, ObservedSite) and components is None:
        same = Regression(regression.components, data, _solver_of(site))
        regression = same if same.planner.applies() else regression
    return regression


def _solver_of(site: ObservedSite) -> str:
    """The structure that the fit used, if it is exact."""
    regression = site.regression
    return regression.planner.covariance.name if isinstance(regression.solver, str) else "auto"


def _fitted_values(fit: Fit) -> tuple[Array, Array]:
    names = [component.name for component in fit.components]
    values = np.array([fit.at(draw).mean(fit.table, names) for draw in fit.trace.about(40)])
    return values.mean(axis=0), np.maximum(values.std(axis=0), 1e-3 * values.std())


def _between(regression: Regression) -> Rows:
    """Some rows of the data, with their numeric inputs moved a little towards other rows'."""
    table = regression.rows
    chosen = np.unique(np.linspace(0, len(table) - 1, _DEFAULT_POINTS).astype(int))
    keys = {key for term in regression.terms for key in term.reads(table).numeric}
    columns = {key: table.numbers(key)[chosen] for key in keys}
    return Replaced(
        table.take(chosen), {key: v + 0.13 * (np.roll(v, 1) - v) for key, v in columns.items()}
    )
