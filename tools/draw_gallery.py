"""Draws docs/images/gallery.png."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import pgp
from pgp import bases, kernels

KERNELS = {
    "ExpQuad": kernels.ExpQuad(1),
    "Matern52": kernels.Matern52(1),
    "Matern32": kernels.Matern32(1),
    "Matern12": kernels.Matern12(1),
    "RatQuad": kernels.RatQuad(1, 0.3),
    "Periodic": kernels.Periodic(3, 0.8),
    "Oscillator": kernels.Oscillator(2, 4),
    "Cosine": kernels.Cosine(3),
    "Constant + Linear": kernels.Constant() + kernels.Linear(0.3, center=5),
    "Polynomial": kernels.Polynomial(3, offset=10, center=5),
    "Brownian": kernels.Brownian(),
    "Gibbs": kernels.Gibbs(lambda x: 0.15 + x**2 / 30),
    "Warped": kernels.Warped(kernels.ExpQuad(1), lambda x: 4 * np.tanh(x - 5)),
    "Scaled": kernels.Scaled(kernels.ExpQuad(0.4), lambda x: x),
    "ChangePoint": kernels.ChangePoint(kernels.ExpQuad(2), kernels.Matern32(0.2), 5, 0.2),
    "Periodic × ExpQuad": kernels.Periodic(1.5, 1) * kernels.ExpQuad(4),
}
BASES = {
    "Polynomial": bases.Polynomial(3, 5.0 ** -np.arange(4), center=5),
    "Fourier": bases.Fourier(10, 2),
    "Radial": bases.Radial(np.arange(0, 11, 2), 1),
    "Spline": bases.Spline([0, 3, 5, 10]),
    "Hilbert": bases.Hilbert(kernels.ExpQuad(2), (0, 10), 8, 1.8),
    "Harmonic": bases.Harmonic(kernels.Periodic(10, 1), 4),
    "RandomFourier": bases.RandomFourier(kernels.ExpQuad(2), 3),
    "Nystrom": bases.Nystrom(kernels.Matern52(2), np.arange(0, 11, 2)),
}

x = np.linspace(0, 10, 300)
figure, axes = plt.subplots(6, 4, figsize=(11, 9.5), layout="constrained")
for ax, (name, kernel) in zip(axes.flat, KERNELS.items(), strict=False):
    pgp.plots.prior(pgp.GP("f", kernel=kernel), x, draws=3, random_seed=2, ax=ax).set_title(name)
for ax, (name, basis) in zip(axes.flat[len(KERNELS) :], BASES.items(), strict=True):
    pgp.plots.basis(basis, x, ax=ax).set_title(f"bases.{name}")
for ax in axes.flat:
    ax.set(xlabel="", ylabel="", xticks=[], yticks=[])
figure.savefig(Path(__file__).resolve().parent.parent / "docs" / "images" / "gallery.png", dpi=90)
