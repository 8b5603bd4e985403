"""British coal-mining disasters as a Poisson process with a GP on the log rate.

Data: coal in R's boot package, from Jarrett (1979).
"""

import common
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm

import pgp

dates = common.dataset("boot", "coal")["date"]
counts, edges = np.histogram(dates, bins=np.arange(1851, 1964))
coal = pd.DataFrame({"year": edges[:-1] + 0.5, "disasters": counts})

with pm.Model():
    kernel = pgp.kernels.Matern32(pm.LogNormal("ls", np.log(25), 0.4), pm.LogNormal("sd", 0, 0.4))
    log_rate = pgp.GP("log_rate", kernel=kernel, mean=0.3)
    log_rate.observe("disasters", coal, "disasters", likelihood=pgp.likelihoods.Poisson())
    fit = pgp.posterior(common.sample(["ls", "sd"]))

print("Disasters a year")
years = pd.DataFrame({"year": [1860, 1900, 1940, 1970]})
print(fit.summary(years, scale="response", draws=50).set_axis(years["year"]).round(2))

figure, ax = plt.subplots(figsize=(9, 3.6), layout="constrained")
fit.plot({"year": np.linspace(1851, 1975, 250)}, ax=ax)
ax.set(title="Coal-mining disasters: the rate and its 89% band", ylabel="a year")
common.save(figure, "coal")
