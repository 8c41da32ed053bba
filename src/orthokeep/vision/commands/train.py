"""`train`: a detector or a classifier of our own, with its memory."""

from collections.abc import Collection
from pathlib import Path

from orthokeep.io.files import StrPath, check_writable, locked
from orthokeep.vision import defaults
from orthokeep.vision.commands.written import Written, written
from orthokeep.vision.data import DataSet
from orthokeep.vision.data.images import open_image
from orthokeep.vision.devices import choose_device, seeded
from orthokeep.vision.models.memory import make_memory, memory_settings
from orthokeep.vision.models.model import Model
from orthokeep.vision.runtime.scoring import Scores
from orthokeep.vision.training.pipeline import Recipe


class Trained(Written):
    threshold: float
    validation: Scores


def train(
    data: StrPath,
    out: StrPath,
    *,
    exclude: Collection[str] = (),
    backbone: str = defaults.BACKBONE,
    image_size: int | None = None,
    method: str = "auto",
    budget: int | str | None = None,
    seed: int = 0,
    device: str | None = None,
) -> Trained:
    """Train on the training split of `data`, and write the model with its memory to `out`.

    Boxes make a detector, and a folder for each class makes a classifier.

    Args:
        exclude: Leave out the images that show any of these classes.
        backbone: A timm model, pretrained and frozen; or from scratch: tiny, vgg11, vgg11-quarter.
        image_size: The longer side of the input. By default it follows the size of the objects.
    """
    settings, place = memory_settings(method, budget), choose_device(device)
    exclude = [exclude] if isinstance(exclude, str) else exclude
    dataset = DataSet(data)
    training, validation = dataset.training_and_validation(exclude)
    dataset.require_boxes(training + validation, exclude)
    for sample in validation:
        open_image(sample.image)  # a broken one should not wait until the training is over
    recipe = Recipe(backbone, image_size, seed, place, dataset.has_boxes)
    check_writable(Path(out))
    with locked(Path(out)), seeded(seed):
        adapter, statistics, scores = recipe.train(training, validation, settings)
        model = Model(adapter, make_memory(adapter, training, settings, statistics=statistics))
        model.save(out)
    return {**written(model, len(training)), "threshold": adapter.threshold, "validation": scores}
