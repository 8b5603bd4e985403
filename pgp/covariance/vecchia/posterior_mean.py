"""The mean of F given pseudo-observations, by preconditioned conjugate gradients.

The approximate root alone would miss the mean by many posterior standard deviations when the data
are strong, and by an amount that changes with the hyperparameters.
"""

from typing import Any

from pgp.backend.ops import Primitive
from pgp.backend.pointers import Pointer, at
from pgp.backend.routine import Routine, inner_sum, require_shape
from pgp.core.arrays import Array, Value
from pgp.covariance.vecchia.triangle import Triangle, sweep

TOLERANCE = 1e-9
MOST_STEPS = 200
"""Stopping short slows the sampler, but leaves the density exact: any mean will do for that."""


@inner_sum
def _conjugate_gradients(
    weights: Array, variances: Array, precisions: Array, values: Pointer,
    root_weights: Array, root_variances: Array, sets: Array, order: Array,
    solved: Array, work: Array,
) -> None:  # fmt: skip
    length = len(solved)
    residual = at(work, 0)
    direction = at(residual, length)
    half = at(direction, length)
    product = at(half, length)
    for i in range(length):
        solved[i] = 0.0
        direction[i] = 0.0
        residual[i] = values[i]
    previous = 1.0
    target = 0.0
    for step in range(MOST_STEPS):
        sweep(root_weights, residual, 1, sets, order, 1, 1, half)
        error = 0.0
        for i in range(length):
            error += half[i] * root_variances[i] * half[i]
            half[i] *= root_variances[i]
        if step == 0:
            target = TOLERANCE**2 * error
        if not error > target:
            return
        sweep(root_weights, half, 1, sets, order, 0, 1, product)
        for i in range(length):
            direction[i] = product[i] + error / previous * direction[i]
        sweep(weights, direction, 1, sets, order, 0, 0, half)
        for i in range(length):
            half[i] /= variances[i]
        sweep(weights, half, 1, sets, order, 1, 0, product)
        curvature = 0.0
        for i in range(length):
            product[i] += precisions[i] * direction[i]
            curvature += direction[i] * product[i]
        for i in range(length):
            solved[i] += error / curvature * direction[i]
            residual[i] -= error / curvature * product[i]
        previous = error


def solve_posterior(
    weights: Array, variances: Array, precisions: Array, values: Array,
    root_weights: Array, root_variances: Array, sets: Array, order: Array,
    solved: Array, work: Array,
) -> None:  # fmt: skip
    """The values solved by the prior's precision plus `precisions`."""
    _conjugate_gradients(
        weights, variances, precisions, at(values, 0),
        root_weights, root_variances, sets, order, solved, work,
    )  # fmt: skip


def solve_posterior_gradient(
    weights: Array, variances: Array, precisions: Array, values: Array,
    root_weights: Array, root_variances: Array, sets: Array, order: Array,
    solved: Array, unused: Array, seed: Array,
    d_weights: Array, d_variances: Array, d_precisions: Array, d_values: Array, work: Array,
) -> None:  # fmt: skip
    """The pullback of `solve_posterior`, whose result does not depend on the preconditioner."""
    _conjugate_gradients(
        weights, variances, precisions, at(seed, 0),
        root_weights, root_variances, sets, order, d_values, work,
    )  # fmt: skip
    for i in range(len(solved)):
        innovation = solved[i]
        adjoint = d_values[i]
        for place in range(weights.shape[1]):
            innovation -= weights[i, place] * solved[sets[i, place]]
            adjoint -= weights[i, place] * d_values[sets[i, place]]
        innovation /= variances[i]
        adjoint /= variances[i]
        for place in range(weights.shape[1]):
            neighbour = sets[i, place]
            d_weights[i, place] = adjoint * solved[neighbour] + innovation * d_values[neighbour]
        d_variances[i] = innovation * adjoint
        d_precisions[i] = -solved[i] * d_values[i]


def _shapes(
    weights: Array, variances: Array, precisions: Array, values: Array,
    root_weights: Array, root_variances: Array, sets: Array, order: Array,
) -> list[Any]:  # fmt: skip
    length, width = sets.shape
    for matrix in (weights, root_weights):
        require_shape(matrix, (length, width - 1))
    for vector in (variances, precisions, values, root_variances):
        require_shape(vector, (length,))
    return [(length,), (4 * length,)]


def _gradient_shapes(weights: Array, *_: Any) -> list[Any]:
    length = len(weights)
    return [weights.shape, (length,), (length,), (length,), (4 * length,)]


_INPUTS = "f2 f1 f1 f1 f2 f1 i2 i1"
FORWARD = Routine(solve_posterior, _INPUTS, "f1 f1", _shapes)
BACKWARD = Routine(
    solve_posterior_gradient, f"{_INPUTS} f1 f1 f1", "f2 f1 f1 f1 f1", _gradient_shapes
)
SOLVE = Primitive(
    FORWARD,
    BACKWARD,
    results=1,
    gradients=4,
    twin="pgp.covariance.vecchia.jax_twins:solve_posterior",
)


def posterior_mean(prior: Triangle, root: Triangle, pseudo: Value, precisions: Value) -> Value:
    """The posterior mean under `prior`, with `root` as the preconditioner."""
    return SOLVE(
        prior.weights, prior.variances, precisions, precisions * pseudo,
        root.weights, root.variances, prior.sets, prior.order,
    )[0]  # fmt: skip
