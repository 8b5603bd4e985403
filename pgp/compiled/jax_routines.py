"""Each routine again in JAX, which differentiates it and can run it on a GPU.

They take and return what their Numba namesakes do, with empty tapes. Tests tie the two together.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import linalg, special

from pgp.compiled import kalman
from pgp.compiled.blocks import FLOOR, NEEDS_NUGGET, NUGGET
from pgp.compiled.cascade import FORGOTTEN, INTENSITY
from pgp.core.arrays import Array, ranges

_NO_TAPE = np.zeros(0)


def hold(matrix: Any) -> tuple[Any, ...]:
    """The matrix, without its gradient."""
    return (jax.lax.stop_gradient(matrix),)


def log_bessel(arguments: Any, count: Array) -> tuple[Any, ...]:
    """From the ratios of neighbouring orders, or the asymptotic form where they converge slowly."""
    orders, near = np.arange(int(count)), jnp.minimum(arguments, 1e5)

    def step(carry: Any, j: Any) -> Any:
        ratio = near / (2 * j + near * carry[0])
        return (ratio, ratio * (1 + carry[1])), ratio

    start = (jnp.zeros_like(near), jnp.zeros_like(near))
    (_, tail), ratios = jax.lax.scan(step, start, jnp.arange(1.0, len(orders) + 2900), reverse=True)
    steps = jnp.concatenate([-jnp.log1p(2 * tail)[None], jnp.log(ratios[: len(orders) - 1])])
    a = jnp.maximum(arguments, 1e5)[:, None]
    far = -0.5 * jnp.log(2 * np.pi * a) - (orders**2 - 0.25) / (2 * a) * (1 + 0.5 / a)
    return jnp.where(arguments[:, None] > 1e5, far, steps.cumsum(axis=0).T).ravel(), _NO_TAPE


def _by_block(
    act: Callable[[Any, Any], Any],
    packed: Any,
    noise: Any,
    values: Any,
    sizes: Array,
    counts: Array,
    stabilise: bool,
) -> tuple[Any, Any, Any]:
    """Apply `act(L, B)` to batches of equal shape. Returns its results, log |S| and the nuggets."""
    packed, noise, values = map(jnp.asarray, (packed, noise, values))
    triangles = sizes * (sizes + 1) // 2
    entry, row = np.cumsum(triangles) - triangles, np.cumsum(sizes * counts) - sizes * counts
    out, logdet, nuggets = jnp.zeros(values.shape), 0.0, jnp.zeros(len(sizes))
    for n, c in np.unique(np.column_stack([sizes, counts]), axis=0):
        members = np.flatnonzero((sizes == n) & (counts == c))
        rows, position = ranges(row[members], np.full(len(members), n * c)), jnp.arange(n)
        high, low = (
            jnp.maximum(position[:, None], position),
            jnp.minimum(position[:, None], position),
        )
        blocks = packed[entry[members, None, None] + high * (high + 1) // 2 + low]
        variances, added = (
            jnp.diagonal(blocks, axis1=1, axis2=2),
            noise[rows].reshape(-1, n, c)[..., 0],
        )
        if stabilise:
            plain = jnp.linalg.cholesky(jax.lax.stop_gradient(blocks))
            inverse = linalg.solve_triangular(
                plain, jnp.broadcast_to(jnp.eye(n), plain.shape), lower=True
            )
            needed = ~((inverse**2).sum(axis=1) * variances * NEEDS_NUGGET < 1).all(axis=1)
            added += needed[:, None] * (NUGGET * variances + FLOOR)
            nuggets = nuggets.at[members].set(needed * NUGGET)
        factors = jnp.linalg.cholesky(blocks + added[..., None] * jnp.eye(n))
        logs = 2 * jnp.log(jnp.diagonal(factors, axis1=1, axis2=2)).sum(axis=1)
        logdet, nuggets = (
            logdet + c * logs.sum(),
            nuggets.at[members].add(0 * jax.lax.stop_gradient(logs)),
        )
        out = out.at[rows].set(
            act(factors, values[rows].reshape(len(members), n, -1)).reshape(len(rows), -1)
        )
    return out, logdet, nuggets


def _whitened(factor: Any, values: Any) -> Any:
    return linalg.solve_triangular(factor, values, lower=True)


def whiten_blocks(
    packed: Any, noise: Any, values: Any, sizes: Array, counts: Array, stabilise: Array
) -> tuple[Any, ...]:
    """L⁻¹B, log |S| and the nuggets."""
    return *_by_block(_whitened, packed, noise, values, sizes, counts, bool(stabilise)), _NO_TAPE


def colour_blocks(packed: Any, white: Any, sizes: Array, counts: Array) -> tuple[Any, ...]:
    """LZ and the nuggets."""
    values, _, nuggets = _by_block(
        jnp.matmul, packed, jnp.zeros(len(white)), white, sizes, counts, True
    )
    return values, nuggets, _NO_TAPE


def whiten_radial(
    inverse_ls: Any, variances: Any, noise: Any, values: Any, points: Any, orders: Array
) -> tuple[Any, ...]:
    """L⁻¹B and log |S|."""
    covariance, lags = (
        jnp.diag(noise),
        jnp.asarray(points)[:, :, None] - jnp.asarray(points)[:, None],
    )
    for t, order in enumerate(orders):
        squared = ((lags * inverse_ls[t][:, None, None]) ** 2).sum(axis=0)
        s = jnp.where(
            squared > 0, jnp.sqrt(abs(2 * order - 1) * jnp.where(squared > 0, squared, 1.0)), 0.0
        )
        polynomial = 1 + s * (order > 1) + s**2 / 3 * (order > 2)
        covariance += variances[t] * (polynomial * jnp.exp(-s) if order else jnp.exp(-squared / 2))
    factor = jnp.linalg.cholesky(covariance)
    return _whitened(factor, values), 2 * jnp.log(jnp.diagonal(factor)).sum(), _NO_TAPE


def _independent(design: Any, z: Any, scale: Any) -> Any:
    """The deviance, through an orthogonal factorisation."""
    stacked, target = (
        jnp.vstack([design * scale, jnp.eye(len(scale))]),
        jnp.append(z, jnp.zeros(len(scale))),
    )
    rotation, upper = jnp.linalg.qr(stacked)
    residual = target - rotation @ (target @ rotation)
    return jnp.log(jnp.diagonal(upper) ** 2).sum() + residual @ residual


def _correlated(design: Any, z: Any, covariance: Any) -> Any:
    """The deviance, on K + 1 rotated rows that have the weights with large priors first.

    The rotation needs no gradient, since what leaves its span changes nothing to first order.
    """
    values = jnp.column_stack([design, z])
    sd = jax.lax.stop_gradient(jnp.sqrt(abs(jnp.diagonal(covariance))))
    span, upper = jnp.linalg.qr(jax.lax.stop_gradient(values))
    rotated = (span @ jnp.linalg.svd(upper[:, :-1] * sd)[0]).T @ values
    rows, z = rotated[:, :-1], rotated[:, -1]
    factor = jnp.linalg.cholesky(jnp.eye(len(rows)) + rows @ covariance @ rows.T)
    return 2 * jnp.log(jnp.diagonal(factor)).sum() + (_whitened(factor, z) ** 2).sum()


def weighed(design: Any, z: Any, prior: Any, gram: Any) -> tuple[Any, ...]:
    """The deviance of whitened data."""
    return (_independent if prior.ndim == 1 else _correlated)(design, z, prior), *[_NO_TAPE] * 3


def pooled_blocks(
    packed: Any, noise: Any, residual: Any, prior: Any,
    sizes: Array, counts: Array, tiles: Any, pools: Array, columns: Array, place: Array,
) -> tuple[Any, ...]:  # fmt: skip
    """The deviance. The design is whitened whole, which suits an accelerator."""
    starts, widths = np.repeat(pools[:, 2:], sizes[pools[:, 0]], axis=0).T
    at = np.repeat(np.arange(len(widths)), widths), columns[ranges(starts, widths)]
    design = jnp.zeros((len(widths), len(prior))).at[at].set(tiles)[place]
    values = jnp.column_stack([design, residual])
    white, logdet, _ = _by_block(_whitened, packed, noise, values, sizes, counts, False)
    return logdet + weighed(white[:, :-1], white[:, -1], prior, None)[0], *[_NO_TAPE] * 3


def _step(order: int, rate: Any, time: Any, gap: Any, first: Any) -> tuple[Any, Any]:
    """One term's transition and process noise."""
    if order == 0:
        return jnp.where(first, 0.0, 1.0).reshape(1, 1), jnp.where(first, time - rate, gap).reshape(
            1, 1
        )
    x = jnp.where(first, 2 * FORGOTTEN, jnp.minimum(gap * rate, 2 * FORGOTTEN))
    transition = sum(
        jnp.eye(order, k=lead) * x**lead / math.factorial(lead) for lead in range(order)
    )
    power = np.arange(order)[::-1]
    k = (power[:, None] + power).astype(float)
    moments = special.gammainc(k + 1, 2 * x) * special.gamma(k + 1) / 2 ** (k + 1)
    halves = np.where(power == 2, 0.5, 1.0)
    return transition * jnp.exp(-x), INTENSITY[order] * np.outer(halves, halves) * moments


