"""Results on standard output. Class and file names are the user's, and stay text."""

import json
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from orthokeep.errors import printable

WIDTH = 100  # columns
FEW_CLASSES = 10

size = decimal


def say(*lines: object) -> None:
    for line in lines:
        print(printable(line), flush=True)


def print_json(result: object) -> None:
    print(json.dumps(result, indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], names: int = 1) -> None:
    """The first `names` columns hold text, which folds if it must, and the others numbers."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, title in enumerate(map(printable, header)):
        table.add_column(title, justify="left" if index < names else "right", overflow="fold")
    for row in rows:
        table.add_row(*(f"{c:.3f}" if isinstance(c, float) else printable(c) for c in row))
    Console(markup=False, emoji=False, highlight=False, width=WIDTH).print(table)


def say_wrote(out: object, method: str, memory_bytes: int) -> None:
    say(f"Wrote {out}, with a memory of {size(memory_bytes)} ({method}).")


def class_list(classes: Sequence[str]) -> str:
    if len(classes) > FEW_CLASSES:
        return f"{len(classes)} classes, the last being {classes[-1]}"
    return ", ".join(classes)
