"""Vecchia's approximation: each row is conditioned on its nearest earlier rows only."""

from pgp.covariance.vecchia.option import ApproximateSolver, Vecchia
from pgp.covariance.vecchia.structure import VecchiaStructure

__all__ = ["ApproximateSolver", "Vecchia", "VecchiaStructure"]
