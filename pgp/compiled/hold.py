"""A copy through which no gradient passes, whether PyTensor or JAX is differentiating."""

from pgp.compiled.ops import Primitive
from pgp.compiled.routine import Routine
from pgp.core.arrays import Array


def hold(matrix: Array) -> tuple[Array]:
    """A copy of the matrix."""
    return (matrix.copy(),)


HOLD = Primitive(Routine(hold, "f2", "f2"), None, twin="hold")
