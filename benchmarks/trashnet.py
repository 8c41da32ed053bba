"""Train on photos without metal, then learn metal from 150 photos, beside tuned plain SGD.

    python benchmarks/trashnet.py DATA [--out DIR]

It resumes. The commands come first and are timed, so leave the machine idle until it says so.
"""

import argparse
from functools import partial
from pathlib import Path
from statistics import fmean

import torch
from common import SEEDS, print_table, spread, timed_command

from orthokeep import load
from orthokeep.study import runs
from orthokeep.study.inputs import Inputs
from orthokeep.study.journal import Journal
from orthokeep.study.learners import Knobs, Method
from orthokeep.study.task import Task
from orthokeep.vision.data import DataSet
from orthokeep.vision.model import Model
from orthokeep.vision.teaching import choose_stream

NEW, LIMIT = "metal", 150
# Plain SGD has a narrow window between learning nothing and calling everything metal.
NAMING_RATES = (*(round(2e-5 * 1.25**power, 7) for power in range(14)), 1e-3, 1e-2)
LOCATING_RATES = (0.0, 1e-4, 1e-3, 1e-2)


def run_commands(data: Path, out: Path, seed: int) -> dict[str, float]:
    base, new = out / f"base{seed}.safetensors", out / f"new{seed}.safetensors"
    chosen = "--containing", NEW, "--limit", LIMIT
    return {
        "train": timed_command("train", data, "--exclude", NEW, "--out", base, "--seed", seed),
        "learn": timed_command("learn", base, data, *chosen, "--out", new, "--seed", seed),
    }


def task_for(data: DataSet, seed: int) -> Task:
    """SGD is tuned on the images that `train` held out, and on metal that is not in the stream."""
    old, validation = data.training_and_validation([NEW])
    metal = choose_stream(data.training(), NEW, None, seed)
    unseen = [sample for sample in data.training() if sample in metal[LIMIT:]]
    validation += unseen[:: len(unseen) * 4 // len(validation)]  # as many as of each old class
    return Task(NEW, old, metal[:LIMIT], validation, data.testing())


def scores(data: DataSet, out: Path, seed: int, inputs: Inputs) -> dict[str, runs.Point]:
    task, cpu = task_for(data, seed), torch.device("cpu")
    base, new = (Model.load(out / f"{name}{seed}.safetensors", cpu) for name in ("base", "new"))
    before = runs.tested(base.detector, task, inputs, 0)["curve"][0]
    sgd = Method(base, task, inputs)

    def validation_f1(knobs: Knobs) -> float:
        learner = sgd.learner(knobs)
        runs.learn_all(learner, task, "Tuning SGD")
        return runs.validated(learner.detector, task, inputs)["f1"]

    # The classifier and the locator share no weights, so each rate has a sweep of its own.
    knobs = max(({"locating": 0.0, "naming": rate} for rate in NAMING_RATES), key=validation_f1)
    knobs = max((knobs | {"locating": rate} for rate in LOCATING_RATES), key=validation_f1)
    print(f"seed {seed}: SGD is best with {knobs}")
    tuned = runs.stream(sgd.learner(knobs), task, inputs, before, "SGD", LIMIT)
    return {
        "before": before,
        "`learn`": runs.tested(new.detector, task, inputs, LIMIT)["curve"][0],
        "tuned SGD": tuned["curve"][-1],
    }


def main(data: Path, out: Path) -> None:
    journal, inputs = Journal(out, {}), Inputs()
    times = [journal.once(f"times{s}", partial(run_commands, data, out, s)) for s in SEEDS]
    print("The timed part is over.", flush=True)
    found = [
        journal.once(f"scores{s}", partial(scores, DataSet(data), out, s, inputs)) for s in SEEDS
    ]

    columns = {
        "F1, all five": lambda p: p["f1"],
        "metal": lambda p: p["classes"][NEW]["f1"],
        "old classes": lambda p: fmean(c["f1"] for name, c in p["classes"].items() if name != NEW),
        "old classes, images without metal": lambda p: fmean(p["old_task"].values()),
    }
    rows = (
        [name, *(spread(value(seed[name]) for seed in found) for value in columns.values())]
        for name in found[0]
    )
    print_table(["", *columns], rows)
    print_table(["command", "seconds"], ([c, spread((t[c] for t in times), 0)] for c in times[0]))
    sizes = (load(out / f"{name}{s}.safetensors").nbytes for name in ("base", "new") for s in SEEDS)
    print(f"\nThe largest memory has {max(sizes):,} bytes.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/trashnet"))
    main(**vars(parser.parse_args()))
