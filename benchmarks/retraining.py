"""How much of the distance to retraining `learn` closes, with the same settings in every scenario.

    python benchmarks/retraining.py DATA [--out DIR] [--only NAME]... [--seeds N]...

DATA holds trashnet-boxes and bccd. It resumes, and several copies may share one DIR, each with its
own scenarios or seeds. `--only` takes the start of a scenario's name, or "8" or "ablation".
"""

import argparse
import resource
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import chain
from pathlib import Path
from unittest.mock import patch

import torch
from baselines import BASELINES, Baselines
from common import SEEDS
from disk_cache import DiskCache
from retraining_tables import print_tables
from scenarios import Scenario, Scenarios, Split
from trained import trained

from orthokeep.core.memory import statistics
from orthokeep.core.memory.memory import Memory, header_of, states_of
from orthokeep.study.comparison.journal import Journal
from orthokeep.vision.data import class_names
from orthokeep.vision.devices import seeded
from orthokeep.vision.families.detector import correction
from orthokeep.vision.families.detector.detector import Detector
from orthokeep.vision.head import solving
from orthokeep.vision.inference.detection import detect_sample, score
from orthokeep.vision.lesson.guard import estimate
from orthokeep.vision.lesson.lesson import Lesson
from orthokeep.vision.lesson.pseudo_labels import unlabelled_classes
from orthokeep.vision.models.model import Model
from orthokeep.vision.runtime.scoring import Scorer

CURVE = (5, 15, 30, 150)
LONG_CURVE = (150, 300, 600, 1000, 1500, 2000, 2500)
ABLATED = ("5 platelets", "4 only cans labelled")


def scored(detector: Detector, split: Split) -> dict:
    found = {s.image: detect_sample(detector, s) for s in {*split.everything, *split.old_task}}
    whole, old = (
        Scorer(detector.classes, part, [found[s.image] for s in part]).scores(detector.threshold)
        for part in (split.everything, split.old_task)
    )
    classes = {name: one["f1"] for name, one in whole["classes"].items()}
    return {"f1": whole["f1"], "classes": classes, "old_task": old["f1"]}


def lesson_for(model: Model, stream: list, labels: str = "auto") -> Lesson:
    unlabelled = unlabelled_classes(model.adapter.classes, class_names(stream), labels)
    return Lesson(model, stream, unlabelled)


def stops(lesson: Lesson, stream: list, counts: tuple[int, ...]) -> Iterator[int]:
    """Show the whole stream, pausing after each of these counts."""
    for count, sample in enumerate(stream, 1):
        assert lesson.see(sample)
        if count in counts and count < len(stream):
            yield count


