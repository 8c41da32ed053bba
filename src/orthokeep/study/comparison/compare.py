"""`compare`: the paper's experiment, on any data set."""

import hashlib
from collections.abc import Collection
from functools import partial
from pathlib import Path

from orthokeep.errors import InputError, listing
from orthokeep.io.files import StrPath, check_apart, check_writable
from orthokeep.study.comparison import catalogue
from orthokeep.study.comparison.experiment import Experiment
from orthokeep.study.comparison.journal import Journal
from orthokeep.study.comparison.results import Results
from orthokeep.study.comparison.task import Task, make_task
from orthokeep.vision.data import DataSet, class_names
from orthokeep.vision.devices import choose_device
from orthokeep.vision.learning.memory import check_budget, memory_settings
from orthokeep.vision.learning.targets.new_classes import new_classes
from orthokeep.vision.learning.training.pipeline import Recipe, fitting_image_size
from orthokeep.vision.models.loading import ModelSource, open_model, path_of
from orthokeep.vision.models.pytorch.adapter import Adapter
from orthokeep.vision.models.saving.storage import file_name, fingerprint
from orthokeep.vision.runtime import seeded


def compare(
    data: StrPath,
    out: StrPath,
    *,
    new: str,
    model: ModelSource | None = None,
    stream: str = "mixed",
    methods: Collection[str] = catalogue.DEFAULT,
    budget: int | str = "8MB",
    limit: int | None = None,
    backbone: str | None = None,
    describer: str | None = None,
    image_size: int | None = None,
    quick: bool = False,
    seed: int = 0,
    device: str | None = None,
) -> Results:
    """Train without the class `new`, let each method learn it, and write a report to `out`.

    Calling it again with the same folder resumes, or adds methods.

    Args:
        model: One of any family that lacks the class, to start from in place of that training.
        stream: "mixed" for any images, or "new" for only those that show the new class.
        methods: Names of methods. "default" and "all" stand for several.
        limit: The stream's length; by default 300 mixed images or 150 new ones.
        backbone, describer, image_size, quick: As in `vision.train`.
    """
    asked = _expand([methods] if isinstance(methods, str) else methods)
    place, out = choose_device(device), Path(out)
    check_writable(out / "report.html")
    if model is not None and (backbone or describer or image_size is not None or quick):
        raise InputError("a model that is given takes no backbone, describer, image size or quick")
    opened = None if model is None else open_model(model, device, with_memory=False)
    given = Adapter.of(opened.adapter) if opened else None
    settings = memory_settings("auto", budget, given.schedule if given else None)
    dataset = DataSet(data).requiring(boxes=given.traits.has_boxes) if given else DataSet(data)
    task = make_task(dataset, new, stream, limit, seed)
    setup = {"new class": new, "stream": stream, "stream length": len(task.stream), "seed": seed}
    if given:
        _refuse_other_classes(given, task, data)
        recipe = Recipe(given.network_summary()[0], None, seed, given.device, task.has_boxes)
        setup |= {"model": fingerprint(given)}
    else:
        size = fitting_image_size(task.old) if image_size is None and task.has_boxes else image_size
        recipe = Recipe(
            backbone, size, seed, place, task.has_boxes, quick=quick, describer=describer
        )
    with seeded(seed):
        check_budget(given or recipe.untrained(task.old), task.old, settings)
    setup |= {"backbone": recipe.backbone_name, "image size": recipe.image_size}
    check_apart([out / file_name(given, "recommended")] if given else [], [path_of(model)])
    setup |= {"describer": describer, "choice of quick": quick or None}
    setup |= {"budget": settings.budget, "data set": _fingerprint(task)}
    journal = Journal(out / "progress", setup)
    experiment = Experiment(task, recipe, settings, journal, given)
    names = [name for name in catalogue.ALL if name in asked or journal.has(name)]
    with experiment.cache:
        found = {name: journal.once(name, partial(experiment.result, name)) for name in names}
        return experiment.publish(found, Path(data).resolve().name, stream, out)


def _refuse_other_classes(given: Adapter, task: Task, data: StrPath) -> None:
    if task.new in given.classes:
        raise InputError(f"the model already has the class {task.new!r}, which was to be new")
    if unknown := new_classes(given.classes, class_names(task.old), data):
        raise InputError(f"{data}: has {listing(unknown)} too, and the model does not")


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
