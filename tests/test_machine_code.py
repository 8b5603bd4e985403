"""The routines' machine code: what is built at install, and the cache that keeps the rest."""

import gc
import os
import pkgutil
import subprocess
import sys
from importlib import import_module

import pgp
from pgp.backend import machine_code, prebuild
from pgp.backend.fingerprint import fingerprint
from pgp.backend.routine import Routine, inner


def test_a_damaged_or_unwritable_cache_costs_only_time(tmp_path, monkeypatch):
    def double(value, out):
        out[0] = 2 * value

    routine = (double, "f0", "f0", 0)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    code = machine_code.object_code(*routine)
    (path,) = (tmp_path / "pgp").iterdir()
    assert machine_code._read(path).endswith(code)
    stored = path.read_bytes()
    for damaged in (b"", stored[:-9], stored[:-1] + b"?"):
        path.write_bytes(damaged)
        assert machine_code._read(path) is None
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(path))  # a file, so nothing can be stored under it
    assert Routine(double, "f0", "f0", lambda _: [()])(4.0) == (8.0,)


WRITER = """
import sys
from pathlib import Path
from pgp.backend import machine_code

path = Path(sys.argv[1])
contents = {letter: b"\\n" + letter.encode() * 200_000 for letter in "ab"}
print("ready", flush=True)
input()
for _ in range(300):
    machine_code._write(path, contents[sys.argv[2]])
    assert machine_code._read(path) in contents.values()
"""


def test_two_processes_that_write_one_cache_file_only_ever_read_it_whole(tmp_path):
    path = tmp_path / "routine.bin"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    writers = [
        subprocess.Popen([sys.executable, "-c", WRITER, path, letter], **pipes) for letter in "ab"
    ]
    # Imports take longer than the writing, so both start on a signal.
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        print(file=writer.stdin, flush=True)
    for writer in writers:
        writer.communicate()
    assert [writer.returncode for writer in writers] == [0, 0]
    assert list(tmp_path.iterdir()) == [path]


def test_a_file_that_was_compiled_for_something_else_is_not_used(tmp_path, monkeypatch):
    def scaling(factor):
        def scale(value, out):
            out[0] = factor * value

        return scale, "f0", "f0", 0

    monkeypatch.setattr(machine_code, "PREBUILT", tmp_path)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    stale = machine_code.prebuild(*scaling(2.0))
    (tmp_path / stale).rename(tmp_path / machine_code.file_name(*scaling(3.0)))
    assert Routine(*scaling(3.0)[:3], lambda _: [()])(4.0) == (12.0,)
    codegen = machine_code.cpu_target.target_context.codegen()
    triple, _, features = codegen.magic_tuple()
    monkeypatch.setattr(codegen, "magic_tuple", lambda: (triple, "another processor", features))
    assert machine_code.file_name(*scaling(2.0)) != stale
    machine_code._write(tmp_path / stale, b"a_symbol_that_this_process_lacks\n")
    assert machine_code._read(tmp_path / stale) is None


def test_every_routine_is_found_for_the_install_to_build():
    for module in pkgutil.walk_packages(pgp.__path__, "pgp."):
        if "jax" not in module.name:
            import_module(module.name)
    alive = {item for item in gc.get_objects() if type(item) is Routine}
    ours = {routine for routine in alive if routine.function.__module__.startswith("pgp.")}
    assert ours == set(prebuild.routines())


def test_the_cache_key_follows_helpers_and_constants():
    def routine(factor):
        helper = inner(lambda x: factor * x)
        return lambda x: helper(x)

    assert fingerprint(routine(2.0)) == fingerprint(routine(2.0)) != fingerprint(routine(3.0))


def test_another_process_finds_the_code_and_imports_no_jax():
    program = (
        "import sys; from pgp.backend import machine_code, interpreter, fuse;"
        "name = machine_code.file_name(interpreter.interpret, 'i0 i0', 'i0', 0);"
        "print(name, 'jax' in sys.modules)"
    )
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    name = machine_code.file_name(pgp.backend.interpreter.interpret, "i0 i0", "i0", 0)
    assert printed.split() == [name, "False"]