def kalman_filter(
    rates: Any,
    sds: Any,
    noise: Any,
    values: Any,
    times: Any,
    starts: Array,
    orders: Array,
    mode: Array,
    stabilise: Array,
    segment: Array,
) -> tuple[Any, ...]:
    """L⁻¹B or LB, log |S| and the nuggets."""
    colour = mode == kalman.COLOUR
    rates, sds, times = map(jnp.asarray, (rates, sds, times))
    group, widths = np.repeat(np.arange(len(starts) - 1), np.diff(starts)), np.maximum(orders, 1)
    first = np.diff(group, prepend=-1) > 0
    readouts = jnp.zeros((len(sds), widths.sum())).at[:, np.cumsum(widths) - widths].set(sds)

    def matrices(rate: Any, time: Any, gap: Any, is_first: Any) -> Any:
        steps = [_step(int(order), rate[t], time, gap, is_first) for t, order in enumerate(orders)]
        return tuple(linalg.block_diag(*parts) for parts in zip(*steps, strict=True))

    gaps = jnp.where(first, 1.0, jnp.diff(times, prepend=times[0]))
    transitions, additions = jax.vmap(matrices)(rates[group], times, gaps, first)

    def advance(carry: Any, row: Any) -> Any:
        a, q, h, variance, value = row
        mean, covariance = a @ carry[0], a @ carry[1] @ a.T + q
        u = covariance @ h
        s = h @ u + variance
        surprise = value * jnp.sqrt(s) if colour else value - h @ mean
        out = h @ mean + surprise if colour else surprise / jnp.sqrt(s)
        return (mean + jnp.outer(u, surprise) / s, covariance - jnp.outer(u, u) / s), (out, s)

    def run(nuggets: Any) -> Any:
        start = (jnp.zeros((widths.sum(), values.shape[1])), jnp.zeros((widths.sum(),) * 2))
        return jax.lax.scan(
            advance,
            start,
            (transitions, additions, readouts[group], noise + nuggets[group], values),
        )[1]

    nuggets = jnp.zeros(len(sds))
    if stabilise:
        level = FLOOR + (
            sds**2 * jnp.where(orders == 0, times[starts[1:] - 1, None] - rates, 1.0)
        ).sum(axis=1)
        small = ~(jax.lax.stop_gradient(run(nuggets)[1]) > kalman.NEEDS_NUGGET * level[group])
        nuggets = kalman.NUGGET * level * (nuggets.at[group].add(small) > 0)
    out, variances = run(nuggets)
    logdet = jnp.log(variances).sum()
    if mode == kalman.DEVIANCE:
        out, logdet = out[:0], logdet + (out**2).sum()
    return out, logdet, nuggets, jnp.ones(()), *[_NO_TAPE] * 3
