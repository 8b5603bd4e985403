"""Independent groups: a block-diagonal covariance."""

from pgp.covariance.blocks.structure import Blocks

__all__ = ["Blocks"]
