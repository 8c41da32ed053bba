"""The old images that the replay baseline may keep."""

import random
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path

from orthokeep.io.files import replacing
from orthokeep.vision.data import Sample
from orthokeep.vision.data.boxes import as_boxes
from orthokeep.vision.data.images import open_image
from orthokeep.vision.data.scaling import scaled
from orthokeep.vision.models.inference.views import box_scale
from orthokeep.vision.models.protocols import Predictor

_JPEG_QUALITY = 85
_BYTES_A_BOX = 10  # four 16-bit corners and a class


def replay_buffer(
    adapter: Predictor, old: Sequence[Sample], budget: int, folder: Path
) -> tuple[list[Sample], int]:
    """As many as fit in the budget as JPEG at the model's size, and the bytes that they take."""
    kept, used = list[Sample](), 0
    side = adapter.network_summary()[1]  # a detector's longer side, or a classifier's shorter one
    for sample in random.Random(0).sample(old, len(old)):
        size = side if adapter.traits.has_boxes else side * max(sample.size) // min(sample.size)
        size = min(size, adapter.input_side(sample.size))
        jpeg = as_jpeg(sample, size)
        if (nbytes := used + len(jpeg) + _BYTES_A_BOX * len(sample.boxes)) > budget:
            break
        used, path = nbytes, folder / f"{len(kept)}.jpg"
        with replacing(path) as temporary:
            temporary.write_bytes(jpeg)
        boxes = as_boxes(sample.boxes) * box_scale(sample.size, size)
        small = scaled(sample.size, size)
        kept.append(Sample(path, small, sample.names, (*map(tuple, boxes.tolist()),)))
    return kept, used


def as_jpeg(sample: Sample, longer_side: int) -> bytes:
    small, jpeg = open_image(sample.image).resize(scaled(sample.size, longer_side)), BytesIO()
    small.save(jpeg, "JPEG", quality=_JPEG_QUALITY, optimize=True)
    return jpeg.getvalue()
