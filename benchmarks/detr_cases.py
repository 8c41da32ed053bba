"""The images of the DETR benchmark, and their scores in transformers' own inference."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import torch
from coco_scores import average_precisions, read
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForObjectDetection

from orthokeep.vision.data import Sample

NEW = {"ppe": ("helmet", "vest"), "real-belt": ("metal",)}
POOL = 150  # training images, from which every draw is taken
VALIDATION = 70  # images of the new scene on which settings are chosen
SURE = 0.5  # the score from which a detection counts as a false one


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

    def fit(self, folder: Path, lesson: Sequence[Sample]) -> dict[str, float]:
        """On the photos that it learned from."""
        found, new = detections(folder, lesson), NEW[self.name]
        sure = sum(one["name"] in new and one["score"] >= SURE for one in found)
        return {
            "own": fmean(ap50 for _, ap50 in average_precisions(lesson, found).values()),
            "boxes": sure / sum(len(sample.names) for sample in lesson),
        }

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
