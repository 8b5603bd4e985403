"""DᵀS⁻¹D for a fixed design D, group by group, so that nothing of size N × K is made.

Groups with the same factor and the same rows of D form a pool, which is worked on once.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from pgp.backend import small
from pgp.backend.ops import Primitive
from pgp.backend.pointers import at
from pgp.backend.routine import Routine, require_shape
from pgp.backend.small import PLAIN, TRANSPOSED
from pgp.core.arrays import Array
from pgp.covariance.blocks.layout import LARGEST, ROWS, SIZE, SQUARE, Schedule, add_gradient
from pgp.covariance.blocks.solves import TWINS, require_blocks

FACTOR, START, WIDTH = range(3)
TILE = 2
_STACKED_ROWS = 128


class Pools(NamedTuple):
    """A design, in the form that `GRAM` takes."""

    tiles: Array
    """Each pool's rows of D on the columns in use, times the root of its number of groups."""
    pools: Array
    """Each pool's `FACTOR`, and the `START` and `WIDTH` of its list in `columns`."""
    columns: Array
    bounds: Array
    """The number of columns of D and of the widest pool, and the entries of the largest `TILE`."""

    @classmethod
    def of(
        cls,
        design: Array | sparse.csr_array,
        schedule: Schedule,
        cells: list[Array],
        factors: Array,
    ) -> "Pools":
        """The pools, from each group's cells and factor."""
        require_shape(design, (schedule.extent[ROWS], None))
        k = design.shape[1]
        starts: dict[bytes, int] = {}
        columns: list[int] = []
        found: dict[tuple[int, int, bytes], list[Any]] = {}
        for factor, (used, tile) in zip(factors.tolist(), _tiles(design, cells), strict=True):
            if not len(used):
                continue
            start = starts.setdefault(used.tobytes(), len(columns))
            if start == len(columns):
                columns.extend(used.tolist())
            found.setdefault((factor, start, tile.tobytes()), [tile, 0])[1] += 1
        tiles = [tile.ravel() * count**0.5 for tile, count in found.values()]
        rows = [(*key[:2], tile.shape[1]) for key, (tile, _) in found.items()]
        pools = np.array(rows, dtype=np.int64).reshape(-1, 3)
        bounds = [k, pools[:, WIDTH].max(initial=0), max(map(len, tiles), default=0)]
        flat = np.concatenate([np.zeros(0), *tiles])
        return cls(flat, pools, np.array(columns, dtype=np.int64), np.array(bounds))


def _tiles(design: Array | sparse.csr_array, cells: list[Array]) -> Any:
    """Each group's columns with entries, or all if most have, and its rows on those."""
    every = np.arange(design.shape[1])
    if not sparse.issparse(design):
        for rows in cells:
            tile = design[rows]
            used = np.flatnonzero(tile.any(axis=0))
            yield (used, tile[:, used]) if 2 * len(used) <= len(every) else (every, tile)
        return
    entries = design[np.concatenate(cells)].tocoo()
    entries.sum_duplicates()
    edges = np.cumsum([0, *map(len, cells)])
    cuts = np.searchsorted(entries.row, edges)
    for g, rows in enumerate(cells):
        own = slice(cuts[g], cuts[g + 1])
        used = np.unique(entries.col[own]).astype(every.dtype)
        used = used if 2 * len(used) <= len(every) else every
        tile = np.zeros((len(rows), len(used)))
        tile[entries.row[own] - edges[g], used.searchsorted(entries.col[own])] = entries.data[own]
        yield used, tile


def gram_blocks(
    packed: Array, noise: Array, inverses: Array, table: Array, extent: Array,
    tiles: Array, pools: Array, columns: Array, bounds: Array,
    gram: Array, white: Array, work: Array,
) -> None:  # fmt: skip
    """DᵀS⁻¹D. Pools that follow each other on the same columns are multiplied together."""
    small.clear(gram, gram.size)
    tile = at(tiles, 0)
    stacked = 0
    for q in range(len(pools)):
        block = table[pools[q, FACTOR]]
        n = block[SIZE]
        start = pools[q, START]
        width = pools[q, WIDTH]
        inverse = at(inverses, block[SQUARE])
        small.multiply_triangle(inverse, tile, at(white, stacked * width), n, width, PLAIN)
        tile = at(tile, n * width)
        stacked += n
        if q + 1 < len(pools) and pools[q + 1, START] == start and stacked < _STACKED_ROWS:
            continue
        small.gram(at(white, 0), at(work, 0), stacked, width)
        stacked = 0
        used = columns[start : start + width]
        for i in range(width):
            row = at(gram, used[i] * len(gram))
            own = at(work, i * width)
            for j in range(i + 1):
                row[used[j]] += own[j]
    for i in range(len(gram)):
        for j in range(i):
            gram[j, i] = gram[i, j]


def gram_blocks_gradient(
    packed: Array, noise: Array, inverses: Array, table: Array, extent: Array,
    tiles: Array, pools: Array, columns: Array, bounds: Array,
    gram: Array, white: Array, _: Array, seed: Array,
    d_packed: Array, d_noise: Array, weights: Array, work: Array, square: Array,
) -> None:  # fmt: skip
    """With X = S⁻¹D, ∂/∂S is XMXᵀ, where M is the symmetric part of minus the seed."""
    small.fill(d_packed, 0.0)
    small.fill(d_noise, 0.0)
    tile = at(tiles, 0)
    left = at(work, 0)
    solved = at(work, bounds[TILE])
    for q in range(len(pools)):
        block = table[pools[q, FACTOR]]
        n = block[SIZE]
        start = pools[q, START]
        width = pools[q, WIDTH]
        if q == 0 or pools[q - 1, START] != start:
            used = columns[start : start + width]
            for i in range(width):
                row = at(seed, used[i] * len(seed))
                for j in range(width):
                    at(weights, i * width)[j] = row[used[j]]
            for i in range(width):
                for j in range(i + 1):
                    mean = -0.5 * (at(weights, i * width)[j] + at(weights, j * width)[i])
                    at(weights, i * width)[j] = at(weights, j * width)[i] = mean
        inverse = at(inverses, block[SQUARE])
        small.multiply_triangle(inverse, tile, left, n, width, PLAIN)
        small.product(left, inverse, solved, width, n, n, TRANSPOSED)
        small.product(solved, at(weights, 0), left, n, width, width, TRANSPOSED)
        small.product(left, solved, at(square, 0), n, width, n, PLAIN)
        add_gradient(at(square, 0), block, d_packed, d_noise)
        tile = at(tile, n * width)


def _shapes(packed: Array, noise: Array, *rest: Any) -> list[Any]:
    require_blocks(packed, noise, rest[2])
    k, widest, tile = rest[6]
    return [(k, k), (tile + _STACKED_ROWS * widest,), (widest**2,)]


def _gradient_shapes(packed: Array, noise: Array, *rest: Any) -> list[Any]:
    _, widest, tile = rest[6]
    return [packed.shape, noise.shape, (widest**2,), (2 * tile,), (rest[2][LARGEST] ** 2,)]


_INPUTS = "f1 f1 f1 i2 i1 f1 i2 i1 i1"
GRAM = Primitive(
    Routine(gram_blocks, _INPUTS, "f2 f1 f1", _shapes),
    Routine(gram_blocks_gradient, f"{_INPUTS} f2 f1 f1 f2", "f1 f1 f1 f1 f1", _gradient_shapes),
    results=1,
    gradients=2,
    twin=f"{TWINS}:gram",
)
