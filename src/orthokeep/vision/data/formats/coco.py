"""COCO's JSON."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    FiniteFloat,
    JsonValue,
    SkipValidation,
)

from orthokeep.errors import InputError, validating, warn
from orthokeep.io.files import read_data
from orthokeep.vision.data.formats.lookup import Listed
from orthokeep.vision.data.sample import NO_BOX, Box, Label, around, class_name, upright

_OF_SUPERVISION = "common-objects"  # the supercategory that it gives every class
_OF_LABEL_STUDIO = "Label Studio"  # as the contributor

_Id = Annotated[int | str, AfterValidator(str)]  # which one file may write both ways


class _Image(BaseModel):
    id: _Id
    file_name: str
    width: float | None = None
    height: float | None = None
    refuted: list[tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]] = []  # our own key

    def listed(self) -> Listed:
        refuted = [(x, y, x + width, y + height) for x, y, width, height in self.refuted]
        return Listed([self.file_name], (self.width or 0, self.height or 0), refuted=refuted)


class _Category(BaseModel):
    id: _Id
    name: str
    supercategory: JsonValue = None


class _Annotation(BaseModel):
    image_id: _Id
    category_id: _Id
    bbox: Annotated[Box | None, BeforeValidator(lambda given: given or None)] = None
    segmentation: SkipValidation[object] = None
    iscrowd: bool | None = False
    attributes: JsonValue = None
    ignore: JsonValue = None  # which Label Studio writes

    def box(self) -> Sequence[float]:
        if self.bbox is None:
            parts = self.segmentation if isinstance(self.segmentation, list) else []
            numbers = [one for part in parts if isinstance(part, list) for one in part]
            plain = all(isinstance(one, int | float) for one in numbers)
            return around([*zip(numbers[::2], numbers[1::2], strict=False)]) if plain else NO_BOX
        x, y, width, height = self.bbox
        turn = self.attributes.get("rotation") if isinstance(self.attributes, dict) else 0
        return upright((x, y, x + width, y + height), turn if isinstance(turn, int | float) else 0)

    def is_a_crowd(self, category: _Category) -> bool:
        """CVAT and supervision set `iscrowd` on any mask that they store as run lengths."""
        of_those = self.attributes is not None or category.supercategory == _OF_SUPERVISION
        return bool(self.iscrowd) and not (of_those and isinstance(self.segmentation, dict))


class _File(BaseModel):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation]
    info: JsonValue = None

    def is_of_label_studio(self) -> bool:
        named = isinstance(self.info, dict) and self.info.get("contributor") == _OF_LABEL_STUDIO
        return named or any(one.ignore is not None for one in self.annotations)


def parse(path: Path) -> list[Listed]:
    with validating(path):
        file = _File.model_validate_json(read_data(path))
    categories = {category.id: category for category in file.categories}
    images = {image.id: image.listed() for image in file.images}
    if len(images) < len(file.images) or len(categories) < len(file.categories):
        raise InputError(f"{path}: two images or two categories share an id")
    for index, item in enumerate(file.annotations):
        place = f"{path}: annotations.{index}"
        if not (image := images.get(item.image_id)):
            raise InputError(f"{place}: no image has id {item.image_id}")
        if not (category := categories.get(item.category_id)):
            raise InputError(f"{place}: no category has id {item.category_id}")
        x0, y0, x1, y1 = item.box()
        if item.is_a_crowd(category):
            image.crowds.append((class_name(category.name), (x0, y0, x1, y1)))
        else:
            image.objects.append(Label(category.name, (x0, y0, x1, y1), place))
    if crowds := sum(len(image.crowds) for image in images.values()):
        warn(f"{path}: skipped crowd regions: {crowds}")
    if not (file.is_of_label_studio() or path.name == "result.json"):
        return [*images.values()]
    # It lists an image once for each annotator, and also for one who skipped it.
    last = {one.names[0]: one for one in sorted(images.values(), key=lambda one: bool(one.objects))}
    if earlier := len(images) - len(last):
        warn(f"{path}: skipped earlier labels of an image: {earlier}")
    return [*last.values()]
