"""NUTS on the latent model F = mean + B a, a ~ N(0, I), using none of the conditioning code.

B is a basis's features, or a root of a kernel's joint covariance at the old and new inputs. Rows
without noise confine a to the subspace that fits them, which holds those entries of F fixed.
"""

from typing import Any

import numpy as np
import xarray as xr
from scipy import linalg

from pgp.core.arrays import EPSILON, Array
from pgp.core.limits import require_memory
from pgp.inputs import Pairs, Rows, Stacked
from pgp.plan.regression import Regression
from pgp.terms import Term, total_mean


def sample_function(
    regression: Regression, new: Rows, draws: int, chains: int, seed: int
) -> tuple[xr.DataTree, Array]:
    """The trace of F at `new`, as the variable "F", and F's prior sd there."""
    import nutpie
    from nutpie.compiled_pyfunc import from_pyfunc

    n, data = len(regression.rows), regression.data
    rows = Stacked(regression.rows, new) if n else new
    loadings = np.hstack([_loadings(term, rows) for term in regression.terms])
    residual = data.y - total_mean(regression.components, regression.rows) - data.offsets()
    sd = np.broadcast_to(data.noise_sd(), n)
    origin, axes = _subspace(loadings[:n][sd == 0], residual[sd == 0])
    design, target = loadings[:n][sd > 0] / sd[sd > 0, None], residual[sd > 0] / sd[sd > 0]
    # NUTS moves in u, where a = origin + directions · u. No choice of directions can alter the
    # answer; these only even out the scales, so that short chains are enough.
    stretch = linalg.qr(np.vstack([axes, design @ axes]), mode="economic")[1]
    directions = np.zeros(
        (len(origin), len(stretch) + 1)
    )  # a spare, for data that leave no freedom
    directions[:, :-1] = (
        linalg.solve_triangular(stretch, axes.T, trans="T").T if len(stretch) else 0
    )
    # Each row is one standard normal term of the density: a weight, a residual, or the spare.
    slope = np.vstack([directions, design @ directions, np.eye(1, len(stretch) + 1, len(stretch))])
    intercept = np.concatenate([origin, design @ origin - target, [0.0]])
    base = total_mean(regression.components, new) + loadings[n:] @ origin
    readout, size = loadings[n:] @ directions, slope.shape[1]

    def log_density(u: Array, **_: Any) -> tuple[float, Array]:
        terms = intercept + slope @ u
        return -0.5 * float(terms @ terms), -(terms @ slope)

    def start(chain_seed: int) -> Array:
        return -intercept @ slope + np.random.default_rng(chain_seed).uniform(-3, 3, size)

    model = from_pyfunc(
        size,
        lambda: log_density,
        lambda *_: lambda u, **_: {"F": base + readout @ u},
        [np.dtype("float64")],
        [(len(new),)],
        ["F"],
        coords={"point": np.arange(len(new))},
        dims={"F": ("point",)},
        make_initial_point_fn=start,
    )
    options = {"cores": 1, "progress_bar": False, "save_warmup": False}
    idata = nutpie.sample(model, draws=draws, tune=300, chains=chains, seed=seed, **options)
    return idata, np.linalg.norm(loadings[n:], axis=1)


def _loadings(term: Term, rows: Rows) -> Array:
    if term.is_basis and not (term.centred and term.varies_by_group):
        features = term.features(rows) * term.scale(rows)
        weights = term.group_weights(rows) if term.by else np.ones((len(rows), 1))
        if term.by:
            groups = rows.groups(term.by)
            weights = np.hstack(
                [weights, groups.codes[:, None] == np.unique(groups.codes[~groups.known])]
            )
        require_memory(
            6 * len(rows) * weights.shape[1] * features.shape[1], "Validation", "Use fewer rows."
        )
        return (weights[:, :, None] * features[:, None]).reshape(len(rows), -1)
    first, cell = term.cells(rows)
    require_memory(10 * len(first) * len(rows), "Validation in kernel space", "Use fewer rows.")
    values, vectors = np.linalg.eigh(term.covariance(Pairs.matrix(rows.take(first))))
    kept = values > 4 * EPSILON * values[-1]
    return (vectors[:, kept] * np.sqrt(values[kept]))[cell]


def _subspace(constraints: Array, values: Array) -> tuple[Array, Array]:
    """A point that meets the constraints, and orthonormal directions that keep meeting them."""
    if not len(values):
        return np.zeros(constraints.shape[1]), np.eye(constraints.shape[1])
    left, strengths, right = linalg.svd(
        constraints, full_matrices=len(values) < constraints.shape[1]
    )
    rank = int((strengths > 1e-12 * strengths.max(initial=0)).sum())
    return right[:rank].T @ (values @ left[:, :rank] / strengths[:rank]), right[rank:].T
