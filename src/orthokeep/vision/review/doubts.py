"""What looks wrong with a lesson. None of it needs the old data."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from PIL import Image

from orthokeep.errors import InputError
from orthokeep.vision.data import Sample
from orthokeep.vision.data.images import open_image
from orthokeep.vision.families.adapter import Adapter
from orthokeep.vision.families.types import Detections
from orthokeep.vision.lesson.folds import Kept
from orthokeep.vision.models.memory import spread
from orthokeep.vision.models.records import Check, Doubt
from orthokeep.vision.review.harm import Harm, sure
from orthokeep.vision.runtime.scoring import overlaps

HARMFUL = 0.1  # a measured fall in one class's F1

_LIKELY_HARMFUL = 0.07  # an estimated one
_LEAST_LABELS = 3  # that must be at fault, unless there are no more
_CONTRADICTED = 0.25  # the share of a known class's labels that the model gives one other name
_ANOTHER_NAME = 0.7  # the share of a new class's objects that the model takes for one old class
_UNFOUND = 0.6  # the share of a class's held-out labels near which the model proposes nothing
_AT_FAULT = 0.2  # the share of a class's labels that must be blank or too small
_SAME_IOU = 0.5
_SMALLEST = 6  # pixels across, in the model's input
_BLANK = 6  # of 255: the most by which a blank picture's darkest and lightest parts differ
_LOOKED_AT = 300  # images, at most
_LOOKING_SIDE = 400


class _Named(NamedTuple):
    """The labels of one class, and what the old model surely called their objects."""

    labels: int
    called: Counter[str]


def of_harm(harm: Harm, check: Check | None) -> Iterator[Doubt]:
    """What is measured overrules what is estimated."""
    measured = check["classes"] if check else {}
    for name in harm.estimate["classes"] | measured:
        if own := measured.get(name):
            fell = own["before"] - own["after"] >= HARMFUL
            text = f"The F1 of {name} fell from {own['before']:.2f} to {own['after']:.2f}"
        else:
            fell = (fall := harm.estimate["classes"][name]) >= _LIKELY_HARMFUL
            text = f"The F1 of {name} is likely to fall by about {fall:.2f}"
        if fell:
            taker = harm.takers.get(name)
            cause = f", as some of its objects are now called {taker}" if taker else ""
            yield {"class": name, "text": f"{text}{cause}."}


def of_names(old: Adapter, kept: Sequence[Kept], harm: Harm) -> Iterator[Doubt]:
    """Labels that contradict the model, and a new class that is an old one under another name.

    A model that names objects after it has found them gives any new one some old name. That is a
    doubt only if the new class goes on to take the old one's objects.
    """
    for name, (labels, called) in _named_before(old, kept).items():
        for other, count in called.most_common(2):
            if other == name or count < _LEAST_LABELS:
                continue
            were = f"{count} of the {labels} objects labelled {name} were {other} to the model"
            if name in old.classes:
                if count >= _CONTRADICTED * labels and count > called[name] / 3:
                    text = f"{were}, which knows both. Check those labels."
                    yield {"class": name, "text": text}
                    yield {"class": other, "text": text}
            elif count >= _ANOTHER_NAME * labels and _suffers(other, harm):
                text = f"{were}. If {name} is {other} under another name, use `classes --rename`."
                yield {"class": other, "text": text}


def _suffers(name: str, harm: Harm) -> bool:
    estimate = harm.estimate
    return estimate["forgetting"] is None or estimate["classes"].get(name, 0) >= _LIKELY_HARMFUL


def _named_before(old: Adapter, kept: Sequence[Kept]) -> dict[str, _Named]:
    labels, called = Counter[str](), defaultdict[str, Counter[str]](Counter)
    for image in kept:
        assert image.before
        boxes, classes, _ = sure(old, image.before)
        labels.update(image.labelled.names)
        near = overlaps(image.labelled.boxes, boxes) >= _SAME_IOU
        for name, row in zip(image.labelled.names, near, strict=True):
            said = [old.classes[index] for index in classes.numpy()[row]]
            called[name].update([name] if name in said else said[:1])
    return {name: _Named(labels[name], called[name]) for name in sorted(labels)}


def of_boxes(held_out: Sequence[tuple[Kept, Detections]], new: Collection[str]) -> Iterator[Doubt]:
    """Boxes on nothing have nothing in common, so those of other images do not lead to them."""
    labels, unfound = Counter[str](), Counter[str]()
    for kept, found in held_out:
        near = (overlaps(kept.labelled.boxes, found.boxes) >= _SAME_IOU).any(1)
        labels.update(kept.labelled.names)
        unfound.update(np.array(kept.labelled.names, object)[~near])
    for name in new:
        if unfound[name] >= max(_UNFOUND * labels[name], _LEAST_LABELS):
            yield {
                "class": name,
                "text": f"After learning from the other images, the model sees nothing at "
                f"{unfound[name]} of {labels[name]} boxes of {name}. Are they on objects?",
            }


def of_pictures(adapter: Adapter, samples: Sequence[Sample]) -> Iterator[Doubt]:
    """Blank frames, boxes on blank places, and objects that the model's input cannot show."""
    side, samples = adapter.network_summary()[1], spread(samples, _LOOKED_AT)
    labels, frames = Counter[str](), list[Sample]()
    blank, small = (defaultdict[str, list[Sample]](list) for _ in range(2))
    for sample in samples:
        with suppress(InputError):  # A watched image may be gone by now.
            picture = open_image(sample.image, _LOOKING_SIDE / max(sample.size))
            labels.update(sample.names)
            frames += [sample] * (is_blank := _is_blank(picture))
            scale = side / max(sample.size)
            for name, box in zip(sample.names, sample.boxes, strict=True):
                across = math.sqrt((box[2] - box[0]) * (box[3] - box[1])) * scale
                if across < _SMALLEST and adapter.traits.has_boxes:
                    small[name].append(sample)
                elif not is_blank and _is_blank(_around(picture, box, sample)):
                    blank[name].append(sample)
    for shown in sorted({n for one in frames for n in one.names}) or [None] * bool(frames):  # type: ignore[list-item]
        own = [one for one in frames if shown is None or shown in one.names]
        which = f"images{f' labelled with {shown}' if shown else ''}"
        yield {"class": shown, "text": f"Blank {which}: {len(own)}, such as {own[0].image.name}."}
    yield from _of_each(blank, labels, "lie on a blank part of the image")
    yield from _of_each(
        small,
        labels,
        f"are under {_SMALLEST} pixels across once the image is scaled to the model's {side}, "
        "which is too small to learn",
    )


def _of_each(
    faults: Mapping[str, list[Sample]], labels: Mapping[str, int], what: str
) -> Iterator[Doubt]:
    for name, own in sorted(faults.items()):
        if len(own) >= _AT_FAULT * labels[name]:
            text = (
                f"{len(own)} of {labels[name]} boxes of {name} {what}, as in {own[0].image.name}."
            )
            yield {"class": name, "text": text}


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
