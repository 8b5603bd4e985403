"""A Numba function with a fixed signature, compiled when it is first needed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numba
import numpy as np
from numba import types

# Reassociation lets sums vectorise. The flags that assume no NaN or inf are left off.
FAST_MATH = {"contract", "reassoc", "nsz"}
DTYPES = {"f": "float64", "i": "int64"}


def inner[F: Callable[..., Any]](function: F) -> F:
    """Compile a helper of routines. It may not allocate, so it needs no reference counting."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return numba.njit(error_model="numpy", fastmath={"contract"}, **options)(function)


def inlined[F: Callable[..., Any]](function: F) -> F:
    """Like `inner`, for a helper that is merged into its caller, whose values stay in registers."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return numba.njit(error_model="numpy", fastmath={"contract"}, forceinline=True, **options)(
        function
    )


def inner_sum[F: Callable[..., Any]](function: F) -> F:
    """Like `inner`, for a helper whose sums may be taken in any order."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return numba.njit(error_model="numpy", fastmath=FAST_MATH, **options)(function)


def allocating[F: Callable[..., Any]](function: F) -> F:
    """Like `inner`, for a helper that makes arrays."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(error_model="numpy", fastmath={"contract"}, **options)(function)


@dataclass(frozen=True)
class Routine:
    """A function of C-contiguous arrays that returns a tuple.

    `inputs` and `outputs` list a dtype letter and a number of axes for each value, as in
    ``"f2 i1 f0"``. With `unroll`, a tuple of that length is the last argument: its length is a
    compile-time constant, which lets short loops be unrolled.
    """

    function: Callable[..., Any]
    inputs: str
    outputs: str
    unroll: int = 0

    @property
    def name(self) -> str:
        """A symbol that identifies the function and its signature."""
        parts = [self.function.__module__, self.function.__name__, self.inputs, self.outputs]
        return "_".join([*parts, str(self.unroll)]).replace(".", "_").replace(" ", "")

    @property
    def constants(self) -> tuple[tuple[int, ...], ...]:
        """The arguments that follow the caller's."""
        return ((0,) * self.unroll,) if self.unroll else ()

    @property
    def signature(self) -> Any:
        """The Numba signature."""
        arguments = [_numba_type(code, readonly=True) for code in self.inputs.split()]
        arguments += [numba.typeof(constant) for constant in self.constants]
        results = [_numba_type(code, readonly=False) for code in self.outputs.split()]
        return types.Tuple(results)(*arguments)

    def compiled(self) -> Any:
        """The Numba dispatcher."""
        return _compile(self)

    def __call__(self, *values: Any) -> tuple[Any, ...]:
        """Run the compiled function on NumPy values."""
        arguments = [
            np.asarray(value, dtype=DTYPES[code[0]], order="C")[()]
            for value, code in zip(values, self.inputs.split(), strict=True)
        ]
        return self.compiled()(*arguments, *self.constants)


def _numba_type(code: str, readonly: bool) -> Any:
    scalar = getattr(types, DTYPES[code[0]])
    return scalar if code[1] == "0" else types.Array(scalar, int(code[1]), "C", readonly=readonly)


@cache
def _compile(routine: Routine) -> Any:
    options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    try:
        return numba.njit(routine.signature, cache=True, **options)(routine.function)
    except RuntimeError:  # no folder to cache in is writable
        return numba.njit(routine.signature, **options)(routine.function)
