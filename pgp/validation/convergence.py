"""ArviZ's convergence diagnostics, and the limits that pgp holds them to."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

MOST_R_HAT = 1.01
LEAST_ESS = 400


@dataclass(frozen=True)
class Finding:
    """Something that is wrong with a fit.

    Attributes
    ----------
    kind : str
        "r_hat", "ess", "divergences", "basis", "prediction" or "lengthscale".
    problem, remedy : str
        What was seen, and what to change.
    """

    kind: str
    problem: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.problem} {self.remedy}"


def diagnose(idata: xr.DataTree, names: list[str]) -> tuple[pd.DataFrame, int, list[Finding]]:
    """Each variable's worst R-hat and ESS, the number of divergences, and what falls short."""
    import arviz as az

    posterior = idata["posterior"].to_dataset()[names].astype(float)
    varies = posterior.std(("chain", "draw")) > 0
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter(
            "ignore"
        )  # too few chains or draws gives NaN, which is reported below
        measures = {
            "r_hat": az.rhat(posterior).where(varies).max(),
            "ess_bulk": az.ess(posterior, method="bulk").where(varies).min(),
            "ess_tail": az.ess(posterior, method="tail", prob=(0.05, 0.95)).where(varies).min(),
        }
    table = pd.DataFrame(
        {m: {name: float(values[name]) for name in names} for m, values in measures.items()}
    )
    stats: Any = idata["sample_stats"] if "sample_stats" in idata.children else {}
    divergences = int(stats["diverging"].sum()) if "diverging" in stats else 0
    findings, ess = [], table[["ess_bulk", "ess_tail"]].min(axis=1)
    if (unmixed := ~(table["r_hat"] <= MOST_R_HAT)).any():
        findings.append(
            Finding(
                "r_hat",
                f"R-hat is above {MOST_R_HAT}, or unknown, for "
                f"{_listed(table['r_hat'][unmixed], '.3f')}.",
                "Run at least two longer chains; if they still disagree, tighten the priors that "
                "let components trade places.",
            )
        )
    if (few := ~(ess >= LEAST_ESS)).any():
        findings.append(
            Finding(
                "ess",
                f"The effective sample size is below {LEAST_ESS} for {_listed(ess[few], '.0f')}.",
                "Take more draws. With Gaussian noise, observe mixes far better than latent.",
            )
        )
    if divergences:
        findings.append(
            Finding(
                "divergences",
                f"{divergences} transitions diverged.",
                "Raise target_accept, switch centered= in latent, or keep lengthscales "
                "within the data's range with pgp.priors.lengthscale.",
            )
        )
    return table, divergences, findings


def _listed(values: pd.Series, form: str) -> str:
    return ", ".join(f"{name} ({value:{form}})" for name, value in values.items())
