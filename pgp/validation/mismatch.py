"""How well the Gaussian stand-in for a likelihood suits the posterior."""

import numpy as np

from pgp.fits.fit import Fit
from pgp.validation.convergence import Finding

_DRAWS = 40
_MOST_MISMATCH = 1.0


def report(fit: Fit, progressbar: bool) -> tuple[float | None, list[Finding]]:
    """The mean of `GivenParameters.mismatch`, if there is a stand-in, and whether it is poor."""
    if fit.likelihood is None or fit.trace.kind != "posterior":
        return None, []
    draws = fit.trace.about(_DRAWS)
    by_row = np.zeros(len(fit.table))
    for given, predictor in fit.each_given(draws, "Checking the stand-in", progressbar):
        by_row += given.mismatch(fit.stand_in, predictor) / len(draws)
    mismatch = float(by_row.mean())
    if mismatch <= _MOST_MISMATCH:
        return mismatch, []
    worst = ", ".join(map(str, fit.table.index[np.argsort(-by_row)[:3]]))
    problem = (
        f"The Gaussian stand-in for {fit.likelihood!r} is poor (mismatch {mismatch:.2g}, most in "
        f"rows {worst}). That slows sampling, and does not change the posterior."
    )
    remedy = (
        "Trust the fit if R-hat, ESS and divergences are fine. Runs of zero counts, separable "
        "classes and outliers cause it, and a tighter prior on the kernel's sd helps."
    )
    return mismatch, [Finding("stand_in", problem, remedy)]
