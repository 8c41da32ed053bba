"""Tables in Markdown, and their places in the docs."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean, stdev

from filelock import FileLock


def spread(values: Iterable[float], digits: int = 3) -> str:
    """The mean and the standard deviation."""
    values = list(values)
    deviation = f" ± {stdev(values):.{digits}f}" if len(values) > 1 else ""
    return f"{fmean(values):.{digits}f}{deviation}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def fill(page: Path, title: str, text: str) -> None:
    """Replace the table that follows `<!-- table: TITLE -->`, if the page has that mark."""
    mark = f"<!-- table: {title} -->\n"
    with FileLock(page.with_name(f".{page.name}.lock")):
        pattern = re.escape(mark) + r"(\|.*\n)*"
        page.write_text(
            re.sub(pattern, lambda _: f"{mark}{text}\n", page.read_text("utf-8")), "utf-8"
        )
