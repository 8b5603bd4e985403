"""The solver that lays out a fit's covariance again, without the model that it was laid out for."""

from pgp.covariance.base import Covariance
from pgp.plan.planner import Solver, approximation_in


def solver_of(covariance: Covariance) -> Solver:
    """An exact solver's name, or an approximation with the same neighbours or points."""
    approximation = approximation_in(covariance)
    return covariance.name if approximation is None else approximation.solver
