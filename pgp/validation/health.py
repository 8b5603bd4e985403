"""`Posterior.check`: the sampler, the approximations and the lengthscales."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pgp.bases.approximation import Approximation, approximations_in, each_lengthscale
from pgp.bases.base import Expanded, Induced
from pgp.conditional.gaussian import Gaussian
from pgp.core.arrays import is_tensor
from pgp.core.display import Printable, Section
from pgp.core.tree import rewrite, tensors_in, walk
from pgp.fits.fit import Fit
from pgp.fits.trace import Draw
from pgp.kernels import Warped
from pgp.kernels.radial import RadialKernel
from pgp.plan.sites import ObservedSite
from pgp.terms import Component
from pgp.validation.against_mcmc import central_draw, sample_regression
from pgp.validation.convergence import Finding, diagnose

_DRAWS = 100
_ROWS, _POINTS = 1000, 200
_MOST_SHIFT, _MOST_SD_CHANGE = 0.5, 0.2
_MOST_OUTSIDE = 0.2


@dataclass(frozen=True, repr=False)
class Check(Printable):
    """The result of `Posterior.check`.

    Attributes
    ----------
    findings : tuple
        What is wrong. Each has a `kind`, a `problem` and a `remedy`.
    sampler : pandas.DataFrame
        Each variable's worst R-hat and effective sample sizes.
    divergences : int
        The number of divergent transitions.
    bases : pandas.DataFrame
        Each approximation's covariance error over the draws, as a share of the variance.
    predictions : pandas.DataFrame
        What the approximations do to the total, against the exact kernels on up to 1,000 rows:
        the largest shift of the mean in posterior sds, and the largest relative change of the sd.
    """

    findings: tuple[Finding, ...]
    sampler: pd.DataFrame
    divergences: int
    bases: pd.DataFrame
    predictions: pd.DataFrame

    @property
    def passed(self) -> bool:
        """Whether there are no findings."""
        return not self.findings

    def _sections(self) -> list[Section]:
        title = (
            "Check: no problems found" if self.passed else f"Check: {len(self.findings)} to look at"
        )
        tables = {
            f"Sampler, with {self.divergences} divergences": self.sampler,
            "Covariance error of each basis": self.bases,
            "Predictions against the exact kernels": self.predictions,
        }
        shown: list[Section] = [(name, table) for name, table in tables.items() if len(table)]
        return [(title, [str(finding) for finding in self.findings]), *shown]


@dataclass(frozen=True)
class BasisErrors:
    """One approximation's error in each of some draws."""

    component: str
    basis: Approximation
    draws: Sequence[Draw]
    bound: Sequence[Approximation]
    errors: np.ndarray[Any, Any]

    @property
    def too_coarse(self) -> bool:
        """Whether more than a twentieth of the draws exceed the tolerance."""
        return bool(np.quantile(self.errors, 0.95) > self.basis.tol)

    def finding(self) -> Finding:
        """The problem, with a size that suits all these draws."""
        problem = (
            f"The basis of {self.component!r}, {self.basis!r}, is too coarse for the fitted "
            f"hyperparameters: its covariance is off by more than tol={self.basis.tol:.3g} of the "
            f"variance in {np.mean(self.errors > self.basis.tol):.0%} of the draws, and by up to "
            f"{self.errors.max():.3g}."
        )
        return Finding(
            "basis", problem, self.bound[0].advice([basis.kernel for basis in self.bound])
        )


def basis_errors(fit: Fit, total: int = _DRAWS) -> Iterator[BasisErrors]:
    """Measure each approximation in about `total` draws."""
    for component in fit.components:
        for basis in approximations_in(component):
            draws = fit.trace.about(total)
            bound = [fit.trace.bind(draw)(basis) for draw in draws]
            yield BasisErrors(
                component.name, basis, draws, bound, np.array([b.error(fit.table) for b in bound])
            )


