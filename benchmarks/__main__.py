"""Run benchmarks, and put their tables into docs/results.md.

It resumes from the cache, and several copies may share one. Figures that are times need an idle
machine. The data and the YOLOs are not part of the project: docs/results.md says what they are.
"""

import argparse
import warnings
from importlib import import_module
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.tables import fill

NAMES = (
    "speed",
    "detector",
    "guard",
    "yolo",
    "edge",
    "counting",
    "page",
    "detr",
    "twin",
    "mnist",
    "paper",
)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES)}; or all")
    parser.add_argument("--quick", action="store_true", help="only speed, which needs no data")
    parser.add_argument("--inputs", type=Path, help="a folder that holds data/, yolo/ and line/")
    parser.add_argument("--cache", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--page", type=Path, default=Path(__file__).parents[1] / "docs/results.md")
    options = parser.parse_args()
    names = ["speed"] if options.quick else options.names or NAMES
    if unknown := set(names).difference(NAMES):
        parser.error(f"no benchmark is named {min(unknown)}")
    if not options.inputs and set(names).difference(["speed", "paper"]):
        parser.error("give --inputs, or --quick")
    warnings.simplefilter("ignore")
    bench = Bench(options.inputs and options.inputs.resolve(), options.cache.resolve())
    for name in names:
        for title, table in import_module(f"benchmarks.{name}").tables(bench).items():
            print(f"{title}\n\n{table}\n", flush=True)
            fill(options.page, title, table)


main()
