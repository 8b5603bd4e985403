"""A kernel on longitude and latitude."""

from typing import Any

import numpy as np
from scipy import special

from pgp.core.arrays import Value, is_tensor, namespace
from pgp.errors import InputError
from pgp.inputs import Key, Rows
from pgp.inputs.columns import NUMBERS
from pgp.kernels.base import Kernel, RadialForm
from pgp.kernels.nonstationary import Mapped
from pgp.parameters.values import POSITIVE, number


class OnSphere(Mapped):
    """A kernel of the straight-line distance between points on a sphere.

    Unlike a kernel of the great-circle distance, it is valid at every lengthscale. The two
    distances differ by 0.1% at 1,000 km on the Earth. Slopes are per degree.

    Parameters
    ----------
    kernel : Kernel
        It sees three Cartesian columns, so its lengthscale is in the unit of `radius`.
    on : list, optional
        The columns of longitude and of latitude, in that order and in degrees.
    radius : float
        By default the Earth's, in kilometres.

    Examples
    --------
    >>> from pgp.kernels import Matern32
    >>> kernel = OnSphere(Matern32(500.0), on=["lon", "lat"])
    """

    radius: float
    shown = ("kernel", "radius")

    def __init__(self, kernel: Kernel, on: Any = None, radius: float = 6371.0) -> None:
        super().__init__(kernel, on, radius=number(radius, "radius", POSITIVE))
        if is_tensor(self.radius):
            raise InputError("OnSphere's radius must be a number. Put the prior on ls.")
        if self.on is not None:
            _require_two(self.on)

    def coordinates(self, rows: Rows) -> list[Value]:
        (cos_lon, sin_lon), (cos_lat, sin_lat) = self._angles(rows)
        return [self.radius * unit for unit in (cos_lat * cos_lon, cos_lat * sin_lon, sin_lat)]

    def velocities(self, rows: Rows, wrt: Key) -> list[Value]:
        (cos_lon, sin_lon), (cos_lat, sin_lat) = self._angles(rows)
        lon, lat = rows.keys(self.on)
        still = np.zeros(len(rows))
        directions = {
            lon: (-cos_lat * sin_lon, cos_lat * cos_lon, still),
            lat: (-sin_lat * cos_lon, -sin_lat * sin_lon, cos_lat),
        }
        return [np.radians(self.radius) * unit for unit in directions.get(wrt, [still] * 3)]

    def addends(self) -> tuple[Kernel, ...]:
        return tuple(self.replace(kernel=addend) for addend in self.kernel.addends())

    def radial_form(self, rows: Rows) -> RadialForm | None:
        return self.kernel.radial_form(self._mapped(rows)) if rows.pointwise else None

    def _angles(self, rows: Rows) -> list[tuple[Value, Value]]:
        """The cosine and sine of the longitude, and of the latitude."""
        keys = rows.keys(self.on)
        _require_two(keys)
        for key, bound in zip(keys, (720, 90), strict=True):
            column = rows.numbers(key)
            if len(rows) and rows.kind(key) != NUMBERS:
                raise InputError(f"Column {key!r} holds {rows.kind(key)}. OnSphere needs degrees.")
            if not is_tensor(column) and np.abs(column).max(initial=0) > bound:
                raise InputError(
                    f"Column {key!r} reaches {column[np.abs(column).argmax()]:g}, and a "
                    f"{'latitude' if bound == 90 else 'longitude'} lies within ±{bound} degrees. "
                    f"Are the columns swapped, or in other units? OnSphere reads {list(keys)} as "
                    "longitude and then latitude."
                )
        return [_cos_and_sin(column) for column in rows.columns(self.on)]


def _require_two(keys: tuple[Key, ...]) -> None:
    if len(keys) != 2:
        raise InputError(f"OnSphere reads two columns, not {list(keys)}. Pass on=[lon, lat].")


def _cos_and_sin(degrees: Value) -> tuple[Value, Value]:
    if is_tensor(degrees):
        xp = namespace(degrees)
        return xp.cos(degrees * (np.pi / 180)), xp.sin(degrees * (np.pi / 180))
    # These are exact at right angles, so the date line and the poles close up. Adding 0 clears −0.
    return special.cosdg(degrees) + 0.0, special.sindg(degrees) + 0.0
