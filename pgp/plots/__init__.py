"""Matplotlib figures. Each function accepts axes and returns them.

A `fit` is a `Posterior` or a `Conditional`. Bands hold `prob` of the noise-free function, from
about 200 posterior draws.
"""

from pgp.plots.fitted import band, components, groups, surface
from pgp.plots.unfitted import basis, prior

__all__ = ["band", "basis", "components", "groups", "prior", "surface"]
