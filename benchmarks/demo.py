"""The demo's time, scores and mass flows, and the simulator's speed.

    python benchmarks/demo.py [--out DIR]

It resumes. Everything is timed, so leave the machine idle.
"""

import argparse
import json
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from common import SEEDS, print_table, spread, timed_command

from orthokeep.study.journal import Journal

FRAMES = 600


def simulating() -> float:
    with TemporaryDirectory() as scratch:
        return timed_command("simulate", "--out", scratch, "--seconds", FRAMES)


def main(out: Path) -> None:
    journal, seconds, results = Journal(out, {}), [], []
    for seed in SEEDS:
        folder = out / f"seed{seed}"
        command = partial(timed_command, "demo", "--out", folder, "--seed", seed)
        seconds.append(journal.once(f"seconds{seed}", command))
        results.append(json.loads((folder / "results.json").read_text()))
    rows = [["before", spread(one["before"]["f1"] for one in results), "", ""]]
    for name in results[0]["methods"]:
        found = [one["methods"][name] for one in results]
        rows.append(
            [name, *(spread(f[key] for f in found) for key in ("f1", "new_f1", "stability"))]
        )
    print_table(["", "F1", "F1, can", "stability"], rows)
    print(f"\nThe demo takes {spread(seconds, 0)} seconds.")
    print(
        f"`simulate` writes {FRAMES / journal.once('simulating', simulating):.1f} frames a second."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/demo"))
    main(**vars(parser.parse_args()))
