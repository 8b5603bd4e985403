"""Turns a routine into an object file, keeps that on disk, and loads it in a millisecond.

Every routine has one C entry point, ``int entry(int64 *table)``. The table holds each argument's
address and then the lengths of its axes. The result is zero unless the routine raised.
"""

import ctypes
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.np.arrayobj import populate_array

from pgp.backend.fingerprint import fingerprint

DTYPES = {"f": "float64", "i": "int64"}
OPTIONS = {
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    "_nrt": False,
}
PREBUILT = Path(__file__).parent / "prebuilt"
_ENTRY = "pgp_entry"
_QUIET_SECONDS = 2.0


class Entry:
    """A routine's loaded machine code. Calling it releases the GIL."""

    def __init__(self, name: str, code: bytes) -> None:
        self.name = name
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _machine())
        self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self.address: int = self._engine.get_function_address(_ENTRY)
        self._call = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(self.address)

    def __call__(self, table: Sequence[int]) -> None:
        if self._call((ctypes.c_int64 * len(table))(*table)):
            raise RuntimeError(f"pgp's routine {self.name} failed. Please report this as a bug.")


_LOADED: dict[tuple[Any, ...], Entry] = {}


def load(*routine: Any) -> Entry:
    """The entry point for a function, its input and output codes, and its unrolling."""
    if routine not in _LOADED:
        with global_compiler_lock:  # programs keep addresses, so an entry is never replaced
            _LOADED.setdefault(routine, Entry(routine[0].__name__, object_code(*routine)))
    return _LOADED[routine]


def file_name(function: Callable[..., Any], inputs: str, outputs: str, unroll: int) -> str:
    """A name that changes with anything that the machine code depends on."""
    processor = cpu_target.target_context.codegen().magic_tuple()
    key = fingerprint((function, inputs, outputs, unroll, processor, _compile))
    return f"{function.__name__}-{key[:32]}.bin"


def user_cache() -> Path:
    """Where routines go that were not compiled at install."""
    chosen = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME")
    return Path(chosen or os.path.expanduser("~/.cache")) / "pgp"


def object_code(*routine: Any) -> bytes:
    """The routine's object file: prebuilt, cached, or compiled now."""
    return _stored(*routine).split(b"\n", 1)[1]


def prebuild(*routine: Any) -> str:
    """Put the routine in the package's own folder, and return its file's name."""
    name = file_name(*routine)
    _write(PREBUILT / name, _stored(*routine))
    return name


def _stored(*routine: Any) -> bytes:
    """A line that lists the outside symbols, and then the object file."""
    name = file_name(*routine)
    for folder in (PREBUILT, user_cache()):
        if content := _read(folder / name):
            return content
    with _announced(routine[0].__name__):
        symbols, code = _compile(*routine)
    content = " ".join(symbols).encode() + b"\n" + code
    _write(user_cache() / name, content)
    return content


def _read(path: Path) -> bytes | None:
    """A file's content, unless it is damaged or calls something that this process lacks."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    if stored[:32] != sha256(path.name.encode() + stored[32:]).digest():
        return None
    symbols = stored[32:].partition(b"\n")[0].decode().split()
    return stored[32:] if all(map(binding.address_of_symbol, symbols)) else None


def _write(path: Path, content: bytes) -> None:
    """Store a file in one step, so that no reader sees half. A read-only cache costs only time."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder) / path.name
            draft.write_bytes(sha256(path.name.encode() + content).digest() + content)
            draft.replace(path)


@contextmanager
def _announced(name: str) -> Iterator[None]:
    message = f"pgp is compiling {name} for this machine. That is needed only once."
    timer = threading.Timer(_QUIET_SECONDS, print, [message], {"file": sys.stderr})
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _machine() -> Any:
    triple, cpu, features = cpu_target.target_context.codegen().magic_tuple()
    return binding.Target.from_triple(triple).create_target_machine(
        cpu=cpu,
        features=features,
        opt=3,
        reloc="static" if triple.startswith("x86") else "default",
        codemodel="jitdefault",
        jit=True,
    )


def _compile(
    function: Callable[..., Any], inputs: str, outputs: str, unroll: int
) -> tuple[list[str], bytes]:
    """The outside symbols that the routine calls, and its object file."""
    kinds = [_numba_type(code, is_input=True) for code in inputs.split()]
    kinds += [_numba_type(code, is_input=False) for code in outputs.split()]
    kinds += [types.UniTuple(types.int64, unroll)] if unroll else []
    dispatcher = numba.njit(types.none(*kinds), **OPTIONS)(function)
    result = dispatcher.overloads[tuple(kinds)]
    if result.library.has_dynamic_globals:
        raise TypeError(f"{function.__name__} holds an address, so its code cannot be kept.")
    module = binding.parse_assembly(result.library.get_llvm_str())
    module.link_in(binding.parse_assembly(str(_entry_point(result, f"{inputs} {outputs}".split()))))
    values = [*module.functions, *module.global_variables]
    for value in values:
        if not value.is_declaration and value.name != _ENTRY and not value.name.startswith("llvm."):
            value.linkage = "internal"
    machine = _machine()
    passes = binding.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.PipelineTuningOptions()))
    symbols = [
        value.name
        for value in (*module.functions, *module.global_variables)
        if value.is_declaration and not value.name.startswith("llvm.")
    ]
    return symbols, machine.emit_object(module)


def _numba_type(code: str, is_input: bool) -> Any:
    scalar = getattr(types, DTYPES[code[0]])
    if is_input and code[1] == "0":
        return scalar
    return types.Array(scalar, max(int(code[1]), 1), "C", readonly=is_input)


def _entry_point(result: Any, codes: list[str]) -> ir.Module:
    """A function that unpacks the table and calls the compiled `result`."""
    context = result.target_context
    word = cgutils.intp_t
    module = context.create_module("entry")
    entry = ir.Function(module, ir.FunctionType(cgutils.int32_t, [word.as_pointer()]), _ENTRY)
    builder = ir.IRBuilder(entry.append_basic_block())
    size = sum(1 + int(code[1]) for code in codes)
    words = iter([builder.load(builder.gep(entry.args[0], [word(k)])) for k in range(size)])
    kinds = result.signature.args
    arguments = []
    for code, kind in zip(codes, kinds, strict=False):
        scalar = context.get_value_type(getattr(types, DTYPES[code[0]]))
        data = builder.inttoptr(next(words), scalar.as_pointer())
        if not isinstance(kind, types.Array):
            arguments.append(builder.load(data))
            continue
        shape = [next(words) for _ in range(int(code[1]))] or [word(1)]
        strides = [word(8)]
        for length in shape[:0:-1]:
            strides.insert(0, builder.mul(length, strides[0]))
        array = context.make_array(kind)(context, builder)
        populate_array(array, data, shape, strides, word(8), meminfo=None)
        arguments.append(array._getvalue())
    arguments += [context.get_constant_null(kind) for kind in kinds[len(codes) :]]
    callee = context.declare_function(module, result.fndesc)
    status, _ = context.call_conv.call_function(builder, callee, types.none, kinds, arguments)
    builder.ret(builder.zext(status.is_error, cgutils.int32_t))
    return module
