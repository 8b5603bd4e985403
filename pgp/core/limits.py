"""The memory limit, checked before anything large is allocated."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from pgp.errors import InputError, TooLargeError

CHUNK_ENTRIES = 2_000_000
_UNITS = {"": 1, "B": 1, "KB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}
_limit: float | None = None


def set_memory_limit(limit: float | str | None) -> float | None:
    """Set the most memory that one computation may need before `TooLargeError` is raised.

    Parameters
    ----------
    limit : float, str or None
        Bytes, or a size such as ``"8GB"``. None restores the default: the environment
        variable ``PGP_MEMORY_LIMIT`` if it is set, or else half of what the process may use:
        the least of the machine's memory, its control group's limit and ``ulimit -v``.

    Returns
    -------
    float or None
        The setting that was in force, which can be passed back to restore it.
    """
    global _limit
    previous = _limit
    _limit = None if limit is None else _parse(limit)
    return previous


def memory_limit() -> float:
    """The limit in force, in bytes."""
    if _limit is not None:
        return _limit
    setting = os.environ.get("PGP_MEMORY_LIMIT")
    return _parse(setting) if setting else min(_MACHINE_MEMORY, _address_space()) / 2


def require_memory(entries: float, what: str, remedy: str) -> None:
    """Raise unless `entries` float64 numbers fit in the limit."""
    if 8 * entries > memory_limit():
        raise TooLargeError(
            f"{what} needs about {format_bytes(8 * entries)} of memory, and the limit is "
            f"{format_bytes(memory_limit())}. {remedy} If the machine has the memory, raise the "
            "limit with pgp.set_memory_limit."
        )


def chunks(rows: int, width: float) -> Iterator[slice]:
    """Slices of `rows` rows, each small enough to work on `width` numbers a row."""
    step = max(1, int(CHUNK_ENTRIES // max(width, 1)))
    for start in range(0, max(rows, 1), step):
        yield slice(start, min(start + step, rows))


def format_bytes(size: float) -> str:
    """A size in the largest unit that it fills."""
    unit = next((u for u in ("TB", "GB", "MB", "KB") if size >= _UNITS[u]), "B")
    return f"{size / _UNITS[unit]:,.1f} {unit}"


def _parse(limit: float | str) -> float:
    match = re.fullmatch(r"\s*(\d+\.?\d*(?:E\+?\d+)?|INF)\s*([KMGT]?B)?\s*", str(limit).upper())
    if match is None or float(match[1]) <= 0:
        raise InputError(f"{limit!r} is not a memory limit. Give bytes, or a size such as '8GB'.")
    return float(match[1]) * _UNITS[match[2] or ""]


def _physical_memory() -> float:
    try:
        return float(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    except (AttributeError, ValueError, OSError):  # Windows has no sysconf
        return 16e9


def _address_space() -> float:
    """RLIMIT_AS, read each time since a program may set it after importing pgp."""
    if sys.platform == "win32":
        return float("inf")
    import resource

    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return float("inf") if limit == resource.RLIM_INFINITY else float(limit)


def control_group_limit(root: Path = Path("/")) -> float:
    """The least memory limit on this process's control group and those above it, v1 or v2."""
    mount = root / "sys/fs/cgroup"
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        memberships = ["0::/"]
    files: list[Path] = []
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        own = Path(group.lstrip("/"))
        # A container may see its own group at the top of the mount, which the parents include.
        lineage = [own, *own.parents]
        if not controllers:
            files += [mount / folder / "memory.max" for folder in lineage]
        elif "memory" in controllers.split(","):
            files += [mount / controllers / folder / "memory.limit_in_bytes" for folder in lineage]
    limit = float("inf")
    for file in files:
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            limit = min(limit, float(file.read_text()))
    return limit


_MACHINE_MEMORY = min(_physical_memory(), control_group_limit())
