"""Inducing points: F is projected on its values at a few inputs."""

from pgp.covariance.inducing.option import Inducing
from pgp.covariance.inducing.structure import InducingStructure

__all__ = ["Inducing", "InducingStructure"]
