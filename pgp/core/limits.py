"""The memory limit, checked before anything large is allocated."""

import os
import re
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
        variable ``PGP_MEMORY_LIMIT`` if it is set, or else half of the machine's memory.

    Returns
    -------
    float or None
        The setting that was in force, which can be passed back to restore it.
    """
    global _limit
    previous, _limit = _limit, None if limit is None else _parse(limit)
    return previous


def memory_limit() -> float:
    """The limit in force, in bytes."""
    if _limit is not None:
        return _limit
    setting = os.environ.get("PGP_MEMORY_LIMIT")
    return _parse(setting) if setting else _MACHINE_MEMORY / 2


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


def _machine_memory() -> float:
    try:
        physical = float(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    except (AttributeError, ValueError, OSError):  # Windows has no sysconf
        physical = 16e9
    try:  # a container may be allowed less than the machine has
        return min(physical, float(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):
        return physical


_MACHINE_MEMORY = _machine_memory()
