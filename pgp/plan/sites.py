"""What pgp remembers about each variable that `observe` or `latent` put in a model."""

from dataclasses import dataclass, field
from typing import Any

from pgp.core.arrays import Value
from pgp.core.tree import Node
from pgp.inputs import Table
from pgp.plan.problem import Problem
from pgp.terms import Component, Term

WEIGHTS, VALUES, GRID_VALUES = "weights", "values", "grid values"


class Piece(Node):
    """The sampled part of some terms of a latent GP, which `indexes` picks from its terms.

    `WEIGHTS` have shape (groups, K). `VALUES` have one value and one nugget variance for each
    row, or for each group at each distinct input if they sum to zero. `GRID_VALUES` have one
    nugget for each axis.
    """

    kind: str
    indexes: tuple[int, ...]
    values: Value
    nuggets: Value


@dataclass(frozen=True)
class ObservedSite:
    """A variable made by `observe`."""

    name: str
    problem: Problem

    @property
    def components(self) -> tuple[Component, ...]:
        """The GP's components."""
        return self.problem.components

    @property
    def table(self) -> Table:
        """The inputs."""
        return self.problem.rows


@dataclass(frozen=True)
class LatentSite:
    """A variable made by `latent`."""

    name: str
    components: tuple[Component, ...]
    table: Table
    terms: tuple[Term, ...]
    pieces: tuple[Piece, ...]


type Site = ObservedSite | LatentSite
type Use = tuple[Component, Table, Value | None]


@dataclass
class Registry:
    """A model's sites by name, and its components with any weights that can be shared."""

    sites: dict[str, Site] = field(default_factory=dict)
    components: dict[str, Use] = field(default_factory=dict)

    def earlier_use(self, model: Any, component: Component) -> Use | None:
        """The use of this name in `model`, or of this very component anywhere in its root."""
        same = (use for use in self.components.values() if use[0] is component)
        return self.components.get(model.name_for(component.name)) or next(same, None)


def registry_of(model: Any, create: bool = True) -> Registry:
    """The registry that lives, and dies, with the model."""
    state = vars(model.root)
    return state.setdefault("_pgp", Registry()) if create else state.get("_pgp", Registry())
