"""Compares an analytic conditional with MCMC draws, in Monte Carlo standard errors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import stats

from pgp.core.arrays import Array
from pgp.core.display import Printable, Section
from pgp.errors import InputError
from pgp.inputs import Rows
from pgp.parameters.values import count
from pgp.plan.regression import Regression
from pgp.validation.convergence import diagnose
from pgp.validation.latent_model import sample_function

FALSE_ALARM_RATE = 1e-3
_MOST_COVARIANCES = 300
_RESOLUTION = 1e-6  # of the prior sd: a root of a singular covariance is no sharper than this


@dataclass(frozen=True, repr=False)
class Validation(Printable):
    """The result of `pgp.validate`.

    Attributes
    ----------
    verdict : str
        "pass", "fail", or "inconclusive" when the sampler's own diagnostics are poor.
    table : pandas.DataFrame
        A row for each mean, variance and covariance: the points `i` and `j`, the `analytic` and
        `mcmc` values, the Monte Carlo standard error `mcse`, and their distance `z` in those.
    threshold : float
        The largest ``|z|`` that passes. A right conditional exceeds it once in a thousand runs.
    idata : xarray.DataTree
        The trace, with F at the new inputs as "F".
    notes : tuple of str
        What was checked, and why a verdict is inconclusive.
    """

    verdict: str
    table: pd.DataFrame
    threshold: float
    idata: xr.DataTree
    notes: tuple[str, ...]

    @property
    def passed(self) -> bool:
        """Whether the verdict is "pass"."""
        return self.verdict == "pass"

    def plot(self, ax: Any = None) -> Any:
        """Draw each comparison's z against the threshold, and return the axes."""
        import matplotlib.pyplot as plt

        ax = ax or plt.subplots(figsize=(8, 3.2), layout="constrained")[1]
        ax.axhspan(-self.threshold, self.threshold, color="0.92", label="within Monte Carlo error")
        for statistic, rows in self.table.groupby("statistic", sort=False):
            ax.plot(rows.index, rows["z"], ".", label=statistic)
        reach = max(1.9 * self.threshold, 1.1 * self.table["z"].abs().max())
        ax.set(xlabel="comparison", ylabel="(MCMC − analytic) / MCSE", ylim=(-reach, reach))
        ax.set_title(f"Analytic against MCMC: {self.verdict}")
        ax.legend(ncols=4, fontsize="small", frameon=False, loc="upper center")
        return ax

    def _sections(self) -> list[Section]:
        size = self.table["z"].abs().groupby(self.table["statistic"], sort=False)
        overview = pd.DataFrame(
            {"compared": size.size(), "largest |z|": size.max(), "limit": self.threshold}
        )
        sections: list[Section] = [
            (f"Analytic against MCMC: {self.verdict}", overview.rename_axis(None))
        ]
        beyond = self.table[~(self.table["z"].abs() <= self.threshold)]
        if len(beyond):
            sections.append(
                ("Furthest apart", beyond.sort_values("z", key=abs, ascending=False).head(5))
            )
        return [*sections, ("Notes", list(self.notes))]


def compare(
    regression: Regression,
    new: Rows,
    mean: Any,
    covariance: Any,
    draws: int,
    random_seed: Any,
    notes: Sequence[str] = (),
) -> Validation:
    """Sample the regression's latent model and compare F at `new` with the claimed moments."""
    import arviz as az

    size, rng = len(new), np.random.default_rng(random_seed)
    mean, covariance = np.asarray(mean, dtype=float), np.asarray(covariance, dtype=float)
    if not size or mean.shape != (size,) or covariance.shape != (size, size):
        raise InputError(
            f"Validation needs at least one new point, with a mean of shape ({size},) and a "
            f"covariance of shape ({size}, {size}); it got {mean.shape} and {covariance.shape}."
        )
    idata, prior_sd = sample_function(
        regression, new, count(draws, "draws", 4), 4, int(rng.integers(2**31))
    )
    values = idata["posterior"]["F"].to_numpy()
    centred, (i, j) = values - values.mean(axis=(0, 1)), _pairs(size, rng)
    series = xr.DataArray(
        np.dstack([values, centred[..., i] * centred[..., j]]), dims=("chain", "draw", "k")
    )
    # Where F is pinned by the data there is no Monte Carlo error, only rounding.
    sd, sharpness = (
        centred.std(axis=(0, 1)),
        _RESOLUTION * prior_sd + 1e-12 * np.abs(values).max(axis=(0, 1)),
    )
    free = sd > 1e-9 * prior_sd + 1e-14 * np.abs(values).max(axis=(0, 1))
    sharpness = np.where(sd > sharpness, np.minimum(sharpness, 1e-3 * sd), sharpness)
    floor = np.concatenate([sharpness, sharpness[i] * sharpness[j]]) + np.finfo(float).tiny
    with np.errstate(all="ignore"):
        unit = series.std(("chain", "draw")).where(lambda spread: spread > 0, 1.0)
        mcse = np.nan_to_num((az.mcse(series / unit, method="mean") * unit).to_numpy())
    table = pd.DataFrame(
        {
            "statistic": ["mean"] * size + np.where(i == j, "variance", "covariance").tolist(),
            "i": np.r_[:size, i],
            "j": np.r_[:size, j],
            "analytic": np.concatenate([mean, covariance[i, j]]),
            "mcmc": series.mean(("chain", "draw")).to_numpy(),
            "mcse": mcse,
        }
    )
    with np.errstate(over="ignore"):
        table["z"] = (table["mcmc"] - table["analytic"]) / np.maximum(mcse, floor)
    threshold = float(stats.norm.isf(FALSE_ALARM_RATE / (2 * len(table))))
    health, doubts = _health(idata, free)
    agrees = bool((table["z"].abs() <= threshold).all())
    verdict = "inconclusive" if doubts else "pass" if agrees else "fail"
    return Validation(verdict, table, threshold, idata, (*notes, health, *doubts))


def _pairs(size: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Each point with itself; then all pairs, or neighbours and a sample of the rest."""
    i, j = np.triu_indices(size, 1)
    chosen = np.sort(
        np.argsort(rng.random(len(i)) - (j == i + 1))[: max(_MOST_COVARIANCES, 2 * size)]
    )
    return np.r_[:size, i[chosen]], np.r_[:size, j[chosen]]


def _health(idata: xr.DataTree, free: Array) -> tuple[str, list[str]]:
    if not free.any():
        return "The data determine F at every new point, so the values were compared directly.", []
    trimmed, values = idata.copy(), idata["posterior"].to_dataset().isel(point=free)
    trimmed["posterior"] = (values - values.mean(("chain", "draw"))) / values.std(("chain", "draw"))
    table, divergences, findings = diagnose(trimmed, ["F"])
    r_hat, ess = table.loc["F", "r_hat"], table.loc["F", ["ess_bulk", "ess_tail"]].min()
    health = f"NUTS: R-hat ≤ {r_hat:.3f}, ESS ≥ {ess:,.0f}, {divergences} divergences."
    return health, [f"{finding.problem} Pass a larger draws=." for finding in findings]
