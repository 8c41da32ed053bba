"""The simulator's speed, and the demo's time, scores and mass flows.

    python benchmarks/demo.py [--out DIR]

It resumes. The first seed is timed, so leave the machine idle. The others then run side by side.
"""

import argparse
import json
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from common import SEEDS, print_table, spread, timed_command

from orthokeep.study.comparison.journal import Journal

FRAMES = 300


def simulating() -> float:
    with TemporaryDirectory() as scratch:
        return timed_command("simulate", "--out", scratch, "--seconds", FRAMES)


def main(out: Path) -> None:
    journal = Journal(out, {})

    def demo(seed: int) -> float:
        command = partial(timed_command, "demo", "--out", out / f"seed{seed}", "--seed", seed)
        return journal.once(f"seconds{seed}", command)

    print(f"`simulate` writes {FRAMES / journal.once('simulate', simulating):.1f} frames a second.")
    print(f"The demo takes {demo(SEEDS[0]):.0f} seconds.", flush=True)
    os.environ["OMP_NUM_THREADS"] = "1"
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(demo, SEEDS[1:]))

    results = [json.loads((out / f"seed{seed}" / "results.json").read_text()) for seed in SEEDS]
    rows = [["before", spread(one["before"]["f1"] for one in results), "", ""]]
    for name in results[0]["methods"]:
        found = [one["methods"][name] for one in results]
        rows.append([name, *(spread(f[k] for f in found) for k in ("f1", "new_f1", "stability"))])
    print_table(["", "F1", "F1, can", "stability"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/demo"))
    main(**vars(parser.parse_args()))
