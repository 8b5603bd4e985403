"""Adaptive Gauss–Legendre–Lobatto quadrature of many integrals at once, for arrays and tensors.

A cell is halved until the polynomial through its nodes has resolved the integrand, as its last
Legendre coefficients show. The rule is exact to twice that degree, so its error is far smaller.
Its nodes include the cell's ends, where a narrow kernel has its peak.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.polynomial import legendre
from scipy import special

from pgp.core.arrays import Array, Value, add_at, is_tensor, namespace, shape_of
from pgp.core.limits import CHUNK_ENTRIES
from pgp.errors import InputError
from pgp.parameters.probes import DRAWS, Probe

_POINTS = 17
_RESOLVED = 1e-10
_RESOLVED_UNDER_PRIOR = 1e-8
_RESOLVED_IN_GRAPH = 1e-5
_MOST_NODES_A_REGION = 1_000_000
_MOST_NODES_IN_GRAPH = 10_000_000

type Integrand = Callable[[Array, Array], Value]
"""Takes each node's region and its (nodes, d) place in the unit cube, and gives (nodes, K)."""


@dataclass(frozen=True)
class Regions:
    """Unit cubes, each with a weight that is linear along the first axis."""

    near_weight: Array
    far_weight: Array
    blur: Array
    """The rounding of the inputs, as a share of the cube's side. No cell can resolve less."""


@dataclass(frozen=True)
class Cells:
    """Boxes within the regions: (cells, d) corners and sides."""

    region: Array
    corner: Array
    size: Array

    @classmethod
    def slabs(cls, region: Array, offset: Array, size: Array, dimensions: int) -> "Cells":
        """Cells that are cut along the first axis only."""
        rest = np.ones((len(region), dimensions - 1))
        return cls(region, np.column_stack([offset, 0 * rest]), np.column_stack([size, rest]))

    @classmethod
    def joined(cls, parts: list["Cells"]) -> "Cells":
        """All the cells of `parts`."""
        fields = zip(*((part.region, part.corner, part.size) for part in parts), strict=True)
        return cls(*map(np.concatenate, fields))

    def __len__(self) -> int:
        return len(self.region)

    def __getitem__(self, index: Array | slice) -> "Cells":
        return Cells(self.region[index], self.corner[index], self.size[index])

    def halved(self, axis: Array) -> "Cells":
        """Two cells for each, split along its `axis`."""
        step = np.eye(self.size.shape[1])[axis] * self.size / 2
        corners = np.stack([self.corner, self.corner + step], axis=1).reshape(-1, step.shape[1])
        return Cells(self.region.repeat(2), corners, (self.size - step).repeat(2, axis=0))


