"""Average precision by pycocotools, for benchmarks that score a file in its own library."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from orthokeep.vision.data import Sample


def average_precisions(samples: Sequence[Sample], found: list[dict]) -> dict[str, tuple]:
    """For each class that has labels, its AP from 0.5 to 0.95 and its AP50."""
    names = sorted({name for sample in samples for name in sample.names})
    labels = [
        {"image_id": index, "name": name, "box": box}
        for index, sample in enumerate(samples)
        for name, box in zip(sample.names, sample.boxes, strict=True)
    ]

    def entries(objects: list[dict]) -> list[dict]:
        return [
            one
            | {"id": number, "category_id": names.index(one["name"]), "iscrowd": 0}
            | {"bbox": [x0, y0, x1 - x0, y1 - y0], "area": (x1 - x0) * (y1 - y0)}
            for number, one in enumerate(objects, 1)
            for x0, y0, x1, y1 in [one["box"]]
            if one["name"] in names
        ]

    with redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = {
            "info": {},
            "images": [{"id": index} for index in range(len(samples))],
            "categories": [{"id": index} for index in range(len(names))],
            "annotations": entries(labels),
        }
        truth.createIndex()
        if not (results := entries(found)):
            return dict.fromkeys(names, (0.0, 0.0))
        scorer = COCOeval(truth, truth.loadRes(results), "bbox")
        scorer.params.areaRng, scorer.params.maxDets = scorer.params.areaRng[:1], [100]
        scorer.evaluate()
        scorer.accumulate()
    precision = 100 * scorer.eval["precision"][..., 0, 0]  # (overlaps, recalls, classes)
    return {
        name: (float(precision[..., index].mean()), float(precision[0, :, index].mean()))
        for index, name in enumerate(names)
    }
