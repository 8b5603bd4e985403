"""The PyTensor Ops that run routines and Python functions."""

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType, disconnected_type
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op

from pgp.compiled.routine import DTYPES, Routine
from pgp.core.arrays import Value


class _Dispatched(Op):
    """Registers the back ends on first use, since importing them edits the warning filters."""

    def make_node(self, *inputs: Any) -> Apply:
        _register_back_ends()
        return self._node(*inputs)

    def _node(self, *inputs: Any) -> Apply:
        raise NotImplementedError

    def __setstate__(self, state: dict[str, Any]) -> None:
        _register_back_ends()
        self.__dict__.update(state)


class Primitive(_Dispatched):
    """A routine as an Op, differentiable if it has a `backward` routine.

    The first outputs are results and the rest are a tape. `backward` takes the inputs, the
    outputs and a cotangent for each result, and returns a gradient for each of the first inputs.
    `twin` names the function of `pgp.compiled.jax_routines` that does the same in JAX.
    """

    __props__ = ("forward", "backward", "twin", "reverses")

    def __init__(
        self,
        forward: Routine,
        backward: Routine | None,
        twin: str,
        reverses: "Primitive | None" = None,
    ) -> None:
        self.forward, self.backward, self.twin, self.reverses = forward, backward, twin, reverses

    def __str__(self) -> str:
        return self.forward.function.__name__

    @property
    def n_results(self) -> int:
        """How many outputs carry a gradient."""
        known = len(self.forward.inputs.split()) + len(self.forward.outputs.split())
        return len(self.backward.inputs.split()) - known if self.backward else 0

    @property
    def n_gradients(self) -> int:
        """How many inputs receive a gradient."""
        return len(self.backward.outputs.split()) if self.backward else 0

    def _node(self, *inputs: Any) -> Apply:
        tensors = [
            _as_tensor(value, DTYPES[code[0]])
            for value, code in zip(inputs, self.forward.inputs.split(), strict=True)
        ]
        outputs = [
            pt.tensor(dtype=DTYPES[code[0]], shape=(None,) * int(code[1]))
            for code in self.forward.outputs.split()
        ]
        return Apply(self, tensors, outputs)

    def perform(self, node: Apply, inputs: Sequence[Any], output_storage: list[Any]) -> None:
        for cell, value in zip(output_storage, self.forward(*inputs), strict=True):
            cell[0] = np.asarray(value)

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        """Only results depend differentiably, and only on the first inputs."""
        return [
            [i < self.n_gradients and o < self.n_results for o in range(len(node.outputs))]
            for i in range(len(node.inputs))
        ]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        assert self.backward is not None
        seeds = [
            pt.zeros_like(result) if isinstance(seed.type, DisconnectedType) else seed
            for result, seed in zip(outputs[: self.n_results], cotangents, strict=False)
        ]
        reverse = _Gradient(self.backward, None, self.twin, reverses=self)
        gradients = reverse(*inputs, *outputs, *seeds, return_list=True)
        return gradients + [disconnected_type() for _ in inputs[len(gradients) :]]


class _Gradient(Primitive):
    def _node(self, *inputs: Any) -> Apply:
        # Each gradient has its input's shape. Saying so with `specify_shape` compiles for seconds.
        node = super()._node(*inputs)
        return Apply(self, node.inputs, [x.type() for x in node.inputs[: len(node.outputs)]])

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[True] * len(node.outputs) for _ in node.inputs]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        raise NotImplementedError(
            "pgp's solvers have first derivatives only. For a Hessian, take finite differences "
            "of the gradient."
        )


class Callback(_Dispatched):
    """A Python function from one vector to another of known length, without a gradient."""

    def __init__(self, function: Callable[[Any], Any], length: int) -> None:
        self.function, self.length = function, length

    def _node(self, *inputs: Any) -> Apply:
        output = pt.tensor(dtype="float64", shape=(self.length,))
        return Apply(self, [pt.as_tensor(inputs[0])], [output])

    def perform(self, node: Apply, inputs: Sequence[Any], output_storage: list[Any]) -> None:
        output_storage[0][0] = self.function(inputs[0])


def _as_tensor(value: Value, dtype: str) -> Any:
    if isinstance(value, pt.TensorVariable):
        return value.astype(dtype)
    return pt.constant(np.asarray(value, dtype=dtype, order="C"))


def _register_back_ends() -> None:
    import_module("pgp.compiled.numba_dispatch")
    if "pgp.compiled.jax_dispatch" not in sys.modules:
        import_module("pgp.compiled.jax_hook").register_when_imported()
