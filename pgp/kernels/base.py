"""What every kernel provides, and sums and products of kernels."""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from pgp.core.arrays import Array, Value, is_tensor, join, namespace, row_products
from pgp.core.limits import require_memory
from pgp.core.tree import Node, describe_call
from pgp.errors import InputError
from pgp.inputs import Key, On, Pairs, Rows, Table
from pgp.parameters.values import NON_NEGATIVE, PerGroup, number, per_row, times


class Jet(NamedTuple):
    """k(x, x′) with its derivatives by one column of x, of x′, and of both."""

    value: Value
    left: Value = 0.0
    right: Value = 0.0
    both: Value = 0.0

    def plus(self, other: "Jet") -> "Jet":
        """The jet of a sum."""
        return Jet(*(a + b for a, b in zip(self, other, strict=True)))

    def times(self, other: "Jet") -> "Jet":
        """The jet of a product."""
        a, b = self, other
        return Jet(
            a.value * b.value,
            a.left * b.value + a.value * b.left,
            a.right * b.value + a.value * b.right,
            a.both * b.value + a.left * b.right + a.right * b.left + a.value * b.both,
        )


class RadialForm(NamedTuple):
    """A kernel as sd² times a standard profile of the scaled distance between fixed points."""

    order: int
    """0 for the squared exponential, and ν + ½ for a Matérn profile."""
    columns: list[Array]
    lengthscales: list[Value]
    sd: Value


class Kernel(Node):
    """A covariance function. Call it, add it, multiply it, or pass it to `pgp.GP`.

    Only calling, `diag`, ``+`` and ``*`` are public. The other methods are how pgp's solvers
    use a kernel; for a kernel of your own, use `Custom`.
    """

    sd: Value
    on: On = None
    shown: tuple[str, ...] = ("sd",)

    def __call__(self, x: Any, x2: Any = None) -> Value:
        """The (N, M) covariance matrix between `x` and `x2`, or of `x` with itself.

        It is an array when the hyperparameters are numbers, and a tensor otherwise.
        """
        rows = Table.read(x)
        self.covariance(Pairs.diagonal(rows))  # reading x first settles what x2 must hold
        other = rows if x2 is None else rows.like(x2)
        require_memory(4 * len(rows) * len(other), "This covariance matrix", "Use fewer points.")
        return self.covariance(Pairs.matrix(rows, other))

    def diag(self, x: Any) -> Value:
        """The variance k(x, x) at each point."""
        return self.covariance(Pairs.diagonal(Table.read(x)))

    def __add__(self, other: Any) -> "Kernel":
        if not isinstance(other, Kernel):
            if isinstance(other, int) and other == 0:  # where the built-in sum starts
                return self
            raise InputError(f"A kernel cannot be added to {other!r}. Add kernels.Constant(sd).")
        return Sum(self.addends() + other.addends())

    __radd__ = __add__

    def __mul__(self, other: Any) -> "Kernel":
        if not isinstance(other, Kernel):
            variance = number(other, "A kernel's multiplier", NON_NEGATIVE)
            return self.rescaled(namespace(variance).sqrt(variance))
        for scalar, kernel in ((self, other), (other, self)):
            amplitude = scalar.as_amplitude()
            if amplitude is not None and not isinstance(amplitude, PerGroup):
                return kernel.rescaled(amplitude)
        parts = [k.parts if isinstance(k, Product) else (k,) for k in (self, other)]
        return Product(parts[0] + parts[1])

    __rmul__ = __mul__

    def __repr__(self) -> str:
        return describe_call(self, *self.shown)

    @property
    def finite(self) -> bool:
        """Whether the kernel is a finite sum Σ f_k(x) f_k(x′), given by `features` and `scale`."""
        return False

    def covariance(self, pairs: Pairs) -> Value:
        """The kernel at each pair."""
        raise NotImplementedError

    def jet(self, pairs: Pairs, wrt: Key) -> Jet:
        """The kernel and its derivatives by the column `wrt`."""
        if wrt not in pairs.left.keys(self.on):
            return Jet(self.covariance(pairs))
        raise InputError(
            f"{self!r} has no derivative by {wrt!r} that pgp can give: its functions are too "
            "rough, or its formula is the user's own. Use Matern32 or a smoother kernel, or ask "
            "for the derivative of the other components."
        )

    def features(self, rows: Rows) -> Value:
        """For a finite kernel, the (N, K) functions before scaling."""
        raise NotImplementedError

    def slopes(self, rows: Rows, wrt: Key) -> Array:
        """The derivatives of `features`."""
        raise NotImplementedError

    def scale(self, rows: Rows) -> Value:
        """The features' scales: (K,), or (N, K) with hyperparameters per group."""
        raise NotImplementedError

    def rescaled(self, factor: Value) -> "Kernel":
        """The kernel with its amplitude multiplied by `factor`."""
        return self.replace(sd=times(self.sd, factor))

    def as_amplitude(self) -> Value | None:
        """The amplitude, if the kernel is nothing but a constant."""
        return None

    def addends(self) -> tuple["Kernel", ...]:
        """Kernels whose sum this is."""
        return (self,)

    def factors(self, rows: Rows) -> tuple["Kernel", ...]:
        """Kernels whose product this is, split by column as far as the formula allows."""
        return (self,)

    def radial_form(self, rows: Rows) -> RadialForm | None:
        """The form that fused loops evaluate, if the kernel has it on these rows."""
        return None

    def state_space(self, rows: Rows) -> tuple[int, Key, Value] | None:
        """For a Markov kernel: its order, column and rate. Order 0 is Brownian, with its origin."""
        return None


