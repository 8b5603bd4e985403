"""British coal-mining disasters as a Poisson process with a GP on the log rate.

Data: coal in R's boot package, from Jarrett (1979).
"""

import common
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm

import pgp

dates = common.dataset("boot", "coal")["date"]
counts, edges = np.histogram(dates, bins=np.arange(1851, 1964))
years = edges[:-1] + 0.5

with pm.Model():
    kernel = pgp.kernels.Matern32(pm.LogNormal("ls", np.log(25), 0.4), pm.LogNormal("sd", 0, 0.4))
    log_rate = pgp.GP("f", kernel=kernel, mean=0.3).latent("log_rate", years)
    pm.Poisson("disasters", pm.math.exp(log_rate), observed=counts)
    fit = pgp.posterior(common.sample(["ls", "sd"], target_accept=0.95))

grid = np.linspace(1851, 1975, 250)
rate = np.exp(fit.predict(grid, draws=250, random_seed=1)["total"])
low, median, high = rate.quantile([0.055, 0.5, 0.945], ("chain", "draw"))
figure, ax = plt.subplots(figsize=(9, 3.6), layout="constrained")
ax.bar(years, counts, color="0.8")
ax.fill_between(grid, low, high, alpha=0.3, linewidth=0)
ax.plot(grid, median)
ax.set(title="Coal-mining disasters: the rate and its 89% band", xlabel="year", ylabel="a year")
common.save(figure, "coal")
