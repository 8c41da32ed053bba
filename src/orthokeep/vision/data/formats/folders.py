"""A folder of images for each class, and images with no labels at all."""

import warnings
from functools import partial
from pathlib import Path

from orthokeep.vision.data.formats import coco
from orthokeep.vision.data.images import files_in, image_size
from orthokeep.vision.data.sample import WHOLE, Sample, Splits

# Folders of a detector's data set. Taken for classes, they would hide that its labels are missing.
_NOT_CLASSES = {"images", "jpegimages", "labels", "annotations", "obj_train_data"}


def find(root: Path) -> Splits:
    folders = [path for path in sorted(root.iterdir()) if path.is_dir() and path.name[0] != "."]
    classes = {folder.name: files_in(folder, deep=True) for folder in folders}
    images = [image for own in classes.values() for image in own]
    if (
        not images
        or any(of_a_detector(one, root) for one in images)
        or any(map(coco.find, folders))
    ):
        return {}
    return {WHOLE: partial(_read, root, classes)}


def of_a_detector(image: Path, root: Path) -> bool:
    parts = {part.lower() for part in image.relative_to(root).parent.parts}
    return bool(parts & _NOT_CLASSES) or any(
        image.with_suffix(s).exists() for s in (".xml", ".txt")
    )


def _read(root: Path, classes: dict[str, list[Path]]) -> list[Sample]:
    if loose := files_in(root):
        warnings.warn(f"{root}: skipped images in no class's folder: {len(loose)}", stacklevel=2)
    samples = []
    for name, images in classes.items():
        for image in images:
            size = image_size(image)
            samples.append(Sample(image, size, (name,), ((0, 0, *size),)))
    return samples


def unlabelled(root: Path) -> list[Sample]:
    return [Sample(image, image_size(image), (), ()) for image in files_in(root, deep=True)]
