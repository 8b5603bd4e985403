"""Small fits that between them use all that version 2 of the file format added.

`fixtures/version_2` was saved from these, so their data, new inputs and functions must not change.
"""

import warnings
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pymc as pm
from helpers import UNCOMPILED, trace
from saved_cases import NEW, ROW, SITES, UV, T, U
from saved_cases import TABLE as MEASURED

import pgp
from pgp import GP, Average, PerGroup, Slope, bases, kernels, likelihoods

TABLE = MEASURED.assign(
    count=(ROW * 7) % 5,
    trials=4 + ROW % 3,
    share=0.5 + 0.4 * np.sin(ROW),
    answer=np.where(ROW % 3 == 1, "Yes", "No"),
    grade=pd.Categorical.from_codes(ROW // 2 % 3, ["low", "mid", "high"], ordered=True),
)
NEW = NEW.assign(trials=[3, 5, 8, 1])


@dataclass
class Case:
    """How to declare a fit, and what to ask of it."""

    declare: object
    functions: dict = field(default_factory=dict)
    noise: dict = field(default_factory=dict)
    has_likelihood: bool = False

    def fit(self):
        """The posterior under three draws from the prior."""
        with pm.Model(coords={"site": SITES}) as model, warnings.catch_warnings(action="ignore"):
            self.declare(pm.LogNormal("ls", 0, 0.2), pm.LogNormal("sd", -0.5, 0.2))
            variables = model.free_RVs + model.deterministics
            drawn = pm.draw(variables, 3, random_seed=0, mode=UNCOMPILED)
            names = [variable.name for variable in variables]
            return pgp.posterior(trace(**dict(zip(names, drawn, strict=True))))

    def results(self, fit):
        """Means and sds, by what they are of."""
        found = {"total": fit.summary(NEW), "noise": fit.summary(NEW, noise=True, **self.noise)}
        if self.has_likelihood:
            found["response"] = fit.summary(NEW, scale="response")
        return {name: table[["mean", "sd"]].to_numpy() for name, table in found.items()}


CASES = {}


def case(**options):
    def register(declare):
        CASES[declare.__name__] = Case(declare, **options)

    return register


def likelihood_case(**options):
    return case(has_likelihood=True, **options)


def curve(ls, sd):
    return GP("f", kernel=kernels.Matern32(ls, sd, **U))


def surface(ls, sd):
    """Lengthscales so unequal that the neighbours depend on them."""
    f = GP("f", kernel=kernels.Matern32([ls / 4, 5 * ls], sd, **UV))
    return f + GP("line", kernel=kernels.Linear(0.2, **T))


@likelihood_case()
def poisson_by_group(ls, sd):
    f = GP("shared", kernel=kernels.Matern52(ls, sd, **T), mean=sd)
    f += GP("sites", kernel=kernels.Matern32(ls, 0.5, **T), by="site", sum_to_zero=True)
    f += GP("arms", basis=bases.Indicator("arm", sd))
    y = TABLE["count"].mask(ROW == 5)
    f.observe("y", TABLE, y, likelihood=likelihoods.Poisson(), offset="shift")


@likelihood_case()
def negative_binomial_on_a_grid(ls, sd):
    f = GP("f", kernel=kernels.Matern32(ls, sd, **T) * kernels.ExpQuad(ls, on="v"))
    alpha = PerGroup(pm.LogNormal("alpha", 1, 0.3, dims="site"), by="site", new=2.0)
    likelihood = likelihoods.NegativeBinomial(alpha)
    f.observe("y", TABLE, "count", likelihood=likelihood, solver="kronecker")


@likelihood_case()
def gamma_in_state_space(ls, sd):
    likelihood = likelihoods.Gamma(5 * sd)
    curve(ls, sd).observe("y", TABLE, "share", likelihood=likelihood, solver="state_space")


@likelihood_case()
def bernoulli_with_words(ls, sd):
    f = GP("f", basis=bases.Fourier(3.0, 2, sd, **U), mean=ls)
    f.observe("y", TABLE, "answer", likelihood=likelihoods.Bernoulli("probit"))


@likelihood_case()
def binomial_under_vecchia(ls, sd):
    likelihood = likelihoods.Binomial("trials")
    surface(ls, sd).observe("y", TABLE, "count", likelihood=likelihood, solver=pgp.Vecchia(2))


@likelihood_case()
def beta_under_inducing(ls, sd):
    likelihood = likelihoods.Beta(8.0)
    surface(ls, sd).observe("y", TABLE, "share", likelihood=likelihood, solver=pgp.Inducing(6))


@likelihood_case()
def student_t(ls, sd):
    curve(ls, sd).observe("y", TABLE, "y", likelihood=likelihoods.StudentT(3 + ls, "se"))


@likelihood_case()
def stand_in_with_slopes(ls, sd):
    curve(ls, 1.0).observe("y", TABLE, "y", likelihood=likelihoods.StudentT(4, sd / 3))


@likelihood_case()
def ordinal(ls, sd):
    curve(ls, 1.0).observe("y", TABLE, "grade", likelihood=likelihoods.Ordinal([-sd, sd]))


@likelihood_case(functions={"y.likelihood": lambda f, spread: pm.LogNormal.dist(f, spread)})
def likelihood_function(ls, sd):
    spread = pm.LogNormal("spread", -1, 0.3)
    curve(ls, sd).observe("y", TABLE, "share", likelihood=lambda f: pm.LogNormal.dist(f, spread))


@case()
def vecchia(ls, sd):
    surface(ls, sd).observe("y", TABLE, "y", sd / 3, solver=pgp.Vecchia(2))


@case(noise={"sigma": 0.3})
def vecchia_latent(ls, sd):
    f = surface(ls, sd) + GP("arms", kernel=kernels.Matern12(ls, **T), by="arm", sum_to_zero=True)
    f.latent("y", TABLE, solver=pgp.Vecchia(2))


@case()
def inducing_points(ls, sd):
    points = {"u": [0.5, 1.5, 2.5], "v": [0.5, 2.0, 1.0]}
    surface(ls, sd).observe("y", TABLE, "y", 0.3, solver=pgp.Inducing(points))


@case(noise={"sigma": 0.3})
def slopes_averages_and_nu(ls, sd):
    x = [TABLE[:9], Slope(TABLE[9:12], "u"), Average(TABLE[12:15], TABLE["u"][12:15] + 0.5, "u")]
    f = GP("f", kernel=kernels.Matern52(ls, sd, **U), mean=1.0)
    f.observe("y", x, "y", [sd / 3, 0.5, 0.1], nu=3 + ls)


@case()
def newer_kernels(ls, sd):
    switch = kernels.ChangePoint(kernels.Matern32(ls, **U), kernels.ExpQuad(2, **U), ls, 0.2)
    f = GP("oscillator", kernel=kernels.Oscillator(2.0, 3 * ls, sd, **T))
    f += GP("sphere", kernel=kernels.OnSphere(kernels.Matern32(ls), radius=50.0, **UV))
    f += GP("switch", kernel=switch)
    f += GP("effects", basis=bases.Indicator("arm", sd), sum_to_zero=True)
    f.observe("y", TABLE, "y", 0.3)
