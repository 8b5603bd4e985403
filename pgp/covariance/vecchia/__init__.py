"""Vecchia's approximation: each row is conditioned on its nearest earlier rows only."""

from pgp.covariance.vecchia.option import Vecchia
from pgp.covariance.vecchia.structure import VecchiaStructure

__all__ = ["Vecchia", "VecchiaStructure"]
