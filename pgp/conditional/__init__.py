"""The only Gaussian conditioning: behind `pgp.Conditional`, and each draw of a `pgp.Posterior`."""

from pgp.conditional.analytic import Conditional, Weights

__all__ = ["Conditional", "Weights"]
