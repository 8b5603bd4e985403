"""Adds a GP's marginal distribution to the model as an observed variable."""

from typing import Any

import numpy as np
from pytensor.compile import SharedVariable

from pgp.conditioning.factored import Factored
from pgp.core.tree import tensors_in
from pgp.errors import warn
from pgp.model import declaration
from pgp.model.marginal import Marginal
from pgp.plan.problem import Layout, Problem, shifts
from pgp.plan.sites import ObservedSite
from pgp.solvers.base import Describer
from pgp.solvers.merged import Merging


def observe(name: str, problem: Problem, y: Any, dims: Any) -> Any:
    """Register the variable. `y` is what the user passed, which may be a `pm.Data`."""
    model, registry = declaration.current_model("observe")
    declaration.require_free_names(model, [name])
    for component in problem.components:
        if registry.earlier_use(model, component):
            raise declaration.second_use(component.name)
    table, data = problem.rows, problem.data
    problem.require_memory()
    declaration.check_components(model, problem.components, problem.terms, table)
    # A pm.Data for y stays in the graph and may be set. One for x is laid out once, and watched.
    live = isinstance(y, SharedVariable) and y.ndim == 1 and data.kept is None
    law = Marginal(
        problem, _careful(model, problem), [w for w in table.watched if not live or w[0] is not y]
    )
    observed = problem.summary.triangle[:, -1] if problem.summary else y if live else data.y
    dim, labels = declaration.row_dimension(
        model, None if problem.summary else dims, law.length, data.kept
    )
    variable = law.variable()
    if labels is not None:
        model.add_coord(dim, labels)
    model.register_rv(variable, name, observed=observed, dims=dim and (dim,))
    registry.sites[variable.name] = ObservedSite(variable.name, problem)
    for component in problem.components:
        registry.components[model.name_for(component.name)] = (component, table, None)
    return variable


def _careful(model: Any, problem: Problem) -> Layout:
    """The layout that `condition` would settle on at the starting values.

    It also raises now for noise-free data that no hyperparameters could explain.
    """
    noise_free, layout = problem.exact.any(), problem.layout
    if not noise_free and not layout.holds_features:
        return layout
    bind, finite = declaration.at_start(model), all(term.kernel.finite for term in problem.terms)
    if noise_free and not finite and tensors_in(problem.terms):
        assert layout.structure is not None
        components, data = bind((problem.components, problem.data))
        merging = Merging(layout.structure.cells, 1.0 - problem.exact, problem.exact)
        merging.check(data.y - sum(shifts(components, data)), Describer(problem.rows.index))
        return layout
    try:
        with np.errstate(all="ignore"):
            start = Factored(problem, bind)
    except ValueError:
        if noise_free:
            raise
        return layout  # the start itself is at fault, which the sampler will report
    if not getattr(start.solver, "inner", start.solver).dropped:
        return start.layout
    if finite and (subspace := problem.alternative("features")):
        return subspace
    warn("The covariance of the data is singular, so logp is −inf for the sampler. Use sigma > 0.")
    return start.layout
