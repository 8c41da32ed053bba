"""Writing labels as COCO's JSON."""

import json
from collections.abc import Sequence
from typing import NamedTuple

Named = tuple[str, Sequence[float]]  # a class, and a box's x0, y0, x1, y1


class CocoImage(NamedTuple):
    name: str
    size: tuple[int, int]
    objects: Sequence[Named]
    crowds: Sequence[Named] = ()
    refuted: Sequence[Sequence[float]] = ()  # boxes of false detections, under a key of our own


def coco_json(images: Sequence[CocoImage], classes: Sequence[str], description: str) -> str:
    objects = [
        (number, crowd, *one)
        for number, image in enumerate(images, 1)
        for crowd, own in enumerate((image.objects, image.crowds))
        for one in own
    ]
    content = {
        "info": {"description": description},
        "categories": [{"id": i, "name": name} for i, name in enumerate(classes, 1)],
        "images": [
            {"id": i, "file_name": name, "width": width, "height": height}
            | ({"refuted": [*map(_bbox, refuted)]} if refuted else {})
            for i, (name, (width, height), *_, refuted) in enumerate(images, 1)
        ],
        "annotations": [
            {
                "id": i,
                "image_id": image,
                "category_id": classes.index(name) + 1,
                "bbox": _bbox((x0, y0, x1, y1)),
                "area": (x1 - x0) * (y1 - y0),
                "segmentation": [],
                "iscrowd": crowd,
            }
            for i, (image, crowd, name, (x0, y0, x1, y1)) in enumerate(objects, 1)
        ],
    }
    return json.dumps(content)


def _bbox(box: Sequence[float]) -> list[float]:
    x0, y0, x1, y1 = box
    return [x0, y0, x1 - x0, y1 - y0]
