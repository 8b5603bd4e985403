"""Kernels whose behaviour changes along the inputs."""

import operator
from functools import reduce
from typing import Any

import numpy as np

from pgp.core.arrays import Array, Value, is_tensor, namespace, shape_of
from pgp.errors import DomainError, InputError
from pgp.inputs import Key, Pairs, Rows
from pgp.inputs.rows import Transformed, as_keys
from pgp.kernels.base import Jet, Kernel, at_pairs
from pgp.parameters.functions import Function
from pgp.parameters.values import NON_NEGATIVE, parameter, positions, require_kind


class Brownian(Kernel):
    """sd² min(x − origin, x′ − origin): a random walk from zero. A product over columns.

    Parameters
    ----------
    sd : float, tensor or PerGroup
        The standard deviation gained over one unit of the input.
    origin : float or date
        Where the walk starts. No input may lie before it.
    on : str, int or list, optional
        The input columns.
    """

    origin: float
    origin_kind: str
    shown = ("sd", "origin")

    def __init__(self, sd: Any = 1.0, *, origin: Any = 0.0, on: Any = None) -> None:
        starts, kind = positions(origin, "origin")
        if len(starts) != 1:
            raise InputError("Brownian takes one origin. Multiply kernels for one per column.")
        sd = parameter(sd, "sd", NON_NEGATIVE)
        super().__init__(sd=sd, origin=float(starts[0]), origin_kind=kind, on=as_keys(on))

    def covariance(self, pairs: Pairs) -> Value:
        self._check(pairs.left)
        self._check(pairs.right)
        ages = (namespace(a, b).minimum(a, b) - self.origin for a, b in pairs.columns(self.on))
        return at_pairs(self.sd, pairs) ** 2 * reduce(operator.mul, ages)

    def factors(self, rows: Rows) -> tuple[Kernel, ...]:
        keys = enumerate(rows.keys(self.on))
        return tuple(self.replace(sd=1.0 if k else self.sd, on=(key,)) for k, key in keys)

    def state_space(self, rows: Rows) -> tuple[int, Key, Value] | None:
        self._check(rows)
        keys = rows.keys(self.on)
        return (0, keys[0], self.origin) if len(keys) == 1 else None

    def _check(self, rows: Rows) -> None:
        for key, column in zip(rows.keys(self.on), rows.columns(self.on), strict=True):
            require_kind(rows, key, self.origin_kind, "origin")
            if not is_tensor(column) and column.min(initial=np.inf) < self.origin:
                raise DomainError(
                    f"Brownian starts at {self.origin:g}, and column {key!r} goes down to "
                    f"{column.min():g}. Pass an origin= at or before the first input."
                )


class Gibbs(Kernel):
    """`ExpQuad` with a lengthscale ℓ(x) that changes along the inputs.

    In d columns it is sd² (2ℓℓ′ / (ℓ² + ℓ′²))^(d/2) exp(−‖Δ‖² / (ℓ² + ℓ′²)).

    Parameters
    ----------
    ls : callable
        Gives one positive lengthscale for each input.
    sd, on
        As for `ExpQuad`.
    """

    ls: Function
    shown = ("ls", "sd")

    def __init__(self, ls: Any, sd: Any = 1.0, *, on: Any = None) -> None:
        sd = parameter(sd, "sd", NON_NEGATIVE)
        super().__init__(ls=Function(ls, "lengthscale function"), sd=sd, on=as_keys(on))

    def covariance(self, pairs: Pairs) -> Value:
        a, b, total, distance, half = self._pieces(pairs)
        decay = namespace(total, distance).exp(-distance / total)
        return at_pairs(self.sd, pairs) ** 2 * (2 * a * b / total) ** half * decay

    def jet(self, pairs: Pairs, wrt: Key) -> Jet:
        a, b, total, distance, half = self._pieces(pairs)
        da, db = pairs.spread(*(self.ls.slopes(s, self.on, wrt)[:, 0] for s in pairs.sides))
        used = wrt in pairs.left.keys(self.on)
        lag = pairs.lags((wrt,))[0] * used
        # Derivatives of log k, where u and v are those of log(ℓ² + ℓ′²).
        u, v, ratio = 2 * a * da / total, 2 * b * db / total, distance / total
        left = half * (da / a - u) - 2 * lag / total + ratio * u
        right = half * (db / b - v) + 2 * lag / total + ratio * v
        both = (half - 2 * ratio) * u * v + 2 * (used + lag * (v - u)) / total
        value = self.covariance(pairs)
        return Jet(value, value * left, value * right, value * (both + left * right))

    def _pieces(self, pairs: Pairs) -> tuple[Value, Value, Value, Value, float]:
        scales = [self.ls.vector(side, self.on) for side in pairs.sides]
        if any(not is_tensor(scale) and (scale <= 0).any() for scale in scales):
            raise InputError(f"Gibbs's lengthscale function {self.ls!r} must be positive.")
        a, b = pairs.spread(*scales)
        lags = pairs.lags(self.on)
        return a, b, a**2 + b**2, reduce(operator.add, (lag**2 for lag in lags)), len(lags) / 2


