"""Kernels, features and means at rows that stand for F's values, slopes or averages."""

import numpy as np

from pgp.core.arrays import Value, namespace
from pgp.inputs import On, Pairs, Rows
from pgp.kernels.base import Kernel
from pgp.parameters.functions import Function


def covariance(kernel: Kernel, pairs: Pairs) -> Value:
    """The covariance between what the two rows of each pair stand for."""
    wrt = pairs.left.wrt if pairs.left.wrt is not None else pairs.right.wrt
    if wrt is None:
        return kernel.covariance(pairs)
    jet = kernel.jet(pairs, wrt)
    a, b = pairs.spread(*(np.broadcast_to(s.differentiated, len(s)) for s in pairs.sides))
    where = namespace(*jet).where
    return where(a, where(b, jet.both, jet.left), where(b, jet.right, jet.value))


def features(kernel: Kernel, rows: Rows) -> Value:
    """What each row makes of a finite kernel's features, before scaling."""
    values = kernel.features(rows)
    if rows.wrt is None:
        return values
    flags = np.broadcast_to(rows.differentiated, len(rows))[:, None]
    return namespace(values).where(flags, kernel.slopes(rows, rows.wrt), values)


def mean(function: Function, rows: Rows, on: On) -> Value:
    """What each row makes of a mean function."""
    values = function.vector(rows, on)
    if rows.wrt is None:
        return values
    slopes = function.slopes(rows, on, rows.wrt)[:, 0]
    return namespace(values).where(rows.differentiated, slopes, values)
