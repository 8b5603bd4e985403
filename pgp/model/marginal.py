"""The observed variable of a GP with Gaussian noise, with the function integrated out."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Constant

from pgp.compiled import blocks, low_rank
from pgp.compiled.ops import Callback
from pgp.conditioning.guards import require_mercer_on
from pgp.core.arrays import (
    LOG_2PI,
    Array,
    Value,
    is_tensor,
    join,
    namespace,
    ndim,
    shape_of,
    spread,
    take,
)
from pgp.core.limits import require_memory
from pgp.core.tree import Node, walk
from pgp.inputs import Pairs, Rows
from pgp.kernels import Kernel
from pgp.model.variable import Law, Watched, guarded
from pgp.parameters.binding import Binder, cut, is_source
from pgp.parameters.values import PerGroup
from pgp.plan.problem import Layout, Problem, shifts
from pgp.solvers.blocks import Blocks
from pgp.solvers.merged import Merging
from pgp.solvers.pools import Pools
from pgp.solvers.prior import draw_prior
from pgp.solvers.weights import column_span
from pgp.terms import Term


class Parameters(Node):
    """Everything in the density that may depend on the model's variables."""

    shift: Value
    row_shift: Value
    sd: Value
    signed: tuple[Value, ...]
    structure: tuple[Value, ...]
    priors: tuple[Value, ...]
    designs: tuple[Value | None, ...]
    sources: tuple[Value, ...]


