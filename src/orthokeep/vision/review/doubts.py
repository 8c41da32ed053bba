"""What looks wrong with a lesson. None of it needs the old data."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np
from PIL import Image

from orthokeep.errors import InputError
from orthokeep.vision.data import Sample, spread
from orthokeep.vision.data.images import open_image
from orthokeep.vision.defaults import MAX_CLASS_FORGETTING
from orthokeep.vision.models.protocols import Predictor
from orthokeep.vision.models.saving.records import Doubt, Quality, Review
from orthokeep.vision.review.lookalikes import Lookalikes
from orthokeep.vision.scoring import Scorer

_ANOTHER_NAME = 0.7  # the share of a new class's objects that the model takes for one old class
_TOLD_APART = 10  # sure detections of a class that are kept
_UNLEARNED, _LEAST_TO_LEARN = 0.2, 5  # a held-out F1, and the objects on which it must rest
_FITTED = 0.6  # the least F1 on the images that were learned
_AT_FAULT = 0.2  # the share of a class's labels that must be blank or too small
_SMALLEST = 6  # pixels across, in the model's input
_BLANK = 6  # of 255: the most by which a blank picture's darkest and lightest parts differ
_LOOKED_AT = 300  # images, at most
_LOOKING_SIDE = 400


def of_harm(drops: Mapping[str, float]) -> Iterator[Doubt]:
    """For a lesson that the guard has been told to let pass."""
    for name, drop in drops.items():
        if drop > MAX_CLASS_FORGETTING:
            yield {
                "class": name,
                "kind": "harm",
                "text": f"The F1 of {name} is likely to fall by {drop:.2f}.",
            }


def of_names(
    lookalikes: Sequence[Lookalikes], known: Collection[str], review: Review
) -> Iterator[Doubt]:
    """Labels that contradict the model, and a new class that is an old one under another name.

    There is no doubt if the frames show that the model can tell real objects from them.
    """
    for label, old, objects, labels in lookalikes:
        kept = (own := review["changes"].get(old)) and own["kept"] >= _TOLD_APART
        if kept and review["estimate"]["classes"][old] <= MAX_CLASS_FORGETTING:
            continue
        if not label:
            text = (
                f"The {objects} detections of {old} that are said to be false look like real ones."
            )
            yield {"class": old, "kind": "lookalike", "text": text}
            continue
        text = f"{objects} of the {labels} objects labelled {label} look like {old} to the model. "
        if label in known or objects < _ANOTHER_NAME * labels:
            text += "Check those labels."
        else:
            text += f"If {label} is {old} under another name, rename that class instead."
        yield {"class": old, "kind": "lookalike", "text": text}
        yield {"class": label, "kind": "lookalike", "text": text}


def of_boxes(name: str, quality: Quality | None) -> Iterator[Doubt]:
    """Boxes on nothing have nothing in common, so those of other images do not lead to them."""
    if quality and quality["f1"] < _UNLEARNED and quality["objects"] >= _LEAST_TO_LEARN:
        yield {
            "class": name,
            "kind": "boxes",
            "text": f"After learning from the other images, the model finds hardly any of "
            f"{quality['objects']} labels of {name}. Are they on objects, and of one kind?",
        }


def of_fit(name: str, learned: Scorer, threshold: float) -> Iterator[Doubt]:
    """A model that misses the very labels that it learned from will do no better on others."""
    if name in learned.present and (f1 := learned.class_f1(name, threshold)) < _FITTED:
        yield {
            "class": name,
            "kind": "fit",
            "text": f"The F1 of {name} is only {f1:.2f} on the very images that were learned. "
            f"Does every {name} in them have a label, and do the labels agree?",
        }


def of_pictures(adapter: Predictor, samples: Sequence[Sample]) -> Iterator[Doubt]:
    """Blank frames, boxes on blank places, and objects that the model's input cannot show."""
    side, samples = adapter.network_summary()[1], spread(samples, _LOOKED_AT)
    labels, frames = Counter[str](), list[Sample]()
    blank, small = (defaultdict[str, list[Sample]](list) for _ in range(2))
    for sample in samples:
        with suppress(InputError):  # A watched image may be gone by now.
            picture = open_image(sample.image, _LOOKING_SIDE / max(sample.size))
            labels.update(sample.names)
            if is_blank := _is_blank(picture):
                frames.append(sample)
            scale = side / max(sample.size)
            for name, box in zip(sample.names, sample.boxes, strict=True):
                across = math.sqrt((box[2] - box[0]) * (box[3] - box[1])) * scale
                if across < _SMALLEST and adapter.traits.has_boxes:
                    small[name].append(sample)
                elif not is_blank and _is_blank(_around(picture, box, sample)):
                    blank[name].append(sample)
    yield from _of_blank_frames(frames)
    yield from _of_each(blank, labels, "lie on a blank part of the image")
    yield from _of_each(
        small,
        labels,
        f"are under {_SMALLEST} pixels across once the image is scaled to the model's {side}, "
        "which is too small to learn",
    )


def _of_blank_frames(frames: Sequence[Sample]) -> Iterator[Doubt]:
    by_class = defaultdict[str | None, list[str]](list)
    for sample in frames:
        for name in dict.fromkeys(sample.names or [None]):
            by_class[name].append(sample.image.name)
    for name, own in by_class.items():
        which = f"labelled with {name}" if name else "with no label"
        yield {
            "class": name,
            "kind": "pictures",
            "text": f"Blank images {which}: {len(own)}, such as {own[0]}.",
        }


def _of_each(
    faults: Mapping[str, list[Sample]], labels: Mapping[str, int], what: str
) -> Iterator[Doubt]:
    for name, own in sorted(faults.items()):
        if len(own) >= _AT_FAULT * labels[name]:
            text = (
                f"{len(own)} of {labels[name]} boxes of {name} {what}, as in {own[0].image.name}."
            )
            yield {"class": name, "kind": "pictures", "text": text}


def _around(picture: Image.Image, box: Sequence[float], sample: Sample) -> Image.Image:
    """With a margin, since an object of one colour may fill its box."""
    x0, y0, x1, y1 = np.array(box) * picture.width / sample.size[0]
    x, y = (x1 - x0) / 4 + 1, (y1 - y0) / 4 + 1
    return picture.crop(
        (max(x0 - x, 0), max(y0 - y, 0), min(x1 + x, picture.width), min(y1 + y, picture.height))
    )


def _is_blank(picture: Image.Image) -> bool:
    """It is averaged over patches first, which takes out a sensor's noise."""
    patches = np.asarray(picture.reduce(max(min(picture.size) // 32, 1)))
    return bool(np.ptp(patches, axis=(0, 1)).max() <= _BLANK)
