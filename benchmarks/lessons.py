"""Whether a new class's F1 is judged rightly, and how good merged models and edited classes are.

    python benchmarks/lessons.py DATA [--out DIR] [--only PART]... [--seeds N]...

DATA holds real-belt, ppe and trashnet-boxes. It resumes, and several copies may share one DIR, each
with its own parts. `--only` takes the start of a part's name, such as "ppe/sound". The models are
trained once, as by `train --quick`. `--seeds` draw the lessons that are merged, or split a class.
"""

import json
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from pathlib import Path

from common import arguments_for_parts
from disk_cache import DiskCache
from lesson_cases import JOINED, Case, cases, renamed
from lesson_tables import print_tables

from orthokeep.study.comparison.journal import Journal
from orthokeep.vision.commands.learn import reviewed_lesson
from orthokeep.vision.data import Sample, class_names
from orthokeep.vision.learning import classes
from orthokeep.vision.learning import merging
from orthokeep.vision.models.inference.detection import scorer_for
from orthokeep.vision.learning.lesson import Lesson
from orthokeep.vision.learning.targets.new_images import NewImages
from orthokeep.vision.learning.targets.pseudo_labels import unlabelled_classes
from orthokeep.vision.models.model import Model
from orthokeep.vision.models.saving.records import Review
from orthokeep.vision.review.guard import Limits
from orthokeep.vision.review.review import change_of
from orthokeep.vision.runtime import seeded

_MERGED_IMAGES = 40  # over all the devices
_SPLITTING_IMAGES = 120


def taught(model: Model, images: list[Sample]) -> tuple[Lesson, Review]:
    """As `learn` does it."""
    named = class_names(images)
    new = [name for name in named if name not in model.classes]
    boxed = NewImages(images, new, unlabelled_classes(model.classes, named, "auto"), Path())
    with seeded(0):
        lesson, reviewed = reviewed_lesson(model, boxed, None, Limits())
    return lesson, reviewed.review


def learned(model: Model, images: list[Sample]) -> Model:
    lesson, review = taught(model, images)
    with seeded(0):
        return lesson.model().after(model, change_of(images, [], review, "", Path()))


def f1_by_class(model: Model, test: Sequence[Sample]) -> dict[str, float]:
    scores = scorer_for(model.adapter, test).class_scores(model.adapter.thresholds())
    return {name: scores[name]["f1"] for name in class_names(test)}


class Parts:
    def __init__(self, case: Case) -> None:
        self.case = case

    @cached_property
    def base(self) -> Model:
        return self.case.base()

    def each(self, seeds: Sequence[int]) -> Iterator[tuple[str, Callable[[], object]]]:
        yield "models", lambda: [self.case.base(joined=one).classes for one in (False, True)]
        for name, images in self.case.sound_lessons():
            yield f"sound/{name}", partial(self.reviewed, images)
        for seed in seeds:
            for devices in (2, 10):
                yield f"merge/same-{devices}/{seed}", partial(self.merged, 1, devices, seed)
            if len(self.case.new) > 1:
                yield f"merge/different-2/{seed}", partial(self.merged, 2, 2, seed)
            yield f"split/{seed}", partial(self.split, seed)
        yield "joined", self.joined

    def reviewed(self, images: list[Sample]) -> dict:
        lesson, review = taught(self.base, images)
        model = Model(lesson.adapter())
        scores = f1_by_class(model, self.case.test_for(model.classes))
        return {"review": review, "test": scores}

    def merged(self, kinds: int, devices: int, seed: int) -> dict:
        """Each device has a stretch of the images, as a line or a shift would."""
        lessons, count = [], _MERGED_IMAGES // kinds
        for name in self.case.new[:kinds]:
            images = sorted(self.case.drawn([name], count, seed), key=lambda one: one.image)
            each = -(-len(images) * kinds // devices)
            lessons += [images[start : start + each] for start in range(0, len(images), each)]
        pupils = [(str(n), learned(self.base, images)) for n, images in enumerate(lessons)]
        in_turn = pupils[0][1]
        for images in lessons[1:]:
            in_turn = learned(in_turn, images)
        merged = merging.merged(self.base, pupils, merging.lessons_since(self.base, pupils))
        test = self.case.test_for(merged.classes)
        models = {"merged": merged, "in turn": in_turn, "one device": pupils[0][1]}
        return {key: f1_by_class(model, test) for key, model in models.items()}

    def split(self, seed: int) -> dict:
        start = classes.ready_to_replace(self.case.base(joined=True), JOINED)
        lesson, _ = taught(start, self.case.drawn(self.case.pair, _SPLITTING_IMAGES, seed))
        test = self.case.test_for(self.base.classes)
        models = {"edited": Model(lesson.adapter()), "trained": self.base}
        return {key: f1_by_class(model, test) for key, model in models.items()}

    def joined(self) -> dict:
        names = dict.fromkeys(self.case.pair, JOINED)
        test = renamed(self.case.test_for(self.base.classes), names)
        models = {
            "edited": classes.renamed(self.base, names),
            "trained": self.case.base(joined=True),
        }
        return {key: f1_by_class(model, test) for key, model in models.items()}


def main(data: Path, out: Path, only: list[str] | None, seeds: list[int] | None) -> None:
    warnings.simplefilter("ignore")
    journal, every = Journal(out / "results", {}), cases(data, out)
    for folder, case in every.items():
        if not any(one.startswith(folder) or folder.startswith(one) for one in only or [""]):
            continue
        for part, work in Parts(case).each(seeds or [0]):
            if (name := f"{folder}/{part}").startswith(tuple(only or [""])):
                with nullcontext() if part == "models" else DiskCache(out / "features"):
                    print(name, json.dumps(journal.once(name, work)), flush=True)
    print_tables(journal.folder, every)


if __name__ == "__main__":
    main(**arguments_for_parts(__doc__, "runs/lessons"))