class Wrapper(Kernel):
    """A kernel made from another and a function of the inputs."""

    kernel: Kernel
    shown = ("kernel", "fn")

    def __init__(self, kernel: Kernel, fn: Any, on: Any) -> None:
        if not isinstance(kernel, Kernel):
            raise InputError(f"{type(self).__name__} takes a pgp kernel first, not {kernel!r}.")
        super().__init__(kernel=kernel, fn=fn, on=as_keys(on))

    @property
    def finite(self) -> bool:
        return self.kernel.finite

    def rescaled(self, factor: Value) -> Kernel:
        return self.replace(kernel=self.kernel.rescaled(factor))


class Warped(Wrapper):
    """k(fn(x), fn(x′)): a kernel on transformed inputs.

    Parameters
    ----------
    kernel : Kernel
        It sees the columns that `fn` returns, by position.
    fn : callable
        Maps the inputs to (N,) or (N, d′). It may involve model variables.
    on : str, int or list, optional
        The columns that `fn` receives.
    """

    fn: Function

    def __init__(self, kernel: Kernel, fn: Any, *, on: Any = None) -> None:
        super().__init__(kernel, Function(fn, "warping function"), on)

    def covariance(self, pairs: Pairs) -> Value:
        return self.kernel.covariance(pairs.over(*map(self._warp, pairs.sides)))

    def jet(self, pairs: Pairs, wrt: Key) -> Jet:
        column, slopes = self._moving(pairs.sides, wrt)
        if column is None:
            return Jet(self.covariance(pairs))
        inner = self.kernel.jet(pairs.over(*map(self._warp, pairs.sides)), column)
        a, b = pairs.spread(*slopes)
        return Jet(inner.value, a * inner.left, b * inner.right, a * b * inner.both)

    def features(self, rows: Rows) -> Value:
        return self.kernel.features(self._warp(rows))

    def slopes(self, rows: Rows, wrt: Key) -> Array:
        warped, inner = self._warp(rows), self.fn.slopes(rows, self.on, wrt)
        chained = [self.kernel.slopes(warped, j) * inner[:, [j]] for j in range(inner.shape[1])]
        return np.sum(chained, axis=0)

    def scale(self, rows: Rows) -> Value:
        return self.kernel.scale(self._warp(rows))

    def _warp(self, rows: Rows) -> Rows:
        values = self.fn.matrix(rows, self.on)
        return Transformed(rows, [values[:, j] for j in range(shape_of(values)[1])])

    def _moving(self, sides: tuple[Rows, Rows], wrt: Key) -> tuple[int | None, list[Array]]:
        """The one warped column that changes with `wrt`, and how fast on each side."""
        slopes = [self.fn.slopes(side, self.on, wrt) for side in sides]
        moving = np.flatnonzero(np.vstack(slopes).any(axis=0))
        if len(moving) > 1:
            raise InputError(
                f"{self!r} sends {wrt!r} to several columns, and pgp differentiates through one. "
                "Ask for the derivative of the other components."
            )
        return (int(moving[0]), [s[:, moving[0]] for s in slopes]) if len(moving) else (None, [])


class Scaled(Wrapper):
    """s(x) k(x, x′) s(x′): a GP times a known function, such as a covariate.

    Parameters
    ----------
    kernel : Kernel
        The kernel of the coefficient.
    fn : callable or str
        The function s, or the name of the column that multiplies the GP.
    on : str, int or list, optional
        The columns that `fn` receives. By default, the kernel's.
    """

    fn: Function | Key

    def __init__(self, kernel: Kernel, fn: Any, *, on: Any = None) -> None:
        fn = fn if isinstance(fn, str | int) else Function(fn, "scaling function")
        super().__init__(kernel, fn, getattr(kernel, "on", None) if on is None else on)

    def covariance(self, pairs: Pairs) -> Value:
        a, b = pairs.spread(*map(self._size, pairs.sides))
        return a * b * self.kernel.covariance(pairs)

    def jet(self, pairs: Pairs, wrt: Key) -> Jet:
        a, b = pairs.spread(*map(self._size, pairs.sides))
        da, db = pairs.spread(*(self._slope(side, wrt) for side in pairs.sides))
        return Jet(a * b, da * b, a * db, da * db).times(self.kernel.jet(pairs, wrt))

    def features(self, rows: Rows) -> Value:
        return self._size(rows)[:, None] * self.kernel.features(rows)

    def slopes(self, rows: Rows, wrt: Key) -> Array:
        own = self._slope(rows, wrt)[:, None] * self.kernel.features(rows)
        return own + self._size(rows)[:, None] * self.kernel.slopes(rows, wrt)

    def scale(self, rows: Rows) -> Value:
        return self.kernel.scale(rows)

    def _size(self, rows: Rows) -> Value:
        if isinstance(self.fn, Function):
            return self.fn.vector(rows, self.on)
        return rows.columns((self.fn,))[0]

    def _slope(self, rows: Rows, wrt: Key) -> Array:
        if isinstance(self.fn, Function):
            return self.fn.slopes(rows, self.on, wrt)[:, 0]
        return np.full(len(rows), float(rows.keys((self.fn,)) == (wrt,)))
