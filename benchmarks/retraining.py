"""How much of the distance to retraining `learn` closes, with the same settings in every scenario.

    python benchmarks/retraining.py DATA [--out DIR] [--only NAME]... [--seeds N]...

DATA holds trashnet-boxes and bccd. It resumes, and several copies may share one DIR, each with its
own scenarios or seeds. `--only` takes the start of a scenario's name, or "8".

It needs fourteen models, so each is trained once, as by `train --quick`. The seed draws the lesson.
"""

import json
import resource
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from tempfile import TemporaryDirectory

from common import SEEDS, arguments_for_parts
from retraining_tables import print_tables
from scenarios import Scenario, Scenarios, Split
from trained import trained

from orthokeep.study.comparison.journal import Journal
from orthokeep.vision.data import Sample, class_names
from orthokeep.vision.devices import choose_device
from orthokeep.vision.families.adapter import Adapter
from orthokeep.vision.inference.detection import detect_sample, score
from orthokeep.vision.inference.features import FeatureCache
from orthokeep.vision.lesson.lesson import Lesson, teach
from orthokeep.vision.lesson.pseudo_labels import unlabelled_classes
from orthokeep.vision.models.model import Model
from orthokeep.vision.runtime.scoring import Scorer
from orthokeep.vision.seeding import seeded

_CACHE_BYTES = 7 * 10**9
LONG_CURVE = (150, 300, 1000, 3000)


def scored(detector: Adapter, split: Split) -> dict:
    found = {s.image: detect_sample(detector, s) for s in {*split.everything, *split.old_task}}
    whole, old = (
        Scorer(detector.classes, part, [found[s.image] for s in part]).scores(detector.threshold)
        for part in (split.everything, split.old_task)
    )
    classes = {name: one["f1"] for name, one in whole["classes"].items()}
    return {"f1": whole["f1"], "classes": classes, "old_task": old["f1"]}


def unlabelled_in(model: Model, stream: Sequence[Sample]) -> list[str]:
    return unlabelled_classes(model.adapter.classes, class_names(stream), "auto")


class Benchmark:
    def __init__(self, data: Path, out: Path) -> None:
        self.out, self.journal = out, Journal(out / "results", {})
        self.scenarios = Scenarios(data, out / "films")

    def base(self, scenario: Scenario) -> Model:
        path = self.out / "models" / f"{scenario.base}.safetensors"
        return trained(path, scenario.old, scenario.validation.old_task)

    def before(self, scenario: Scenario) -> dict:
        return scored(self.base(scenario).adapter, scenario.test)

    def learned(self, scenario: Scenario, seed: int) -> dict:
        """The model is saved and loaded after each lesson."""
        model = self.base(scenario)
        with TemporaryDirectory() as scratch, seeded(seed):
            for number, stream in enumerate(scenario.streams):
                path = Path(scratch, f"{number}.safetensors")
                teach(model, stream, unlabelled_in(model, stream)).model().save(path)
                model = Model.load(path, choose_device(None))
        return scored(model.adapter, scenario.test) | {"bytes": model.memory.nbytes}

    def retrained(self, scenario: Scenario) -> dict:
        path = self.out / "models" / f"retrained-{scenario.retrained}.safetensors"
        validation = scenario.validation.everything
        model = trained(path, scenario.retraining, validation, with_memory=False)
        return scored(model.adapter, scenario.test)

    def parts(self, seeds: Sequence[int]) -> list[tuple[str, str, Callable[[], dict]]]:
        """Each one's trained model, its name and its work. Those of one model are in a row."""
        parts = []
        for name, draw in self.scenarios.by_name.items():
            first = draw(0)
            parts.append((first.base, f"{name}/before", partial(self.before, first)))
            for seed in seeds:
                work = partial(self.learned, draw(seed), seed)
                parts.append((first.base, f"{name}/learn/{seed}", work))
            parts.append((first.retrained, f"{name}/retrained", partial(self.retrained, first)))
        parts += [("no-cans", f"8 long stream/{n}", partial(self.long_stream, n)) for n in seeds]
        return sorted(parts, key=itemgetter(0))

    def long_stream(self, seed: int) -> dict:
        scenario = self.scenarios.long_stream(seed)
        (stream,) = scenario.streams
        base, curve, ram = self.base(scenario), {}, {}
        with seeded(seed):
            lesson = Lesson(base, stream, unlabelled_in(base, stream))
            for count, sample in enumerate(stream, 1):
                lesson.see_or_refuse(sample)
                if count in LONG_CURVE:
                    curve[count] = score(lesson.adapter(), scenario.test.everything)["f1"]
                    ram[count] = resident_bytes()
        return {"curve": curve, "ram": ram}


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def main(data: Path, out: Path, only: list[str] | None, seeds: list[int] | None) -> None:
    warnings.simplefilter("ignore")
    benchmark = Benchmark(data, out)
    for _, parts in groupby(benchmark.parts(seeds or SEEDS), itemgetter(0)):
        cache = FeatureCache(_CACHE_BYTES)
        for _, name, work in parts:
            if name.startswith(tuple(only or [""])):
                with nullcontext() if name.startswith("8") else cache:  # which measures its RAM
                    print(name, json.dumps(benchmark.journal.once(name, work)), flush=True)
    print_tables(benchmark.journal.folder)


if __name__ == "__main__":
    main(**arguments_for_parts(__doc__, "runs/retraining"))
