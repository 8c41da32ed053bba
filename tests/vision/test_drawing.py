import numpy as np
import pytest
from PIL import Image

from orthokeep.vision.data import drawing
from orthokeep.vision.data.boxes import Detections
from orthokeep.vision.data.drawing import annotated


def test_the_surest_detection_lies_on_top():
    def drawn(count):
        boxes, scores = np.float32([[20, 30, 90, 60]] * 2)[:count], np.float32([0.9, 0.5])[:count]
        found = Detections(boxes, np.arange(count), scores, ["cardboard", "can"])
        return annotated(Image.new("RGB", (160, 80)), found).tobytes()

    assert drawn(2) == drawn(1) != drawn(0)


def drawn(name):
    found = Detections(np.float32([[20, 30, 90, 60]]), np.arange(1), np.float32([0.9]), [name])
    return annotated(Image.new("RGB", (160, 80)), found).tobytes()


@pytest.mark.filterwarnings("ignore:no installed font")
@pytest.mark.parametrize("names", [("缶", "瓶"), ("캔", "병"), ("कप", "जग"), ("a\nb", "a\x1bb")])
def test_names_of_one_length_look_different_in_any_script(names):
    assert drawn(names[0]) != drawn(names[1])


def test_with_no_font_for_it_a_name_is_spelled_in_latin(monkeypatch):
    monkeypatch.setattr(drawing, "_system_fonts", list)
    with pytest.warns(UserWarning, match="no installed font can draw 컵, so it is drawn as Keob"):
        assert drawn("컵") == drawn("Keob")


def test_each_of_many_classes_has_its_own_colour():
    assert len({drawing.colour_of(index) for index in range(200)}) == 200
