"""A fit as one netCDF file: the trace's groups, and a `pgp` group with the GP and its data."""

import inspect
import json
import math
import os
import uuid
from collections.abc import Callable, Mapping
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
import xarray as xr

from pgp.core.arrays import Array, shape_of
from pgp.core.limits import require_memory
from pgp.core.tree import walk
from pgp.errors import InputError
from pgp.fits.encoding import decode, decode_column, encode, encode_column
from pgp.fits.fit import Fit
from pgp.fits.trace import Trace
from pgp.inputs import Pairs, Table
from pgp.parameters.functions import Function
from pgp.plan.observations import Observations
from pgp.plan.problem import Problem
from pgp.plan.sites import LatentSite, ObservedSite, Site
from pgp.solvers.low_rank import Statistics
from pgp.terms import Component

FORMAT_VERSION = 1
GROUP = "pgp"


def save(fit: Fit, path: str | os.PathLike[str]) -> None:
    """Write beside the target and then rename, so that a failure leaves any old file whole."""
    target = Path(path)
    if not target.parent.is_dir():
        raise InputError(f"The folder {target.parent} does not exist. Create it first.")
    groups = {
        node.path: _writable(node.to_dataset(inherit=False)) for node in fit.trace.idata.subtree
    }
    tree = xr.DataTree.from_dict(groups | {f"/{GROUP}": _Writer(fit).dataset()})
    temporary = target.with_name(f".{target.name}.{uuid.uuid4().hex}.tmp")
    try:
        tree.to_netcdf(temporary, engine="h5netcdf")
        with temporary.open("rb+") as written:
            os.fsync(written.fileno())
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)


def load(path: str | os.PathLike[str], functions: Mapping[str, Any]) -> Fit:
    """Read a file that `save` wrote."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    try:
        with xr.open_datatree(path, engine="h5netcdf") as opened:
            tree = opened.load()
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        raise InputError(
            f"{path} is truncated, damaged or not a netCDF file ({error}). Save the fit again."
        ) from error
    version = tree[GROUP].attrs.get("format_version") if GROUP in tree.children else None
    if version is None:
        raise InputError(
            f"{path} was not written by pgp's fit.save. For a plain trace, use az.from_netcdf."
        )
    if version != FORMAT_VERSION:
        raise InputError(
            f"{path} has format {version}, newer than this pgp's {FORMAT_VERSION}. Upgrade pgp."
        )
    try:
        return _Reader(tree.drop_nodes(GROUP), tree[GROUP].to_dataset(), functions).fit()
    except (KeyError, AttributeError, json.JSONDecodeError) as error:
        raise InputError(f"The GP in {path} is damaged ({error!r}). Save the fit again.") from error


class _Writer:
    def __init__(self, fit: Fit) -> None:
        self.fit, self.arrays = fit, dict[str, Any]()
        self.places: dict[Any, dict[str, Any]] = {}
        for component in fit.components:
            for key, members in _functions_of(component).items():
                for k, function in enumerate(members):
                    self.places[function] = {"function": key, "position": k, "role": function.role}

    def dataset(self) -> xr.Dataset:
        site, table = self.fit.site, self.fit.table
        record: dict[str, Any] = {"name": site.name, "components": site.components}
        if isinstance(site, LatentSite):
            record["pieces"] = site.pieces
        else:
            problem, data, summary = site.problem, site.problem.data, site.problem.summary
            record |= {
                "y": data.y,
                "sigma": data.sigma,
                "offset": data.offset,
                "solver": problem.solver,
            }
            record["statistics"] = summary and (summary.triangle, summary.rows, summary.logdet)
        record |= {"named": table.named, "response": table.response, "aside": table.aside}
        record |= {"alias": table.alias}
        record |= {"used": tuple(table.used), "fingerprints": _fingerprints(self.fit)}
        description = {name: encode(value, self._place) for name, value in record.items()}
        description["columns"] = [self._column(key, key in table.used) for key in table.raw]
        description["functions"] = {
            key: len(members) for c in site.components for key, members in _functions_of(c).items()
        }
        attributes = {"format_version": FORMAT_VERSION, "description": json.dumps(description)}
        return xr.Dataset(self.arrays, attrs=attributes)

    def _column(self, key: Any, needed: bool) -> dict[str, Any]:
        try:
            description, values = encode_column(self.fit.table.raw[key])
        except (InputError, TypeError):
            if needed:
                raise
            description, values = {"form": "numbers"}, np.full(len(self.fit.table), np.nan)
        return description | {
            "key": key if isinstance(key, str | int) else str(key),
            "array": self._store(values),
        }

    def _place(self, value: Any) -> dict[str, Any]:
        if isinstance(value, np.ndarray):
            return {"array": self._store(value)}
        if value not in self.places:
            trace, shape = self.fit.trace, shape_of(value)
            positions = trace.positions()
            require_memory(
                len(positions) * math.prod(shape), "Saving this fit", "Thin the trace first."
            )
            draws = np.array([trace.evaluate([value], draw)[0] for draw in positions], dtype=float)
            stored = self._store(draws.reshape(trace.posterior.sizes["chain"], -1, *shape))
            self.places[value] = {"draws": stored, "name": value.name}
        return self.places[value]

    def _store(self, values: Array) -> str:
        name = f"array_{len(self.arrays)}"
        self.arrays[name] = (tuple(f"{name}_axis_{k}" for k in range(values.ndim)), values)
        return name


class _Reader:
    def __init__(self, idata: xr.DataTree, group: xr.Dataset, functions: Mapping[str, Any]) -> None:
        self.idata, self.group = idata, group
        self.description = json.loads(group.attrs["description"])
        self.functions = {
            k: list(f) if isinstance(f, list | tuple) else [f] for k, f in functions.items()
        }
        self.stored: dict[Any, Array] = {}
        self.tensors: dict[str, Any] = {}
        wanted = self.description["functions"]
        if {key: len(given) for key, given in self.functions.items()} != wanted:
            missing = [key for key, n in wanted.items() if len(self.functions.get(key, ())) != n]
            entries = [
                f"{key!r}: {'function' if n == 1 else f'[{n} functions]'}"
                for key, n in wanted.items()
            ]
            raise InputError(
                f"A file holds no code, so this fit's own functions must be passed again "
                f"(missing: {missing}; not used: {sorted(set(self.functions) - set(wanted))}). "
                f"Call pgp.load(path, functions={{{', '.join(entries)}}})."
            )

    def fit(self) -> Fit:
        table, components, name = self._table(), self._read("components"), self._read("name")
        site: Site
        if "pieces" in self.description:
            terms = tuple(term for component in components for term in component.terms(table))
            site = LatentSite(name, components, table, terms, self._read("pieces"))
        else:
            fields = {field: self._read(field) for field in ("y", "sigma", "offset")}
            statistics, data = (
                self._read("statistics"),
                Observations(table=table, kept=None, **fields),
            )
            site = ObservedSite(
                name,
                Problem(
                    components, data, self._read("solver"), statistics and Statistics(*statistics)
                ),
            )
        fit = Fit(site, Trace(self.idata, stored=self.stored))
        for component, then, now in zip(
            components, self._read("fingerprints"), _fingerprints(fit), strict=True
        ):
            if then is not None and not (
                then.shape == now.shape
                and np.allclose(now, then, rtol=1e-7, atol=1e-10 * np.abs(then).max())
            ):
                raise InputError(
                    f"The functions passed for {component.name!r} give other values than the ones "
                    "this fit was made with. Pass the same functions."
                )
        return fit

    def _read(self, field: str) -> Any:
        return decode(self.description[field], self._fetch)

    def _table(self) -> Table:
        raw = {
            c["key"]: decode_column(c, self.group[c["array"]].to_numpy())
            for c in self.description["columns"]
        }
        index = pd.RangeIndex(len(next(iter(raw.values()))))
        table = Table(raw, index, *map(self._read, ("named", "response", "aside")))
        table.used, table.alias = dict.fromkeys(self._read("used")), self._read("alias")
        return table

    def _fetch(self, place: dict[str, Any]) -> Any:
        if "array" in place:
            return self.group[place["array"]].to_numpy()
        if "draws" in place:
            return self._tensor(
                place["draws"], self.group[place["draws"]].to_numpy(), place["name"]
            )
        return Function(
            self._with_variables(self.functions[place["function"]][place["position"]]),
            place["role"],
        )

    def _tensor(self, key: str, draws: Array, name: str | None) -> Any:
        if key not in self.tensors:
            self.tensors[key] = pt.tensor(name=name, dtype="float64", shape=draws.shape[2:])
            self.stored[self.tensors[key]] = draws
        return self.tensors[key]

    def _with_variables(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Fill the arguments, after the first, that are named like posterior variables."""
        posterior = self.idata["posterior"]
        try:
            names = [
                p
                for p in list(inspect.signature(function).parameters)[1:]
                if p in posterior.data_vars
            ]
        except (TypeError, ValueError):  # a built-in, or no function at all, which Function reports
            return function
        values = {
            name: self._tensor(
                f"posterior/{name}",
                posterior[name].transpose("chain", "draw", ...).to_numpy(),
                name,
            )
            for name in names
        }
        return update_wrapper(partial(function, **values), function) if values else function


