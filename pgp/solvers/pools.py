"""A fixed design beside independent groups, in the form that `pgp.compiled.pooled` takes."""

import numpy as np

from pgp.compiled import pooled
from pgp.core.arrays import Array, Value, take
from pgp.solvers.blocks import Blocks


class Pools:
    """The groups that have the same block and the same rows of `design`, found once."""

    def __init__(self, structure: Blocks, design: Array) -> None:
        self.structure, k = structure, design.shape[1]
        design, self.place = take(design, structure.cells.gather), np.empty(len(design), dtype=int)
        tiles, pools, row = [], list[list[int]](), 0
        starts, columns = dict[bytes, int](), list[int]()
        for block, (n, offset) in enumerate(
            zip(structure.sizes.tolist(), structure.offsets, strict=True)
        ):
            rows, seen = slice(offset, offset + n * structure.counts[block]), {}
            for group, tile in enumerate(design[rows].reshape(n, -1, k).transpose(1, 0, 2)):
                if (key := tile.tobytes()) not in seen:
                    used = _used(tile)
                    if starts.setdefault(used.tobytes(), len(columns)) == len(columns):
                        columns.extend(used)
                    tiles.append(tile[:, used].ravel())
                    pools.append([block, 0, starts[used.tobytes()], len(used)])
                    seen[key], row = (pools[-1], np.arange(row, row + n)), row + n
                pool, self.place[rows].reshape(n, -1)[:, group] = seen[key]
                pool[1] += 1
        self.tiles, self.pools, self.columns = np.hstack(tiles), np.array(pools), np.array(columns)

    def deviance(self, packed: Value, noise: Value, residual: Value, prior: Value) -> Value:
        """The graph of −2 log p less its constant, from each row's noise variance and residual."""
        blocks = self.structure
        noise, residual = (take(values, blocks.cells.gather) for values in (noise, residual))
        layout = (blocks.sizes, blocks.counts, self.tiles, self.pools, self.columns, self.place)
        return pooled.deviance_for(prior.ndim)(packed, noise, residual, prior, *layout)[0]


def _used(tile: Array) -> Array:
    """The columns with entries; or all, if most have, so that pools can be multiplied together."""
    used = np.flatnonzero(tile.any(axis=0))
    return used if 0 < 2 * len(used) <= tile.shape[1] else np.arange(tile.shape[1])
