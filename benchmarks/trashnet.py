"""The seconds that `train` and `learn` take on TrashNet, run as a user runs them.

    python benchmarks/trashnet.py DATA [--out DIR] [--seeds N]...

It resumes. Leave the machine idle. `retraining.py` has the scores over many more cases.
"""

import argparse
from functools import partial
from pathlib import Path

from common import SEEDS, print_table, spread, timed_command

from orthokeep import vision
from orthokeep.study.comparison.journal import Journal


def run_commands(data: Path, out: Path, seed: int) -> dict[str, float]:
    base, new = out / f"base{seed}.safetensors", out / f"new{seed}.safetensors"
    train = "train", data, "--exclude", "metal", "--out", base
    learn = "learn", base, data, "--containing", "metal", "--limit", 150, "--out", new
    return {
        "train, s": timed_command(*train, "--seed", seed),
        "learn, s": timed_command(*learn, "--seed", seed),
        "F1 before": vision.evaluate(base, data)["f1"],
        "F1 after": vision.evaluate(new, data)["f1"],
    }


def main(data: Path, out: Path, seeds: list[int] | None) -> None:
    journal = Journal(out, {})
    found = [journal.once(f"run{s}", partial(run_commands, data, out, s)) for s in seeds or SEEDS]
    print_table([*found[0]], [[spread(one[key] for one in found) for key in found[0]]])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/trashnet"))
    parser.add_argument("--seeds", type=int, action="append")
    main(**vars(parser.parse_args()))