def check(fit: Fit) -> Check:
    """Run every check."""
    trace = fit.trace
    names = [rv.name for rv in trace.model.free_RVs if trace.knows(rv)] if trace.model else []
    sampler, divergences, findings = diagnose(
        trace.idata, names or [str(n) for n in trace.posterior.data_vars]
    )
    measured = list(basis_errors(fit))
    findings += [errors.finding() for errors in measured if errors.too_coarse]
    bases = pd.DataFrame(
        [
            (
                m.component,
                type(m.basis).__name__,
                *np.quantile(m.errors, [0.5, 0.95, 1]),
                m.basis.tol,
            )
            for m in measured
        ],
        columns=["component", "basis", "median", "95%", "largest", "tol"],
    ).set_index("component")
    predictions = _against_exact(fit, measured)
    if len(predictions):
        shift, change = predictions.loc["central draw"]
        if shift > _MOST_SHIFT or change > _MOST_SD_CHANGE:
            problem = (
                f"Against the exact kernels, the bases move the mean by up to {shift:.2g} "
                f"posterior sds and change the sd by up to {change:.0%}."
            )
            findings.append(
                Finding(
                    "prediction",
                    problem,
                    "These data resolve finer detail than tol keeps: lower tol in "
                    "in_weight_space, or stay in kernel space.",
                )
            )
    findings += [
        finding for component in fit.components for finding in _lengthscales(fit, component)
    ]
    return Check(tuple(findings), sampler, divergences, bases, predictions)


def _against_exact(fit: Fit, measured: Sequence[BasisErrors]) -> pd.DataFrame:
    effects = pd.DataFrame(columns=["mean shift / sd", "sd change"], dtype=float)
    if not measured or (isinstance(fit.site, ObservedSite) and not fit.site.regression.in_memory):
        return effects
    worst = max(measured, key=lambda m: m.errors.max() / m.basis.tol)
    names, exact = [c.name for c in fit.components], rewrite(fit.components, _without_approximation)
    for label, draw in (
        ("central draw", central_draw(fit)),
        ("worst draw", worst.draws[int(worst.errors.argmax())]),
    ):
        regressions = [
            sample_regression(fit, draw, _ROWS, components)
            for components in (fit.components, exact)
        ]
        if regressions[
            0
        ].planner.noise_free:  # there is no posterior sd at noise-free data to measure in
            break
        points = np.unique(np.linspace(0, len(regressions[0].rows) - 1, _POINTS).astype(int))
        results = [(Gaussian(r), r.rows.take(points)) for r in regressions]
        (mean, variance), (true_mean, true_variance) = (
            (m.mean(at, names), m.variance(at, names)) for m, at in results
        )
        seen = true_variance > 0
        shifts = np.abs(mean - true_mean)[seen] / np.sqrt(true_variance[seen])
        effects.loc[label] = (
            shifts.max(initial=0),
            np.abs(np.sqrt(variance[seen] / true_variance[seen]) - 1).max(initial=0),
        )
    return effects


def _without_approximation(node: Any) -> Any:
    if isinstance(node, Approximation):
        return node.kernel
    return node.inner if isinstance(node, Expanded | Induced) and not node.inner.finite else node


def _lengthscales(fit: Fit, component: Component) -> Iterator[Finding]:
    """Random lengthscales that stray where the likelihood is flat."""
    if isinstance(fit.site, ObservedSite) and not fit.site.regression.in_memory:
        return  # the spacing of Dask data is not kept
    warped = {
        id(inner) for node in walk(component) if isinstance(node, Warped) for inner in walk(node)
    }
    for kernel in walk(component.kernel):
        if (
            not isinstance(kernel, RadialKernel)
            or id(kernel) in warped
            or not tensors_in(kernel.ls)
        ):
            continue
        keys = fit.table.keys(kernel.on)
        draws = np.vstack(
            [
                each_lengthscale(fit.trace.bind(d)(kernel), len(keys))
                for d in fit.trace.about(4 * _DRAWS)
            ]
        )
        label = kernel.ls.name if is_tensor(kernel.ls) and kernel.ls.name else "ls"
        for key, scales in zip(keys, draws.T, strict=True):
            values = np.unique(fit.table.numbers(key))
            gap, extent = np.median(np.diff(values)) if len(values) > 1 else 0.0, np.ptp(values)
            limits = [
                (scales < gap / 2, f"below half the spacing of {key!r} ({gap:.3g})", "noise"),
                (
                    scales > 2 * extent,
                    f"beyond twice the range of {key!r} ({extent:.3g})",
                    "a constant",
                ),
            ]
            for outside, where, effect in limits:
                if outside.mean() > _MOST_OUTSIDE:
                    yield Finding(
                        "lengthscale",
                        f"The data cannot identify the lengthscale {label} of {component.name!r}: "
                        f"{outside.mean():.0%} of draws are {where}, where it acts as {effect}.",
                        "Use pgp.priors.lengthscale, or replace the component by a simpler one.",
                    )
