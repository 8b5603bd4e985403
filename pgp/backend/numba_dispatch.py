"""Runs pgp's Ops inside graphs that Numba compiles."""

from typing import Any

import numba
import numpy as np
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key

from pgp.backend.ops import Callback, Hold, Primitive, unwrap


@register_funcify_and_cache_key(Primitive)
@register_funcify_and_cache_key(Callback)
def _funcify_through_python(op: Any, node: Any, **_: Any) -> tuple[Any, None]:
    """Take the GIL and call `perform`, which checks the shapes. `fuse` is the fast way."""
    kinds = [
        numba.types.Array(numba.from_dtype(np.dtype(x.dtype)), x.ndim, "C") for x in node.outputs
    ]
    kind = kinds[0] if len(kinds) == 1 else numba.types.Tuple(kinds)

    def perform(inputs: Any) -> Any:
        storage: list[Any] = [[None] for _ in kinds]
        op.perform(node, inputs, storage)
        return unwrap([np.require(cell[0], requirements="CW") for cell in storage])

    @numba_njit
    def call(*inputs: Any) -> Any:
        with numba.objmode(outputs=kind):
            outputs = perform(inputs)
        return outputs

    return call, None


@register_funcify_and_cache_key(Hold)
def _funcify_hold(op: Hold, **_: Any) -> tuple[Any, str]:
    @numba_njit
    def hold(value: Any) -> Any:
        return value

    return hold, "pgp_hold"
