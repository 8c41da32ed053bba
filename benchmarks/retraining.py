"""How much of the distance to retraining `learn` closes, with the same settings in every scenario.

    python benchmarks/retraining.py DATA [--out DIR] [--only NAME]... [--seeds N]...

DATA holds trashnet-boxes and bccd. It resumes, and several copies may share one DIR, each with its
own scenarios or seeds. `--only` takes the start of a scenario's name, or "8".

It needs twenty models, so each is trained once, as by `train --quick`. The seed draws the lesson.
"""

import os
import resource
import warnings
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path

from common import SEEDS, arguments_for_parts
from retraining_tables import print_tables
from scenarios import Scenario, Scenarios, Split
from trained import trained

from orthokeep.study.comparison.journal import Journal
from orthokeep.vision.data import class_names
from orthokeep.vision.devices import choose_device
from orthokeep.vision.families.adapter import Adapter
from orthokeep.vision.inference.detection import detect_sample, score
from orthokeep.vision.inference.features import FeatureCache
from orthokeep.vision.lesson.lesson import Lesson
from orthokeep.vision.lesson.pseudo_labels import unlabelled_classes
from orthokeep.vision.models.model import Model
from orthokeep.vision.review.harm import harm_of
from orthokeep.vision.runtime.scoring import Scorer
from orthokeep.vision.seeding import seeded

CURVE = (5, 15, 30, 150)
LONG_CURVE = (150, 300, 600, 1000, 1500, 2000, 2500)


def scored(detector: Adapter, split: Split) -> dict:
    found = {s.image: detect_sample(detector, s) for s in {*split.everything, *split.old_task}}
    whole, old = (
        Scorer(detector.classes, part, [found[s.image] for s in part]).scores(detector.threshold)
        for part in (split.everything, split.old_task)
    )
    classes = {name: one["f1"] for name, one in whole["classes"].items()}
    return {"f1": whole["f1"], "classes": classes, "old_task": old["f1"]}


def lesson_for(model: Model, stream: list) -> Lesson:
    unlabelled = unlabelled_classes(model.adapter.classes, class_names(stream), "auto")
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

    def base(self, scenario: Scenario) -> Model:
        path = self.out / "models" / f"{scenario.base}.safetensors"
        return trained(path, scenario.old, scenario.validation.old_task)

    def run(self, name: str, seed: int) -> None:
        scenario = self.scenarios.by_name[name](seed)
        base = self.base(scenario)
        parts = {
            "before": lambda: scored(base.adapter, scenario.test),
            "learn": partial(self.learned, base, scenario, seed),
            "retrained": partial(self.retrained, self.scenarios.by_name[name](0)),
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
            estimates.append(harm_of(model, lesson.adapter()).estimate)
            path = self.out / "models" / f"learned-{os.getpid()}.safetensors"
            lesson.model().save(path)
            model = Model.load(path, choose_device(None))
            path.unlink()
        return scored(model.adapter, scenario.test) | {
            "curve": {count: scores["f1"] for count, scores in curve.items()},
            "estimate": {
                key: sum(one[key] for one in estimates) for key in ("moved", "forgetting")
            },
            "bytes": model.memory.nbytes,
        }

    def retrained(self, scenario: Scenario) -> dict:
        path = self.out / "models" / f"retrained-{scenario.retrained}.safetensors"
        samples, validation = scenario.retraining_set(), scenario.validation.everything
        model = trained(path, samples, validation, with_memory=False)
        return scored(model.adapter, scenario.test)

    def long_stream(self, seed: int) -> dict:
        scenario = self.scenarios.long_stream(seed)
        (stream,) = scenario.streams
        lesson, curve, ram = lesson_for(self.base(scenario), stream), {}, {}
        with seeded(seed):
            for count in chain(stops(lesson, stream, LONG_CURVE), [len(stream)]):
                curve[count] = score(lesson.adapter(), scenario.test.everything)["f1"]
                ram[count] = resident_bytes()
        return {"curve": curve, "ram": ram}


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def main(data: Path, out: Path, only: list[str] | None, seeds: list[int] | None) -> None:
    warnings.simplefilter("ignore")
    benchmark = Benchmark(data, out)
    once = benchmark.journal.once

    def chosen(name: str) -> bool:
        return name.startswith(tuple(only or [""]))

    with FeatureCache(varied=False):
        for seed in seeds or SEEDS:
            for name in filter(chosen, benchmark.scenarios.by_name):
                benchmark.run(name, seed)
            if chosen("8 long stream"):
                once(f"8 long stream/{seed}/learn", partial(benchmark.long_stream, seed))
    print_tables(benchmark.journal.folder)


if __name__ == "__main__":
    main(**arguments_for_parts(__doc__, "runs/retraining"))
