"""Seeded random models for every structure, and their posteriors from mpmath at 120 digits."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import mpmath
import numpy as np
import pandas as pd

import pgp
from pgp import GP, bases, kernels

DIGITS = 120


def profile(name, r):
    if name == "ExpQuad":
        return mpmath.exp(-r * r / 2)
    s = mpmath.sqrt({"Matern32": 3, "Matern52": 5}[name]) * r
    return (1 + s + (name == "Matern52") * s * s / 3) * mpmath.exp(-s)


def radial(name, ls, sd, stretch, on="t"):
    """The kernel, and its formula for two rows."""
    declared, exact = stretch

    def formula(a, b):
        return mpmath.mpf(sd) ** 2 * profile(name, abs(mpmath.mpf(a[on]) - b[on]) / ls / exact)

    return getattr(kernels, name)(ls * declared, sd, on=on), formula


def polynomial(degree, sd, stretch):
    declared, exact = stretch

    def formula(a, b):
        product = mpmath.mpf(a["t"]) * b["t"]
        return (mpmath.mpf(sd) * exact) ** 2 * sum(product**k for k in range(degree + 1))

    functions = [lambda t, k=k: t**k for k in range(degree + 1)]
    return bases.Functions(functions, sd=sd * declared, on="t"), formula


@dataclass
class Model:
    """A GP whose first component is called f, with a formula for each component."""

    gp: GP
    formulas: list
    table: pd.DataFrame
    new: pd.DataFrame
    sigma: np.ndarray
    solver: Any
    sd: float
    y: np.ndarray | None = None

    def condition(self):
        return self.gp.condition(*self._data, solver=self.solver)

    def observe(self):
        return self.gp.observe("y", *self._data, solver=self.solver)

    @property
    def _data(self):
        return self.table, self.y, self.sigma if np.ptp(self.sigma) else self.sigma[0]

    def _matrix(self, formulas, left, right):
        left = left.to_dict("records")
        right = right.to_dict("records")
        return np.array([[sum(f(a, b) for f in formulas) for b in right] for a in left])

    @cached_property
    @mpmath.workdps(DIGITS)
    def root(self):
        matrix = self._matrix(self.formulas, self.table, self.table)
        matrix += np.diag([mpmath.mpf(sd) ** 2 for sd in self.sigma])
        return mpmath.cholesky(mpmath.matrix(matrix.tolist()), tol=mpmath.mpf(10) ** -100)

    @cached_property
    @mpmath.workdps(DIGITS)
    def whitener(self):
        """The inverse of `root`, by forward substitution."""
        root = np.array(self.root.tolist())
        inverse = np.eye(len(root), dtype=object)
        for i in range(len(root)):
            inverse[i] = (inverse[i] - root[i, :i] @ inverse[:i]) / root[i, i]
        return inverse

    @mpmath.workdps(DIGITS)
    def densities(self):
        """logp, and that of each row given the others."""
        white = self.whitener @ self.y
        logs = sum(map(mpmath.log, self.whitener.diagonal()))
        logp = logs - (white @ white + len(white) * mpmath.log(2 * mpmath.pi)) / 2
        precisions = (self.whitener**2).sum(axis=0)
        squares = (white @ self.whitener) ** 2 / precisions
        held_out = np.log(precisions.astype(float) / (2 * np.pi)) - squares.astype(float)
        return logp, held_out / 2

    def prior_sd(self, rows, component=None):
        formulas = self.formulas[:1] if component else self.formulas
        variances = [sum(f(row, row) for f in formulas) for row in rows.to_dict("records")]
        return np.sqrt(np.array(variances, dtype=float))

    @mpmath.workdps(DIGITS)
    def moments(self, component):
        """The posterior mean and covariance at `new`, of f or of the total."""
        formulas = self.formulas[:1] if component else self.formulas
        white = self.whitener @ self._matrix(formulas, self.table, self.new)
        covariance = self._matrix(formulas, self.new, self.new) - white.T @ white
        return (white.T @ (self.whitener @ self.y)).astype(float), covariance.astype(float)


STRUCTURES = (
    "dense",
    "blocks",
    "state space",
    "state space, two terms",
    "kronecker",
    "features",
    "features, dense",
    "features and a kernel",
    "shared curve",
    "repeats",
    "sum to zero",
    "sum to zero, shared curve",
    "vecchia",
)
DATA = ("smooth", "prior", "rough")


def random_model(structure, ratio, seed, rough_kernel=False, stretch=(1.0, 1)):
    """sigma is `ratio` times the kernel's sd. With `rough_kernel`, no noise is needed.

    `stretch` multiplies lengthscales and the sds of features: as declared, and in the formulas.
    """
    rng = np.random.default_rng([seed, STRUCTURES.index(structure)])
    sd = 10 ** rng.uniform(-3, 3)
    markov = "state space" in structure
    name = rng.choice(["Matern32", "Matern52"] + 2 * ["ExpQuad"] * (not markov))
    ls = 10 ** rng.uniform(-0.7, 3 if markov else 1)
    if rough_kernel:
        name = "Matern32"
        ls = rng.uniform(0.1, 1)
    kernel, formula = radial(name, ls, sd, stretch)
    grouped = structure == "blocks" or "curve" in structure or "zero" in structure
    times = rng.integers(4, 7) if grouped or structure == "kronecker" else rng.integers(8, 17)
    t = (np.arange(times) + rng.uniform(0, 0.8, times)) / times
    table = pd.DataFrame({"t": t, "g": 0})
    if grouped or structure == "kronecker":
        table = pd.DataFrame({"t": np.tile(t, 3), "g": np.repeat([0, 1, 2], times)})
    if structure == "repeats" and ratio:
        table = table.iloc[rng.integers(0, times, times + 4)].reset_index(drop=True)
    singular = structure == "sum to zero" and not ratio  # on a complete panel
    if singular or ("zero" in structure and rng.random() < 0.3):
        table = table[(np.arange(len(table)) % times) % 3 != table["g"]].reset_index(drop=True)
    if rng.random() < 0.3:
        table["t"] += 2.0 * (table["t"] > 0.5)  # a gap
    after = table["t"][table["t"] > 0.5].min()
    places = [table["t"][1], rng.uniform(0.2, 0.8), t[0] - 1e-3, after - 1e-3, 1.25]
    new = pd.DataFrame({"t": rng.choice(places, 3, replace=False), "g": 0})
    gp = GP("f", kernel=kernel)
    formulas = [formula]
    solver = rng.choice(["dense", "blocks"] + ["state_space"] * (name != "ExpQuad"))
    if grouped:
        centred = "zero" in structure
        gp = GP("f", kernel=kernel, by="g", sum_to_zero=centred)
        formulas = [lambda a, b: ((a["g"] == b["g"]) - mpmath.mpf(centred) / 3) * formula(a, b)]
    if "curve" in structure or "two terms" in structure:
        other_ls = ls * rng.uniform(0.5, 3)
        other, second = radial("Matern52" if markov else name, other_ls, sd, stretch)
        gp += GP("curve", kernel=other)
        formulas.append(second)
    if structure == "kronecker":
        other, second = radial(name, 2 * ls, 1.0, stretch, on="g")
        gp = GP("f", kernel=kernel * other)
        formulas = [lambda a, b: formula(a, b) * second(a, b)]
    if structure == "features and a kernel":
        basis, second = polynomial(2, sd * 10 ** rng.uniform(0, 2), stretch)
        gp += GP("trend", basis=basis)
        formulas.append(second)
    elif "features" in structure:
        degree = rng.integers(2, 9) if ratio else times + 1
        basis, second = polynomial(degree, sd, stretch)
        level, third = polynomial(0, sd, stretch)
        gp = GP("f", basis=basis) + GP("level", basis=level)
        formulas = [second, third]
    if not grouped:
        solver = rng.choice(["dense", "auto"] + ["low_rank"] * bool(ratio))
    solver = {
        "dense": "dense",
        "blocks": "blocks",
        "kronecker": "kronecker",
        "features": "low_rank",
        "features, dense": "dense",
        "vecchia": pgp.Vecchia(neighbours=len(table)),
    }.get(structure, "state_space" if markov else str(solver))
    sigma = np.full(len(table), ratio * sd)
    if structure != "kronecker" and rng.random() < 0.25:
        sigma *= rng.uniform(1, 3, len(table))
    model = Model(gp, formulas, table, new, sigma, solver, sd)
    noise = rng.standard_normal(len(table))
    kind = DATA[seed % 3]
    if kind == "prior":
        model.y = np.array(model.root.tolist(), dtype=float) @ noise
    else:
        curve = np.sin(rng.uniform(1, 6) * table["t"] + 2 * np.pi * table["g"] / 3).to_numpy()
        model.y = sd * curve + noise * (sigma if kind == "smooth" else 0.1 * sd)
    return model
