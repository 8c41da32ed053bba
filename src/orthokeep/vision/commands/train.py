"""`train`: a detector or a classifier of our own, with its memory."""

from collections.abc import Collection
from pathlib import Path

from orthokeep.io.files import StrPath, locked
from orthokeep.vision.commands.written import Written, written
from orthokeep.vision.data import DataSet
from orthokeep.vision.data.images import open_image
from orthokeep.vision.devices import choose_device
from orthokeep.vision.learning.memory import make_memory, memory_settings
from orthokeep.vision.learning.training.pipeline import Recipe
from orthokeep.vision.models.model import Model
from orthokeep.vision.models.saving.storage import check_replaceable
from orthokeep.vision.runtime import seeded
from orthokeep.vision.scoring import Scores


class Trained(Written):
    threshold: float
    validation: Scores


def train(
    data: StrPath,
    out: StrPath,
    *,
    exclude: Collection[str] = (),
    backbone: str | None = None,
    describer: str | None = None,
    image_size: int | None = None,
    overhead: bool | None = None,
    mirror: bool = True,
    quick: bool = False,
    method: str = "auto",
    budget: int | str | None = None,
    seed: int = 0,
    device: str | None = None,
) -> Trained:
    """Train on the training split of `data`, and write the model with its memory to `out`.

    Boxes make a detector, and a folder for each class makes a classifier.

    Args:
        exclude: Leave out the images that show any of these classes.
        backbone: A pretrained timm model; or from random weights: small, tiny, vgg11 or
            vgg11-quarter. By default a detector tunes MobileNetV3, and a classifier has ResNet-18.
        describer: A detector's embedding backbone, which is a vision transformer, or "none".
            By default it is DINOv2-small, unless the backbone starts from random weights.
        image_size: The longer side of the input. By default it follows the size of the objects.
        overhead: Whether the camera looks down, so that images may be mirrored top to bottom.
            By default this is judged from the images.
        mirror: Whether images may be mirrored at all, also in later lessons.
        quick: Take a fifth of the training steps.
    """
    settings, place = memory_settings(method, budget), choose_device(device)
    exclude = [exclude] if isinstance(exclude, str) else exclude
    dataset = DataSet(data)
    training, validation = dataset.training_and_validation(exclude)
    dataset.require_boxes(training + validation, exclude)
    for sample in validation:
        open_image(sample.image)  # a broken one should not wait until the training is over
    recipe = Recipe(
        backbone,
        image_size,
        seed,
        place,
        dataset.has_boxes,
        quick=quick,
        describer=describer,
        overhead=overhead,
        mirror=mirror,
    )
    check_replaceable(Path(out))
    with locked(Path(out)), seeded(seed):
        adapter, statistics, scores = recipe.train(training, validation, settings)
        model = Model(adapter, make_memory(adapter, training, settings, statistics=statistics))
        model.save(out)
    return {**written(model, len(training)), "threshold": adapter.threshold, "validation": scores}
