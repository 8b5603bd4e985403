"""`pgp.covariance.low_rank.weights` again in JAX, always through rotated rows."""

from typing import Any

import jax.numpy as jnp
from jax.lax import stop_gradient
from jax.scipy.linalg import solve_triangular

from pgp.core.arrays import EPSILON
from pgp.covariance.low_rank.weights import WIDE


def integrate(
    gram: Any,
    prior: Any,
    projection: Any,
    expansion: Any,
    fixed: Any,
    independent: int,
    wanted: int,
) -> tuple[Any, ...]:
    """The log determinant, the weights' mean and its dual, and the covariance if it is wanted."""
    prior = jnp.diag(prior[0] ** 2) if independent else prior
    held_gram = stop_gradient(gram)
    held_prior = stop_gradient(prior)
    identity = jnp.eye(len(gram))
    expansion = expansion if len(expansion) else identity
    factor = jnp.linalg.cholesky(held_gram)
    rounding = jnp.diag(100 * len(gram) * EPSILON * jnp.diagonal(held_gram) + 1e-200)
    factor = jnp.where(jnp.isnan(factor).any(), jnp.linalg.cholesky(held_gram + rounding), factor)
    scaled = factor.T @ expansion * jnp.sqrt(abs(jnp.diagonal(held_prior)))
    rotation = jnp.linalg.svd(scaled)[0].T
    rows = rotation @ factor.T @ expansion
    inverse = rotation @ solve_triangular(factor, identity, lower=True)
    system = jnp.linalg.cholesky(identity + rows @ held_prior @ rows.T)
    rows = solve_triangular(system, rows, lower=True)
    white = solve_triangular(system, inverse, lower=True)
    dual = (white @ projection) @ rows
    gain = rows @ held_prior @ expansion.T
    covariance = jnp.where(
        (scaled**2).sum() > jnp.maximum(WIDE, (inverse**2 * jnp.diagonal(held_gram)).sum()),
        inverse.T @ inverse - white.T @ white,
        expansion @ held_prior @ expansion.T - gain.T @ gain,
    )
    change = (covariance * (gram - held_gram)).sum() + (rows.T @ rows * (prior - held_prior)).sum()
    logdet = 2 * jnp.log(jnp.diagonal(system)).sum() + change
    return logdet, held_prior @ dual, dual, covariance[: len(gram) * wanted]
