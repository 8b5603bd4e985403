"""`Posterior`: a sampled GP, ready to predict, check, plot and save."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pgp.conditional.view import View
from pgp.core.arrays import Array
from pgp.core.display import Printable, Section
from pgp.errors import ApproximationWarning, InputError, warn
from pgp.fits import prediction, replication, storage
from pgp.fits.fit import Fit
from pgp.inputs import Rows, Table
from pgp.plan.sites import ObservedSite
from pgp.plots.fitted import suitable
from pgp.terms import Selection, select
from pgp.validation import health
from pgp.validation.against_mcmc import validate_fit
from pgp.validation.comparison import Validation

_PLOTTED_DRAWS = 200


class Posterior(Printable):
    """A GP given the draws of its hyperparameters, from `pgp.posterior` or `pgp.load`.

    Several methods share these parameters.

    - `component`: a name or list of names; by default, all. Inputs need only the columns of those
      components, so a population curve needs no group labels.
    - `wrt`: a column by which to differentiate: per unit of it, or per day for dates.
    - `draws`: use at most this many evenly spaced draws of each chain; by default, all.
    - `noise`: describe new observations, with noise and offset. If the fit had one `sigma` or
      `offset` per row, or is latent, give the new rows' values as `sigma` and `offset`: numbers,
      tensors, a column's name, or a DataArray over (chain, draw, point).
    - `random_seed`: an int or a NumPy generator. `progressbar`: show progress on long work.
    """

    def __init__(self, fit: Fit) -> None:
        self._fit = fit

    @property
    def name(self) -> str:
        """The name of the model's variable."""
        return self._fit.site.name

    @property
    def idata(self) -> xr.DataTree:
        """The trace."""
        return self._fit.trace.idata

    def predict(
        self,
        x: Any,
        *,
        noise: bool = False,
        draws: int | None = None,
        random_seed: Any = None,
        component: Selection = None,
        wrt: Any = None,
        sigma: Any = None,
        offset: Any = None,
        progressbar: bool = True,
    ) -> xr.Dataset:
        """Joint draws of F at `x`, one for each posterior draw.

        Returns
        -------
        xarray.Dataset
            Over (chain, draw, point): each component, their sum `total`, and with `noise` also
            `observed`. A group that the fit has not seen is drawn from its prior.
        """
        fit, rng = self._fit, np.random.default_rng(random_seed)
        table, names = fit.table.like(x), select(fit.components, component)
        added, positions = (
            self._noise(x, table, noise, wrt, sigma, offset),
            fit.trace.positions(draws),
        )
        values = prediction.draw_components(
            fit, table.derivative(wrt), names, positions, rng, progressbar
        )
        values = {"total": np.sum(list(values.values()), axis=0), **values}
        if added:
            values["observed"] = prediction.add_noise(values["total"], added, positions, rng)
        return prediction.labelled(
            fit, values, draws, "point", prediction.point_coordinates(table, list(values))
        )

    def summary(
        self,
        x: Any,
        *,
        component: Selection = None,
        noise: bool = False,
        prob: float = 0.89,
        wrt: Any = None,
        draws: int | None = None,
        sigma: Any = None,
        offset: Any = None,
        progressbar: bool = True,
    ) -> pd.DataFrame:
        """The mixture of the draws' exact conditionals at each point. Nothing is sampled.

        Returns
        -------
        pandas.DataFrame
            With the index of `x`: `mean`, `sd`, and the `lower` and `upper` ends of the
            equal-tailed interval that holds `prob`.
        """
        fit = self._fit
        table, names = fit.table.like(x), select(fit.components, component)
        added, positions = (
            self._noise(x, table, noise, wrt, sigma, offset),
            fit.trace.positions(draws),
        )
        summary = prediction.summarise(
            fit, table.derivative(wrt), names, positions, prob, added, progressbar
        )
        return summary.set_axis(table.index)

    def posterior_predictive(
        self, *, draws: int | None = None, random_seed: Any = None, progressbar: bool = True
    ) -> xr.DataTree:
        """Replicates of the data given the fitted function, for ArviZ's ``plot_ppc_*``.

        Use this for an observed GP, on which `pm.sample_posterior_predictive` would draw a new
        function that shares only the hyperparameters.
        """
        return replication.posterior_predictive(
            self._fit, draws, np.random.default_rng(random_seed), progressbar
        )

    def leave_one_out(
        self,
        by: Any = None,
        *,
        draws: int | None = None,
        random_seed: Any = None,
        progressbar: bool = True,
    ) -> xr.DataTree:
        """Pointwise log densities and replicates, for `az.loo`, `az.compare` and `az.plot_loo_pit`.

        For an observed GP they are the exact p(y_i | the rest, θ) in each draw. For a latent GP
        they are the likelihood's own, given F.

        Parameters
        ----------
        by : str or list, optional
            Leave out whole groups of this column instead. The log density is then one per group.
        """
        return replication.leave_one_out(
            self._fit, by, draws, np.random.default_rng(random_seed), progressbar
        )

    def check(self) -> health.Check:
        """Report on the sampler, the approximations and the lengthscales, with what to change."""
        return health.check(self._fit)

    def validate(
        self, x_new: Any = None, *, rows: int = 400, draws: int = 1500, random_seed: Any = None
    ) -> Validation:
        """Test the conditional of a central posterior draw against NUTS, as `pgp.validate` does.

        Parameters
        ----------
        x_new : optional
            Where to compare. By default, a dozen points among the data.
        rows : int
            The most rows of the data to use.
        draws : int
            Draws in each of the four chains.
        """
        return validate_fit(self._fit, x_new, rows, draws, random_seed)

    def plot(self, x: Any = None, **kwargs: Any) -> Any:
        """Draw the fit with `plots.band`, `plots.groups` or `plots.surface`, whichever suits it."""
        return suitable(self)(self, x, **kwargs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the trace, the GP and its data to one netCDF file, for `pgp.load` or ArviZ."""
        storage.save(self._fit, path)

    def _noise(
        self, x: Any, table: Table, noise: bool, wrt: Any, sigma: Any, offset: Any
    ) -> prediction.Noise | None:
        if noise and wrt is not None:
            raise InputError("Noise has no derivative. Use wrt= or noise=True, not both.")
        if not noise and (sigma is not None or offset is not None):
            raise InputError(
                "sigma and offset describe new observations. Pass noise=True with them."
            )
        return prediction.noise_for(self._fit, x, table, sigma, offset) if noise else None

    def _view(self) -> View:
        fit = self._fit

        def summarise(new: Rows, names: Sequence[str], prob: float) -> pd.DataFrame:
            return prediction.summarise(
                fit, new, names, fit.trace.about(_PLOTTED_DRAWS), prob, None, True
            )

        def sample(new: Rows, names: Sequence[str], n: int, rng: np.random.Generator) -> Array:
            values = prediction.draw_components(fit, new, names, fit.trace.about(n)[:n], rng, True)
            return np.sum(list(values.values()), axis=0)

        site = fit.site
        y = site.data.y if isinstance(site, ObservedSite) and site.regression.in_memory else None
        return View(fit.components, fit.table, self.name, y, summarise, sample)

    def _sections(self) -> list[Section]:
        site, sizes = self._fit.site, self._fit.trace.posterior.sizes
        facts = {
            "components": ", ".join(component.name for component in site.components),
            "draws": f"{sizes['chain']} chains × {sizes['draw']:,}",
        }
        if isinstance(site, ObservedSite):
            facts["data"] = (
                f"{site.regression.size:,} rows, F integrated out ({site.regression.planner.covariance.name})"
            )
            facts["checks"] = (
                "use .posterior_predictive() and .leave_one_out(); PyMC's own draw a new F"
            )
        else:
            facts["data"] = f"{len(site.table):,} rows, F sampled"
        return [(f"Posterior of {self.name}", facts)]


def posterior(idata: xr.DataTree, name: str | None = None, *, model: Any = None) -> Posterior:
    """The posterior of a variable made by `GP.observe` or `GP.latent`.

    Neither the model nor `idata` is changed.

    Parameters
    ----------
    idata : xarray.DataTree
        From `pm.sample`.
    name : str, optional
        The variable, if the model has several.
    model : pymc.Model, optional
        By default, the model of the enclosing ``with`` block.

    Warns
    -----
    ApproximationWarning
        If a basis is too coarse for the hyperparameters that were found.
    """
    import pymc as pm

    model = model if model is not None else pm.Model.get_context(error_if_none=False)
    if model is None:
        raise InputError(
            "pgp.posterior needs the model. Call it inside `with model:`, or pass model=."
        )
    fit = Fit.find(idata, name, model)
    for errors in health.basis_errors(fit):
        if errors.too_coarse:
            warn(str(errors.finding()), ApproximationWarning)
    return Posterior(fit)


def load(path: str | os.PathLike[str], functions: Mapping[str, Any] | None = None) -> Posterior:
    """Open a fit that `Posterior.save` wrote. It needs no model, and runs nothing from the file.

    Parameters
    ----------
    path : str or path
        The netCDF file.
    functions : dict, optional
        Your own functions, under keys such as ``"f.mean"`` and ``"f.basis"``; the error for
        missing ones lists the keys. A function that used model variables takes them as further
        arguments, by name: ``lambda x, slope: slope * x``. They are checked against the saved fit.
    """
    return Posterior(storage.load(path, functions or {}))
