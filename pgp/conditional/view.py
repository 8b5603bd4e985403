"""What the plots need to know of a `Conditional` or a `Posterior`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pandas as pd

from pgp.core.arrays import Array
from pgp.inputs import Rows, Table
from pgp.terms import Component


class Response(Protocol):
    """The total and the data on one scale, that of y with each row's exposure taken out.

    Counts with an offset by row are rates, successes are proportions, and an additive offset by row
    is subtracted. Where an offset cannot be taken out of y, the curve is at its average.
    """

    label: str
    """The scale in words, for an axis."""
    is_link: bool
    """Whether this is also the scale of F."""
    classes: tuple[Any, ...] | None
    """What y = 0, 1, … stand for, if y is a class."""
    y: Array | None
    """The fit's data."""

    def expected(self, new: Rows, names: Sequence[str], prob: float) -> pd.DataFrame:
        """The summary of E[y | F], with the sum of these components as F."""

    def sample(self, new: Rows, names: Sequence[str], n: int, rng: np.random.Generator) -> Array:
        """(n, L) joint draws of that."""

    def observed(
        self, new: Rows, prob: float, sigma: Any = None, offset: Any = None
    ) -> pd.DataFrame:
        """The summary of new observations."""

    def held_out(self, new: Table, offset: Any = None) -> Array | None:
        """The y in a new table, with NaN where it is missing, or None if it has no such column."""


@dataclass(frozen=True)
class View:
    """The data, and ways to ask about a sum of components at new rows."""

    components: tuple[Component, ...]
    table: Table
    name: str
    y: Array | None
    """As it was observed. The name of its column, if it had one, is `table.response`."""
    summarise: Callable[[Rows, Sequence[str], float], pd.DataFrame]
    sample: Callable[[Rows, Sequence[str], int, np.random.Generator], Array]
    response: Response | None = None
    """None if there is no model of y, as after `latent`."""
