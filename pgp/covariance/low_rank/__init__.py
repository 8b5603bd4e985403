"""Any covariance plus terms of low rank, joined by Woodbury's identity."""

from pgp.covariance.low_rank.designs import Design, Features, Points, design_for
from pgp.covariance.low_rank.wrapper import LowRank

__all__ = ["Design", "Features", "LowRank", "Points", "design_for"]
