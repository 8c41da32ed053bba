"""The photos that went worst, with the boxes that a page draws over them."""

from collections.abc import Sequence
from typing import NamedTuple

from orthokeep.io.html import photo
from orthokeep.vision.data import Sample
from orthokeep.vision.data.images import open_image
from orthokeep.vision.scoring import MISSED, Judged

_MOST = 8
_SIDE = 900  # pixels
_LAYERS = ("found", "right", "truth", MISSED, "wrong")  # from the bottom up


class Mark(NamedTuple):
    box: Sequence[float]  # left, top, width and height, in percent of the photo
    text: str
    kind: str  # one of _LAYERS


class Photo(NamedTuple):
    name: str
    url: str
    marks: list[Mark]
    caption: str


def worst_photos(
    samples: Sequence[Sample], judged: Sequence[Judged], *, has_boxes: bool
) -> list[Photo]:
    """By their number of errors, and then by how sure the wrong detections are."""

    def badness(pair: tuple[Sample, Judged]) -> tuple[int, float]:
        one = pair[1]
        wrong = (score for score, error in zip(one.scores, one.errors, strict=True) if error)
        return one.error_counts().total(), float(sum(wrong))

    pairs = sorted(zip(samples, judged, strict=True), key=badness, reverse=True)[:_MOST]
    return [_photo(*pair, has_boxes) for pair in pairs if badness(pair)[0]]


def _photo(sample: Sample, judged: Judged, has_boxes: bool) -> Photo:
    image = open_image(sample.image, _SIDE / max(sample.size))
    image.thumbnail((_SIDE, _SIDE))
    said = [f"{name} {score:.2f}" for name, score in zip(judged.names, judged.scores, strict=True)]
    if not has_boxes:
        caption = f"is {sample.names[0]}, and was called {said[0] if said else 'nothing'}"
        return Photo(sample.image.name, photo(image), [], caption)
    marks = []
    for name, box, found, missed in zip(
        sample.names, sample.boxes, judged.found, judged.missed, strict=True
    ):
        kind = "found" if found else MISSED if missed else "truth"
        marks.append(Mark(_placed(box, sample), name, kind))
    for box, text, error in zip(judged.boxes.tolist(), said, judged.errors, strict=True):
        marks.append(Mark(_placed(box, sample), text, "wrong" if error else "right"))
    marks.sort(key=lambda mark: _LAYERS.index(mark.kind))
    caption = ", ".join(f"{kind} {count}" for kind, count in judged.error_counts().most_common())
    return Photo(sample.image.name, photo(image), marks, caption)


def _placed(box: Sequence[float], sample: Sample) -> list[float]:
    x0, y0, x1, y1 = (100 * value / side for value, side in zip(box, sample.size * 2, strict=True))
    return [round(value, 2) for value in (x0, y0, x1 - x0, y1 - y0)]
