"""Immutable declarations whose symbolic parts can be replaced by a posterior draw."""

from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
from pytensor.graph.basic import Variable

from pgp.core.arrays import is_tensor


class Node:
    """A kernel, basis or component: fields holding numbers, tensors, tuples and other nodes."""

    __array_ufunc__ = None  # so that `np.float64(2) * kernel` reaches `__rmul__`

    def __init__(self, **fields: Any) -> None:
        self.__dict__.update(fields)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"{type(self).__name__} is immutable. Declare a new one.")

    def replace(self, **fields: Any) -> Self:
        """A copy with other values in some fields, which are not checked again."""
        copy = object.__new__(type(self))
        copy.__dict__.update(self.__dict__, **fields)
        return copy


_HOLDERS = (Node, tuple, Variable)


def walk(value: Any) -> Iterator[Any]:
    """Every node and field value within `value`, parents first."""
    yield value
    if isinstance(value, Node | tuple):
        for child in value if isinstance(value, tuple) else vars(value).values():
            yield from walk(child)


def tensors_in(value: Any) -> list[Any]:
    """The distinct tensors within `value`."""
    return list(dict.fromkeys(item for item in walk(value) if is_tensor(item)))


def rewrite[T](value: T, change: Callable[[Any], Any]) -> T:
    """A copy of `value` with `change` applied to each tensor and node, children first."""
    if isinstance(value, Node):
        fields = {
            name: rewrite(field, change)
            for name, field in vars(value).items()
            if isinstance(field, _HOLDERS)
        }
        return change(value.replace(**fields))
    if isinstance(value, tuple):
        return tuple(rewrite(item, change) for item in value)  # type: ignore[return-value]
    return change(value) if is_tensor(value) else value


def describe(value: Any) -> str:
    """A short text for a field's value."""
    if is_tensor(value):
        names = [value.name] if value.name else list(dict.fromkeys(_named_ancestors(value)))
        return names[0] if value.name else f"<from {', '.join(names) or 'a tensor'}>"
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, np.ndarray | tuple):
        items = value.tolist() if isinstance(value, np.ndarray) else value
        if len(items) > 6 or getattr(value, "ndim", 1) > 1:
            return f"<{' × '.join(map(str, getattr(value, 'shape', [len(items)])))} values>"
        return f"[{', '.join(describe(item) for item in items)}]"
    return repr(value)


def describe_call(node: Node, *fields: str) -> str:
    """The node as a call with these fields, and `on` if it has one."""
    arguments = [f"{name}={describe(getattr(node, name))}" for name in fields]
    on = getattr(node, "on", None)
    if on is not None:
        arguments.append(f"on={describe(on[0] if len(on) == 1 else on)}")
    return f"{type(node).__name__}({', '.join(arguments)})"


def _named_ancestors(tensor: Any) -> Iterator[str]:
    for parent in tensor.owner.inputs if tensor.owner else ():
        yield from [parent.name] if parent.name else _named_ancestors(parent)
