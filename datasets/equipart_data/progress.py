"""Progress of long loops, such as a scan of a folder. Nothing is shown until an application plugs in a display.

A display may raise, to stop the work. So open a bar in the calling thread, and outside any `except Exception`.
"""

from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol, TypeVar

T = TypeVar("T")


class Bar(Protocol):
    def update(self, count: int, text: str | None = None) -> None:
        """Show that `count` items are done, and `text` beside it."""


class _SilentBar:
    def update(self, count: int, text: str | None = None) -> None:
        pass


Display = Callable[[str, int | None], AbstractContextManager[Bar]]  # takes the unit and the total

_display: Display | None = None


def show_progress_with(display: Display) -> None:
    global _display
    _display = display


def progress_bar(unit: str, total: int | None = None) -> AbstractContextManager[Bar]:
    """A bar that counts `unit`s, such as "checking image". For a count that jumps; otherwise use `progress`."""
    return nullcontext(_SilentBar()) if _display is None else _display(unit, total)


def progress(items: Iterable[T], unit: str, total: int | None = None) -> Iterator[T]:
    """Yield `items`, and show how many are done. `total` is their number, if they have no length."""
    if total is None and isinstance(items, Sized):
        total = len(items)
    with progress_bar(unit, total) as bar:
        for done, item in enumerate(items):
            bar.update(done)
            yield item
