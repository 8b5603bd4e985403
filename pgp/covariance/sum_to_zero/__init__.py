"""Groups that sum to zero, from any covariance of the same groups before they are centred."""

from pgp.covariance.sum_to_zero.root import Centred, Support
from pgp.covariance.sum_to_zero.wrapper import SumToZero

__all__ = ["Centred", "SumToZero", "Support"]
