"""A product kernel on a complete grid: the covariance is K₁ ⊗ K₂ ⊗ … plus equal noise."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import pytensor.tensor as pt

from pgp.compiled import blocks as routines
from pgp.compiled.hold import HOLD
from pgp.core.arrays import Array, Value, namespace
from pgp.core.limits import chunks
from pgp.inputs import Pairs, Rows
from pgp.kernels.base import Product
from pgp.solvers.base import Cells, NotPositiveError, Solver, Structure
from pgp.solvers.roots import MERCER_TOLERANCE
from pgp.terms import Term


@dataclass(frozen=True)
class Axis:
    """Some of a kernel's factors, and the distinct values of the columns that they alone read."""

    factors: tuple[int, ...]
    columns: frozenset[Any]
    cells: Cells
    rows: Rows


def axes_of(term: Term, rows: Rows) -> list[Axis]:
    """The term's factors, gathered into sets that read different columns."""
    sets: list[tuple[tuple[int, ...], frozenset[Any]]] = []
    factors = term.kernel.factors(rows)
    for k, factor in enumerate(factors):
        reads = term.replace(kernel=factor).reads(rows)
        columns = frozenset(reads.numeric).union(*map(rows.keys, reads.labelled))
        joined = [entry for entry in sets if entry[1] & columns]
        members = sum((entry[0] for entry in joined), (k,))
        sets = [entry for entry in sets if entry not in joined]
        sets.append((members, columns.union(*(entry[1] for entry in joined))))
    axes = []
    for members, columns in sets if len(sets) > 1 else ():
        cells = Cells(*term.replace(kernel=Product([factors[k] for k in members])).cells(rows))
        axes.append(Axis(members, columns, cells, rows.take(cells.first)))
    return axes


def axis_covariances(
    term: Term, axes: Sequence[Axis], sides: Sequence[tuple[Rows, Rows]]
) -> list[Value]:
    """Each axis's factor between two sets of rows. A derivative acts on its own axis alone."""
    factors, matrices = term.kernel.factors(axes[0].rows), []
    for axis, pair in zip(axes, sides, strict=True):
        left, right = (rows if rows.wrt in axis.columns else rows.plain() for rows in pair)
        part = term.replace(kernel=Product([factors[k] for k in axis.factors]))
        matrices.append(part.covariance(Pairs.matrix(left, right)))
    return matrices


def along(matrix: Value, values: Value, shape: Sequence[int], axis: int) -> Value:
    """Multiply by `matrix` along one axis of (prod(shape), m) values."""
    return _fold(namespace(matrix, values).dot(matrix, _unfold(values, shape, axis)), shape, axis)


def along_each(matrices: Sequence[Array], values: Array) -> Array:
    """(M₁ ⊗ M₂ ⊗ …) B. The matrices need not be square."""
    columns = values.shape[1]
    for matrix in matrices:
        values = values.reshape(matrix.shape[1], -1).T @ matrix.T
    return values.reshape(columns, -1).T


def at_points(matrices: Sequence[Array], codes: Sequence[Array], values: Array) -> Array:
    """Some rows of (M₁ ⊗ M₂ ⊗ …) B: for each point, the row of each matrix that `codes` names."""
    shape, count = [len(matrix) for matrix in matrices], len(codes[0])
    if not values.size or not count:
        return np.zeros((count, values.shape[1]))
    if math.prod(shape) <= 4 * max(count, len(values)):
        return along_each(matrices, values)[np.ravel_multi_index(tuple(codes), shape)]
    result = np.empty((count, values.shape[1]))
    flat = values.reshape(matrices[0].shape[1], -1)
    for part in chunks(count, flat.shape[1]):
        partial = matrices[0][codes[0][part]] @ flat
        for matrix, code in zip(matrices[1:], codes[1:], strict=True):
            partial = matrix[code[part]][:, None] @ partial.reshape(
                len(partial), matrix.shape[1], -1
            )
        result[part] = partial[:, 0]
    return result


def _unfold(values: Value, shape: Sequence[int], axis: int) -> Value:
    cube = values.reshape((math.prod(shape[:axis]), shape[axis], -1))
    return cube.transpose(1, 0, 2).reshape((shape[axis], -1))


def _fold(values: Value, shape: Sequence[int], axis: int) -> Value:
    cube = values.reshape((shape[axis], math.prod(shape[:axis]), -1))
    return cube.transpose(1, 0, 2).reshape((math.prod(shape), -1))


def _outer(vectors: Sequence[Value]) -> Value:
    return reduce(lambda a, b: (a[:, None] * b[None, :]).ravel(), vectors)


