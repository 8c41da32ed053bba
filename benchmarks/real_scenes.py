"""Our detector on real scenes: `train` beside two YOLOs, and `learn` beside `train`.

    python benchmarks/real_scenes.py DATA [--out DIR] [--only PART]... [--seeds N]...

DATA holds real-belt, ppe, trashnet-boxes and bccd. It resumes, and several copies may share one
DIR, each with its own parts. `--only` takes the start of a part's name, such as "train/ppe".
`--seeds` are those of `train`. Each lesson is drawn three times, on the model of the first seed.
"""

import json
import math
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from statistics import fmean, median
from unittest.mock import patch

import numpy as np
import torch
from common import SEEDS, arguments_for_parts
from real_cases import CASES, Cases
from real_tables import print_tables
from subsets import write_dataset

from orthokeep import vision
from orthokeep.study.comparison.journal import Journal
from orthokeep.vision.data import DataSet, Sample, class_names, hold_out
from orthokeep.vision.devices import choose_device
from orthokeep.vision.learning.solved.class_head import MOST_VIEWS
from orthokeep.vision.models.inference.detection import detect_sample
from orthokeep.vision.models.inference.features import FeatureCache
from orthokeep.vision.models.inference.views import Augmentation
from orthokeep.vision.learning.lesson import teach
from orthokeep.vision.learning.targets.new_images import choose_stream
from orthokeep.vision.models.model import Model
from orthokeep.vision.data.boxes import Detections
from orthokeep.vision.scoring import Scorer
from orthokeep.vision.runtime import seeded
from orthokeep.vision.learning.training import tuning
from orthokeep.vision.learning.training.mosaics import Collages
from orthokeep.vision.learning.training.pipeline import Recipe
from orthokeep.vision.learning.training.pipeline import fitting_image_size

_CACHE_BYTES = 6 * 10**9
RIVALLED = {"real-belt": True, "ppe": False}  # and whether `train` also mirrors top to bottom
PHOTOS = (5, 15, 100, None)  # that show the new class. None is every image of `val`.


def scored(
    classes: Sequence[str], test: Sequence[Sample], found: list[Detections], at: float
) -> dict:
    scorer = Scorer(classes, test, found)
    precisions = [scorer.mean_average_precision(iou) for iou in np.linspace(0.5, 0.95, 10)]
    return {
        "f1": scorer.scores(at)["f1"],
        "classes": {name: scorer.class_f1(name, at) for name in class_names(test)},
        "map50": precisions[0],
        "map75": precisions[5],
        "map": fmean(precisions),
    }


class Benchmark:
    def __init__(self, data: Path, out: Path) -> None:
        self.cases, self.out, self.journal = Cases(data, out), out, Journal(out / "results", {})

    def parts(self, seeds: Sequence[int]) -> Iterator[tuple[str, Callable[[], object]]]:
        for name, case in CASES.items():
            for seed in seeds[:1] if case.new else seeds:
                yield f"train/{name}/{seed}", partial(self.trained, name, seed)
            if name in RIVALLED:
                yield f"quick/{name}", partial(self.trained, name, 0, quick=True)
                for rival in ("yolo11n", "resnet18"):
                    yield f"epochs/{name}/{rival}", partial(self.epochs, name, rival)
                    yield f"rival/{name}/{rival}", partial(self.rival, name, rival)
            for photos in PHOTOS if case.new else ():
                for draw in SEEDS:
                    work = partial(self.learned, name, seeds[0], photos, draw)
                    yield f"learn/{name}/{photos or 'all'}/{draw}", work

    def tested(self, model: Model | Path, name: str) -> dict:
        adapter = (vision.load_model(model) if isinstance(model, Path) else model).adapter
        found = [detect_sample(adapter, one) for one in self.cases.split(name, "test")]
        return scored(adapter.classes, self.cases.split(name, "test"), found, adapter.threshold)

    def trained(self, name: str, seed: int, *, quick: bool = False) -> dict:
        return self.tested(self.cases.model(name, seed, quick=quick), name)

    def learned(self, name: str, seed: int, photos: int | None, draw: int) -> dict:
        new, base = CASES[name].new, Model.load(self.cases.model(name, seed), choose_device(None))
        pool = [sample.only([new]) for sample in self.cases.split(name, "val")]
        stream = choose_stream(pool, new if photos else None, photos, draw)
        with seeded(draw):
            adapter = teach(base, stream, base.classes).adapter()
        return self.tested(Model(adapter), name) | {"images": len(stream)}

    def epochs(self, name: str, rival: str) -> dict:
        from real_rivals import seconds_an_epoch

        samples = DataSet(self.cases.training_set(name)).training()
        ours = self.journal.once(f"seconds/{name}", partial(_seconds_to_train, samples))
        each = seconds_an_epoch(rival, self._rivals_data(name), fitting_image_size(samples))
        return {"ours": ours, "each": each, "epochs": math.ceil(2 * ours / each)}

    def rival(self, name: str, rival: str) -> dict:
        from real_rivals import rival_detections, rival_model

        allowed = self.journal.once(f"epochs/{name}/{rival}", partial(self.epochs, name, rival))
        samples, test = (
            DataSet(self.cases.training_set(name)).training(),
            self.cases.split(name, "test"),
        )
        size, out = fitting_image_size(samples), self.out / "rivals" / name / f"{rival}-trained.pt"
        settings = {"epochs": allowed["epochs"], "imgsz": size, "device": str(choose_device(None))}
        path = rival_model(rival, self._rivals_data(name), out, RIVALLED[name], **settings)
        return scored(class_names(samples), test, rival_detections(path, test, size), 0.25)

    def _rivals_data(self, name: str) -> Path:
        """They train on all of it. Their trainer wants a `val` too, which decides nothing here."""
        samples = DataSet(self.cases.training_set(name)).training()
        folder = self.out / "data" / f"{name}-rivals"
        return write_dataset(folder, class_names(samples), train=samples, val=samples[:8])


@patch("orthokeep.vision.devices.has_bfloat16", lambda _: False)
def _seconds_to_train(samples: list[Sample]) -> float:
    """Of processor time, worked out from a few steps and images. In float32, as the rivals run."""
    training, _ = hold_out(samples)
    detector = Recipe(None, None, 0, torch.device("cpu")).new_detector(training)
    steps = tuning.steps_for(len(training), Collages(detector, training, 0).canvas, quick=False)
    moments = [time.process_time() for _ in tuning.tune(detector, training, 0, 20, quick=False)]
    start, augmentation = time.process_time(), Augmentation(MOST_VIEWS)
    for sample in islice(training, 20):
        detect_sample(detector, sample)
    views = sum(len(augmentation.views(detector, sample)) for sample in training) + len(samples)
    passes = views * (time.process_time() - start) / 20
    return steps * median(later - earlier for earlier, later in pairwise(moments)) + passes


def main(data: Path, out: Path, only: list[str] | None, seeds: list[int] | None) -> None:
    warnings.simplefilter("ignore")
    benchmark, case = Benchmark(data, out), None
    for name, work in benchmark.parts(seeds or [0]):
        if name.startswith(tuple(only or [""])):
            if (own := name.rsplit("/", 2)[0]) != case:  # The parts of a case share their images.
                case, cache = own, FeatureCache(_CACHE_BYTES)
            with cache if name.startswith("learn") else nullcontext():
                print(name, json.dumps(benchmark.journal.once(name, work)), flush=True)
    print_tables(benchmark.journal.folder)


if __name__ == "__main__":
    main(**arguments_for_parts(__doc__, "runs/real-scenes"))
