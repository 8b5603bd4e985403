"""Markov kernels on one column, in O(N) through their exact state-space form."""

from pgp.covariance.state_space.structure import StateSpace

__all__ = ["StateSpace"]
