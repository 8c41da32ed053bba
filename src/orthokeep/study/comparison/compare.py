"""`compare`: the paper's experiment, on any data set."""

import hashlib
from collections.abc import Collection
from functools import partial
from pathlib import Path

from orthokeep.errors import InputError, listing
from orthokeep.io.files import StrPath, check_writable
from orthokeep.study.comparison import catalogue
from orthokeep.study.comparison.experiment import Experiment, Training
from orthokeep.study.comparison.journal import Journal
from orthokeep.study.comparison.results import Results
from orthokeep.study.comparison.task import Task, make_task
from orthokeep.vision import defaults
from orthokeep.vision.data import DataSet
from orthokeep.vision.devices import choose_device, seeded
from orthokeep.vision.lesson.memory import check_budget, memory_settings
from orthokeep.vision.training.pipeline import fitting_image_size, new_model


def compare(
    data: StrPath,
    out: StrPath,
    *,
    new: str,
    stream: str = "mixed",
    methods: Collection[str] = catalogue.DEFAULT,
    budget: int | str = "8MB",
    limit: int | None = None,
    backbone: str = defaults.BACKBONE,
    image_size: int | None = None,
    seed: int = 0,
    device: str | None = None,
) -> Results:
    """Train without the class `new`, let each method learn it, and write a report to `out`.

    Calling it again with the same folder resumes, or adds methods.

    Args:
        stream: "mixed" for any images, or "new" for only those that show the new class.
        methods: Names of methods. "default" and "all" stand for several.
        limit: The stream's length; by default 300 mixed images or 150 new ones.
    """
    asked = _expand([methods] if isinstance(methods, str) else methods)
    settings, place, out = memory_settings("auto", budget), choose_device(device), Path(out)
    check_writable(out / "report.html")
    task = make_task(DataSet(data), new, stream, limit, seed)
    size = fitting_image_size(task.old) if image_size is None and task.has_boxes else image_size
    setup = {"new class": new, "stream": stream, "stream length": len(task.stream), "seed": seed}
    setup |= {"backbone": backbone, "image size": size, "budget": settings.budget}
    with seeded(seed):
        untrained = new_model(task.old, backbone, size, place, boxes=task.has_boxes)
        check_budget(untrained, task.old, settings)
    journal = Journal(out / "progress", setup | {"data set": _fingerprint(task)})
    experiment = Experiment(task, Training(backbone, size, seed, place), settings, journal)
    names = [name for name in catalogue.ALL if name in asked or journal.has(name)]
    found = {name: journal.once(name, partial(experiment.result, name)) for name in names}
    return experiment.publish(found, Path(data).resolve().name, stream, out)


def _expand(methods: Collection[str]) -> set[str]:
    groups = {"default": catalogue.DEFAULT, "all": catalogue.ALL}
    names = {name for method in methods for name in groups.get(method, [method])}
    if not names or names.difference(catalogue.ALL):
        wrong = min(names.difference(catalogue.ALL), default="")
        choices = listing([*groups, *catalogue.ALL], most=99)
        raise InputError(f"no method is named {wrong!r}; choose from {choices}")
    return names


def _fingerprint(task: Task) -> str:
    parts = task.old, task.stream, task.validation, task.test
    content = [[(s.image.name, s.image.stat().st_size, s.names, s.boxes) for s in p] for p in parts]
    return hashlib.sha256(repr(content).encode()).hexdigest()
