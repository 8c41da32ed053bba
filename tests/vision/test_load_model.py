"""A model that is loaded once, and called on frames."""

import json
import shutil

import numpy as np
import pytest
import timm
from PIL import ExifTags, Image

from orthokeep import InputError, vision


@pytest.fixture
def photo(scenes):
    """It shows a bar and a disc."""
    labels = sorted((scenes / "test").glob("*.xml"))
    both = next(one for one in labels if all(n in one.read_text() for n in ("bar", "disc")))
    return both.with_suffix(".png")


def test_the_file_is_read_once(base_model, photo, tmp_path):
    model = vision.load_model(path := shutil.copy(base_model, tmp_path / "model"))
    path.unlink()
    found = model(np.asarray(Image.open(photo)))
    assert (sorted(found.names), found.boxes.shape, len(found)) == (["bar", "disc"], (2, 4), 2)
    expected = vision.predict(base_model, photo)
    np.testing.assert_allclose(found.boxes, [one["box"] for one in expected], atol=0.06)
    assert vision.inspect(model) == vision.inspect(base_model)


def test_detections_go_to_supervision(base_model, photo):
    model = vision.load_model(base_model)
    found, none = model([photo, np.full((64, 96, 3), 40, np.uint8)])
    theirs = found.to_supervision()
    assert list(theirs["class_name"]) == [model.classes[i] for i in theirs.class_id] == found.names
    assert np.array_equal(theirs.xyxy, found.boxes)
    assert np.array_equal(theirs.confidence, found.scores)
    assert (len(none), none.boxes.shape, len(none.to_supervision())) == (0, (0, 4), 0)


def test_any_layout_of_the_same_pixels_gives_the_same(base_model, photo, tmp_path):
    model, image = vision.load_model(base_model), Image.open(photo)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    from_opencv = np.ascontiguousarray(np.asarray(image)[..., ::-1])[..., ::-1]
    for frame in (from_opencv, image.convert("RGBA"), Image.open(tmp_path / "turned.png")):
        assert np.array_equal(model(frame).boxes, model(str(photo)).boxes)


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (np.zeros((8, 8, 3)), "not float64"),
        (np.zeros((3, 8, 8), np.uint8), r"with the shape \(3, 8, 8\)"),
        (np.zeros((0, 8, 3), np.uint8), r"with the shape \(0, 8, 3\)"),
        (None, "not NoneType"),
    ],
)
def test_what_is_no_frame_is_refused(base_model, frame, message):
    with pytest.raises(InputError, match=message):
        vision.load_model(base_model)(frame)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [(["1"], []), (["bar=1"], ["disc"]), (["bar=0.3", "1"], ["bar"]), (["1", "bar=0.3"], ["bar"])],
)
def test_thresholds(run, base_model, photo, flags, expected):
    flags = [word for flag in flags for word in ("--threshold", flag)]
    found = json.loads(run("predict", base_model, photo, "--json", *flags)[1])
    assert sorted({one["class"] for one in found}) == expected


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("50", "from 0 to 1, not 50"),
        ("nan", "not nan"),
        ("Bar=0.5", "no class 'Bar'"),
        ("0,5", "not 0,5"),
    ],
)
def test_a_wrong_threshold_is_refused(run, base_model, photo, flag, message):
    status, _, err = run("predict", base_model, photo, "--threshold", flag)
    assert (status, message in err) == (2, True)


def test_a_timm_model_in_python_goes_into_a_file_unless_it_was_altered(photo, tmp_path):
    for options, opens in (({}, True), ({"global_pool": "max"}, False)):
        held = timm.create_model("test_resnet", num_classes=2, **options)
        (model := vision.load_model(held, classes=["a", "b"])).save(path := tmp_path / "model")
        if not opens:
            with pytest.raises(InputError, match="only your own code can build"):
                vision.load_model(path)
        again = vision.load_model(path, like=None if opens else model)
        assert (again.classes, again(photo).scores) == (["a", "b"], model(photo).scores)


def test_our_file_may_have_another_librarys_suffix(base_model, photo, tmp_path):
    vision.load_model(base_model).save(tmp_path / "model.pt")
    assert vision.predict(tmp_path / "model.pt", photo) == vision.predict(base_model, photo)
