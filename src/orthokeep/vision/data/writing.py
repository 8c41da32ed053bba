"""Writing labelled images for a labelling tool to import."""

import json
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote
from xml.sax.saxutils import quoteattr
from zipfile import ZipFile

from orthokeep.io.coco import CocoImage, coco_json
from orthokeep.vision.data.sample import Sample


def write_coco_archive(path: Path, samples: Sequence[Sample], description: str) -> None:
    """In the layout of CVAT's "COCO 1.0"."""
    images = [
        CocoImage(
            one.image.name,
            one.size,
            [*zip(one.names, one.boxes, strict=True)],
            one.crowds,
            one.refuted,
        )
        for one in samples
    ]
    classes = sorted({name for one in images for name, _ in (*one.objects, *one.crowds)})
    with ZipFile(path, "w") as archive:
        archive.writestr(
            "annotations/instances_train.json", coco_json(images, classes, description)
        )
        for one in samples:
            archive.write(one.image, f"images/train/{one.image.name}")


def write_label_studio(folder: Path, samples: Sequence[Sample]) -> None:
    """Tasks with the labels as predictions, and their interface. The images are within `folder`."""
    tasks = [
        {
            "data": {
                "image": f"/data/local-files/?d={quote(one.image.relative_to(folder).as_posix())}"
            },
            "predictions": [{"model_version": "orthokeep", "result": _regions(one)}],
        }
        for one in samples
    ]
    names = sorted({name for one in samples for name in one.names})
    labels = "".join(f"    <Label value={quoteattr(name)}/>\n" for name in names)
    interface = (
        '<View>\n  <Image name="image" value="$image"/>\n'
        f'  <RectangleLabels name="label" toName="image">\n{labels}  </RectangleLabels>\n</View>\n'
    )
    (folder / "label-studio.json").write_text(json.dumps(tasks, indent=1), encoding="utf-8")
    (folder / "label-studio.xml").write_text(interface, encoding="utf-8")


def _regions(sample: Sample) -> list[dict[str, object]]:
    regions: list[dict[str, object]] = []
    for number, (name, box) in enumerate(zip(sample.names, sample.boxes, strict=True)):
        x0, y0, x1, y1 = (100 * a / side for a, side in zip(box, sample.size * 2, strict=True))
        value = {"x": x0, "y": y0, "width": x1 - x0, "height": y1 - y0, "rotation": 0}
        regions.append(
            {
                "id": f"object{number}",
                "type": "rectanglelabels",
                "from_name": "label",
                "to_name": "image",
                "original_width": sample.size[0],
                "original_height": sample.size[1],
                "image_rotation": 0,
                "value": value | {"rectanglelabels": [name]},
            }
        )
    return regions
