"""Bases for F = Σ A_k f_k with A ~ N(0, I).

``b(x)`` is the (N, K) matrix of f_k(x_n), scales included. Bases add (side by side) and multiply
(all products), and ``sd * b`` scales one.
"""

from pgp.bases.base import Basis
from pgp.bases.explicit import Fourier, Functions, Indicator, Polynomial, Radial, Spline
from pgp.bases.harmonic import Harmonic
from pgp.bases.hilbert import Hilbert
from pgp.bases.sampled import Nystrom, RandomFourier

__all__ = [
    "Basis",
    "Fourier",
    "Functions",
    "Harmonic",
    "Hilbert",
    "Indicator",
    "Nystrom",
    "Polynomial",
    "Radial",
    "RandomFourier",
    "Spline",
]
