"""The posterior of any sum of components, at any inputs: one cross-covariance rule for all.

Given the weights w, the structured terms are an ordinary GP with covariance S. Averaging over w
adds H M⁻¹ Hᵀ, where M⁻¹ is the weights' posterior covariance and H = Φ* − K* S⁻¹ Φ. That is a
sum of squares, so a basis's variance never comes from subtracting large numbers.
"""

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from pgp.conditioning.factored import Factored
from pgp.conditioning.guards import require_mercer_on
from pgp.core.arrays import Array
from pgp.core.limits import chunks, require_memory
from pgp.errors import NotMercerError
from pgp.inputs import Pairs, Rows, Stacked
from pgp.solvers.prior import draw_prior
from pgp.terms import Term, total_covariance, total_mean

type Names = Collection[str]


class Moments(Factored):
    """Means, variances, covariances and joint draws of the components named."""

    def mean(self, new: Rows, names: Names) -> Array:
        """(L,) posterior means."""
        mean = self._from_data(new, names, self.weights.mean[:, None], None)[:, 0]
        for k in self._outside(names):
            if root := self.low_rank.roots[k]:  # what the root drops as rounding, α can magnify
                part = self.layout.parts[k]
                pull = part.sign * part.cells.total(self.alpha)
                for rows in chunks(len(new), part.width):
                    cross = self.low_rank.cross(k, new.chunk(rows))
                    mean[rows] += pull @ (cross - root.factor @ root.whiten(cross))
        return mean + total_mean([c for c in self.components if c.name in names], new)

    def variance(self, new: Rows, names: Names) -> Array:
        """(L,) posterior variances, without any L × L matrix."""
        inside, variance = self._inside(names), np.zeros(len(new))
        self._require_mercer(new, names)
        if inside and len(self.rows):
            variance += self.solver.variance(inside, new)
        elif inside:
            variance += total_covariance(inside, Pairs.diagonal(new))
        for part, spread in self._spreads(new, names):
            variance[part] += spread**2 @ self.weights.signs
            for k in self._outside(names):
                variance[part] += self.low_rank.remainder(k, Pairs.diagonal(new.chunk(part)))
        if variance.min(initial=0) < 0 and any(term.is_custom for term in self.terms):
            prior = total_covariance(
                [t for t in self.terms if t.name in names], Pairs.diagonal(new)
            )
            if (variance < -1e-6 * np.abs(prior)).any():
                raise NotMercerError(
                    f"The custom kernel gives the variance {variance.min():.8g} at a new input, so "
                    "it is not a Mercer kernel. Build it from sums and products of valid kernels."
                )
        return variance.clip(0)

    def covariance(self, left: Rows, names: Names, right: Rows, others: Names) -> Array:
        """The posterior covariance of one sum of components at `left` with another at `right`."""
        require_memory(4 * len(left) * len(right), "This covariance", "Use .var, or fewer points.")
        self._require_mercer(left, names)
        pairs, shared = Pairs.matrix(left, right), set(names) & set(others)
        a, b = (
            np.vstack([s for _, s in self._spreads(*side)])
            for side in ((left, names), (right, others))
        )
        result = (a * self.weights.signs) @ b.T + total_covariance(self._inside(shared), pairs)
        for k in self._outside(shared):
            result += self.low_rank.remainder(k, pairs)
        if self._inside(names) and self._inside(others) and len(self.rows):
            for part in chunks(len(right), len(self.rows) / 4):
                cross = total_covariance(
                    self._inside(others), Pairs.matrix(self.rows, right.chunk(part))
                )
                result[:, part] -= self.solver.predict(self._inside(names), left, cross)
        return result

    def draws(self, new: Rows, names: Names, n: int, rng: np.random.Generator) -> dict[str, Array]:
        """(L, n) joint draws of each component."""
        self._require_mercer(new, names)
        direct = not self.inside and all(part.finite for part in self.layout.parts)
        sample = self._through_weights if direct else self._through_prior
        width = len(new) + (0 if direct else len(self.rows))
        batches = [sample(new, names, part.stop - part.start, rng) for part in chunks(n, width / 2)]
        return {
            c.name: np.hstack([batch[c.name] for batch in batches])
            + np.reshape(c.mean_at(new), (-1, 1))
            for c in self.components
            if c.name in names
        }

    def _through_weights(
        self, new: Rows, names: Names, n: int, rng: np.random.Generator
    ) -> dict[str, Array]:
        weights = self.weights.draw(n, rng)
        values = {name: self._from_data(new, [name], weights, None) for name in names}
        for term in self.terms:
            if term.name in names and term.by and not (known := new.groups(term.by).known).all():
                values[term.name] += draw_prior(term, new, n, rng) * ~known[:, None]
        return values

    def _through_prior(
        self, new: Rows, names: Names, n: int, rng: np.random.Generator
    ) -> dict[str, Array]:
        """Matheron's rule: a prior draw, plus the posterior mean of its misfit to the data."""
        size, values = len(self.rows), {name: np.zeros((len(new), n)) for name in names}
        missed = self.residual[:, None] - np.sqrt(self.noise)[:, None] * rng.standard_normal(
            (size, n)
        )
        for term in self.terms:
            drawn = draw_prior(term, self._with(new) if term.name in names else self.rows, n, rng)
            missed -= drawn[:size]
            if term.name in names:
                values[term.name] += drawn[size:]
        weights = self.weights_for(missed)
        left = self.less_features(missed, weights)
        return {name: v + self._from_data(new, [name], weights, left) for name, v in values.items()}

    def _from_data(self, new: Rows, names: Names, weights: Array, left: Array | None) -> Array:
        """Φ* w + K* S⁻¹ (r − Φw), where `left` is r − Φw, by default for the data themselves."""
        inside, outside = self._inside(names), self._outside(names)
        values = np.zeros((len(new), weights.shape[1]))
        if inside and len(self.rows):
            values += self.solver.predict(inside, new, self.unexplained if left is None else left)
        for part in chunks(len(new), len(weights)):
            for k in outside:
                values[part] += self.low_rank.times(k, new, part, weights)
        return values

    def _spreads(self, new: Rows, names: Names) -> Iterator[tuple[slice, Array]]:
        """Chunks of H times the root of the weights' covariance."""
        inside, through_structure = self._inside(names), None
        if inside and self.outside:
            through_structure = self.solver.predict(inside, new, self.all_features)
        for part in chunks(len(new), len(self.weights.mean)):
            features = self.low_rank.at(self._outside(names), new, part)
            if through_structure is not None:
                features -= through_structure[part]
            yield part, features @ self.weights.root

    def _inside(self, names: Names) -> list[Term]:
        return [term for term in self.inside if term.name in names]

    def _outside(self, names: Names) -> Sequence[int]:
        return [k for k, term in enumerate(self.outside) if term.name in names]

    def _with(self, new: Rows) -> Rows:
        return new.remember(self.rows, lambda: Stacked(self.rows, new)) if len(self.rows) else new

    def _require_mercer(self, new: Rows, names: Names) -> None:
        require_mercer_on(
            [term for term in self.terms if term.name in names], self._with(new.plain())
        )
