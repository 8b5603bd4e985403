"""Joint prior draws of a term, at the cost that its own structure allows."""

import math
from collections.abc import Callable

import numpy as np

from pgp.compiled.cascade import simulator_for
from pgp.core.arrays import Array
from pgp.core.limits import chunks, require_memory
from pgp.inputs import Rows
from pgp.solvers.blocks import Blocks
from pgp.solvers.kronecker import Axis, at_points, axes_of, axis_covariances
from pgp.solvers.roots import Root
from pgp.solvers.state_space import Chains, chain_of
from pgp.terms import ZERO_SUM, Term

type Sampler = Callable[[Term, int, np.random.Generator], Array]

_SMALL_BLOCK = 250
_REMEDY = "Ask for fewer points at once, or for the summary, which needs no joint draws."


def draw_prior(term: Term, rows: Rows, n: int, rng: np.random.Generator) -> Array:
    """(rows, n) draws of the term about zero, or of its derivative where `rows` asks for it."""
    if not len(rows):
        return np.zeros((0, n))
    if term.kernel.finite:
        groups = rows.groups(term.by) if term.by else None
        copies = max(len(groups.levels), groups.codes.max() + 1) if groups else 1
        return combine(term, rows, rng.standard_normal((copies, len(term.scale(rows)), n)))
    return rows.remember(("sampler", term.token), lambda: _sampler(term, rows))(term, n, rng)


def combine(term: Term, rows: Rows, weights: Array) -> Array:
    """Σ A_k f_k for (groups, K, n) weights. Known groups come first, and are centred here."""
    scale, values = term.scale(rows), np.empty((len(rows), weights.shape[2]))
    if term.by:
        known = len(rows.groups(term.by).levels)
        weights = np.concatenate([term.centre(weights[:known], rows), weights[known:]])
    for part in chunks(len(rows), len(scale) * (weights.shape[2] if term.by else 1)):
        features = term.features(rows.chunk(part)) * scale
        if term.by:
            values[part] = (features[:, None] @ weights[rows.groups(term.by).codes[part]])[:, 0]
        else:
            values[part] = features @ weights[0]
    return values


def _sampler(term: Term, rows: Rows) -> Sampler:
    if term.coupling == ZERO_SUM:
        return _centred_sampler(term, rows)
    blocks = Blocks([term], rows, term.by, np.zeros(len(rows)))
    if blocks.sizes.max() > _SMALL_BLOCK:
        if chain := chain_of(term, rows.plain()):
            return _chain_sampler(Chains.through(rows, *chain), rows)
        axes = [] if term.by else axes_of(term, rows)
        sides = np.array([len(axis.cells) for axis in axes], dtype=float)
        on_one_axis = rows.wrt is None or any(rows.wrt in axis.columns for axis in axes)
        if (
            axes
            and on_one_axis
            and (sides**3).sum() + 100 * sides.prod() < len(blocks.cells) ** 3.0
        ):
            return _grid_sampler(axes)
    require_memory(blocks.cost(1)[1], f"Drawing jointly at {len(blocks.cells):,} points", _REMEDY)
    return _block_sampler(blocks)


def _block_sampler(blocks: Blocks) -> Sampler:
    def sample(term: Term, n: int, rng: np.random.Generator) -> Array:
        packed, values = term.covariance(blocks.pairs), np.empty((len(blocks.cells), n))
        for batch in blocks.batches:
            for pattern, entries in enumerate(batch.entries):
                root, cells = Root.of(packed[entries]).factor, batch.cells[batch.pattern == pattern]
                values[cells] = root @ rng.standard_normal((len(cells), root.shape[1], n))
        return values[blocks.cells.of_row]

    return sample


def _chain_sampler(chains: Chains, rows: Rows) -> Sampler:
    def sample(term: Term, n: int, rng: np.random.Generator) -> Array:
        rates, _, orders = chains.parameters([term])
        white = rng.standard_normal((len(rows), max(orders[0], 1), n))
        (states,) = simulator_for(white.shape[1])(rates, chains.times, chains.starts, orders, white)
        value, slope = (
            np.repeat(chains.readouts([term], [term], wrt), np.diff(chains.starts), axis=0)
            for wrt in (None, rows.wrt)
        )
        flags = np.broadcast_to(rows.differentiated, len(rows))[chains.order, None]
        values = np.empty((len(rows), n))
        values[chains.order] = np.einsum("id,idn->in", np.where(flags, slope, value), states)
        return values

    return sample


def _grid_sampler(axes: list[Axis]) -> Sampler:
    """Draws on the smallest grid that holds all the points."""

    def sample(term: Term, n: int, rng: np.random.Generator) -> Array:
        matrices = axis_covariances(term, axes, [(axis.rows, axis.rows) for axis in axes])
        roots = [Root.of(matrix).factor for matrix in matrices]
        size, codes = math.prod(r.shape[1] for r in roots), [axis.cells.of_row for axis in axes]
        require_memory(3 * size, "Drawing jointly off the grid", _REMEDY)
        counts = [part.stop - part.start for part in chunks(n, size)]
        return np.hstack([at_points(roots, codes, rng.standard_normal((size, k))) for k in counts])

    return sample


def _centred_sampler(term: Term, rows: Rows) -> Sampler:
    """Draws every group at every input, since each takes part in the average."""
    shared = term.independent().replace(by=(), token=(term.token, "shared"))
    (first, point), groups = shared.cells(rows), rows.groups(term.by)
    points, known = rows.take(first), len(groups.levels)
    copies = max(known, groups.codes.max() + 1)

    def sample(term: Term, n: int, rng: np.random.Generator) -> Array:
        parts = []
        for part in chunks(n, copies * len(points)):
            k = part.stop - part.start
            values = draw_prior(shared.replace(kernel=term.kernel), points, copies * k, rng)
            values = values.reshape(len(points), copies, k).transpose(1, 0, 2)
            values = np.concatenate([term.centre(values[:known], rows), values[known:]])
            parts.append(values[groups.codes, point])
        return np.hstack(parts)

    return sample
