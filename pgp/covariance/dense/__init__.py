"""No structure: one covariance matrix."""

from pgp.covariance.dense.structure import Dense

__all__ = ["Dense"]