def _functions_of(component: Component) -> dict[str, list[Function]]:
    """The component's functions, under keys such as "f.mean"."""
    found: dict[str, list[Function]] = {}
    for node in walk(component):
        if isinstance(node, Function):
            found.setdefault(f"{component.name}.{node.role.split()[0]}", []).append(node)
    return found


def _fingerprints(fit: Fit) -> tuple[Any, ...]:
    """For each component with users' functions, some of its values in the first draw."""
    rows = fit.table.take(np.unique(np.linspace(0, len(fit.table) - 1, 20).astype(int)))
    bind, prints = fit.trace.bind((0, 0)), list[Array | None]()
    for component in fit.components:
        if not _functions_of(component):
            prints.append(None)
            continue
        bound = bind(component)
        values = [
            t.features(rows) if t.kernel.finite else t.covariance(Pairs.matrix(rows))
            for t in bound.terms(rows)
        ]
        prints.append(np.concatenate([np.ravel(v) for v in (bound.mean_at(rows), *values)]))
    return tuple(prints)


def _writable(data: xr.Dataset) -> xr.Dataset:
    """A copy with only what netCDF can hold: other attributes become JSON, and objects text."""

    def attribute(value: Any) -> Any:
        plain = isinstance(value, str | int | float | np.number) and not isinstance(value, bool)
        return value if plain else json.dumps(value, default=str)

    data = data.reset_index(
        [n for n, i in data.indexes.items() if i.nlevels > 1 and n in data.dims]
    ).drop_encoding()
    for name, variable in list(data.variables.items()):
        if not isinstance(variable.dtype, np.dtype) or variable.dtype.kind == "O":
            text = np.asarray(variable.to_numpy(), dtype=object).astype(str)
            data[name] = (variable.dims, text, variable.attrs)
    holders: list[Any] = [data, *data.variables.values()]
    for item in holders:
        item.attrs = {str(key): attribute(value) for key, value in item.attrs.items()}
    return data
