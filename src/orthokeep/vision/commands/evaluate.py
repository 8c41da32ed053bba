"""`evaluate`: a model's scores on labelled images."""

from pathlib import Path

from orthokeep.errors import InputError, extra
from orthokeep.io.files import StrPath
from orthokeep.vision.commands.written import check_report
from orthokeep.vision.data import DataSet, class_names
from orthokeep.vision.learning.targets.new_classes import new_classes
from orthokeep.vision.models.loading import ModelSource, name_of, open_model
from orthokeep.vision.scoring import Evaluation, scorer_for


def evaluate(
    model: ModelSource,
    data: StrPath,
    *,
    split: str | None = None,
    report: StrPath | None = None,
    device: str | None = None,
) -> Evaluation:
    """Score a model on a split: by default test, else validation, else the only one.

    Args:
        report: An HTML file to write, with the curves, the errors and the worst photos.
    """
    if report is not None:
        check_report(Path(report), model)
        with extra("pictures"):  # matplotlib is slow to import
            from orthokeep.vision.review.report.evaluation import write_report
    adapter = open_model(model, device, with_memory=False).adapter
    dataset = DataSet(data).requiring(boxes=adapter.traits.has_boxes, classes=adapter.classes)
    samples = dataset.read(split) if split else dataset.testing()
    if not class_names(samples):
        raise InputError(f"{data}: has no labelled object to score against")
    new_classes(adapter.classes, class_names(samples), data)
    scorer = scorer_for(adapter, samples)
    evaluation = scorer.evaluation(adapter.thresholds())
    if report is not None:
        write_report(Path(report), adapter, scorer, evaluation, f"{name_of(model)} on {data}")
    return evaluation
