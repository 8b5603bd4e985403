"""The low-rank part of a covariance, Φ J Φᵀ, which Woodbury's identity joins to a structure.

Φ is a design that is usually fixed, times loadings that follow the hyperparameters. The signs J
are +1, except for the average that a sum-to-zero term gives up.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pgp.core.arrays import Array, Value, is_tensor, join, shape_of
from pgp.core.limits import chunks
from pgp.inputs import Pairs, Rows
from pgp.solvers.base import Cells
from pgp.solvers.roots import Root, triangle
from pgp.terms import AVERAGE, Term

_REMEMBERED = 25_000_000  # entries of a fixed design that are kept between posterior draws


class Part:
    """One term's columns: its features, or else an indicator of each of its distinct inputs."""

    def __init__(self, term: Term, rows: Rows) -> None:
        self.finite, self.sign = term.kernel.finite, -1.0 if term.coupling == AVERAGE else 1.0
        self.training, self.token = rows, term.token
        if self.finite:
            self.fixed = not is_tensor(term.features(rows.chunk(slice(0, 2))))
            self.width = shape_of(term.scale(rows))[0] * term.copies(rows)
        else:
            self.fixed, self.cells = True, Cells(*term.cells(rows))
            self.width, self.rows = len(self.cells), rows.take(self.cells.first)

    def design(self, term: Term, part: slice = slice(None)) -> Value:
        """The columns, on some of the fit's rows."""
        if not self.finite:
            return (self.cells.of_row[part, None] == np.arange(self.width)) * 1.0
        return self.features(term, self.training, part)

    def features(self, term: Term, rows: Rows, part: slice) -> Value:
        """A finite term's design on a chunk of any rows."""
        chunk = rows.chunk(part)
        if self.fixed and len(rows) * self.width <= _REMEMBERED:
            return chunk.remember(self.token, lambda: term.design(chunk))
        return term.design(chunk)

    def prior(self, term: Term) -> Value:
        """A finite term's scales, or else the covariance on the distinct inputs."""
        if self.finite:
            return term.design_scale(self.training)
        return term.covariance(Pairs.matrix(self.rows))


class Loaded:
    """Some parts at fixed hyperparameters: Φ, on the fit's rows and on new ones."""

    def __init__(self, parts: Sequence[Part], terms: Sequence[Term]) -> None:
        self.parts, self.terms = parts, terms
        priors = [part.prior(term) for part, term in zip(parts, terms, strict=True)]
        self.roots = [None if prior.ndim == 1 else Root.of(prior) for prior in priors]
        self.loadings = [r.factor if r else p for r, p in zip(self.roots, priors, strict=True)]
        widths = [loading.shape[-1] for loading in self.loadings]
        self.columns, self.signs = _slices(widths), np.array([p.sign for p in parts]).repeat(widths)
        self.design_columns = _slices([part.width for part in parts])

    def load(self, design: Array) -> Array:
        """Φ from the design, or from any matrix with its columns."""
        pairs = zip(self.design_columns, self.loadings, strict=True)
        blocks = [design[:, at] * by if by.ndim == 1 else design[:, at] @ by for at, by in pairs]
        return join(blocks, axis=1) if blocks else np.zeros((len(design), 0))

    def at(self, chosen: Sequence[int], new: Rows, part: slice) -> Array:
        """Φ on a chunk of new rows, with zeros for the terms that are not chosen."""
        features = np.zeros((len(new.chunk(part)), len(self.signs)))
        for k in chosen:
            root = self.roots[k]
            if root is None:
                block = self.parts[k].features(self.terms[k], new, part) * self.loadings[k]
            else:
                block = root.whiten(self.cross(k, new.chunk(part))).T
            features[:, self.columns[k]] = block
        return features

    def times(self, k: int, new: Rows, part: slice, weights: Array) -> Array:
        """Term k's share of Φ w on a chunk of new rows."""
        root, own = self.roots[k], weights[self.columns[k]]
        if root is not None:
            return root.whiten(self.cross(k, new.chunk(part))).T @ own
        return self.parts[k].features(self.terms[k], new, part) @ (self.loadings[k][:, None] * own)

    def cross(self, k: int, new: Rows) -> Array:
        """Term k's covariance between its distinct inputs and `new`."""
        return self.terms[k].covariance(Pairs.matrix(self.parts[k].rows, new))

    def remainder(self, k: int, pairs: Pairs) -> Array | float:
        """The covariance of term k that Φ leaves out: new groups, and between distinct inputs."""
        term, root = self.terms[k], self.roots[k]
        if root is None:
            unseen = [~side.groups(term.by).known for side in pairs.sides] if term.by else []
            if not unseen or not unseen[0].any():
                return 0.0
            return term.covariance(pairs) * np.logical_and(*pairs.spread(*unseen))
        left, right = (root.whiten(self.cross(k, side)) for side in pairs.sides)
        spanned = left.T @ right if pairs.is_matrix else (left * right).sum(axis=0)
        return self.parts[k].sign * (term.covariance(pairs) - spanned)


def designs(
    parts: Sequence[Part], terms: Sequence[Term], length: int
) -> Iterator[tuple[slice, Array]]:
    """The whole design, in chunks of rows."""
    for rows in chunks(length, sum(part.width for part in parts)):
        blocks = [part.design(term, rows) for part, term in zip(parts, terms, strict=True)]
        yield rows, join(blocks, axis=1) if blocks else np.zeros((rows.stop - rows.start, 0))


def accumulate(blocks: Iterator[Array]) -> Array:
    """`triangle` of the blocks stacked, holding one at a time."""
    total = triangle(next(blocks))
    for block in blocks:
        total = triangle(np.vstack([total, triangle(block)]))
    return total


@dataclass(frozen=True)
class Statistics:
    """All that the evidence needs of N rows, once the design is fixed.

    `triangle` is the R of [design, 1, y] with each row divided by its relative noise sd, and
    `logdet` the sum of the logs of those squared. A scalar mean shifts y by the column of ones.
    """

    triangle: Array
    rows: int
    logdet: float

    def centred(self, shift: Value) -> tuple[Array, Value]:
        """The design and residual, rotated so that all but K + 2 rows vanish."""
        return self.triangle[:, :-2], self.triangle[:, -1] - shift * self.triangle[:, -2]


def _slices(widths: Sequence[int]) -> list[slice]:
    return [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(widths, initial=0))]
