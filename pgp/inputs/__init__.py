"""Turns what users bring into checked float64 columns and group codes, once, at the door."""

from pgp.inputs.pairs import Pairs
from pgp.inputs.rows import Groups, Key, On, Rows, Stacked
from pgp.inputs.table import Table

__all__ = ["Groups", "Key", "On", "Pairs", "Rows", "Stacked", "Table"]
