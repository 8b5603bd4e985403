"""The posterior of the low-rank part's weights, whose prior precision is J = diag(signs)."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from pgp.core.arrays import EPSILON, Array
from pgp.solvers.dense import inconsistent
from pgp.solvers.roots import solve_lower, triangle

_MOST_INFLATION = 1e6  # of a weight's variance by the others; its rounding error grows as much


@dataclass(frozen=True)
class WeightPosterior:
    """The weights' posterior, with covariance root · signs · rootᵀ, and the evidence's parts."""

    mean: Array
    root: Array
    signs: Array
    logdet: float
    quadratic: float
    rank: int | None = None
    """How many dimensions noise-free data fill."""
    least_kept: float = 1.0
    """The least share of a variance that the negative weights leave: rounding grows as 1 / it."""

    @classmethod
    def given(cls, features: Array, z: Array, signs: Array) -> "WeightPosterior":
        """For whitened data z = Φw + N(0, I)."""
        if (signs < 0).any():
            return cls._signed(features, z, signs < 0)
        return cls._by_cholesky(features, z, signs) or cls._by_rotation(features, z, signs)

    @classmethod
    def _by_cholesky(cls, features: Array, z: Array, signs: Array) -> "WeightPosterior | None":
        """Several times faster than a rotation, but None where forming ΦᵀΦ costs many digits."""
        if not features.size:
            return None
        precision = linalg.blas.dsyrk(1.0, features.T)
        precision.flat[:: len(signs) + 1] += 1.0
        upper, failed = linalg.lapack.dpotrf(precision)
        root = upper if failed else linalg.lapack.dtrtri(upper)[0]
        inflation = np.einsum("ij,ij->i", root, root) * precision.diagonal()
        if failed or not inflation.max() < _MOST_INFLATION:
            return None
        mean = root @ (z @ features @ root)
        mean += root @ (((z - features @ mean) @ features - mean) @ root)  # regains what was lost
        left = z - features @ mean
        return cls(mean, root, signs, 2 * np.log(upper.diagonal()).sum(), left @ left + mean @ mean)

    @classmethod
    def _by_rotation(cls, features: Array, z: Array, signs: Array) -> "WeightPosterior":
        k = len(signs)
        upper, root = _rotated(features, z[:, None])
        mean = solve_lower(upper[:k, :k].T, upper[:k, k:], transpose=True)[:, 0]
        logdet = 2 * np.log(np.abs(upper.diagonal()[:k])).sum()
        return cls(mean, root, signs, logdet, upper[k, k] ** 2)

    @classmethod
    def _signed(cls, features: Array, z: Array, negative: Array) -> "WeightPosterior":
        """The positive weights are integrated out first, so that their scales cost no digits."""
        k = int((~negative).sum())
        upper, inverse = _rotated(
            features[:, ~negative], np.column_stack([features[:, negative], z])
        )
        left, values, right = np.linalg.svd(upper[k:-1, k:-1])
        kept, along = np.maximum(1 - values**2, EPSILON), upper[k:-1, -1] @ left
        mean, root = np.empty(len(negative)), np.zeros((len(negative), len(negative)))
        mean[negative], root[negative, k:] = (
            -(values * along / kept) @ right,
            right.T / np.sqrt(kept),
        )
        rest = upper[:k, -1] - upper[:k, k:-1] @ mean[negative]
        mean[~negative] = solve_lower(upper[:k, :k].T, rest[:, None], transpose=True)[:, 0]
        root[~negative] = inverse @ np.hstack([np.eye(k), -upper[:k, k:-1] @ root[negative, k:]])
        logdet = 2 * np.log(np.abs(upper.diagonal()[:k])).sum() + np.log(kept).sum()
        quadratic, signs = (
            upper[-1, -1] ** 2 + along**2 @ (1 / kept),
            np.repeat([1.0, -1.0], [k, len(kept)]),
        )
        return cls(mean, root, signs, logdet, quadratic, least_kept=kept.min())

    @classmethod
    def on_subspace(cls, features: Array, z: Array, size: float) -> "WeightPosterior":
        """For noise-free data z = Φw, which were computed from numbers of norm `size`."""
        span = column_span(features)
        # Large rows first keep the factorisation accurate when the scales differ widely.
        order = np.argsort(-np.linalg.norm(features, axis=0))
        q, upper = linalg.qr((span.T @ features).T[order])
        rank, q = span.shape[1], q[np.argsort(order)]
        coordinates = solve_lower(upper[:rank].T, (span.T @ z)[:, None])[:, 0]
        mean = q[:, :rank] @ coordinates
        misfit = np.linalg.norm(z - span @ (span.T @ z))
        amplified = np.linalg.norm(np.abs(features) @ np.abs(mean))
        if misfit > min(1e-11 * (size + amplified), 1e-6 * size):
            raise inconsistent("y, as a vector,", float(misfit))
        logdet = 2 * np.log(np.abs(upper.diagonal()[:rank])).sum()
        return cls(
            mean, q[:, rank:], np.ones(len(mean) - rank), logdet, (coordinates**2).sum(), rank
        )

    def draw(self, n: int, rng: np.random.Generator) -> Array:
        """(K, n) draws, where no sign is negative."""
        return self.mean[:, None] + self.root @ rng.standard_normal((self.root.shape[1], n))

    def spread(self, values: Array) -> Array:
        """The covariance times `values`."""
        return (self.root * self.signs) @ (self.root.T @ values)


def _rotated(features: Array, others: Array) -> tuple[Array, Array]:
    """The R of [Φ, B; I, 0], and the inverse of its corner for Φ."""
    n, k = features.shape
    stacked = np.zeros((n + k, k + others.shape[1]), order="F")
    stacked[:n, :k], stacked[:n, k:], stacked[n:, :k] = features, others, np.eye(k)
    upper = triangle(stacked)
    return upper, linalg.lapack.dtrtri(upper[:k, :k])[0] if k else np.eye(0)


def column_span(matrix: Array) -> Array:
    """An orthonormal basis of the columns' span, with the rank judged regardless of their units."""
    norms = np.linalg.norm(matrix, axis=0)
    if not norms.any():
        return np.zeros((len(matrix), 0))
    vectors, values, _ = np.linalg.svd(
        matrix / np.maximum(norms, 1e-12 * norms.max()), full_matrices=False
    )
    return vectors[:, values > 20 * max(matrix.shape) * EPSILON * values[0]]