def at_pairs(value: Value, pairs: Pairs) -> Value:
    """A hyperparameter for each pair. Pairs across groups are masked later, so any value does."""
    return value.at(pairs.left)[pairs.i] if isinstance(value, PerGroup) else value


def uniform_scale(sd: Value, rows: Rows, width: int) -> Value:
    """The scale of `width` features that share one amplitude."""
    return as_column(sd, rows) * np.ones(width)


def as_column(value: Value, rows: Rows) -> Value:
    """A hyperparameter that broadcasts against (N, K)."""
    return per_row(value, rows)[:, None] if isinstance(value, PerGroup) else value


class FiniteKernel(Kernel):
    """A kernel that is defined by its features."""

    @property
    def finite(self) -> bool:
        return True

    def covariance(self, pairs: Pairs) -> Value:
        left, right = (self.features(rows) * self.scale(rows) for rows in (pairs.left, pairs.right))
        return _inner_products(left, right, pairs)

    def jet(self, pairs: Pairs, wrt: Key) -> Jet:
        (a, da), (b, db) = (
            (self.features(rows) * self.scale(rows), self.slopes(rows, wrt) * self.scale(rows))
            for rows in (pairs.left, pairs.right)
        )
        return Jet(*(_inner_products(u, v, pairs) for u, v in ((a, b), (da, b), (a, db), (da, db))))


def _inner_products(left: Value, right: Value, pairs: Pairs) -> Value:
    if pairs.is_matrix:
        return namespace(left, right).dot(left, right.T)
    if is_tensor(left) or is_tensor(right):
        return (left[pairs.i] * right[pairs.j]).sum(axis=-1)
    return np.einsum("...k,...k->...", left[pairs.i], right[pairs.j])


class Combination(Kernel):
    """Several kernels joined into one."""

    parts: tuple[Kernel, ...]

    def __init__(self, parts: Sequence[Kernel]) -> None:
        super().__init__(parts=tuple(parts))

    @property
    def finite(self) -> bool:
        return all(part.finite for part in self.parts)


class Sum(Combination):
    """k₁ + k₂. Its features are the parts' features side by side."""

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.parts))

    def covariance(self, pairs: Pairs) -> Value:
        return reduce(operator.add, (part.covariance(pairs) for part in self.parts))

    def jet(self, pairs: Pairs, wrt: Key) -> Jet:
        return reduce(Jet.plus, (part.jet(pairs, wrt) for part in self.parts))

    def features(self, rows: Rows) -> Value:
        return join([part.features(rows) for part in self.parts], axis=1)

    def slopes(self, rows: Rows, wrt: Key) -> Array:
        return np.hstack([part.slopes(rows, wrt) for part in self.parts])

    def scale(self, rows: Rows) -> Value:
        scales = [part.scale(rows) for part in self.parts]
        if any(scale.ndim == 2 for scale in scales):
            scales = [scale * np.ones((len(rows), 1)) for scale in scales]
        return join(scales, axis=-1)

    def rescaled(self, factor: Value) -> Kernel:
        return Sum([part.rescaled(factor) for part in self.parts])

    def addends(self) -> tuple[Kernel, ...]:
        return self.parts


class Product(Combination):
    """k₁ k₂. Its features are all products of one feature from each part."""

    def __repr__(self) -> str:
        return " * ".join(f"({p!r})" if isinstance(p, Sum) else repr(p) for p in self.parts)

    def covariance(self, pairs: Pairs) -> Value:
        return reduce(operator.mul, (part.covariance(pairs) for part in self.parts))

    def jet(self, pairs: Pairs, wrt: Key) -> Jet:
        return reduce(Jet.times, (part.jet(pairs, wrt) for part in self.parts))

    def features(self, rows: Rows) -> Value:
        return reduce(row_products, (part.features(rows) for part in self.parts))

    def slopes(self, rows: Rows, wrt: Key) -> Array:
        return product_slopes([(p.features(rows), p.slopes(rows, wrt)) for p in self.parts])

    def scale(self, rows: Rows) -> Value:
        return reduce(row_products, (part.scale(rows) for part in self.parts))

    def rescaled(self, factor: Value) -> Kernel:
        return Product([self.parts[0].rescaled(factor), *self.parts[1:]])

    def factors(self, rows: Rows) -> tuple[Kernel, ...]:
        return tuple(factor for part in self.parts for factor in part.factors(rows))


def product_slopes(factors: Sequence[tuple[Array, Array]]) -> Array:
    """The derivative of the row products of several (features, slopes) pairs."""
    values, slopes = factors[0]
    for features, their_slopes in factors[1:]:
        slopes = row_products(slopes, features) + row_products(values, their_slopes)
        values = row_products(values, features)
    return slopes
