"""Large scratch arrays for routines.

A gradient frees its arrays and the next one faults them in again, page by page, which can cost as
much as the arithmetic. NumPy asks Linux for huge pages to avoid that; Numba does not, so this does.
"""

import sys

import numpy as np
from numba import types

from pgp.compiled.routine import allocating
from pgp.core.arrays import Array

_ON_LINUX = sys.platform == "linux"
_WORTH_IT, _PAGE, _HUGE_PAGES = 1 << 19, 4096, 14
_advise = types.ExternalFunction("madvise", types.int32(types.intp, types.intp, types.int32))


@allocating
def allocate(size: int) -> Array:
    """An uninitialised vector."""
    vector = np.empty(size)
    if _ON_LINUX and size >= _WORTH_IT:
        start = np.intp(vector.ctypes.data)
        _advise(start - start % _PAGE, 8 * size, _HUGE_PAGES)
    return vector
