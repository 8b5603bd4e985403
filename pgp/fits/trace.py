"""The values that a trace gives to a model's variables."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from pgp.core.arrays import Array, Value, shape_of
from pgp.errors import InputError
from pgp.parameters.binding import Bind, Binder, Lookup, is_random
from pgp.parameters.values import count

type Draw = tuple[int, int]
"""Positions along chain and draw."""


class Trace:
    """Draws of variables, by the variable.

    With a `model`, its variables are found by name. Without one, as for a loaded fit, `stored`
    holds them, and a random variable that a user's function brings is found by its name.
    """

    def __init__(
        self, idata: Any, model: Any = None, stored: Mapping[Any, Array] | None = None
    ) -> None:
        if not isinstance(idata, xr.DataTree) or "posterior" not in idata.children:
            raise InputError("This needs the DataTree from pm.sample, with its posterior group.")
        self.idata, self.model, self.posterior = (
            idata.copy(),
            model,
            idata["posterior"].to_dataset(),
        )
        if not {"chain", "draw"} <= set(self.posterior.dims):
            raise InputError(
                "The posterior needs chain and draw dimensions. Select with lists, as in chain=[0]."
            )
        self._arrays: dict[Any, Array] = dict(stored or {})
        self._data: dict[Any, Array] = {}
        for group in ("constant_data", "observed_data") if model is not None else ():
            for name, values in (idata[group].data_vars if group in idata.children else {}).items():
                if name in model.named_vars:  # as they were when sampled, whatever was set since
                    self._data[model.named_vars[name]] = values.to_numpy()
        self._binder = Binder(self.knows)

    def knows(self, variable: Any) -> bool:
        """Whether the trace has the variable's values."""
        return (
            variable in self._arrays or variable in self._data or self.name_of(variable) is not None
        )

    def name_of(self, variable: Any) -> str | None:
        """The variable's name in the posterior group, if it is there."""
        if variable.name not in self.posterior.data_vars:
            return None
        own = (
            self.model.named_vars.get(variable.name) is variable
            if self.model
            else is_random(variable)
        )
        return variable.name if own else None

    def thinned(self, draws: int | None) -> Array:
        """Positions of at most `draws` evenly spaced draws of each chain."""
        size = self.posterior.sizes["draw"]
        wanted = size if draws is None else min(count(draws, "draws"), size)
        return np.linspace(0, size - 1, wanted).round().astype(int)

    def positions(self, draws: int | None = None) -> list[Draw]:
        """Those draws, chain by chain."""
        return [
            (c, int(d)) for c in range(self.posterior.sizes["chain"]) for d in self.thinned(draws)
        ]

    def about(self, total: int) -> list[Draw]:
        """Evenly spaced draws, about `total` over all chains."""
        return self.positions(-(-total // self.posterior.sizes["chain"]))

    def bind(self, draw: Draw) -> Bind:
        """Gives declarations the values of one draw."""
        return self._binder.at(self._lookup(draw))

    def evaluate(self, tensors: list[Any], draw: Draw) -> list[Value]:
        """Several tensors' values in one draw, computed together."""
        return self._binder.evaluate(tensors, self._lookup(draw))

    def _lookup(self, draw: Draw) -> Lookup:
        def value(variable: Any) -> Value:
            if variable in self._data:
                return (
                    self._data[variable].reshape(()) if variable.ndim == 0 else self._data[variable]
                )
            if variable not in self._arrays:
                self._arrays[variable] = self._read(variable)
            return self._arrays[variable][draw]

        return value

    def _read(self, variable: Any) -> Array:
        values = self.posterior[variable.name].transpose("chain", "draw", ...)
        for dim in values.dims[2:] if self.model else ():
            labels = self.model.coords.get(dim)
            found = values.indexes.get(dim)
            if (
                labels is not None
                and found is not None
                and found.is_unique
                and set(found) == set(labels)
            ):
                values = values.sel({dim: list(labels)})  # the trace may have been sorted since
        if values.shape[2:] != shape_of(variable):
            raise InputError(
                f"{variable.name} has shape {values.shape[2:]} in the trace and "
                f"{shape_of(variable)} in the model. Pass the model that this trace came from."
            )
        return values.to_numpy()
