"""No structure: one Cholesky factor, pivoted if the covariance is singular or nearly so."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.linalg import lapack

from pgp.compiled import radial
from pgp.core.arrays import Array, Value, stack
from pgp.core.limits import chunks
from pgp.errors import InconsistentDataError
from pgp.inputs import Pairs, Rows
from pgp.kernels.radial import ExpQuad, Matern
from pgp.solvers.base import Describer, Solver
from pgp.solvers.blocks import Blocks
from pgp.solvers.roots import Root, require_mercer, solve_lower, triangle
from pgp.terms import Term, total_covariance

WELL_POSED = 1e-8
"""The least pivot, as a share of the variance, at which a plain factorisation is trusted."""


class Dense(Blocks):
    """A single block."""

    name = "dense"

    def __init__(self, terms: Sequence[Term], rows: Rows) -> None:
        super().__init__(terms, rows, (), None)
        self.reason = f"one covariance matrix over {len(self.cells):,} distinct inputs"
        kernels = [term.kernel for term in terms if not term.by and not term.varies_by_group]
        fused = [kernel for kernel in kernels if isinstance(kernel, ExpQuad | Matern)]
        self._orders = [getattr(k, "order", 0) for k in fused] if len(fused) == len(terms) else []
        self._keys = list(dict.fromkeys(key for kernel in fused for key in rows.keys(kernel.on)))

    def cost(self, columns: int) -> tuple[float, float]:
        n = float(len(self.cells))
        return n**3 + (30 if self._orders else 200) * n**2 + 6 * n**2 * columns, 5 * n**2

    def factor(self, terms: Sequence[Term], noise: Array) -> Solver:
        return DenseSolver(terms, self.rows, noise, np.bincount(self.cells.of_row))

    def noisy_ingredients(self, terms: Sequence[Term]) -> list[Value]:
        """Inverse lengthscales and variances, where the fused loop applies."""
        if not self._orders:
            return self.ingredients(terms)
        scales = []
        for term in terms:
            kernel = term.kernel
            assert isinstance(kernel, ExpQuad | Matern)
            own = dict(zip(self.rows.keys(kernel.on), kernel.lengthscales(self.rows), strict=True))
            scales.append(stack([1 / own[key] if key in own else 0.0 for key in self._keys]))
        variances = stack([term.kernel.sd**2 for term in terms])
        return [stack(scales), variances]

    def whiten(
        self, ingredients: Sequence[Value], noise: Value | None, values: Value
    ) -> tuple[Value, Value]:
        if noise is None or not self._orders:
            return super().whiten(ingredients, noise, values)
        points = np.array([self.rows.numbers(key) for key in self._keys])
        return radial.WHITEN(*ingredients, noise, values, points, self._orders)[:2]


def covariance_matrix(terms: Sequence[Term], rows: Rows) -> Array:
    """The terms' covariance on `rows`, filled in chunks to keep the temporaries small."""
    matrix = np.empty((len(rows), len(rows)))
    for part, cross in cross_covariances(terms, rows, rows):
        matrix[part] = cross
    return matrix


def cross_covariances(terms: Sequence[Term], new: Rows, old: Rows) -> Iterator[tuple[slice, Array]]:
    """Chunks of the rows of the covariance between `new` and `old`."""
    for part in chunks(len(new), 8 * len(old)):
        yield part, total_covariance(terms, Pairs.matrix(new.chunk(part), old))


class DenseSolver(Solver):
    """Holds L for the cells `kept`. Any others are determined by those."""

    def __init__(self, terms: Sequence[Term], rows: Rows, noise: Array, copies: Array) -> None:
        self.rows, self.kept = rows, np.arange(len(rows))
        covariance = covariance_matrix(terms, rows)
        covariance[self.kept, self.kept] += noise
        self.variances = covariance.diagonal().copy()
        self.factor, failed = lapack.dpotrf(covariance.T, lower=1, clean=1)
        if failed or (self.factor.diagonal() ** 2 < WELL_POSED * self.variances).any():
            require_mercer(covariance, " + ".join(repr(term.kernel) for term in terms))
            self.root = Root.of(covariance)
            self.kept, self.factor = self.root.pivots, self.root.factor[self.root.pivots]
            self.dropped = len(rows) - len(self.kept)
        pivots = self.factor.diagonal() ** 2
        self.least_pivot = float((pivots / self.variances[self.kept]).min(initial=1.0))
        self.logdet = float(np.log(pivots).sum())
        if self.dropped:  # the pseudo-determinant over all rows, less what merging accounts for
            volume = (
                triangle(self.root.factor * np.sqrt(copies)[:, None]) if len(pivots) else np.eye(0)
            )
            self.logdet = float(2 * np.log(np.abs(volume.diagonal())).sum() - np.log(copies).sum())

    def whiten(self, values: Array) -> Array:
        return solve_lower(self.factor, values[self.kept])

    def solve(self, values: Array) -> Array:
        solved = np.zeros(values.shape)
        solved[self.kept] = solve_lower(self.factor, self.whiten(values), transpose=True)
        return solved

    def inverse_diagonal(self) -> Array:
        diagonal = np.zeros(len(self.rows))
        diagonal[self.kept] = (lapack.dtrtri(self.factor, lower=1)[0] ** 2).sum(axis=0)
        return diagonal

    def predict(self, terms: Sequence[Term], new: Rows, values: Array) -> Array:
        solved = self.solve(values)
        return np.vstack([cross @ solved for _, cross in cross_covariances(terms, new, self.rows)])

    def variance(self, terms: Sequence[Term], new: Rows) -> Array:
        crosses = cross_covariances(terms, new, self.rows)
        explained = np.concatenate(
            [(self.whiten(cross.T) ** 2).sum(axis=0) for _, cross in crosses]
        )
        return total_covariance(terms, Pairs.diagonal(new)) - explained

    def check(self, residual: Array, describe: Describer) -> None:
        white = self.whiten(residual[:, None])[:, 0]
        misfit = np.abs(residual - self.root.factor @ white)
        # A dropped value keeps up to this much sd, and rougher data may use more of it.
        unresolved, size = np.sqrt(self.root.tolerance * self.variances), np.abs(residual).max()
        allowed = 10 * unresolved + np.minimum(unresolved * np.linalg.norm(white), 1e-4 * size)
        worst = int(np.argmax(misfit - allowed))
        if misfit[worst] > allowed[worst] + 1e-12 * size:
            raise inconsistent(describe(worst), misfit[worst])


def inconsistent(where: str, misfit: float) -> InconsistentDataError:
    """The error for noise-free data that the model cannot reach."""
    return InconsistentDataError(
        f"No function of this GP passes through the data: {where} is missed by {misfit:.3g}. Use "
        "sigma > 0 (or a larger sigma), or a richer basis or rougher kernel."
    )
