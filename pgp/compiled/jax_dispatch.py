"""Runs pgp's Ops inside graphs that JAX compiles."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from pytensor.graph.basic import Constant
from pytensor.link.jax.dispatch import jax_funcify

from pgp.compiled import jax_routines
from pgp.compiled.ops import Callback, Primitive


@jax_funcify.register(Primitive)
def _funcify_primitive(op: Primitive, node: Any, **_: Any) -> Callable[..., Any]:
    forward = op.reverses or op
    twin, taken = getattr(jax_routines, op.twin), len(forward.forward.inputs.split())
    # Layouts are integer constants, and JAX needs their values while it traces.
    layout = {
        k: v.data
        for k, v in enumerate(node.inputs[:taken])
        if isinstance(v, Constant) and v.dtype == "int64"
    }

    def run(*values: Any) -> Any:
        return twin(*(layout.get(k, value) for k, value in enumerate(values)))

    def unwrap(outputs: Any) -> Any:
        return outputs[0] if len(outputs) == 1 else outputs

    def results(rest: Any, *varied: Any) -> Any:
        return run(*varied, *rest)[: forward.n_results]

    def gradient(*values: Any) -> Any:
        split = forward.n_gradients
        pullback = jax.vjp(partial(results, values[split:taken]), *values[:split])[1]
        return unwrap(pullback(tuple(map(jax.numpy.asarray, values[-forward.n_results :]))))

    return gradient if op.reverses else lambda *values: unwrap(run(*values))


@jax_funcify.register(Callback)
def _funcify_callback(op: Callback, **_: Any) -> Callable[..., Any]:
    result = jax.ShapeDtypeStruct((op.length,), np.float64)
    return lambda vector: jax.pure_callback(lambda v: op.function(np.asarray(v)), result, vector)
