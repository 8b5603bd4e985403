"""Gaussian processes for PyMC, declared once in weight space or kernel space."""

from importlib.metadata import version

from pgp import bases, datasets, kernels, likelihoods, plots, priors
from pgp.conditional import Conditional
from pgp.core.limits import set_memory_limit
from pgp.covariance.inducing import Inducing
from pgp.covariance.vecchia import Vecchia
from pgp.errors import (
    ApproximationWarning,
    DomainError,
    InconsistentDataError,
    InputError,
    NotMercerError,
    TooLargeError,
)
from pgp.inputs.functionals import Average, Slope
from pgp.parameters.values import PerGroup
from pgp.process import GP
from pgp.results import Posterior, load, posterior
from pgp.validation.against_mcmc import validate
from pgp.validation.calibration import calibrate

__version__ = version("pgp")

__all__ = [
    "GP",
    "ApproximationWarning",
    "Average",
    "Conditional",
    "DomainError",
    "InconsistentDataError",
    "Inducing",
    "InputError",
    "NotMercerError",
    "PerGroup",
    "Posterior",
    "Slope",
    "TooLargeError",
    "Vecchia",
    "bases",
    "calibrate",
    "datasets",
    "kernels",
    "likelihoods",
    "load",
    "plots",
    "posterior",
    "priors",
    "set_memory_limit",
    "validate",
]
