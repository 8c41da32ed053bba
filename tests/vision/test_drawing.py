import numpy as np
from PIL import Image

from orthokeep.vision.runtime.drawing import annotated
from orthokeep.vision.runtime.found import Found


def test_the_surest_detection_lies_on_top():
    def drawn(count):
        boxes, scores = np.float32([[20, 30, 90, 60]] * 2)[:count], np.float32([0.9, 0.5])[:count]
        found = Found(boxes, scores, ["cardboard", "can"][:count], np.arange(count))
        return annotated(Image.new("RGB", (160, 80)), found).tobytes()

    assert drawn(2) == drawn(1) != drawn(0)
