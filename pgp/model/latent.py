"""Adds a GP's values to the model as latent variables, for any likelihood."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.raise_op import CheckAndRaise

from pgp.core.arrays import LOG_2PI, Value, shape_of, take
from pgp.core.limits import require_memory
from pgp.errors import NotMercerError
from pgp.inputs import Table
from pgp.model import declaration
from pgp.model.variable import Law, Watched, centred_normal, guarded
from pgp.plan.latent import LatentLayout
from pgp.plan.sites import GRID_VALUES, VALUES, WEIGHTS, LatentSite, Piece, Registry
from pgp.solvers.base import Structure
from pgp.solvers.kronecker import Kronecker
from pgp.terms import Component, Term, total_mean

_WORTH_SPLITTING = 2e7  # operations for a gradient
_MOST_LABELS = 100_000
_NOT_MERCER = (
    "The kernel is not positive semi-definite at these hyperparameters. Narrow their priors."
)


def latent(
    name: str, components: tuple[Component, ...], table: Table, dims: Any, centered: bool
) -> Any:
    """Register the free variables and F(table), and return the latter."""
    model, registry = declaration.current_model("latent")
    terms = tuple(term for component in components for term in component.terms(table))
    declaration.require_free_names(model, [name])
    declaration.check_components(model, components, terms, table)
    samplers = [
        s for c in components for s in _samplers(model, registry, c, terms, table, centered)
    ]
    declaration.require_free_names(model, [name, *(n for s in samplers for n in s.names)])
    dim, labels = declaration.row_dimension(model, dims, len(table))
    total = total_mean(components, table)
    # Everything that can fail has been done, so the model is never left half changed.
    if labels is not None:
        model.add_coord(dim, labels)
    pieces = []
    for sampler in samplers:
        piece, values = sampler.register(model)
        pieces.append(piece)
        total = total + values
    total = pt.specify_shape(guarded(total, table.watched), (len(table),))
    variable = pm.Deterministic(name, total, dims=dim and (dim,))
    registry.sites[variable.name] = LatentSite(
        variable.name, components, table, terms, tuple(pieces)
    )
    for component in components:
        own = [piece for piece in pieces if terms[piece.indexes[0]].name == component.name]
        weights = own[0].values if component.in_weight_space else None
        registry.components[model.name_for(component.name)] = (component, table, weights)
    return variable


class _Weights:
    """A finite term, through its weights."""

    def __init__(
        self, stem: str, index: int, term: Term, table: Table, centered: bool, shared: Value
    ) -> None:
        self.stem, self.index, self.term, self.table, self.shared = stem, index, term, table, shared
        self.scale = term.scale(table)
        self.width = shape_of(self.scale)[0]
        require_memory(
            3 * len(table) * self.width, "The feature matrix", "Use observe, or fewer rows."
        )
        self.features, self.centered = term.features(table), centered
        self.names = [f"{stem}_weights", f"{stem}_coefficients"][
            : 0 if shared is not None else 1 + centered
        ]

    def register(self, model: Any) -> tuple[Piece, Value]:
        term, table = self.term, self.table
        weights = (
            self._free(model).reshape((-1, self.width)) if self.shared is None else self.shared
        )
        coefficients = term.centre(weights, table) * self.scale
        if term.by:
            values = (self.features * coefficients[table.groups(term.by).codes]).sum(axis=1)
        else:
            values = pt.dot(self.features, coefficients[0])
        return Piece(kind=WEIGHTS, indexes=(self.index,), values=weights, nuggets=0.0), values

    def _free(self, model: Any) -> Value:
        term, dims, scale = self.term, [], self.scale
        if term.by:
            dims.append(_group_dimension(model, term, self.table))
        if self.width > 1 or not term.by:
            wanted = f"{self.stem}_basis"
            dims.append(
                declaration.add_dimension(model, wanted, range(self.width), f"{wanted}_index")
            )
        shape = tuple(len(model.coords[dim]) for dim in dims)
        if not self.centered:
            weights = centred_normal(1.0, shape, self.table.watched)
            return model.register_rv(weights, self.names[0], dims=tuple(dims))
        scale = pt.maximum(abs(scale), 1e-150)  # a spectrum may underflow
        coefficients = centred_normal(scale, shape, self.table.watched)
        coefficients = model.register_rv(coefficients, self.names[1], dims=tuple(dims))
        return pm.Deterministic(self.names[0], coefficients / scale, dims=dims)


class _Values:
    """Terms of infinite rank, through their values at the distinct inputs."""

    def __init__(
        self,
        stem: str,
        indexes: Sequence[int],
        terms: Sequence[Term],
        layout: LatentLayout,
        table: Table,
        centered: bool,
    ) -> None:
        layout.require_memory()
        self.stem, self.indexes, self.layout, self.table = stem, tuple(indexes), layout, table
        self.ingredients = layout.structure.ingredients([term.independent() for term in terms])
        self.centered, self.may_fail = centered, any(term.is_custom for term in terms)
        self.names = [f"{stem}_values" if centered else f"{stem}_whitened"]

    def register(self, model: Any) -> tuple[Piece, Value]:
        structure, size = self.layout.structure, len(self.layout.structure.cells)
        ingredients = [pt.as_tensor(ingredient) for ingredient in self.ingredients]
        dims, nuggets = self._dimension(model), structure.colour(ingredients, pt.zeros(size))[1]
        if self.centered:
            values = model.register_rv(
                _Centred(structure, ingredients, self.table.watched).variable(),
                self.names[0],
                dims=dims,
            )
        else:
            # A factorisation that fails makes this scale invalid: logp is −inf, and drawing raises.
            sd = pt.where(pt.isnan(nuggets.sum()), -1.0, 1.0) if self.may_fail else 1.0
            white = centred_normal(sd, (size,), self.table.watched)
            white = model.register_rv(white, self.names[0], dims=dims)
            values, nuggets = structure.colour(ingredients, white)
        on_grid = isinstance(structure, Kronecker)
        piece = Piece(
            kind=GRID_VALUES if on_grid else VALUES,
            indexes=self.indexes,
            values=self.layout.on_support(values),
            nuggets=nuggets if on_grid else take(nuggets, structure.cells.scatter),
        )
        return piece, take(piece.values, self.layout.of_row)

    def _dimension(self, model: Any) -> tuple[str] | None:
        """For grouped values, a coordinate that shows each one's group and place in it."""
        term, rows = self.layout.term, self.layout.structure.rows
        if not term.by or len(rows) > _MOST_LABELS:
            return None
        _group_dimension(model, term, self.table)
        groups = rows.groups(term.by)
        place = pd.Series(groups.codes).groupby(groups.codes).cumcount()
        labels = list(zip(groups.levels[groups.codes].tolist(), place.tolist(), strict=True))
        return (
            declaration.add_dimension(model, f"{self.stem}_point", labels, f"{self.stem}_cell"),
        )


