"""Registers pgp's Ops with PyTensor's JAX back end, once something else has loaded it.

Importing JAX takes seconds and sets its global precision, so pgp never does it unasked.
"""

import sys
from importlib import import_module
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from typing import Any

_BACK_END = "pytensor.link.jax.dispatch"


class _AfterImport(MetaPathFinder):
    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if fullname != _BACK_END:
            return None
        spec: Any = PathFinder.find_spec(fullname, path)
        execute = spec.loader.exec_module

        def execute_and_register(module: Any) -> None:
            if find_spec("jax") is None:
                raise ImportError("The JAX back end needs pgp's 'jax' extra: install pgp[jax].")
            execute(module)
            import_module("pgp.compiled.jax_dispatch")

        spec.loader.exec_module = execute_and_register
        return spec


_FINDER = _AfterImport()


def register_when_imported() -> None:
    """Register now if the back end is loaded, and otherwise as soon as it is."""
    if _BACK_END in sys.modules:
        import_module("pgp.compiled.jax_dispatch")
    elif _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
