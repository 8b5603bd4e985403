"""The option with which users ask for Vecchia's approximation, and what all such options share."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

from pgp.covariance.base import Structure
from pgp.covariance.vecchia.layout import Layout
from pgp.covariance.vecchia.structure import VecchiaStructure
from pgp.errors import InputError
from pgp.inputs import Rows
from pgp.parameters.binding import Bind, unchanged
from pgp.parameters.values import count
from pgp.terms import Term


@dataclass(frozen=True, eq=False)
class ApproximateSolver:
    """An approximation that a user asks for. Its structures keep it, settled, as their `solver`."""

    unit: ClassVar[str]
    """What `size` counts."""
    most: ClassVar[int]
    """The limit on `size`."""

    scales: tuple[float, ...] | None = field(default=None, kw_only=True, repr=False)
    """Once settled, the lengths that the inputs were scaled by. They give the same layout again."""

    @property
    def size(self) -> int:
        """The number that sets both the accuracy and the cost."""
        raise NotImplementedError

    def resized(self, size: int) -> Self:
        """The same approximation with another `size`."""
        raise NotImplementedError

    def for_sampling(self) -> Self:
        """The approximation to use where F is sampled rather than integrated out."""
        return self

    def structure(self, terms: Sequence[Term], rows: Rows, typical: Bind = unchanged) -> Structure:
        """The terms approximated together. `typical` gives the lengthscales that scale the rows."""
        terms = tuple(terms)
        layout = Layout.of(typical(terms) if self.scales is None else terms, rows, self.scales)
        return replace(self, scales=tuple(layout.scales.tolist())).on(terms, layout)

    def on(self, terms: tuple[Term, ...], layout: Layout) -> Structure:
        """Like `structure`, for rows that are laid out already."""
        raise NotImplementedError


@dataclass(frozen=True)
class Vecchia(ApproximateSolver):
    """Vecchia's approximation, for many scattered points. Pass it as ``solver=``.

    The distinct inputs are put in an order that runs from coarse to fine, and each is conditioned
    only on its nearest earlier ones. Distances are measured in typical lengthscales, and the
    neighbours are found once. The result depends neither on the order of the rows nor on the units
    of the inputs. Trends, covariates and group effects stay exact.

    Parameters
    ----------
    neighbours : int
        How many earlier inputs each is conditioned on, at most 500. Prediction uses twice as many.
        Time grows with the number of rows, and with the square to the cube of this number. With
        one fewer than the number of distinct inputs, or more, the answer is exact.

    Examples
    --------
    >>> Vecchia(neighbours=30)
    Vecchia(neighbours=30)
    """

    unit = "neighbours"
    most = 500

    neighbours: int = 30

    def __post_init__(self) -> None:
        object.__setattr__(self, "neighbours", count(self.neighbours, "neighbours"))
        if self.neighbours > self.most:
            raise InputError(
                f"neighbours={self.neighbours} is over the limit of {self.most}. Between 15 "
                "and 60 serve most data. For the exact answer, leave out solver=."
            )

    @property
    def size(self) -> int:
        return self.neighbours

    def resized(self, size: int) -> Self:
        return replace(self, neighbours=size)

    def on(self, terms: tuple[Term, ...], layout: Layout) -> VecchiaStructure:
        return VecchiaStructure(terms, layout, self)
