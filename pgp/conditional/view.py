"""What the plots need to know of a `Conditional` or a `Posterior`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from pgp.core.arrays import Array
from pgp.inputs import Rows, Table
from pgp.terms import Component


@dataclass(frozen=True)
class View:
    """The data, and two ways to ask about a sum of components at new rows."""

    components: tuple[Component, ...]
    table: Table
    name: str
    y: Array | None
    summarise: Callable[[Rows, Sequence[str], float], pd.DataFrame]
    sample: Callable[[Rows, Sequence[str], int, np.random.Generator], Array]
