"""A site of a model together with a trace: one exact conditional for each draw."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from pytensor.graph.basic import Constant
from threadpoolctl import ThreadpoolController

from pgp.conditional.gaussian import Gaussian
from pgp.conditional.latent import GivenLatents
from pgp.core.arrays import is_tensor
from pgp.core.progress import tracked
from pgp.core.tree import tensors_in
from pgp.errors import InputError
from pgp.fits.trace import Draw, Trace
from pgp.plan.sites import ObservedSite, Site, registry_of

_WORTH_THREADS = 1e9  # operations for one draw


class Fit:
    """What every result of a `Posterior` is computed from."""

    def __init__(self, site: Site, trace: Trace) -> None:
        self.site = site
        self.trace = trace
        self.components = site.components
        self.table = site.table

    @classmethod
    def find(cls, idata: Any, name: str | None, model: Any) -> "Fit":
        """The fit of the model's variable `name`, or of its only GP variable."""
        sites = registry_of(model, create=False).sites
        if name is not None and name not in sites:
            name = model.name_for(name)
        if not sites or (name not in sites if name is not None else len(sites) > 1):
            raise InputError(
                f"Name one of this model's observe or latent variables: {list(sites)}."
                if sites
                else "This model has no variable made by observe or latent. Pass the model where "
                "they were called, and not a copy from pm.do or pm.observe."
            )
        site = sites[name or next(iter(sites))]
        trace = Trace(idata, model.root)
        if isinstance(site, ObservedSite):
            site = _as_sampled(site, trace)
        fit = cls(site, trace)
        first = trace.positions(1)[0]
        trace.bind(first)((site.components, site.data))  # says now if a variable is missing
        trace.evaluate(fit._sampled, first)
        return fit

    def at(self, draw: Draw) -> Gaussian | GivenLatents:
        """The conditional for one draw."""
        site = self.site
        bind = self.trace.bind(draw)
        if isinstance(site, ObservedSite):
            return Gaussian(site.regression, bind)
        values = dict(zip(self._sampled, self.trace.evaluate(self._sampled, draw), strict=True))

        def value(item: Any) -> Any:
            return values[item] if is_tensor(item) else item

        latents = [
            replace(a, values=value(a.values), nuggets=value(a.nuggets)) for a in site.latents
        ]
        return GivenLatents(site.components, latents, bind)

    def each(
        self, draws: Sequence[Draw], description: str, progressbar: bool
    ) -> Iterator[tuple[Draw, Any]]:
        """The conditionals in turn, so that memory does not grow with their number."""
        # On small matrices, BLAS threads spend longer waiting for each other than working.
        with _thread_pools().limit(limits=1) if self._flops < _WORTH_THREADS else nullcontext():
            for draw in tracked(draws, description, progressbar):
                yield draw, self.at(draw)

    @property
    def _sampled(self) -> list[Any]:
        """The tensors of the latents."""
        latents = () if isinstance(self.site, ObservedSite) else self.site.latents
        return tensors_in(tuple((latent.values, latent.nuggets) for latent in latents))

    @property
    def _flops(self) -> float:
        if isinstance(self.site, ObservedSite):
            planner = self.site.regression.planner
            return planner.cost(planner.covariance).flops
        return sum(latent.covariance.cost().flops for latent in self.site.latents)


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def _as_sampled(site: ObservedSite, trace: Trace) -> ObservedSite:
    """The site with the y that the sampler saw, which `pm.set_data` may have changed."""
    regression = site.regression
    idata = trace.idata
    live = not isinstance(trace.model.rvs_to_values[trace.model[site.name]], Constant)
    if "observed_data" not in idata.children or site.name not in idata["observed_data"]:
        return site
    seen = idata["observed_data"][site.name].to_numpy()
    declared = regression.observed
    rounding = max(1e-9, np.finfo(np.result_type(seen, np.float32)).eps)
    if seen.shape == declared.shape and np.allclose(seen, declared, rtol=rounding, atol=0):
        return site
    if not live or seen.shape != declared.shape:
        raise InputError(
            f"This trace was sampled with other data for {site.name!r} than the model has. Pass "
            "the model that it came from, or sample again."
        )
    return ObservedSite(
        site.name, replace(regression, data=site.data.replace(y=seen.astype(float)))
    )
