"""A product kernel on a complete grid: the covariance is K₁ ⊗ K₂ ⊗ …"""

from pgp.covariance.kronecker.grid import enclosing_grid
from pgp.covariance.kronecker.structure import Kronecker

__all__ = ["Kronecker", "enclosing_grid"]
