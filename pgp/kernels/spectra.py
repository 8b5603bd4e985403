"""A stationary kernel as a weighted sample of its frequencies.

A posterior's small-scale variance comes from the far tail of the spectrum, which plain draws would
miss. So half of the frequencies follow the spectrum, and half are spread evenly along its tail.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pgp.core.arrays import Array
from pgp.inputs import Key

LOG_FREQUENCIES = np.linspace(-20.0, 16.0, 3601)
"""The edges at which a spectrum is tabulated, in the kernel's own unit of frequency."""
_NEGLIGIBLE = 1e-13


class Spectrum(NamedTuple):
    """k ≈ Σ weight cos(ω·Δ), in random order and with each ω as likely as −ω."""

    frequencies: dict[Key, Array]
    weights: Array


def product(spectra: Sequence[Spectrum]) -> Spectrum:
    """The spectrum of a product of kernels, in which their frequencies add."""
    frequencies: dict[Key, Array] = {}
    for spectrum in spectra:
        for key, own in spectrum.frequencies.items():
            frequencies[key] = frequencies.get(key, 0.0) + own
    weights = np.prod([spectrum.weights for spectrum in spectra], axis=0)
    variance = np.prod([spectrum.weights.sum() for spectrum in spectra])
    return Spectrum(frequencies, weights * (variance / weights.sum()) if variance else weights)


def magnitudes(
    log_density: Callable[[Array], Array],
    size: int,
    rng: np.random.Generator,
    edges: Array = LOG_FREQUENCIES,
) -> tuple[Array, Array]:
    """A |ω| from each of `size` strata, and their shares. `log_density` is that of log |ω|."""
    logs = log_density((edges[1:] + edges[:-1]) / 2)
    density = np.exp(logs - logs.max())
    mass = density * np.diff(edges)
    tail = np.diff(edges) * ((density > _NEGLIGIBLE) & (edges[1:] > edges[logs.argmax()]))
    # Sums start from the top, where the masses are smallest.
    above = np.append(0, np.cumsum(mass[::-1])) / mass.sum()
    proposal = (above + np.append(0, np.cumsum(tail[::-1])) / tail.sum()) / 2
    bounds = np.interp(np.linspace(0, 1, size + 1), proposal, above)
    shares = np.diff(bounds)
    chosen = np.interp(bounds[:-1] + rng.uniform(size=size) * shares, above, edges[::-1])
    order = rng.permutation(size)
    return np.exp(chosen[order]), shares[order]


def lines(weights: Array, size: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """The positions of `size` draws from a discrete spectrum, and their weights.

    They are exact if every line that matters is drawn, as it is among fewer than `size` / 4.
    """
    matters = weights > _NEGLIGIBLE * weights.max()
    proposal = (weights / weights.sum() + matters / matters.sum()) / 2
    places = (np.arange(size) + rng.uniform()) / size
    chosen = np.searchsorted(np.cumsum(proposal)[:-1], rng.permutation(places))
    expected = size * proposal[chosen]
    return chosen, weights[chosen] / np.where(expected < 1, expected, np.bincount(chosen)[chosen])


def signs(size: int, rng: np.random.Generator) -> Array:
    """Random signs."""
    return rng.choice([-1.0, 1.0], size)
