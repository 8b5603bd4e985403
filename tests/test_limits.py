"""Sizes that nobody means are refused before they are allocated, and large real ones stay small."""

import math
import tracemalloc
from contextlib import contextmanager
from functools import reduce
from operator import mul

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pgp
from pgp import GP, bases, kernels
from pgp.inputs import Pairs, Table

X = np.random.default_rng(0).uniform(0, 1, (200, 40))
Y = np.sin(6 * X[:, 0])
MANY = np.linspace(0, 1, 10**6)
SMOOTH = kernels.ExpQuad(1)

# Each with its number of columns, and the size that the message must name.
TOO_LARGE = {
    "Fourier": (lambda: bases.Fourier(3, 10**7), 1, "20,000,000"),
    "Radial": (lambda: bases.Radial(MANY, 0.1), 1, "1,000,000"),
    "Spline": (lambda: bases.Spline(MANY), 1, "1,000,002"),
    "Spline's degree": (lambda: bases.Spline([0, 1], 10**5), 1, "100,000"),
    "Nystrom": (lambda: bases.Nystrom(SMOOTH, MANY[::5]), 1, "200,000"),
    "Harmonic": (lambda: bases.Harmonic(kernels.Periodic(1, 1), 10**7), 1, "19,999,999"),
    "Harmonic in 4-D": (lambda: bases.Harmonic(kernels.Periodic(1, 1), 50), 4, "96,059,601"),
    "RandomFourier": (lambda: bases.RandomFourier(SMOOTH, 10**7), 1, "20,000,000"),
    "Hilbert": (lambda: bases.Hilbert(SMOOTH, (0, 1), 10**9), 1, "1,000,000,000"),
    "Hilbert in 3-D": (lambda: bases.Hilbert(SMOOTH, X[:, :3], 200), 3, "8,000,000"),
    "Hilbert in 12-D": (lambda: bases.Hilbert(SMOOTH, X[:, :12], 2), 12, "12 columns"),
    "Polynomial basis": (lambda: bases.Polynomial(10**7), 1, "10,000,000"),
    "Polynomial kernel": (lambda: kernels.Polynomial(1000), 3, "167,668,501"),
    "long monomials": (lambda: bases.Polynomial(900), 2, "365,715,900"),
    "Cosines": (lambda: reduce(mul, map(kernels.Cosine, range(1, 301))), 1, r"2.04e\+90"),
    "Cosine in 40-D": (lambda: kernels.Cosine(1), 40, "1,099,511,627,776"),
    "product": (lambda: reduce(mul, [bases.Fourier(1, 500)] * 3), 1, "1,000,000"),
}


@contextmanager
def allocating_under(megabytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < megabytes * 1e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", TOO_LARGE)
def test_refused_with_the_size_and_the_limit(name):
    declare, columns, size = TOO_LARGE[name]
    with allocating_under(60), pytest.raises(pgp.TooLargeError, match=f"{size}.*limit is"):
        declared = declare()
        space = "basis" if isinstance(declared, bases.Basis) else "kernel"
        GP("f", **{space: declared}).condition(X[:, :columns], Y, 0.1)


def test_many_harmonics_on_few_rows():
    rows = Table.read(X[:, 0])
    m = 10**5
    with allocating_under(100):
        found = bases.Fourier(3, m).covariance(Pairs(rows, rows, *np.triu_indices(200, 1)))
    angle = np.pi * np.subtract.outer(X[:, 0], X[:, 0])[np.triu_indices(200, 1)] / 3
    assert_allclose(found, np.sin((2 * m + 1) * angle) / (2 * np.sin(angle)) - 0.5, atol=1e-6 * m)


def test_scattered_pairs_are_worked_in_chunks():
    x = np.linspace(0, 1, 20_000)
    rows = Table.read(x)
    basis = bases.Spline(np.linspace(0, 1, 2000), 1)
    i = np.arange(len(x))
    with allocating_under(100):
        found = basis.covariance(Pairs(rows, rows, i, np.roll(i, 1)))
    assert_allclose(found[1::997], (basis(x[1::997]) * basis(x[:-1:997])).sum(axis=1))


def test_a_spline_is_linear_in_its_knots():
    with allocating_under(60):
        values = bases.Spline(np.linspace(0, 1, 10**5))(X[:20, 0])
    assert_allclose(values.sum(axis=1), 1)
    assert ((values > 0).sum(axis=1) == 4).all()


def test_high_degrees_within_the_limit():
    assert_allclose(kernels.Polynomial(60)([[0.5, 0.1]], [[0.2, 0.3]]), 1.13**60)
    assert bases.Polynomial(3).width(Table.read(X)) == math.comb(43, 3)
