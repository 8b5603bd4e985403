"""The periodic kernel's Fourier series, cut off after m harmonics."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from pgp.bases.approximation import Approximation, each_lengthscale, kernel_declaring
from pgp.bases.hilbert_size import MOST_FUNCTIONS
from pgp.core.arrays import Array, Value, join, namespace, row_products
from pgp.errors import TooLargeError
from pgp.inputs import Key, Rows
from pgp.kernels.base import Kernel, as_column, product_slopes
from pgp.kernels.sizes import limited
from pgp.kernels.waves import wave_averages, wave_slopes, waves
from pgp.parameters.values import count, per_row


class Harmonic(Approximation):
    """Harmonics 0 to m − 1 of a `Periodic` kernel: 1, the cosines, then the sines.

    It is valid at every input. A kernel with `zero_mean` has no constant function.

    Parameters
    ----------
    periodic : Periodic
        Its ``on=`` selects the columns.
    m : int
        The number of harmonics in each column. Short lengthscales need more.
    tol : float
        The covariance error, as a share of the variance, beyond which pgp warns.
    """

    m: int
    shown = ("kernel", "m")

    def __init__(self, periodic: Any, m: int, *, tol: float = 0.01) -> None:
        kernel = kernel_declaring(periodic, "log_harmonics", "Harmonic", "one Periodic kernel")
        super().__init__(kernel, tol, m=count(m, "m", 1 + kernel.zero_mean))
        self._size(_columns(kernel, None))
        self.warn_if_fixed_and_coarse()

    def width(self, rows: Rows) -> int:
        return self._size(_columns(self.kernel, rows))

    def averaged_features(self, rows: Rows) -> Value | None:
        axes = self._axes(rows).items()
        means = (_after(1.0, wave_averages(*a, rows.widths.get(key)), rows) for key, a in axes)
        return self._kept(reduce(row_products, means))

    def features(self, rows: Rows) -> Value:
        axes = self._axes(rows).values()
        return self._kept(reduce(row_products, (_after(1.0, waves(*axis), rows) for axis in axes)))

    def slopes(self, rows: Rows, wrt: Key) -> Value:
        factors = [
            (_after(1.0, waves(*a), rows), _after(0.0, wave_slopes(*a) * float(key == wrt), rows))
            for key, a in self._axes(rows).items()
        ]
        return self._kept(product_slopes(factors))

    def scale(self, rows: Rows) -> Value:
        self.width(rows)
        orders = np.concatenate([np.arange(self.m), np.arange(1, self.m)])
        roots = []
        for _, _, ls in self.kernel.axes(rows):
            logs = self.kernel.log_harmonics(per_row(ls, rows), self.m)[..., orders]
            roots.append(namespace(logs).exp(0.5 * logs) * np.where(orders, np.sqrt(2), 1.0))
        return as_column(self.kernel.sd, rows) * self._kept(reduce(row_products, roots))

    def error(self, rows: Rows | None) -> float:
        return float(_errors(self.kernel, self.m, _columns(self.kernel, rows))[-1])

    def advice(self, kernels: Sequence[Kernel]) -> str:
        try:
            return f"Use m={fewest_harmonics(kernels, self.tol)}."
        except TooLargeError as error:
            return str(error)

    def _size(self, columns: int) -> int:
        size = (2 * self.m - 1) ** columns - self.kernel.zero_mean
        return limited(size, "Harmonic", "Use a smaller m, or the kernel itself, which is exact.")

    def _axes(self, rows: Rows) -> dict[Key, tuple[Value, Value, Array]]:
        self.width(rows)
        return {
            key: (rows.numbers(key), as_column(period, rows), np.arange(1.0, self.m))
            for key, period, _ in self.kernel.axes(rows)
        }

    def _kept(self, values: Value) -> Value:
        return values[..., 1:] if self.kernel.zero_mean else values


def fewest_harmonics(kernels: Sequence[Any], tol: float, columns: int = 1) -> int:
    """The least m that meets `tol` for each of `kernels`."""
    columns = max(columns, _columns(kernels[0], None))
    most = int((MOST_FUNCTIONS ** (1 / columns) + 1) / 2)
    roughest = min(kernels, key=lambda kernel: each_lengthscale(kernel, columns).min())
    shortest = np.min([each_lengthscale(kernel, columns).min(axis=0) for kernel in kernels], axis=0)
    enough = _errors(roughest.replace(ls=shortest), most, columns) <= tol
    if not enough.any():
        raise TooLargeError(
            f"It would take more than {MOST_FUNCTIONS} functions to approximate Periodic to "
            f"tol={tol:g} at a lengthscale of {shortest.min():.3g}. Keep the component in kernel "
            "space, which is exact, or keep the lengthscale's prior further from 0."
        )
    return max(int(np.argmax(enough)) + 1, 1 + kernels[0].zero_mean)


def _after(first: float, values: Value, rows: Rows) -> Value:
    return join([np.full((len(rows), 1), first), values], axis=1)


def _columns(kernel: Any, rows: Rows | None) -> int:
    if rows is not None:
        return len(rows.keys(kernel.on))
    return max(len(kernel.on or ()), np.size(kernel.ls) if isinstance(kernel.ls, np.ndarray) else 1)


def _errors(kernel: Any, most: int, columns: int) -> Array:
    """The share of the variance that is lost, for each m up to `most`."""
    weights = np.exp(kernel.log_harmonics(each_lengthscale(kernel, columns), most))
    kept = (2 * weights.cumsum(axis=-1) - weights[..., :1]).prod(axis=1)
    variance = 1 - kernel.zero_mean * kept[:, :1]
    return ((1 - kept - 1e-14) / np.maximum(variance, 1e-14)).clip(0).max(axis=0)
