"""Annotated images."""

import warnings

import numpy as np
from matplotlib import font_manager
from PIL import Image, ImageFont

from orthokeep.vision.runtime.found import Found

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "OpenCV")  # supervision draws just as well without it
    import supervision as sv

# Light enough for black text.
_PALETTE = sv.ColorPalette.from_hex(
    ["#ffd23f", "#3bceac", "#ff8fa3", "#6cc5ff", "#c9a0ff", "#ff9f45", "#a3e635", "#e0e0e0"]
)


def annotated(image: Image.Image, found: Found) -> Image.Image:
    unit = max(*image.size, 400) / 400
    font_size, padding = max(round(7 * unit), 11), round(1.5 * unit)
    order = np.argsort(found.scores)  # The surest is drawn last, so that nothing covers its label.
    boxes, indices = found.boxes[order], found.class_ids[order]
    labels = [f"{found.names[one]} {found.scores[one]:.2f}" for one in order]
    font = font_manager.findfont("DejaVu Sans")  # Pillow's own font has no accents
    widths = np.array([*map(ImageFont.truetype(font, font_size).getlength, labels)]) + 2 * padding
    # A label stands on its box, and moves in where the image ends.
    anchors = np.maximum(boxes, [0, font_size + 2 * padding, 0, 0])
    anchors[:, 0] = np.minimum(anchors[:, 0], image.width - widths)
    scene = sv.BoxAnnotator(_PALETTE, thickness=max(round(unit), 2)).annotate(
        image.copy(), sv.Detections(boxes, class_id=indices)
    )
    return sv.RichLabelAnnotator(
        _PALETTE,
        text_color=sv.Color.BLACK,
        font_path=font,
        font_size=font_size,
        text_padding=padding,
    ).annotate(scene, sv.Detections(anchors, class_id=indices), labels)