class Quadrature:
    """The integral of one function over each of many regions. `what` names it in errors."""

    def __init__(self, integrand: Integrand, regions: Regions, cells: Cells, what: str) -> None:
        self._integrand = integrand
        self._regions = regions
        self._what = what
        self._nodes, self._weights, self._tails = _rule(cells.size.shape[1])
        sample = integrand(cells.region[:1].repeat(2), cells.corner[:1].repeat(2, axis=0))
        self._width = shape_of(sample)[1]
        self.symbolic = is_tensor(sample)

    def over(self, cells: Cells) -> Value:
        """The (regions, K) integrals, refined from `cells`."""
        if not self.symbolic:
            return self._refine(cells, None)[1]
        # A graph needs its mesh beforehand: one that serves fresh draws from the prior.
        probe = Probe()
        for seed in range(1, 9):
            cells = self._refine(cells, probe)[0]
            if len(cells) * len(self._nodes) > _MOST_NODES_IN_GRAPH:
                break
            totals, resolved = self._graph(cells)
            probe = Probe(seed)
            if probe(resolved).all():
                return totals * namespace(totals).where(resolved, 1.0, np.nan)
        raise InputError(
            f"No one mesh averages {self._what} over these intervals for all that its priors "
            "allow. Narrow the priors of its lengthscales and positions, or use shorter intervals."
        )

    def _refine(self, cells: Cells, probe: Probe | None) -> tuple[Cells, Array]:
        count = len(self._regions.blur)
        width = self._width * (DRAWS if probe else 1)
        tolerance = _RESOLVED_UNDER_PRIOR if probe else _RESOLVED
        batch = max(1, CHUNK_ENTRIES // (len(self._nodes) * (width + 8)))
        totals = np.zeros((count, width))
        scale = np.full(width, 1e-300)
        splits = np.zeros(count, dtype=int)
        waiting = [cells]
        done = []
        while waiting:
            cells = waiting.pop()
            if len(cells) > batch:
                waiting += [cells[batch:], cells[:batch]]
                continue
            values = self._values(cells)
            if probe:
                values = np.nan_to_num(probe(values), posinf=0, neginf=0)
                values = np.moveaxis(values, -1, 2).reshape(len(cells), width, -1)
            scale = np.maximum(scale, np.abs(values).max(axis=(0, 2)))
            blur = self._regions.blur[cells.region] / cells.size.min(axis=1)
            noise = np.ptp(values, axis=2) * blur[:, None]
            tails = np.abs(values @ self._tails) - noise[..., None]
            errors = (tails / scale[:, None]).max(axis=1) * np.sqrt(self._shares(cells))[:, None]
            rough = errors.max(axis=1) > tolerance
            sums = np.einsum("ckn,cn->ck", values, self._node_weights(cells))
            np.add.at(totals, cells.region[~rough], sums[~rough])
            if probe:
                done.append(cells[~rough])
            np.add.at(splits, cells.region[rough], 1)
            if splits.max() * len(self._nodes) > _MOST_NODES_A_REGION:
                raise InputError(
                    f"The averages of {self._what} did not converge: it has a jump or kink, or "
                    "very many wiggles, within an interval. Split the intervals there."
                )
            if rough.any():
                axis = errors[rough].argmax(axis=1) * cells.size.shape[1] // errors.shape[1]
                waiting.append(cells[rough].halved(axis))
        return Cells.joined(done or [cells]), totals

    def _graph(self, cells: Cells) -> tuple[Value, Value]:
        """The integrals on a fixed mesh, and whether it resolves the integrand."""
        values = self._values(cells)
        sums = (values * self._node_weights(cells)[:, None, :]).sum(axis=2)
        tails = values.reshape((-1, len(self._nodes))).dot(self._tails)
        error = (tails**2 * self._shares(cells).repeat(self._width)[:, None]).sum()
        scale = (values**2).sum() / (len(cells) * len(self._nodes))
        resolved = error <= _RESOLVED_IN_GRAPH**2 * scale
        return add_at(cells.region, sums, len(self._regions.blur)), resolved

    def _values(self, cells: Cells) -> Value:
        """The (cells, K, nodes) integrand."""
        places = cells.corner[:, None] + cells.size[:, None] * self._nodes
        places = places.reshape(-1, places.shape[2]).clip(0, 1)
        values = self._integrand(cells.region.repeat(len(self._nodes)), places)
        return values.reshape((len(cells), len(self._nodes), self._width)).transpose(0, 2, 1)

    def _node_weights(self, cells: Cells) -> Array:
        along = cells.corner[:, :1] + cells.size[:, :1] * self._nodes[:, 0]
        near = self._regions.near_weight[cells.region, None]
        far = self._regions.far_weight[cells.region, None]
        return (near * (1 - along) + far * along) * cells.size.prod(axis=1)[:, None] * self._weights

    def _shares(self, cells: Cells) -> Array:
        """The most that each cell can weigh in its integral."""
        ends = (self._regions.near_weight[cells.region], self._regions.far_weight[cells.region])
        return np.maximum(*ends) * cells.size.prod(axis=1)


@cache
def _rule(dimensions: int) -> tuple[Array, Array, Array]:
    """Nodes and weights on the unit cube, and the map to the last coefficients along each axis."""
    line = np.concatenate([[-1.0], special.roots_jacobi(_POINTS - 2, 1, 1)[0], [1.0]])
    coefficients = np.linalg.inv(legendre.legvander(line, _POINTS - 1))
    index = np.indices([_POINTS] * dimensions).reshape(dimensions, -1)
    tails = []
    for axis in range(dimensions):
        # Each of these sees one line of nodes along the axis.
        others = np.unique(np.delete(index, axis, axis=0), axis=1, return_inverse=True)[1].ravel()
        lines = others[:, None] == np.arange(others.max() + 1)
        tails += [last[index[axis], None] * lines for last in coefficients[-2:]]
    return (line[index.T] + 1) / 2, coefficients[0][index].prod(axis=0), np.hstack(tails)
