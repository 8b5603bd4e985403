"""Runs pgp's Ops inside graphs that Numba compiles."""

from hashlib import sha256
from typing import Any

import numba
import numpy as np
from llvmlite import binding
from numba.core import cgutils
from numba.extending import intrinsic
from pytensor.link.numba.cache import compile_numba_function_src
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key

from pgp.compiled.ops import Callback, Primitive
from pgp.compiled.routine import Routine


def _call_by_symbol(routine: Routine) -> Any:
    """Call the routine's machine code by name.

    An ordinary call would copy its code into the graph and optimise it again at each level of
    wrapping, for every model.
    """
    signature = routine.signature
    result = routine.compiled().overloads[signature.args]
    address = result.library.get_pointer_to_function(result.fndesc.llvm_func_name)
    binding.add_symbol(routine.name, address)

    @intrinsic
    def call(typing_context: Any, arguments: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, packed: Any) -> Any:
            values = [
                context.cast(builder, value, given, wanted)
                for value, given, wanted in zip(
                    cgutils.unpack_tuple(builder, packed[0]), arguments, signature.args, strict=True
                )
            ]
            convention = context.call_conv
            kind = convention.get_function_type(signature.return_type, signature.args)
            callee = cgutils.get_or_insert_function(builder.module, kind, routine.name)
            status, returned = convention.call_function(
                builder, callee, signature.return_type, signature.args, values
            )
            with cgutils.if_unlikely(builder, status.is_error):
                convention.return_status_propagate(builder, status)
            return returned

        return signature.return_type(arguments), generate

    return call


@register_funcify_and_cache_key(Primitive)
def _funcify_primitive(op: Primitive, node: Any, **_: Any) -> tuple[Any, str]:
    routine = op.forward
    names = [f"x{k}" for k in range(len(node.inputs))]
    arguments = [
        f"np.ascontiguousarray({name})" if value.ndim else f"{name}.item()"
        for name, value in zip(names, node.inputs, strict=True)
    ] + [repr(constant) for constant in routine.constants]
    results = [
        f"out[{k}]" if value.ndim else f"np.array(out[{k}])" for k, value in enumerate(node.outputs)
    ]
    source = (
        f"def {op}({', '.join(names)}):\n"
        f"    out = call(({', '.join(arguments)},))\n"
        f"    return {', '.join(results)}\n"
    )
    scope = {"np": np, "call": _call_by_symbol(routine), "__name__": __name__}
    function = compile_numba_function_src(source, str(op), global_env=scope)
    return numba_njit(function), sha256((routine.name + source).encode()).hexdigest()


@register_funcify_and_cache_key(Callback)
def _funcify_callback(op: Callback, **_: Any) -> tuple[Any, None]:
    def run(vector: Any) -> Any:
        return np.ascontiguousarray(op.function(vector))

    @numba_njit
    def callback(vector: Any) -> Any:
        with numba.objmode(result="float64[::1]"):
            result = run(vector)
        return result

    return callback, None