class Marginal(Law):
    """y ~ N(shifts, S + Φ J Φᵀ)."""

    label = "MarginalGP"

    def __init__(self, problem: Problem, layout: Layout, watched: Watched) -> None:
        self.problem, self.layout, self.watched = problem, layout, watched
        self.length = len(problem.summary.triangle) if problem.summary else len(problem.rows)
        data, structure, inside = problem.data, layout.structure, [p.term for p in layout.inside]
        outside = list(zip(layout.parts, (placed.term for placed in layout.outside), strict=True))
        self.prior = PriorDraws(problem.terms, problem.rows)
        self.parameters = Parameters(
            shift=guarded(problem.scalar_shift(problem.components, data), watched),
            row_shift=sum((s for s in shifts(problem.components, data) if ndim(s)), 0.0),
            sd=data.noise_sd(),
            signed=tuple(_signed(problem.terms, data.sigma)),
            structure=tuple(structure.noisy_ingredients(inside)) if structure else (),
            priors=tuple(part.prior(term) for part, term in outside),
            designs=tuple(None if part.fixed else part.design(term) for part, term in outside),
            sources=tuple(self.prior.sources),
        )
        self.pools: Pools | None = None
        if problem.compresses(layout) and not problem.shifts_by_row:
            problem.statistics(layout)  # the pass over the data, and its errors, belong here
            return
        designs = self._design(self.parameters)
        fixed = bool(designs) and not any(map(is_tensor, designs))
        if (
            fixed
            and isinstance(structure, Blocks)
            and structure.by
            and not structure.cells.repeated
        ):
            self.pools = Pools(structure, join(designs, axis=1))

    def draw(self, parameters: Parameters, rng: Any) -> tuple[Any, Value]:
        if self.problem.summary:
            return self._draw_statistics(parameters, rng)
        rng, seed = pt.random.uniform(size=(1,), rng=rng, return_next_rng=True)
        rng, noise = pt.random.normal(size=(self.length,), rng=rng, return_next_rng=True)
        packed = pt.concatenate(
            [seed, *(source.ravel().astype("float64") for source in parameters.sources)]
        )
        function = Callback(self.prior, self.length)(packed)
        return rng, parameters.shift + parameters.row_shift + function + parameters.sd * noise

    def logp(self, parameters: Parameters, value: Value) -> Value:
        value = value.data if isinstance(value, Constant) else value
        compressed = self.problem.compresses(self.layout)
        deviance = (self._compressed if compressed else self._by_row)(parameters, value)
        valid = ~pt.isnan(deviance)
        for parameter in parameters.signed:
            valid &= pt.all(parameter >= 0)
        return pt.where(valid, -0.5 * deviance, -np.inf)

    def _by_row(self, parameters: Parameters, y: Value) -> Value:
        residual = y - parameters.row_shift - parameters.shift
        size, structure, sd = len(self.problem.rows), self.layout.structure, parameters.sd
        if structure and not structure.cells.repeated and not self.layout.parts:
            order = structure.cells.gather
            noise, residual = take(sd, order) ** 2 if ndim(sd) else sd**2, take(residual, order)
            return size * LOG_2PI + structure.deviance(parameters.structure, noise, residual)
        noise = spread(sd**2, size)
        if self.pools:
            prior = self._joint(parameters.priors)
            return size * LOG_2PI + self.pools.deviance(
                parameters.structure[0], noise, residual, prior
            )
        values = join([*self._design(parameters), residual[:, None]], axis=1)
        if structure is None:
            white, logdet = values / noise[:, None] ** 0.5, namespace(noise).log(noise).sum()
        else:
            merging = Merging(structure.cells, noise, self.problem.exact)
            means = merging.means(values)
            white, logdet = structure.whiten(
                parameters.structure, merging.noise, pt.as_tensor(means)
            )
            white, logdet = merging.whiten(values, means, white), logdet + merging.logdet
            size -= merging.dropped
            if merging.dropped:
                gaps = abs(residual - means[structure.cells.of_row, -1])[self.problem.exact]
                logdet = pt.where(gaps.max() > 1e-12 * abs(residual).max(), np.inf, logdet)
        if not self.layout.parts:
            return size * LOG_2PI + logdet + (white**2).sum()
        # The data's own column stays in the design, with no weight, which saves copying the rest.
        weighed = self._weighed(white, white[:, -1], parameters.priors, spare=1)
        return size * LOG_2PI + logdet + weighed

    def _compressed(self, parameters: Parameters, y: Value) -> Value:
        problem, leftover, sd = self.problem, 0.0, parameters.sd
        if problem.summary or not (is_tensor(y) or is_tensor(parameters.row_shift)):
            same = problem.summary or np.array_equal(y, problem.data.y)
            statistics = problem.statistics(self.layout, None if same else y)
            design, z = statistics.centred(parameters.shift)
            z = z + (y - statistics.triangle[:, -1]) if problem.summary else z
            logdet = statistics.logdet
        else:  # the residual moves, but the rotation that compresses it does not
            relative = problem.relative_sd()
            rotation, design = np.linalg.qr(
                join(self._design(parameters), axis=1) / relative[:, None]
            )
            residual = (y - parameters.row_shift - parameters.shift) / relative
            z = pt.dot(residual, rotation)
            leftover, logdet = (
                ((residual - pt.dot(rotation, z)) ** 2).sum(),
                2 * np.log(relative).sum(),
            )
        if problem.exact.any():
            return _on_subspace(design, z, leftover, join(parameters.priors))
        level = 1.0 if ndim(sd) else sd
        priors = [prior / level**prior.ndim for prior in parameters.priors]
        constant = problem.size * (LOG_2PI + namespace(level).log(level**2)) + logdet
        return constant + leftover / level**2 + self._weighed(design, z / level, priors)

    def _weighed(self, design: Value, z: Value, priors: Sequence[Value], spare: int = 0) -> Value:
        prior = self._joint(priors, spare)
        gram = np.zeros(0) if is_tensor(design) else (design.T @ design).ravel()
        return low_rank.deviance_for(prior.ndim)(design, z, prior, gram)[0]

    def _joint(self, priors: Sequence[Value], spare: int = 0) -> Value:
        """All the weights' scales if they are independent, and else their covariance."""
        parts, size = self.layout.parts, self.layout.rank + spare
        diagonal = all(part.sign > 0 and p.ndim == 1 for part, p in zip(parts, priors, strict=True))
        # The gradient of a concatenation would take seconds longer to compile than these sums.
        joint, start = pt.zeros((size,) * (1 if diagonal else 2)), 0
        for part, prior in zip(parts, priors, strict=True):
            at, start = slice(start, start + part.width), start + part.width
            if not diagonal:
                prior = part.sign * (prior if prior.ndim == 2 else np.eye(part.width) * prior**2)
            joint = (
                pt.as_tensor(prior) if part.width == size else joint[(at,) * joint.ndim].inc(prior)
            )
        return joint

    def _design(self, parameters: Parameters) -> list[Value]:
        size = len(self.problem.rows) * self.layout.rank
        remedy = (
            "Keep y, the offset and any mean function fixed, so that the data can be compressed."
        )
        require_memory(3 * size, "The feature matrix", remedy)
        described = zip(parameters.designs, self.layout.parts, self.layout.outside, strict=True)
        return [part.design(placed.term) if d is None else d for d, part, placed in described]

    def _draw_statistics(self, parameters: Parameters, rng: Any) -> tuple[Any, Value]:
        """A new data set's statistics. The last is the length of what was rotated away."""
        summary = self.problem.summary
        assert summary is not None
        width = self.layout.rank
        rng, weights = pt.random.normal(size=(width,), rng=rng, return_next_rng=True)
        rng, noise = pt.random.normal(size=(width + 1,), rng=rng, return_next_rng=True)
        freedom = max(summary.rows - width - 1, 1)
        rng, rest = pt.random.gamma(
            freedom / 2, scale=2.0, size=(1,), rng=rng, return_next_rng=True
        )
        signal = pt.dot(summary.triangle[:, :-2], join(parameters.priors) * weights)
        level = 1.0 if ndim(parameters.sd) else parameters.sd
        return rng, signal + parameters.shift * summary.triangle[:, -2] + level * join(
            [noise, rest**0.5]
        )


