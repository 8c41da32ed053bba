"""How much of the distance to retraining `learn` closes, with the same settings in every scenario.

    python benchmarks/retraining.py DATA [--out DIR] [--only NAME]... [--seeds N]...

DATA holds trashnet-boxes and bccd. It resumes, and several copies may share one DIR, each with its
own scenarios or seeds. `--only` takes the start of a scenario's name, "totals" or "long".

It needs fourteen models, so each is trained once, as by `train --quick`. The seed draws the lesson.
The frozen features are kept in DIR, which takes about 15 GB.
"""

import json
import resource
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from common import SEEDS, arguments_for_parts
from disk_cache import DiskCache
from retraining_tables import print_tables
from scenarios import Scenario, Scenarios, Split
from trained import trained

from orthokeep.study.comparison.journal import Journal
from orthokeep.vision.data import Sample, class_names
from orthokeep.vision.data.totals import Group, Total
from orthokeep.vision.devices import choose_device
from orthokeep.vision.models.pytorch.adapter import Adapter
from orthokeep.vision.models.inference.detection import score
from orthokeep.vision.learning.lesson import Lesson
from orthokeep.vision.learning.lesson import teach
from orthokeep.vision.learning.targets.pseudo_labels import unlabelled_classes
from orthokeep.vision.learning.targets.totals import assigned
from orthokeep.vision.models.model import Model
from orthokeep.vision.runtime import seeded

LONG_CURVE = (150, 300, 1000, 3000)

Draw = Callable[[int], Scenario]


def unlabelled_in(model: Model, stream: Sequence[Sample]) -> list[str]:
    return unlabelled_classes(model.adapter.classes, class_names(stream), "auto")


def counted(samples: Sequence[Sample], name: str) -> Group:
    count = sum(sample.names.count(name) for sample in samples)
    return Group([sample.only([]) for sample in samples], {name: Total(count)}, counted=True)


class Benchmark:
    def __init__(self, data: Path, out: Path) -> None:
        self.out, self.journal = out, Journal(out / "results", {})
        self.scenarios, self.cache = Scenarios(data, out / "films"), DiskCache(out / "cache")

    def parts(self, seeds: Sequence[int]) -> Iterator[tuple[str, Callable[[], dict]]]:
        for seed in seeds:
            for name, draw in self.scenarios.by_name.items():
                yield f"{name}/before", partial(self.before, draw)
                yield f"{name}/learn/{seed}", partial(self.learned, draw, seed)
                yield f"{name}/retrained", partial(self.retrained, draw)
            yield f"totals/{seed}", partial(self.from_totals, seed)
            yield f"long stream/{seed}", partial(self.long_stream, seed)

    def base(self, scenario: Scenario) -> Model:
        path = self.out / "models" / f"{scenario.base}.safetensors"
        return trained(path, scenario.old, scenario.validation.old_task)

    def scored(self, adapter: Adapter, split: Split) -> dict:
        with self.cache:
            whole, old = (score(adapter, part) for part in (split.everything, split.old_task))
        classes = {name: one["f1"] for name, one in whole["classes"].items()}
        return {"f1": whole["f1"], "classes": classes, "old_task": old["f1"]}

    def before(self, draw: Draw) -> dict:
        scenario = draw(0)
        return self.scored(self.base(scenario).adapter, scenario.test)

    def learned(self, draw: Draw, seed: int) -> dict:
        """The model is saved and loaded between lessons."""
        scenario = draw(seed)
        model, (*earlier, last) = self.base(scenario), scenario.streams
        with TemporaryDirectory() as scratch, self.cache, seeded(seed):
            for number, stream in enumerate(earlier):
                path = Path(scratch, f"{number}.safetensors")
                teach(model, stream, unlabelled_in(model, stream)).model().save(path)
                model = Model.load(path, choose_device(None))
            adapter = teach(model, last, unlabelled_in(model, last)).adapter()
        return self.scored(adapter, scenario.test)

    def retrained(self, draw: Draw) -> dict:
        scenario = draw(0)
        path = self.out / "models" / f"retrained-{scenario.retrained}.safetensors"
        validation = scenario.validation.everything
        model = trained(path, scenario.retraining, validation, with_memory=False)
        return self.scored(model.adapter, scenario.test)

    def from_totals(self, seed: int) -> dict:
        """Metal on TrashNet, from the exact counts of 40 groups of ten, and from the boxes."""
        scenario = self.scenarios.photos(["metal"], seed, mixed=400)
        base, (stream,) = self.base(scenario), scenario.streams
        groups = [counted(stream[start : start + 10], "metal") for start in range(0, 400, 10)]
        with self.cache, seeded(seed):
            labelled = {
                "totals": assigned(base, groups),
                "boxes": [one.only(["metal"]) for one in stream],
            }
            models = {
                key: teach(base, own, base.classes).adapter() for key, own in labelled.items()
            }
        return {key: self.scored(model, scenario.test) for key, model in models.items()}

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
    for name, work in benchmark.parts(seeds or SEEDS):
        if name.startswith(tuple(only or [""])):
            print(name, json.dumps(benchmark.journal.once(name, work)), flush=True)
    print_tables(benchmark.journal.folder)


if __name__ == "__main__":
    main(**arguments_for_parts(__doc__, "runs/retraining"))
