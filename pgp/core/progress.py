"""A progress bar that appears only when the work turns out to be long."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module

from rich.console import Console
from rich.progress import Progress

_PATIENCE = 2.0  # seconds
_REFRESH = 0.25


def tracked[T](items: Sequence[T], description: str, show: bool = True) -> Iterator[T]:
    """Iterate over `items`."""
    start = refreshed = time.monotonic()
    update: Callable[[int], None] | None = None
    with ExitStack() as stack:
        for done, item in enumerate(items):
            now = time.monotonic()
            if show and update is None and now - start > _PATIENCE and done < len(items) / 2:
                update = stack.enter_context(_bar(description, len(items)))
            if update is not None and now - refreshed > _REFRESH:
                update(done)
                refreshed = now
            yield item


@contextmanager
def _bar(description: str, total: int) -> Iterator[Callable[[int], None]]:
    console = Console(stderr=True)
    if not console.is_jupyter:
        with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
            task = progress.add_task(description, total=total)
            yield lambda done: progress.update(task, completed=done)
        return
    display = import_module("IPython.display")  # rich's own notebook bar needs ipywidgets
    handle = display.display(display.HTML(""), display_id=True)
    bar = f'{description} <progress max="{total}" value="{{}}"></progress>'
    try:
        yield lambda done: handle.update(display.HTML(bar.format(done)))
    finally:
        handle.update(display.HTML(""))
