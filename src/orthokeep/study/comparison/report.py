"""One self-contained HTML page for a comparison."""

from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

import numpy as np
from rich.filesize import decimal

from orthokeep.io import html
from orthokeep.io.figures import style
from orthokeep.io.files import write_text
from orthokeep.study.comparison import catalogue, figures
from orthokeep.study.comparison.results import Results
from orthokeep.study.comparison.runs import Run, shown_frames
from orthokeep.study.comparison.task import Task
from orthokeep.vision.data.boxes import Detections, as_boxes
from orthokeep.vision.data.drawing import annotated
from orthokeep.vision.data.images import open_image
from orthokeep.vision.data.scaling import scaled
from orthokeep.vision.models.inference.views import box_scale
from orthokeep.vision.models.outputs import named

_FRAME_SIDE = 720


def write_report(results: Results, task: Task, before: Run, path: Path) -> None:
    methods, new = results["methods"], results["new"]
    streamed = {name: one for name, one in methods.items() if name != "retrain"}
    costs = {name: one["cost"] for name, one in methods.items() if one["cost"]}
    featured = results["recommendation"]["method"] or next(iter(methods))
    templates = html.templates(__package__)
    templates.filters |= {"size": decimal, "describe": catalogue.describe}
    with style():
        page = templates.get_template("report.html.jinja").render(
            results,
            figures=figures,
            streamed=streamed,
            featured=featured,
            frames=zip(_frames(task, before), _frames(task, methods[featured]), strict=True),
            curves=[
                figures.f1_curves(methods, value, label)
                for label, value in {
                    "F1, all classes": lambda p: p["f1"],
                    f"F1, {new}": lambda p: p["classes"][new]["f1"],
                    "F1, old task": lambda p: fmean(p["old_task"].values()),
                }.items()
            ],
            costs=[
                figures.bars({name: cost[key] for name, cost in costs.items()}, label, spell)  # type: ignore[literal-required]
                for key, label, spell in (
                    ("bytes", "bytes kept", lambda n: decimal(int(n))),
                    ("operations", "operations a step", lambda n: f"{n / 1e9:.2f} G"),
                    ("against_sgd", "time a step, against SGD", lambda n: f"{n:.2f}×"),
                )
                if costs
            ],
        )
    write_text(path, page)


def _frames(task: Task, run: Run) -> Iterator[str]:
    classes = run["curve"][-1]["confusion"]["labels"]
    for index, found in zip(shown_frames(task), run["shown"], strict=True):
        sample = task.test[index]
        boxes, indices, scores = (np.array([one[part] for one in found]) for part in range(3))
        boxes = as_boxes(boxes) * box_scale(sample.size, _FRAME_SIDE)
        image = open_image(sample.image).resize(scaled(sample.size, _FRAME_SIDE))
        yield html.photo(
            annotated(image, named(Detections(boxes, indices.astype(np.int64), scores), classes))
        )
