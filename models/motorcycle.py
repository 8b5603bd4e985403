"""A crash test with noise that changes over time: one GP is the signal, another the log noise.

Data: mcycle in R's MASS package, from Silverman (1985).
"""

import common
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm

import pgp
from pgp.kernels import Matern52

crash = common.dataset("MASS", "mcycle")

with pm.Model():
    slow = Matern52(pm.LogNormal("noise_ls", np.log(12), 0.35), pm.LogNormal("noise_sd", 0, 0.3))
    noise = pgp.GP("noise", kernel=slow, mean=2.5).in_weight_space((0, 60))
    log_sigma = noise.latent("log_sigma", crash["times"])
    fast = Matern52(pm.LogNormal("ls", np.log(6), 0.5), pm.HalfNormal("sd", 60))
    pgp.GP("signal", kernel=fast).observe(
        "accel", crash["times"], crash["accel"], sigma=pm.math.exp(log_sigma)
    )
    idata = common.sample(["ls", "sd", "noise_ls", "noise_sd"], target_accept=0.95)
    signal, scatter = pgp.posterior(idata, "accel"), pgp.posterior(idata, "log_sigma")

times = np.linspace(2, 58, 200)
sigma = np.exp(scatter.predict(times, draws=100, random_seed=1)["total"])
readings = signal.summary(times, noise=True, sigma=sigma, draws=100)
figure, (top, bottom) = plt.subplots(2, figsize=(8, 6), sharex=True, layout="constrained")
top.fill_between(times, readings["lower"], readings["upper"], color="0.88", linewidth=0)
signal.plot(times, ax=top).set(
    title="The signal (blue) and new readings (grey), 89%", xlabel="", ylabel="acceleration (g)"
)
scatter.plot(times, color="C1", ax=bottom).set(
    xlabel="time after impact (ms)", ylabel="log noise sd"
)
common.save(figure, "motorcycle")
