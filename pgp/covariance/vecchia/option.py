"""The option with which users ask for Vecchia's approximation."""

from collections.abc import Sequence
from dataclasses import dataclass

from pgp.core.arrays import Array
from pgp.covariance.vecchia.layout import Layout
from pgp.covariance.vecchia.structure import VecchiaStructure
from pgp.errors import InputError
from pgp.inputs import Rows
from pgp.parameters.binding import Bind, unchanged
from pgp.parameters.values import count
from pgp.terms import Term

MOST_NEIGHBOURS = 500


@dataclass(frozen=True)
class Vecchia:
    """Vecchia's approximation, for many scattered points. Pass it as ``solver=``.

    The distinct inputs are put in an order that runs from coarse to fine, and each is conditioned
    only on its nearest earlier ones. Distances are measured in typical lengthscales, and the
    neighbours are found once. The result depends neither on the order of the rows nor on the units
    of the inputs.

    Parameters
    ----------
    neighbours : int
        How many earlier inputs each is conditioned on, at most 500. Prediction uses twice as many.
        Time grows with the number of rows, and with the square to the cube of this number. With
        one fewer than the number of distinct inputs, or more, the answer is exact.

    Examples
    --------
    >>> solver = Vecchia(neighbours=30)
    """

    neighbours: int = 30

    def __post_init__(self) -> None:
        object.__setattr__(self, "neighbours", count(self.neighbours, "neighbours"))
        if self.neighbours > MOST_NEIGHBOURS:
            raise InputError(
                f"neighbours={self.neighbours} is over the limit of {MOST_NEIGHBOURS}. Between 15 "
                "and 60 serve most data. For the exact answer, leave out solver=."
            )

    def structure(
        self,
        terms: Sequence[Term],
        rows: Rows,
        typical: Bind = unchanged,
        scales: Array | None = None,
    ) -> VecchiaStructure:
        """The approximation to the sum of `terms` on `rows`.

        `typical` gives numbers for the hyperparameters, which scale the inputs. The `scales` of an
        earlier structure take their place, and give the same neighbours again.
        """
        terms = tuple(terms)
        layout = Layout.of(typical(terms) if scales is None else terms, rows, scales)
        return VecchiaStructure(terms, layout, self.neighbours)
