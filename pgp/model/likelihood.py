"""Adds a GP to the model with any likelihood: its values, sampled through a stand-in, and y."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.graph.replace import graph_replace

from pgp.backend.fuse import fuse
from pgp.core.arrays import Tensor, join, slices
from pgp.core.tree import tensors_in
from pgp.covariance.base import Covariance
from pgp.likelihoods.base import Likelihood
from pgp.model import declaration
from pgp.model.stand_in import GivenParameters, StandIn
from pgp.model.transformed import Reparameterisation
from pgp.model.tuning import Objective, fit_stand_in
from pgp.model.variable import guarded, sources_of, valid_or_impossible
from pgp.parameters.binding import Bind
from pgp.plan.observations import Observations
from pgp.plan.planner import Planner, Solver
from pgp.plan.responses import likelihood_at
from pgp.plan.sites import Latent, LatentSite
from pgp.terms import Component, terms_of, total_mean


def observe(
    name: str,
    components: tuple[Component, ...],
    data: Observations,
    likelihood: Likelihood,
    solver: Solver,
    y: Any,
    dims: Any,
) -> Any:
    """Register "<name>_latent", F as "<name>_f", and the observed variable, which is returned.

    `data` and `likelihood` come from `read_responses`. `y` is what the user passed.
    """
    model, registry = declaration.current_model("observe")
    declaration.require_first_use(model, registry, name, components)
    declaration.require_free_names(model, [f"{name}_latent", f"{name}_f"])
    table = data.table
    terms = terms_of(components, table)
    declaration.check_components(model, components, terms, table)
    at_start = declaration.at_start(model)
    at_start(likelihood_at(likelihood, table)).require_support(data.y, table.index)
    dim, labels = declaration.row_dimension(model, dims, len(table), data.kept)
    covariance = Planner(terms, table, None, solver, at_start, any_noise=True).covariance
    graphs = _Graphs(model, components, covariance, data, likelihood)
    stand_in = fit_stand_in(graphs.given, at_start, graphs.objective if graphs.sources else None)
    # A pm.Data for y stays in the graph and may be set. One for x is laid out once, and watched.
    live = isinstance(y, SharedVariable) and y.ndim == 1 and data.kept is None
    watched = [(source, then) for source, then in table.watched if not live or source is not y]
    law = Reparameterisation(model, covariance, graphs.white, *graphs.mapped(stand_in), watched)
    variable = law.variable()

    # Everything that can fail has been done, so the model is never left half changed.
    if labels is not None:
        model.add_coord(dim, labels)
    values = model.register_rv(variable, f"{name}_latent", default_transform=law)
    function = guarded(graphs.function(values), watched)
    function = pm.Deterministic(f"{name}_f", function, dims=dim and (dim,))
    observed = graphs.distribution(function)
    model.register_rv(observed, name, observed=y if live else data.y, dims=dim and (dim,))
    pairs = zip(covariance.latents, graphs.split(values), strict=True)
    latents = tuple(Latent.of(latent, own) for latent, own in pairs)
    site = LatentSite(
        observed.name, components, table, terms, latents, data, likelihood, covariance, stand_in
    )
    registry.add(model, site)
    return observed


class _Graphs:
    """The map from whitened values, built once for both the fit of the stand-in and sampling."""

    def __init__(
        self,
        model: Any,
        components: Sequence[Component],
        covariance: Covariance,
        data: Observations,
        likelihood: Likelihood,
    ) -> None:
        self.model = model
        self.covariance = covariance
        self.y = data.y
        self.likelihood = likelihood_at(likelihood, data.table)
        mean = total_mean(components, data.table)
        self.offset = data.offsets()
        self.shift = mean + self.offset
        length = len(data.y)
        self.white = _placeholder(covariance.white_size)
        self.slots = StandIn(
            pseudo=_placeholder(length),
            noise=_placeholder() if covariance.needs_equal_noise else _placeholder(length),
            predictor=_placeholder(length),
            powers=_placeholder(len(likelihood.scales())),
        )
        pseudo, noise = self.slots.at(self.likelihood, data.y)
        mapped = covariance.reparameterise(pseudo - self.shift, noise, self.white)
        log_density = valid_or_impossible(mapped.log_density, covariance.terms)
        # Zeros stand for a failure's NaN, which would turn the model's −∞ into NaN.
        values = pt.where(log_density > -np.inf, join(mapped.latents), 0.0)
        self._mapped = self._fused([values, log_density], [self.white, *tensors_in(self.slots)])
        self._values = self._mapped[0].type()
        function = mean + covariance.from_latents(self.split(self._values))
        (self._function,) = self._fused([function], [self._values])
        declared = tensors_in((covariance.terms, self.shift, self.likelihood))
        self.sources = sources_of(model, [*self._mapped, self._function, *declared])

    def split(self, values: Tensor) -> list[Tensor]:
        """A vector for each of the covariance's `latents`."""
        sizes = [latent.value_size for latent in self.covariance.latents]
        return [values[at] for at in slices(sizes)] if len(sizes) > 1 else [values]

    def mapped(self, stand_in: StandIn) -> list[Tensor]:
        """The latents joined, and the density of `white`, under this stand-in."""
        constants = map(pt.constant, vars(stand_in).values())
        given = dict(zip(tensors_in(self.slots), constants, strict=True))
        return graph_replace(self._mapped, given, strict=False)

    def function(self, values: Tensor) -> Tensor:
        """F at each row."""
        return graph_replace(self._function, {self._values: values})

    def distribution(self, function: Tensor) -> Any:
        """An unregistered variable for y."""
        unshifted = isinstance(self.offset, float) and self.offset == 0
        predictor = function if unshifted else function + self.offset
        return self.likelihood.distribution(predictor)

    def given(self, bind: Bind) -> GivenParameters:
        """The model with numbers."""
        covariance = self.covariance.bind(bind)
        return GivenParameters(covariance, bind(self.shift), bind(self.likelihood), self.y)

    def objective(self) -> Objective:
        """What guides the variables while the stand-in is fitted."""
        draw = np.random.default_rng(0).standard_normal(self.covariance.white_size)
        values, log_density = graph_replace(self._mapped, {self.white: pt.constant(draw)})
        variable = self.distribution(self.function(values))
        log_density += pm.logp(variable, self.y.astype(variable.dtype), warn_rvs=False).sum()
        return Objective(self.model, log_density, self.slots, self.sources)

    def _fused(self, outputs: Sequence[Tensor], placeholders: Sequence[Tensor]) -> list[Tensor]:
        return fuse(outputs, [*placeholders, *sources_of(self.model, outputs)])


def _placeholder(*shape: int) -> Tensor:
    return pt.tensor(shape=shape, dtype="float64")
