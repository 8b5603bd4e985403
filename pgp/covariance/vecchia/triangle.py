"""The sparse matrix A = I − B, where row i of B holds the weights of variable i's neighbours.

A is triangular once its rows and columns are taken in `order`.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from pgp.backend.ops import Primitive
from pgp.backend.pointers import Pointer, at
from pgp.backend.routine import Routine, inner_sum, require_shape
from pgp.core.arrays import Array, Value


@inner_sum
def sweep(
    weights: Array, values: Pointer, columns: int, sets: Array, order: Array,
    transposed: int, inverse: int, out: Pointer,
) -> None:  # fmt: skip
    """Write A, Aᵀ, A⁻¹ or A⁻ᵀ times the values to `out`."""
    length, count = weights.shape
    for k in range(length * columns):
        out[k] = values[k]
    source = out if inverse else values
    sign = 1.0 if inverse else -1.0
    for step in range(length):
        i = order[length - 1 - step if transposed else step] if inverse else step
        if columns == 1 and transposed:
            value = sign * source[i]
            for place in range(count):
                out[sets[i, place]] += weights[i, place] * value
        elif columns == 1:
            total = 0.0
            for place in range(count):
                total += weights[i, place] * source[sets[i, place]]
            out[i] += sign * total
        else:
            for place in range(count):
                weight = sign * weights[i, place]
                written = at(out, columns * (sets[i, place] if transposed else i))
                read = at(source, columns * (i if transposed else sets[i, place]))
                for k in range(columns):
                    written[k] += weight * read[k]


def apply_triangle(
    weights: Array, values: Array, sets: Array, order: Array, transposed: int, inverse: int,
    out: Array,
) -> None:  # fmt: skip
    """A, Aᵀ, A⁻¹ or A⁻ᵀ times the values."""
    sweep(weights, at(values, 0), values.shape[1], sets, order, transposed, inverse, at(out, 0))


def apply_triangle_gradient(
    weights: Array, values: Array, sets: Array, order: Array, transposed: int, inverse: int,
    out: Array, seed: Array, d_weights: Array, d_values: Array,
) -> None:  # fmt: skip
    """The pullback of `apply_triangle`."""
    columns = values.shape[1]
    sweep(weights, at(seed, 0), columns, sets, order, 1 - transposed, inverse, at(d_values, 0))
    sign = 1.0 if inverse else -1.0
    own = at(d_values, 0) if inverse else at(seed, 0)
    others = at(out, 0) if inverse else at(values, 0)
    if transposed:
        own, others = others, own
    for i in range(len(weights)):
        for place in range(weights.shape[1]):
            neighbour = sets[i, place]
            total = own[i * columns] * others[neighbour * columns] if columns else 0.0
            for k in range(1, columns):
                total += own[i * columns + k] * others[neighbour * columns + k]
            d_weights[i, place] = sign * total


def depth_first(sets: Array, order: Array, visited: Array, path: Array) -> None:
    """An order with each variable after its neighbours, and otherwise as near as may be to storage.

    `visited` counts the places of each set that have been followed, and is −1 before the first.
    """
    length, width = sets.shape
    for i in range(length):
        visited[i] = -1
    done = 0
    for start in range(length):
        if visited[start] >= 0:
            continue
        visited[start] = 0
        path[0] = start
        depth = 0
        while depth >= 0:
            i = path[depth]
            if visited[i] == width:
                order[done] = i
                done += 1
                depth -= 1
                continue
            neighbour = sets[i, visited[i]]
            visited[i] += 1
            if visited[neighbour] < 0:
                visited[neighbour] = 0
                depth += 1
                path[depth] = neighbour


def _shapes(weights: Array, values: Array, sets: Array, *_: Any) -> list[Any]:
    require_shape(weights, (len(sets), sets.shape[1] - 1))
    require_shape(values, (len(sets), None))
    return [values.shape]


def _gradient_shapes(weights: Array, values: Array, *_: Any) -> list[Any]:
    return [weights.shape, values.shape]


DEPTH_FIRST = Routine(depth_first, "i2", "i1 i1 i1", lambda sets: [(len(sets),)] * 3)
FORWARD = Routine(apply_triangle, "f2 f2 i2 i1 i0 i0", "f2", _shapes)
BACKWARD = Routine(apply_triangle_gradient, "f2 f2 i2 i1 i0 i0 f2 f2", "f2 f2", _gradient_shapes)
APPLY = Primitive(
    FORWARD,
    BACKWARD,
    results=1,
    gradients=2,
    twin="pgp.covariance.vecchia.jax_twins:apply_triangle",
)


@dataclass(frozen=True)
class Triangle:
    """A Gaussian vector x whose innovations Ax are independent, with these variances."""

    weights: Value
    variances: Value
    sets: Array
    order: Array

    def whiten(self, values: Value) -> Value:
        """The innovations in units of their standard deviations."""
        return self._apply(values) / self.variances[:, None] ** 0.5

    def root_times(self, white: Value) -> Value:
        """The inverse of `whiten`."""
        return self._apply(white * self.variances[:, None] ** 0.5, inverse=True)

    def precision_times(self, values: Value) -> Value:
        """The precision matrix times the values."""
        return self._apply(self._apply(values) / self.variances[:, None], transposed=True)

    def covariance_times(self, values: Value) -> Value:
        """The inverse of `precision_times`."""
        solved = self._apply(values, transposed=True, inverse=True)
        return self._apply(solved * self.variances[:, None], inverse=True)

    def whitening_matrix(self) -> sparse.csr_array:
        """The matrix of `whiten`."""
        entries = np.column_stack([-self.weights, np.ones(len(self.sets))])
        entries /= np.sqrt(self.variances)[:, None]
        return sparse_rows(entries, self.sets, len(self.sets))

    def _apply(self, values: Value, transposed: bool = False, inverse: bool = False) -> Value:
        return APPLY(self.weights, values, self.sets, self.order, int(transposed), int(inverse))[0]


def sweep_order(sets: Array) -> Array:
    """An order in which A is triangular, and which a sweep follows with few cache misses."""
    return DEPTH_FIRST(sets)[0]


def sparse_rows(entries: Array, columns: Array, width: int) -> sparse.csr_array:
    """The matrix with these entries in these columns of each row."""
    starts = np.arange(len(entries) + 1) * entries.shape[1]
    return sparse.csr_array((entries.ravel(), columns.ravel(), starts), (len(entries), width))
