"""Chick growth: a shared curve, a curve for each diet and one for each chick.

Data: ChickWeight in R's datasets package, from Crowder and Hand (1990).
"""

import common
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm

import pgp
from pgp.kernels import Matern52

chicks = common.dataset("datasets", "ChickWeight").rename(columns=str.lower)
chicks["log_weight"] = np.log(chicks["weight"])


def curve(name, sd, **options):
    ls, sd = pm.LogNormal(f"{name}_ls", np.log(15), 0.5), pm.HalfNormal(f"{name}_sd", sd)
    return pgp.GP(name, kernel=Matern52(ls, sd, on="time"), **options)


with pm.Model():
    f = curve("shared", 1, mean=4.6)
    f += curve("by_diet", 0.3, by="diet", sum_to_zero=True)
    f += curve("by_chick", 0.3, by="chick")
    print(f.plan(chicks))
    f.observe("log_weight", chicks, "log_weight", sigma=pm.HalfNormal("sigma", 0.1))
    fit = pgp.posterior(common.sample())

days = np.linspace(0, 21, 43)
newcomer = fit.summary({"time": days, "diet": 3, "chick": "new"}, noise=True, draws=100)
low, high = np.exp(newcomer.iloc[-1][["lower", "upper"]])
print(f"A new chick on diet 3 weighs {low:.0f} to {high:.0f} g on day 21 (89% interval)")

figure, (diets, known, new) = plt.subplots(
    1, 3, figsize=(12, 3.8), sharey=True, layout="constrained"
)
for diet in range(1, 5):
    pgp.plots.band(
        fit,
        {"time": days, "diet": diet},
        component=["shared", "by_diet"],
        color=f"C{diet}",
        ax=diets,
    )
    diets.lines[-1].set_label(f"diet {diet}")
for k, (_, rows) in enumerate(chicks.query("chick in [16, 18, 24, 35]").groupby("chick")):
    grid = pd.DataFrame({"time": days}).assign(**rows.iloc[0][["diet", "chick"]].astype(int))
    pgp.plots.band(fit, grid, data=False, color=f"C{k + 5}", ax=known)
    known.plot(rows["time"], rows["log_weight"], ".", color=f"C{k + 5}")
pgp.plots.band(
    fit,
    {"time": days, "diet": 3, "chick": "new"},
    data=False,
    draws=8,
    random_seed=1,
    color="C3",
    ax=new,
)
diets.legend(frameon=False)
diets.set(title="Each diet", ylabel="log weight (g)")
known.set(title="Four chicks, two of which left early", ylabel="")
new.set(title="A new chick on diet 3", ylabel="")
common.save(figure, "chicks")
