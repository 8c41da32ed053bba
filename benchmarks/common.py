"""What the benchmark scripts share."""

import argparse
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean, stdev

SEEDS = (0, 1, 2)


def arguments_for_parts(description: str | None, out: str) -> dict[str, object]:
    """The command line of a benchmark whose parts and seeds can be run separately."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path(out))
    parser.add_argument("--only", action="append")
    parser.add_argument("--seeds", type=int, action="append")
    return vars(parser.parse_args())


def timed_command(*arguments: object) -> float:
    """Run an orthokeep command as a user would, and return its seconds, start-up included."""
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "orthokeep", *map(str, arguments)], check=True)
    return time.perf_counter() - start


def spread(values: Iterable[float], digits: int = 3) -> str:
    """The mean and the standard deviation."""
    values = list(values)
    deviation = f" ± {stdev(values):.{digits}f}" if len(values) > 1 else ""
    return f"{fmean(values):.{digits}f}{deviation}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """In Markdown, as the docs have it."""
    print()
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|")
