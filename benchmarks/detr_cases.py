"""The images of the DETR benchmark, and scoring by pycocotools on transformers' own inference."""

import io
import random
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from transformers import AutoImageProcessor, AutoModelForObjectDetection

from orthokeep.vision.data import DataSet, Sample

NEW = {"ppe": ("helmet", "vest"), "real-belt": ("metal",)}
POOL = 150  # training images, from which every draw is taken
VALIDATION = 70  # images of the new scene on which settings are chosen
SURE = 0.5  # the score from which a detection counts as a false one


def read(folder: Path, split: str) -> list[Sample]:
    return sorted(DataSet(folder).read(split), key=lambda sample: sample.image)


@dataclass(frozen=True)
class Case:
    data: Path
    name: str
    split: str  # "val" while settings are chosen, and "test" for the results

    def draw(self, number: int, images: int) -> list[Sample]:
        """Images that show a new class, with no other labels."""
        samples = [one.only(NEW[self.name]) for one in read(self.data / self.name, "train")]
        pool = random.Random(0).sample([one for one in samples if one.names], POOL)
        return sorted(random.Random(number).sample(pool, 100), key=lambda one: one.image)[:images]

    def old_photos(self) -> Path:
        """Never those on which it is scored."""
        return self.data / "coco-sample" / ("val" if self.split == "test" else "train") / "images"

    def scores(self, folder: Path) -> dict[str, float]:
        """In points, but for the false detections."""
        new, scene = NEW[self.name], read(self.data / self.name, self.split)
        scene = random.Random(0).sample(scene, VALIDATION) if self.split == "val" else scene
        coco = read(self.data / "coco-sample", self.split)
        in_coco = detections(folder, coco)
        old = average_precisions(coco, in_coco)
        there = average_precisions(scene, detections(folder, scene))
        false = sum(one["name"] in new and one["score"] >= SURE for one in in_coco)
        return {
            "old": fmean(ap for ap, _ in old.values()),
            "new": fmean(there[name][1] for name in new),
            "all": fmean(ap for ap, _ in [*old.values(), *map(there.get, new)]),
            "false": 20 * false / len(coco),
            **{name: there[name][1] for name in (*new, "person") if name in there},
            **({"person map": there["person"][0]} if "person" in there else {}),
        }


@torch.no_grad()
def detections(folder: Path, samples: Sequence[Sample]) -> list[dict]:
    model = AutoModelForObjectDetection.from_pretrained(folder)
    processor, found = AutoImageProcessor.from_pretrained(folder), []
    for index, sample in enumerate(samples):
        outputs = model(**processor(Image.open(sample.image).convert("RGB"), return_tensors="pt"))
        (result,) = processor.post_process_object_detection(outputs, 0, [sample.size[::-1]])
        rows = zip(*(result[key].tolist() for key in ("labels", "boxes", "scores")), strict=True)
        found += [
            {"image_id": index, "name": model.config.id2label[label], "box": box, "score": score}
            for label, box, score in rows
        ]
    return found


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