class Kronecker(Structure):
    """One term on the grid of its `axes`."""

    name = "kronecker"

    def __init__(self, axes: Sequence[Axis], rows: Rows) -> None:
        self.axes, self.shape = axes, [len(axis.cells) for axis in axes]
        self.cells = Cells.of([axis.cells.of_row for axis in axes], len(rows))
        self.rows = rows.take(self.cells.first)
        self.reason = f"a product kernel on a complete {' × '.join(map(str, self.shape))} grid"

    @classmethod
    def find(cls, term: Term, rows: Rows, precisions: Array | None) -> "Kronecker | None":
        """The structure, if the rows fill a grid and every cell has the same noise."""
        axes = [] if term.by or term.kernel.finite or precisions is None else axes_of(term, rows)
        if not axes or math.prod(len(axis.cells) for axis in axes) > len(rows):
            return None
        grid = cls(axes, rows)
        totals = grid.cells.total(precisions)
        return (
            grid
            if len(grid.cells) == math.prod(grid.shape) and (totals == totals[0]).all()
            else None
        )

    def cost(self, columns: int) -> tuple[float, float]:
        n, sides = len(self.cells), np.array(self.shape, dtype=float)
        flops = 2e6 + 30 * (sides**3).sum() + n * columns * (12 * sides.sum() + 1000)
        return flops, 10 * (sides**2).sum() + 12 * n * columns

    def factor(self, terms: Sequence[Term], noise: Array) -> Solver:
        return KroneckerSolver(self, self.ingredients(terms), float(noise[0]))

    def factor_latent(self, terms: Sequence[Term], nuggets: Array) -> Solver:
        """The solver for latent values, whose nuggets sit within the factors."""
        matrices = self.ingredients(terms)
        for matrix, share in zip(matrices, nuggets, strict=True):
            matrix += np.diag(share * matrix.diagonal() + routines.FLOOR * (share > 0))
        return KroneckerSolver(self, matrices, 0.0)

    def ingredients(self, terms: Sequence[Term]) -> list[Value]:
        return axis_covariances(terms[0], self.axes, [(axis.rows, axis.rows) for axis in self.axes])

    def whiten(
        self, ingredients: Sequence[Value], noise: Value | None, values: Value
    ) -> tuple[Value, Value]:
        if noise is None:
            logdet = 0.0
            for axis, (matrix, n) in enumerate(zip(ingredients, self.shape, strict=True)):
                unfolded = _unfold(values, self.shape, axis)
                white, part, *_ = routines.WHITEN(
                    matrix[np.tril_indices(n)], np.zeros(n), unfolded, [n], [1], 1
                )
                values, logdet = _fold(white, self.shape, axis), logdet + part * len(self.cells) / n
            return values, logdet
        # Eigenvectors have no gradient where eigenvalues meet, as they do near zero. So they are
        # held fixed, and each factor enters through its first-order change, whose value is zero.
        spectra, changes, valid = [], [], []
        for axis, matrix in enumerate(ingredients):
            held = HOLD(matrix)
            spectrum, vectors = pt.linalg.eigh(held)
            valid.append(spectrum[0] >= -MERCER_TOLERANCE * spectrum[-1])
            spectra.append(pt.maximum(spectrum, 0.0))
            changes.append(vectors.T @ (matrix - held) @ vectors)
            values = along(vectors.T, values, self.shape, axis)
        variances = (_outer(spectra) + noise[0])[:, None]
        white = values
        for axis, change in enumerate(changes):
            others = _outer(
                [np.ones(self.shape[k]) if k == axis else s for k, s in enumerate(spectra)]
            )
            white = white - 0.5 * along(
                change, others[:, None] * values / variances, self.shape, axis
            )
        moved = _outer(
            [s + pt.diagonal(change) for s, change in zip(spectra, changes, strict=True)]
        )
        logdet = pt.where(reduce(operator.and_, valid), pt.log(moved + noise[0]).sum(), np.inf)
        return white / pt.sqrt(variances), logdet

    def colour(self, ingredients: Sequence[Value], white: Value) -> tuple[Value, Value]:
        """Here there is one nugget for each axis, as a share of its variance."""
        values, nuggets = white[:, None], []
        for axis, (matrix, n) in enumerate(zip(ingredients, self.shape, strict=True)):
            unfolded = _unfold(values, self.shape, axis)
            coloured, nugget, _ = routines.COLOUR(matrix[np.tril_indices(n)], unfolded, [n], [1])
            values = _fold(coloured, self.shape, axis)
            nuggets.append(nugget)
        return values[:, 0], pt.concatenate(nuggets)


class KroneckerSolver(Solver):
    """Holds each factor's eigenvectors, and the eigenvalues of the whole."""

    def __init__(self, structure: Kronecker, matrices: Sequence[Array], noise: float) -> None:
        spectra, self.vectors = zip(*map(np.linalg.eigh, matrices), strict=True)
        self.structure = structure
        self.variances = (_outer([s.clip(0) for s in spectra]) + noise)[:, None]
        if any(s[0] < -MERCER_TOLERANCE * s[-1] for s in spectra) or not self.variances.min() > 0:
            raise NotPositiveError
        self.logdet = float(np.log(self.variances).sum())
        by_factor = min(s[0] / s[-1] for s in spectra)
        self.least_pivot = float(max(by_factor, self.variances.min() / self.variances.mean()))

    def whiten(self, values: Array) -> Array:
        return along_each([v.T for v in self.vectors], values) / np.sqrt(self.variances)

    def solve(self, values: Array) -> Array:
        return along_each(self.vectors, self.whiten(values) / np.sqrt(self.variances))

    def inverse_diagonal(self) -> Array:
        return along_each([v**2 for v in self.vectors], 1 / self.variances)[:, 0]

    def predict(self, terms: Sequence[Term], new: Rows, values: Array) -> Array:
        return at_points(
            *self._crosses(terms[0], new), self.whiten(values) / np.sqrt(self.variances)
        )

    def variance(self, terms: Sequence[Term], new: Rows) -> Array:
        crosses, codes = self._crosses(terms[0], new)
        explained = at_points([cross**2 for cross in crosses], codes, 1 / self.variances)[:, 0]
        return terms[0].covariance(Pairs.diagonal(new)) - explained

    def _crosses(self, term: Term, new: Rows) -> tuple[list[Array], list[Array]]:
        """By axis: the distinct new values' covariance with the eigenvectors, and their codes."""
        axes = self.structure.axes
        theirs = new.remember(self.structure, lambda: axes_of(term, new))
        crosses = axis_covariances(
            term, axes, [(a.rows, b.rows) for a, b in zip(theirs, axes, strict=True)]
        )
        flat = new.wrt is not None and not any(new.wrt in axis.columns for axis in axes)
        rotated = [cross @ v * (not flat) for cross, v in zip(crosses, self.vectors, strict=True)]
        return rotated, [axis.cells.of_row for axis in theirs]