class PriorDraws:
    """Draws the sum of some terms, from a seed followed by the values of `sources`."""

    def __init__(self, terms: Sequence[Term], rows: Rows) -> None:
        self.terms, self.rows, self.binder = tuple(terms), rows, Binder(is_source)
        samples = [term.covariance(Pairs.diagonal(rows.take(slice(0, 2)))) for term in terms]
        self.sources = cut(filter(is_tensor, samples), is_source)
        self.shapes = [shape_of(source) for source in self.sources]

    def __call__(self, packed: Array) -> Array:
        seed, *flat = np.split(packed, np.cumsum([1, *(int(np.prod(s)) for s in self.shapes)])[:-1])
        values = {
            v: part.reshape(s) for v, part, s in zip(self.sources, flat, self.shapes, strict=True)
        }
        terms = self.binder.at(values.__getitem__)(self.terms)
        require_mercer_on(terms, self.rows)
        rng = np.random.default_rng(int(seed[0] * 2**53))
        return np.sum([draw_prior(term, self.rows, 1, rng)[:, 0] for term in terms], axis=0)


def _on_subspace(design: Array, z: Value, leftover: Value, scale: Value) -> Value:
    """The deviance of noise-free data, within the span of the features."""
    span = column_span(design)
    rank, inside = span.shape[1], pt.dot(z, span)
    features = span.T @ design * scale
    packed = pt.dot(features, features.T)[np.tril_indices(rank)]
    white, logdet, *_ = blocks.WHITEN(packed, np.zeros(rank), inside[:, None], [rank], [1], 0)
    misfit = leftover + ((z - pt.dot(span, inside)) ** 2).sum()
    deviance = rank * LOG_2PI + logdet + (white**2).sum()
    return pt.where(misfit > 1e-12 * (inside**2).sum(), np.inf, deviance)


def _signed(terms: Sequence[Term], sigma: Any) -> list[Value]:
    """The symbolic hyperparameters that may not be negative."""
    kernels = [node for node in walk(tuple(terms)) if isinstance(node, Kernel)]
    fields = [
        vars(kernel).get(name) for kernel in kernels for name in ("ls", "sd", "period", "alpha")
    ]
    values = [value.values if isinstance(value, PerGroup) else value for value in (*fields, sigma)]
    return [value for value in values if is_tensor(value)]
