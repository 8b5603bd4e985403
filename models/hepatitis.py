"""Hepatitis A in twelve US states: overdispersed counts, with a shared curve and one a state.

Data: us_contagious_diseases in R's dslabs package, from Project Tycho.
"""

import arviz as az
import common
import numpy as np
import pymc as pm

import pgp
from pgp import kernels, likelihoods

cases = common.dataset("dslabs", "us_contagious_diseases")
cases = cases[(cases["disease"] == "Hepatitis A") & (cases["weeks_reporting"] > 0)]
cases = cases[cases["state"].isin(cases["state"].unique()[:12])]
cases["log_exposure"] = np.log(cases["population"] / 1e5 * cases["weeks_reporting"] / 52)


def scales(name, ls, sd):
    return pm.LogNormal(f"{name}_ls", np.log(ls), 0.4), pm.LogNormal(f"{name}_sd", np.log(sd), 0.4)


with pm.Model():
    slow = kernels.Matern52(*scales("shared", 15, 1), on="year")
    own = kernels.Matern32(*scales("each", 5, 0.7), on="year")
    f = pgp.GP("shared", kernel=slow, mean=pm.Normal("level", 2, 1))
    f += pgp.GP("each", kernel=own, by="state")
    likelihood = likelihoods.NegativeBinomial(pm.LogNormal("alpha", np.log(10), 1))
    f.observe("cases", cases, "count", likelihood=likelihood, offset="log_exposure")
    shown = ["level", "shared_ls", "shared_sd", "each_ls", "each_sd", "alpha"]
    fit = pgp.posterior(common.sample(shown))

print(az.loo(fit.leave_one_out(draws=100, random_seed=1)))

print("\nCases in 2012, for every 100,000 people")
states = ["Arizona", "California", "a state not in the data"]
new = {"year": 2012, "state": states}
print(fit.summary(new, scale="response", offset=0.0, draws=100).set_axis(states).round(2))

axes = np.ravel(fit.plot())
axes[0].set(yscale="symlog", ylim=(0, 2000))
for ax in axes[::4]:
    ax.set_ylabel("cases per 100,000")
common.save(axes[0].figure, "hepatitis")
