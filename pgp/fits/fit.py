"""A site of a model together with a trace: one exact conditional for each draw."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import numpy as np
from pytensor.graph.basic import Constant
from threadpoolctl import ThreadpoolController

from pgp.conditioning.known_values import LatentMoments, layout_for
from pgp.conditioning.moments import Moments
from pgp.core.tree import tensors_in
from pgp.errors import InputError
from pgp.fits.progress import tracked
from pgp.fits.trace import Draw, Trace
from pgp.plan.latent import LatentLayout
from pgp.plan.sites import LatentSite, ObservedSite, Site, registry_of

_WORTH_THREADS = 1e9  # operations for one draw


class Fit:
    """What every result of a `Posterior` is computed from."""

    def __init__(self, site: Site, trace: Trace) -> None:
        self.site, self.trace = site, trace
        self.components, self.table = site.components, site.table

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
        site, trace = sites[name or next(iter(sites))], Trace(idata, model.root)
        if isinstance(site, ObservedSite):
            site = _as_sampled(site, trace)
        fit = cls(site, trace)
        trace.bind(trace.positions(1)[0])(fit.declaration)  # says now if a variable is missing
        return fit

    @property
    def declaration(self) -> tuple[Any, ...]:
        """Everything of the site that may hold tensors."""
        site = self.site
        return site.components, site.problem.data if isinstance(site, ObservedSite) else site.pieces

    def at(self, draw: Draw) -> Moments | LatentMoments:
        """The conditional for one draw."""
        site, bind = self.site, self.trace.bind(draw)
        if isinstance(site, ObservedSite):
            return Moments(site.problem, bind)
        tensors = tensors_in(site.pieces)
        values = dict(zip(tensors, self.trace.evaluate(tensors, draw), strict=True))
        pieces = [
            p.replace(values=values[p.values], nuggets=values.get(p.nuggets)) for p in site.pieces
        ]
        return LatentMoments(bind(site.components), bind(site.terms), pieces, self._layouts)

    def each(
        self, draws: Sequence[Draw], description: str, progressbar: bool
    ) -> Iterator[tuple[Draw, Any]]:
        """The conditionals in turn, so that memory does not grow with their number."""
        # On small matrices, BLAS threads spend longer waiting for each other than working.
        with _thread_pools().limit(limits=1) if self._flops < _WORTH_THREADS else nullcontext():
            for draw in tracked(draws, description, progressbar):
                yield draw, self.at(draw)

    @cached_property
    def _layouts(self) -> list[LatentLayout | None]:
        assert isinstance(self.site, LatentSite)
        return [layout_for(piece, self.site.terms, self.table) for piece in self.site.pieces]

    @property
    def _flops(self) -> float:
        if isinstance(self.site, ObservedSite):
            return self.site.problem.cost(self.site.problem.layout)[0]
        return sum(layout.flops for layout in self._layouts if layout)


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def _as_sampled(site: ObservedSite, trace: Trace) -> ObservedSite:
    """The site with the y that the sampler saw, which `pm.set_data` may have changed."""
    problem, idata = site.problem, trace.idata
    live = not isinstance(trace.model.rvs_to_values[trace.model[site.name]], Constant)
    if "observed_data" not in idata.children or site.name not in idata["observed_data"]:
        return site
    seen = idata["observed_data"][site.name].to_numpy()
    declared = problem.summary.triangle[:, -1] if problem.summary else problem.data.y
    if seen.shape == declared.shape and np.allclose(seen, declared, rtol=1e-9, atol=0):
        return site
    if not live or seen.shape != declared.shape:
        raise InputError(
            f"This trace was sampled with other data for {site.name!r} than the model has. Pass "
            "the model that it came from, or sample again."
        )
    return ObservedSite(
        site.name, replace(problem, data=problem.data.replace(y=seen.astype(float)))
    )
