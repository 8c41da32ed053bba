"""Progress bars on standard error, shown only on a terminal."""

from collections.abc import Callable, Iterable, Iterator, Sized
from typing import TypeVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

T = TypeVar("T")

console = Console(stderr=True)
listeners: list[Callable[[str, float], None]] = []  # told each task's name, and its share done


def hide_bars() -> None:
    """For a helper process, whose bars would draw over its parent's."""
    console.quiet = True


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    total = len(items) if total is None and isinstance(items, Sized) else total
    for done, item in enumerate(_with_a_bar(items, description, total)):
        for listener in listeners:
            listener(description, done / total if total else 0)
        yield item


def _with_a_bar(items: Iterable[T], description: str, total: int | None) -> Iterator[T]:
    if not console.is_terminal:
        yield from items
        return
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as progress:
        yield from progress.track(items, total=total, description=description)
