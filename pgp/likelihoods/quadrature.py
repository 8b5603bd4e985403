"""Integrals of a likelihood against a Gaussian, one for each row."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pgp.core.arrays import LOG_2PI, Array

NODES = 33
_REACH = 7.5  # standard deviations
_MOST_PASSES = 30
_STEPS = np.linspace(0, 1, NODES)[:, None]


@dataclass(frozen=True)
class Gaussians:
    """A normal distribution for each row."""

    mean: Array
    variance: Array

    def __getitem__(self, rows: Array) -> "Gaussians":
        return Gaussians(self.mean[rows], self.variance[rows])

    def log_density(self, x: Array) -> Array:
        """Each row's log density."""
        return -((x - self.mean) ** 2 / self.variance + np.log(self.variance) + LOG_2PI) / 2

    def times(self, other: "Gaussians") -> "Gaussians":
        """The normalised product of two densities."""
        gain = self.variance / (self.variance + other.variance)
        return Gaussians(self.mean + gain * (other.mean - self.mean), gain * other.variance)


@dataclass(frozen=True)
class Tilted:
    """Gaussians multiplied by a likelihood, as (nodes, rows) weights that sum to one."""

    log_mass: Array
    """The log of the product's integral. It is NaN where the likelihood vanishes throughout."""
    nodes: Array
    spacing: Array
    weights: Array

    def moments(self) -> Gaussians:
        """The mean and variance."""
        mean = (self.weights * self.nodes).sum(axis=0)
        return Gaussians(mean, (self.weights * (self.nodes - mean) ** 2).sum(axis=0))

    def draw(self, rng: np.random.Generator) -> Array:
        """One value a row: a node, spread evenly over its cell."""
        rows = np.arange(self.nodes.shape[1])
        chosen = (self.weights.cumsum(axis=0)[:-1] < rng.random(len(rows))).sum(axis=0)
        within = rng.uniform(-0.5, 0.5, len(rows))
        return self.nodes[chosen, rows] + within * self.spacing[chosen, rows]


def tilt(log_likelihood: Callable[[Array], Array], base: Gaussians, guess: Gaussians) -> Tilted:
    """The product of `base` with a likelihood, starting from a `guess` at it.

    This is the trapezoid rule in t, at centre + width sinh t. The nodes are dense at the peak and
    still cover `base`, so the likelihood may be far narrower than it, or far from it. They move
    until they resolve the peak.
    """
    rows = np.arange(len(base.mean))
    centre = guess.mean
    scale = np.sqrt(guess.variance)
    low = base.mean - _REACH * np.sqrt(base.variance)
    high = 2 * base.mean - low
    with np.errstate(all="ignore"):
        for _ in range(_MOST_PASSES):
            width = 1.5 * scale
            first = np.arcsinh(np.minimum(low - centre, -_REACH * scale) / width)
            last = np.arcsinh(np.maximum(high - centre, _REACH * scale) / width)
            growth = np.exp(first + (last - first) * _STEPS)
            nodes = centre + width / 2 * (growth - 1 / growth)
            spacing = width * (last - first) / (2 * NODES - 2) * (growth + 1 / growth)
            logs = np.fmax(log_likelihood(nodes) + base.log_density(nodes), -np.inf)
            peak = logs.argmax(axis=0)
            height = logs[peak, rows]
            weights = np.exp(logs - height) * spacing
            mass = weights.sum(axis=0)
            weights /= mass
            moved = np.abs(nodes[peak, rows] - centre)
            found = mass / np.sqrt(2 * np.pi)  # the sd of a Gaussian with this height and mass
            cut_off = ~(weights[0] + weights[-1] < 1e-6)
            coarse = weights.max(axis=0) > 0.25
            if not (cut_off | coarse).any():
                break
            matters = weights > 1e-12
            below = nodes[np.maximum(matters.argmax(axis=0) - 1, 0), rows]
            above = nodes[::-1][np.maximum(matters[::-1].argmax(axis=0) - 1, 0), rows]
            coarse &= (found < 0.7 * scale) | (moved > scale) | (above - below < (high - low) / 2)
            if not (cut_off | coarse).any():
                break
            low = np.where(coarse & ~cut_off, below, low)
            high = np.where(coarse & ~cut_off, above, high)
            centre = np.where((cut_off | coarse) & np.isfinite(height), nodes[peak, rows], centre)
            scale = np.where(cut_off, np.maximum(2 * scale, moved), np.where(coarse, found, scale))
        return Tilted(height + np.log(mass), nodes, spacing, weights)
