"""Whether the guard refuses the harmful lessons, and no others.

A lesson is harmful if it costs an old class more than 0.1 of F1 on labelled test frames.
"""

import random
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.guard_lessons import Given, Lessons
from benchmarks.scenes import BELT, NEW, base_model, read
from benchmarks.tables import table
from orthokeep.plant.layout import read_layout
from orthokeep.plant.simulator.recording import record
from orthokeep.study.demonstration import demo
from orthokeep.vision.data import Sample, class_names
from orthokeep.vision.data.boxes import Detections
from orthokeep.vision.defaults import MAX_CLASS_FORGETTING
from orthokeep.vision.learning.lesson import teach
from orthokeep.vision.learning.targets.pseudo_labels import on_objects, unlabelled_classes
from orthokeep.vision.models.inference.detection import detect_sample
from orthokeep.vision.models.inference.features import FeatureCache
from orthokeep.vision.models.model import Model
from orthokeep.vision.models.protocols import Predictor
from orthokeep.vision.review.guard import Guard, Limits
from orthokeep.vision.review.review import review
from orthokeep.vision.runtime import seeded
from orthokeep.vision.scoring import Scorer

_CACHE_BYTES = 6 * 10**9


def judged(bench: Bench, folder: Path, kind: str) -> list[dict]:
    if kind == "demo":
        record(read_layout(), folder / "belt", {"val": 100, "test": 100}, 1)
        model, data, new = demo.base_model(None), folder / "belt", "can"
    else:
        path = bench.inputs / "yolo/belt.pt" if kind == "yolo" else base_model(bench)
        model, data, new = Model.load(path), bench.data(BELT), NEW
    test, results = read(data, "test"), []
    with FeatureCache(_CACHE_BYTES, "float16"):
        lessons = Lessons(model, read(data, "val"), new, random.Random(1))
        before = [detect_sample(model.adapter, one) for one in test]
        for sound, own in ((False, lessons.careless()), (True, lessons.sound())):
            for name, given in (one for one in own if one[1].samples):
                adapter, refused = _reviewed(model, given)
                # A careless lesson gets no credit for ending mistakes on new objects by chance.
                ignored = [] if sound else [new]
                was = _f1(model.adapter, test, before, ignored)
                now = _f1(adapter, test, [detect_sample(adapter, one) for one in test], ignored)
                drop = max(was[one] - now[one] for one in model.classes)
                results.append({"name": name, "sound": sound, "refused": refused, "drop": drop})
    return results


def _reviewed(model: Model, given: Given) -> tuple[Predictor, bool]:
    named = class_names(given.samples)
    unlabelled = unlabelled_classes(model.classes, named, given.labels, given.absent)
    new = [name for name in named if name not in model.classes]
    guard = Guard(Limits(), model.adapter)
    with seeded(0):
        lesson = teach(model, given.samples, unlabelled, reviewed=True)
        return lesson.adapter(), bool(review(lesson, new, guard, absent=given.absent).refusal)


def _f1(
    adapter: Predictor, test: Sequence[Sample], found: Sequence[Detections], ignored: Sequence[str]
) -> dict[str, float]:
    pairs = zip(found, test, strict=True)
    found = [own.at(~on_objects(own, one.only(ignored).boxes)) for own, one in pairs]
    scorer = Scorer(adapter.classes, test, found)
    return {name: scorer.class_f1(name, at) for name, at in adapter.thresholds().items()}


def tables(bench: Bench) -> dict[str, str]:
    def refusals(runs: Sequence[dict]) -> Iterator[str]:
        harmless = [one for one in runs if one["drop"] <= MAX_CLASS_FORGETTING]
        sound, careless = (
            [one for one in harmless if one["sound"] == own] for own in (True, False)
        )
        for own in ([one for one in runs if one not in harmless], sound, careless):
            yield f"{sum(one['refused'] for one in own)} of {len(own)}"

    titles = {
        "demo": "the demo's detector",
        "own": "our detector, on `real-belt`",
        "yolo": "a YOLO11n of `real-belt`",
    }
    rows = ([title, *refusals(bench.result(judged, kind))] for kind, title in titles.items())
    return {
        "guard": table(["refused lessons of", "harmful", "sound", "careless, but harmless"], rows)
    }
