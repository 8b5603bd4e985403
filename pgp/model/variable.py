"""A PyMC random variable defined by a graph that draws it and a graph of its log density."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable, _support_point
from pymc.logprob.abstract import _logprob
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.random.basic import NormalRV

from pgp.core.arrays import Array, Value, is_tensor
from pgp.core.tree import rewrite, tensors_in
from pgp.errors import InputError

type Watched = Sequence[tuple[Any, Array]]

_STALE = (
    "pm.set_data changed the inputs of a GP, whose algebra was laid out for the old ones. To "
    "predict, set them back and use pgp.posterior(idata).predict(new_x); to refit, build the "
    "model again."
)


class Law:
    """How a vector is distributed, given `parameters`: a tree of numbers and tensors."""

    label = "GP"
    parameters: Any
    length: int
    watched: Watched = ()

    def draw(self, parameters: Any, rng: Any) -> tuple[Any, Value]:
        """The next generator and a draw."""
        raise NotImplementedError

    def logp(self, parameters: Any, value: Value) -> Value:
        """The joint log density."""
        raise NotImplementedError

    def variable(self) -> Any:
        """An unregistered random variable with this law."""
        tensors = tensors_in(self.parameters)
        rng = pt.random.shared_rng(seed=None)
        inner_rng, inner = rng.type(), [tensor.type() for tensor in tensors]
        next_rng, value = self.draw(self.given(inner), inner_rng)
        cores = [f"({','.join(f'd{k}x{a}' for a in range(t.ndim))})" for k, t in enumerate(tensors)]
        op = GaussianProcessRV(
            [inner_rng, *inner],
            [next_rng, pt.specify_shape(value, (self.length,))],
            extended_signature=f"{','.join(['[rng]', *cores])}->[rng],(n)",
        )
        op.law, op._print_name = self, (self.label, f"\\operatorname{{{self.label}}}")
        return op(rng, *tensors)

    def given(self, tensors: Sequence[Any]) -> Any:
        """The parameters with other tensors in place of their own."""
        replacements = dict(zip(tensors_in(self.parameters), tensors, strict=True))
        return rewrite(
            self.parameters, lambda item: replacements[item] if is_tensor(item) else item
        )


class GaussianProcessRV(SymbolicRandomVariable):
    """The Op of a `Law`."""

    law: Law
    name = "gaussian_process"

    # Two laws can share a drawing graph and differ in density.
    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) is True and getattr(other, "law", None) is getattr(
            self, "law", None
        )

    def __hash__(self) -> int:
        return super().__hash__()


@_logprob.register(GaussianProcessRV)
def _log_density(
    op: GaussianProcessRV, values: Sequence[Any], rng: Any, *tensors: Any, **_: Any
) -> Any:
    require_unchanged(op.law.watched)  # nutpie would hide the message of a check in the graph
    return op.law.logp(op.law.given(tensors), values[0])


@_support_point.register(GaussianProcessRV)
def _start(op: GaussianProcessRV, rv: Any, *_: Any) -> Any:
    return pt.zeros(op.law.length)


class _WatchingNormalRV(NormalRV):
    watched: Watched = ()


@_logprob.register(_WatchingNormalRV)
def _normal_density(
    op: _WatchingNormalRV, values: Sequence[Any], rng: Any, size: Any, mean: Any, sd: Any, **_: Any
) -> Any:
    require_unchanged(op.watched)
    return pm.Normal.logp(values[0], mean, sd)


def centred_normal(sd: Value, shape: tuple[int, ...], watched: Watched) -> Any:
    """An unregistered N(0, sd²), which refuses to be sampled if any `pm.Data` has changed."""
    plain = pm.Normal.dist(guarded(0.0, watched), sd, shape=shape)
    if not watched:
        return plain
    op = _WatchingNormalRV(dtype=plain.dtype)
    op.watched = watched
    return op.make_node(*plain.owner.inputs).outputs[1]


def require_unchanged(watched: Watched) -> None:
    """Raise if any `pm.Data` no longer holds the value that was read."""
    if not all(np.array_equal(data.get_value(borrow=True), value) for data, value in watched):
        raise InputError(_STALE)


def guarded(value: Value, watched: Watched) -> Value:
    """`value`, which raises when evaluated if any `pm.Data` has changed."""
    conditions = []
    for data, original in watched:
        now, then = data.ravel(), pt.constant(original.ravel())
        common = pt.minimum(now.size, original.size)
        conditions.append(
            pt.eq(now.size, original.size) & pt.all(pt.eq(now[:common], then[:common]))
        )
    if not conditions:
        return value
    return CheckAndRaise(InputError, _STALE)(pt.as_tensor(value, dtype="float64"), *conditions)
