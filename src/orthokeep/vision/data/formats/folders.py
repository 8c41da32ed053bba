"""A folder of images for each class, and images with no labels at all."""

from functools import partial
from pathlib import Path

from orthokeep.errors import warn
from orthokeep.vision.data.directories import subfolders
from orthokeep.vision.data.images import image_size, images_in
from orthokeep.vision.data.sample import Sample, class_name
from orthokeep.vision.data.splits import WHOLE, Split, Splits, joined, readable, split_folders

# Folders of a detector's data set. Taken for classes, they would hide that its labels are missing.
_NOT_CLASSES = {"images", "jpegimages", "labels", "annotations", "obj_train_data"}
_WRAPPERS = {"data", "dataset", "photos", "pictures"}


def find(root: Path) -> Splits:
    """With splits or without, and perhaps within one more folder, as unpacking leaves them."""
    if splits := split_folders(root):
        return joined((one.name, own) for one in splits for own in _of_classes(one).values())
    filled = [one for one in subfolders(root) if images_in(one, deep=True)]
    if len(filled) == 1 and not images_in(only := filled[0]):
        if split_folders(only) or only.name.lower() in _WRAPPERS:
            return find(only)
        if len(subfolders(only)) > 1 and (inside := find(only)):
            warn(
                f"{root}: took the folders in {only.name} for the classes. If {only.name} is the "
                "class, put an image directly into it"
            )
            return inside
    return _of_classes(root)


def _of_classes(root: Path) -> Splits:
    images = [(one.name, image) for one in subfolders(root) for image in images_in(one, deep=True)]
    if not images or any(of_a_detector(image, root) for _, image in images):
        return {}
    return {WHOLE: Split(partial(readable, _sample, images), lambda: (one for _, one in images))}


def of_a_detector(image: Path, root: Path) -> bool:
    parts = {part.lower() for part in image.relative_to(root).parent.parts}
    return bool(parts & _NOT_CLASSES) or any(
        image.with_suffix(s).exists() for s in (".xml", ".txt")
    )


def _sample(named: tuple[str, Path]) -> Sample:
    name, image = named
    size = image_size(image)
    return Sample(image, size, (class_name(name),), ((0, 0, *size),))


def unlabelled(images: list[Path]) -> list[Sample]:
    return readable(lambda image: Sample(image, image_size(image), (), ()), images)