class _Centred(Law):
    """The values themselves, with their Gaussian density."""

    label = "LatentGP"

    def __init__(
        self, structure: Structure, ingredients: Sequence[Value], watched: Watched
    ) -> None:
        self.watched = watched
        self.structure, self.parameters, self.length = (
            structure,
            tuple(ingredients),
            len(structure.cells),
        )

    def draw(self, parameters: Any, rng: Any) -> tuple[Any, Value]:
        rng, white = pt.random.normal(size=(self.length,), rng=rng, return_next_rng=True)
        values, nuggets = self.structure.colour(parameters, white)
        return rng, CheckAndRaise(NotMercerError, _NOT_MERCER)(values, ~pt.isnan(nuggets.sum()))

    def logp(self, parameters: Any, value: Value) -> Value:
        white, logdet = self.structure.whiten(parameters, None, value[:, None])
        deviance = self.length * LOG_2PI + logdet + (white**2).sum()
        return pt.where(pt.isnan(deviance), -np.inf, -0.5 * deviance)


def _samplers(
    model: Any,
    registry: Registry,
    component: Component,
    terms: Sequence[Term],
    table: Table,
    centered: bool,
) -> list[_Weights | _Values]:
    shared = _shared_weights(model, registry, component, table)
    own = [k for k, term in enumerate(terms) if term.name == component.name]
    finite = [k for k in own if terms[k].kernel.finite]
    layouts = _layouts([k for k in own if k not in finite], terms, table)
    several = len(finite) + len(layouts) > 1
    stems = {k: f"{component.name}_{own.index(k)}" if several else component.name for k in own}
    return [
        *(_Weights(stems[k], k, terms[k], table, centered, shared) for k in finite),
        *(
            _Values(stems[ks[0]], ks, [terms[k] for k in ks], layout, table, centered)
            for ks, layout in layouts
        ),
    ]


def _layouts(
    indexes: list[int], terms: Sequence[Term], table: Table
) -> list[tuple[list[int], LatentLayout]]:
    """The terms together, which needs fewest variables, unless apart they are far cheaper."""
    if not indexes:
        return []
    together = LatentLayout([terms[k] for k in indexes], table)
    if len(indexes) > 1 and together.flops > _WORTH_SPLITTING:
        apart = [([k], LatentLayout([terms[k]], table)) for k in indexes]
        if 4 * sum(layout.flops for _, layout in apart) < together.flops:
            return apart
    return [(indexes, together)]


def _shared_weights(
    model: Any, registry: Registry, component: Component, table: Table
) -> Value | None:
    """The weights from this component's earlier use, if there was one."""
    use = registry.earlier_use(model, component)
    if use is None:
        return None
    earlier, first, weights = use
    if earlier is not component or weights is None:
        raise declaration.second_use(component.name)
    (before,), (now,) = component.terms(first), component.terms(table)
    kinds = [
        [rows.kind(key) for key in t.reads(rows).numeric]
        for t, rows in ((before, first), (now, table))
    ]
    if kinds[0] != kinds[1] or (
        now.by and not first.groups(before.by).levels.equals(table.groups(now.by).levels)
    ):
        raise declaration.second_use(component.name)
    return weights


def _group_dimension(model: Any, term: Term, table: Table) -> str:
    name = "_".join(key if isinstance(key, str) else f"column{key}" for key in term.by)
    return declaration.add_dimension(
        model, name, table.groups(term.by).levels.tolist(), f"{term.name}_{name}"
    )