class Benchmark:
    def __init__(self, data: Path, out: Path) -> None:
        self.out, self.journal = out, Journal(out / "results", {})
        self.scenarios = Scenarios(data, out / "films")
        self.baselines = Baselines(self.journal, self.scenarios, self.base)

    def base(self, scenario: Scenario, seed: int) -> Model:
        old, validation = scenario.old, scenario.validation.old_task
        seed = 0 if scenario.shared else seed
        path = self.out / "models" / f"{scenario.base}-{seed}.safetensors"
        return trained(path, old, validation, seed)

    def run(self, name: str, seed: int) -> None:
        scenario = self.scenarios.by_name[name](seed)
        base = self.base(scenario, seed)
        parts = {
            "before": lambda: scored(base.adapter, scenario.test),
            "learn": partial(self.learned, base, scenario, seed),
            **{kind: partial(self.baseline, kind, base, scenario) for kind in BASELINES},
            "retrained": partial(self.retrained, scenario, seed),
        }
        for part, work in parts.items():
            with seeded(seed):
                print(
                    name,
                    seed,
                    part,
                    self.journal.once(f"{name}/{seed}/{part}", work)["f1"],
                    flush=True,
                )

    def learned(self, base: Model, scenario: Scenario, seed: int) -> dict:
        model, curve, estimates = base, {}, []
        counts = CURVE if scenario.data == "belt" and scenario.new else ()
        for stream in scenario.streams:
            lesson = lesson_for(model, stream)
            for count in stops(lesson, stream, counts):
                curve[count] = score(lesson.adapter(), scenario.test.everything)["classes"]["can"]
            estimates.append(estimate(model, lesson.adapter()))
            path = self.out / "models" / f"learned-{scenario.retrained}-{seed}.safetensors"
            lesson.model().save(path)
            model = Model.load(path, torch.device("cpu"))
            path.unlink()
        return scored(model.adapter, scenario.test) | {
            "curve": {count: scores["f1"] for count, scores in curve.items()},
            "estimate": {key: sum(one[key] for one in estimates) for key in estimates[0]},
            "bytes": model.memory.nbytes,
        }

    def baseline(self, kind: str, base: Model, scenario: Scenario) -> dict:
        detector = self.baselines.learned(kind, base, scenario)
        return scored(detector, scenario.test) | {"estimate": estimate(base, detector)}

    def retrained(self, scenario: Scenario, seed: int) -> dict:
        samples, validation = scenario.retraining_set(), scenario.validation.everything
        seed = 0 if scenario.shared else seed
        path = self.out / "models" / f"retrained-{scenario.retrained}-{seed}.safetensors"
        model = trained(path, samples, validation, seed, with_memory=False)
        return scored(model.adapter, scenario.test)

    def long_stream(self, seed: int) -> dict:
        scenario = self.scenarios.long_stream(seed)
        (stream,) = scenario.streams
        lesson, curve, ram = lesson_for(self.base(scenario, seed), stream), {}, {}
        with seeded(seed):
            for count in chain(stops(lesson, stream, LONG_CURVE), [len(stream)]):
                curve[count] = score(lesson.adapter(), scenario.test.everything)["f1"]
                ram[count] = resident_bytes()
        return {"curve": curve, "ram": ram}

    def ablation(self, name: str, variant: str) -> dict:
        """On validation images, with one part of `learn` taken away."""
        scenario = self.scenarios.by_name[name](0)
        model, (stream,), labels = self.base(scenario, 0), scenario.streams, "auto"
        memory, early = model.memory, None
        with ExitStack() as patches, seeded(0):
            match variant:
                case "no class statistics":
                    model = Model(model.adapter, Memory(header_of(memory), states_of(memory)))
                case "no projection in the locator":
                    patches.enter_context(patch.object(Memory, "project", lambda _, g: g))
                case "no filling in":
                    labels = "all"
                case "steps toward all labels":
                    patches.enter_context(patch.object(correction, "_FOUND_IOU", 2))
                case "one view":
                    patches.enter_context(patch.object(solving, "MOST_VIEWS", 1))
                case "no allowance for few objects":
                    patches.enter_context(
                        patch.object(statistics.Tally, "_small_sample_bias", lambda *_: 0)
                    )
            lesson = lesson_for(model, stream, labels)
            for _ in stops(lesson, stream, (15,)):
                early = score(lesson.adapter(), scenario.validation.everything)["f1"]
            return scored(lesson.adapter(), scenario.validation) | {"early": early}


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


VARIANTS = (
    "as it is",
    "no class statistics",
    "no projection in the locator",
    "no filling in",
    "steps toward all labels",
    "one view",
    "no allowance for few objects",
)


def main(data: Path, out: Path, only: list[str] | None, seeds: list[int] | None) -> None:
    warnings.simplefilter("ignore")
    benchmark = Benchmark(data, out)
    once = benchmark.journal.once

    def chosen(name: str) -> bool:
        return name.startswith(tuple(only or [""]))

    with DiskCache(out / "features"):
        for seed in seeds or SEEDS:
            for name in filter(chosen, benchmark.scenarios.by_name):
                benchmark.run(name, seed)
            if chosen("8 long stream"):
                once(f"8 long stream/{seed}/learn", partial(benchmark.long_stream, seed))
        for name in ABLATED if chosen("ablation") else ():
            for variant in VARIANTS:
                once(f"ablation/{name}/{variant}", partial(benchmark.ablation, name, variant))
    print_tables(benchmark.journal.folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/retraining"))
    parser.add_argument("--only", action="append")
    parser.add_argument("--seeds", type=int, action="append")
    main(**vars(parser.parse_args()))
