import json
import shutil
import struct
from contextlib import suppress
from pathlib import Path
from xml.sax.saxutils import quoteattr

import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scenes import voc_xml

from orthokeep import InputError
from orthokeep.vision.data import DataSet, Sample, archive, class_names, hold_out
from orthokeep.vision.data.images import open_image

SIZE = (200, 100)
OBJECTS = [("no", (20, 10, 60, 50)), ("crème & co", (100, 20, 200, 100))]
YOLO = "0 0.2 0.3 0.2 0.4\n1 0.75 0.6 0.5 0.8\n"
NAMES = "names: [no, crème & co]\n"
VOC = voc_xml(OBJECTS, SIZE)


def coco(file_name="a.jpg", **annotation):
    return json.dumps(
        {
            "images": [{"id": 7, "file_name": file_name, "width": 200, "height": 100}],
            "categories": [
                {"id": 0, "name": "unused parent"},
                {"id": 9, "name": "no"},
                {"id": 3, "name": "crème & co"},
            ],
            "annotations": [
                {"image_id": 7, "category_id": 9, "bbox": [20, 10, 40, 40]} | annotation,
                {"image_id": 7, "category_id": 3, "bbox": [100, 20, 100, 80]},
            ],
        }
    )


BOX = '<box label="no" xtl="20" ytl="10" xbr="60" ybr="50" frame="0" outside="0"/>'
POLYGON = '<polygon label="crème &amp; co" points="100,20;200,50;150,100" frame="0"/>'


def cvat(shapes=BOX + POLYGON, subset=""):
    image = f'<image id="0" name="a.jpg" width="200" height="100" {subset}>\n{shapes}</image>'
    return f'<?xml version="1.0"?>\n<annotations><version>1.1</version>{image}</annotations>'


def write(root, files):
    """`None` stands for an image."""
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.new("RGB", SIZE).save(root / name)
        else:
            (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


LAYOUTS = {
    "voc flat": {"a.JPG": None, "a.xml": VOC, "._a.xml": b"\0"},
    "voc renamed": {"a.jpg": None, "a.xml": voc_xml(OBJECTS, (0, 0), "old name.jpg")},
    "voc utf-16": {"a.jpg": None, "a.xml": VOC.encode("utf-16")},
    "voc splits": {"train/a.png": None, "train/a.xml": VOC, "test/b.png": None, "test/b.xml": "?"},
    "voc lists": {
        "JPEGImages/a b.jpg": None,
        "Annotations/a b.xml": VOC,
        "Annotations/c.xml": "?",
        "ImageSets/Main/train.txt": "\ufeffa b\r\n\r\n",
        "ImageSets/Main/test.txt": "c",
    },
    "yolo ultralytics": {
        "data.yaml": "path: /elsewhere\ntrain: images/train\nval: null\n"
        "names: {0: no, 1: crème & co}",
        "images/train/a.1.jpg": None,
        "labels/train/a.1.txt": "\ufeff" + YOLO.replace("\n", "\r\n"),
    },
    "yolo roboflow": {
        "data.yaml": "train: ../train/images\n" + NAMES,
        "train/images/a.jpg": None,
        "train/labels/a.txt": "0 0.1 0.1 0.3 0.2 0.2 0.5\n1 0.75 0.6 0.5 0.8",
    },
    "yolo list": {
        "data.yaml": "train: train.txt\n" + NAMES,
        "train.txt": "C:\\work\\images\\a.jpg\n",
        "images/a.jpg": None,
        "labels/a.txt": YOLO,
    },
    "yolo flat": {"a.jpg": None, "a.txt": YOLO, "classes.txt": "no\ncrème & co\n"},
    "yolo folders": {
        "images/train/a.jpg": None,
        "labels/train/a.txt": YOLO,
        "obj.names": "no\ncrème & co",
        "predictions.json": '[{"file_name": "a.jpg", "bbox": [1, 2, 3, 4]}]',
        "notes.json": '{"categories": []}',
    },
    "yolo subfolders": {
        "images/day 2/a.jpg": None,
        "labels/day 2/a.txt": YOLO,
        "classes.txt": "no\ncrème & co",
    },
    "coco roboflow": {"train/a.jpg": None, "train/_annotations.coco.json": coco()},
    "coco official": {"train2017/a.jpg": None, "annotations/instances_train2017.json": coco()},
    "coco windows": {"images/a.jpg": None, "result.json": "\ufeff" + coco("x\\images\\a.jpg")},
    "coco sibling": {"photos/é.jpg": None, "annotations/all.json": coco("e\u0301.JPG")},
    "cvat task": {"images/a.jpg": None, "annotations.xml": cvat()},
    "cvat frames": {"images/a.PNG": None, "annotations.xml": cvat().replace("a.jpg", "a")},
    "cvat project": {
        "images/Train/a.jpg": None,
        "images/Test/a.jpg": "?",
        "annotations.xml": cvat(subset='subset="Train"').replace(
            "</annotations>", '<image name="a.jpg" subset="Test"/></annotations>'
        ),
    },
    "cvat video": {
        "images/frame_000000.PNG": None,
        "annotations.xml": f'<annotations><track label="no">{BOX}'
        + BOX.replace('"0" outside="0"', '"1" outside="1"')
        + f'</track><track label="crème &amp; co">{POLYGON}</track></annotations>',
    },
    "cvat yolo": {
        "obj_Train_data/a.jpg": None,
        "obj_Train_data/a.txt": YOLO,
        "obj.names": "no\ncrème & co",
        "Train.txt": "data/obj_Train_data/a.jpg",
    },
    "cvat ultralytics": {
        "data.yaml": "path: .\nTrain: Train.txt\n" + NAMES,
        "Train.txt": "data/images/Train/a.jpg",
        "images/Train/a.jpg": None,
        "labels/Train/a.TXT": YOLO,
    },
    "cvat coco": {"images/default/a.jpg": None, "annotations/instances_default.json": coco()},
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_objects(tmp_path, layout):
    (sample,) = DataSet(write(tmp_path, LAYOUTS[layout])).training()
    assert sample.size == SIZE
    assert list(sample.names) == [name for name, _ in OBJECTS]
    np.testing.assert_allclose(sample.boxes, [box for _, box in OBJECTS])


@pytest.mark.parametrize(
    ("layout", "folder"),
    [
        ("voc splits", "train"),
        ("yolo ultralytics", "images/train"),
        ("yolo roboflow", "train"),
        ("yolo roboflow", "train/images"),
        ("coco roboflow", "train"),
        ("coco official", "train2017"),
    ],
)
def test_one_splits_folder_serves_for_anything(tmp_path, layout, folder, monkeypatch):
    expected = DataSet(write(tmp_path, LAYOUTS[layout])).training()
    assert DataSet(tmp_path / folder).training() == DataSet(tmp_path / folder).testing() == expected
    monkeypatch.chdir(tmp_path / folder)
    assert DataSet(".").training()[0].boxes == expected[0].boxes


@pytest.mark.parametrize("written", ["../test/images", "/elsewhere/test/images", "images/tset"])
def test_a_missing_split_is_reported_and_is_not_taken_for_another_folder(tmp_path, written):
    config = {"data.yaml": f"train: images/train\ntest: {written}\n{NAMES}"}
    with pytest.warns(UserWarning, match=f"skipped the test split: {written} does not exist"):
        assert list(DataSet(write(tmp_path, LAYOUTS["yolo ultralytics"] | config)).splits) == [
            "train"
        ]


def test_evaluation_prefers_test_then_validation(tmp_path):
    for split in ("train", "valid", "test"):
        write(tmp_path, {f"{split}/a.jpg": None, f"{split}/a.xml": VOC})
        assert DataSet(tmp_path).testing()[0].image.parent.name == split


@pytest.mark.parametrize(
    ("layout", "change", "message"),
    [
        ("voc flat", {"a.xml": VOC[:50]}, r"a\.xml: broken XML"),
        (
            "voc flat",
            {"a.xml": VOC.replace(">21<", ">2O<")},
            r"a\.xml: line 1: bndbox/xmin is '2O'",
        ),
        ("voc flat", {"a.xml": VOC.replace(">21<", ">nan<")}, r"a\.xml: .*impossible corners"),
        ("voc flat", {"a.xml": VOC.replace(">21<", ">90<")}, r"a\.xml: .*impossible corners"),
        ("voc flat", {"a.xml": voc_xml(OBJECTS, (400, 200))}, r"a\.xml: labels a 400×200 image"),
        ("voc flat", {"a.xml": '<!DOCTYPE a [<!ENTITY e "x">]>' + VOC}, r"a\.xml: broken XML"),
        ("voc flat", {"b.xml": VOC}, r"b\.xml: its image is missing"),
        ("voc flat", {"a.JPG": "text"}, r"a\.JPG: not an image"),
        ("voc flat", {"a.xml": "<a>" * 10**6}, r"a\.xml: .*nested more than 200"),
        ("cvat task", {"annotations.xml": cvat(BOX.replace("20", "x"))}, "line 3: xtl is 'x'"),
        ("cvat task", {"annotations.xml": cvat(POLYGON.replace(",50", ""))}, "line 3: a broken"),
        ("yolo list", {"data.yaml": "a: " + "[" * 2000}, r"data\.yaml: broken YAML"),
        ("yolo flat", {"a.txt": "0 .1 .1 nan .2 .3 .3"}, r"a\.txt: line 1: .*not a number"),
        ("coco windows", {"result.json": '{"bbox": ' + "[" * 10**6}, "recursion limit"),
        ("voc lists", {"ImageSets/Main/train.txt": "z"}, r"train\.txt: lists z"),
        ("yolo flat", {"a.txt": "\n0 40 30 40 40"}, r"a\.txt: line 2: .*not pixels"),
        ("yolo flat", {"a.txt": "2 .5 .5 .1 .1"}, r"a\.txt: line 1: class 2 is not among"),
        ("yolo flat", {"a.txt": "0 .5 .5 .1"}, r"a\.txt: line 1: 3 coordinates"),
        ("yolo flat", {"classes.txt": "crème".encode("cp1252")}, r"classes\.txt: not UTF-8"),
        ("yolo list", {"data.yaml": "kpt_shape: [2, 2]\n" + NAMES}, "has keypoint labels"),
        ("yolo list", {"data.yaml": "names: [a"}, r"data\.yaml: broken YAML"),
        ("yolo list", {"train.txt": "bare/a.jpg", "bare/a.jpg": None}, "found no label file"),
        ("coco windows", {"result.json": coco()[:-9]}, r"result\.json: Invalid JSON"),
        ("coco windows", {"result.json": coco(image_id=8)}, "no image has id 8"),
        ("coco windows", {"result.json": coco(category_id=8)}, "no category has id 8"),
        ("coco windows", {"result.json": coco(bbox=[1, 2])}, r"annotations\.0\.bbox"),
        ("coco windows", {"result.json": coco("b.jpg")}, r"its image b\.jpg is missing"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, layout, change, message):
    with pytest.raises(InputError, match=message):
        DataSet(write(tmp_path, LAYOUTS[layout] | change)).training()


def test_boxes_are_clipped_and_what_is_skipped_is_counted(tmp_path):
    objects = [("a", (-5, 9, 50, 120)), ("b", (8, 8, 9, 9)), ("c", (300, 0, 310, 10))]
    write(tmp_path, {"a.jpg": None, "a.xml": voc_xml(objects, SIZE), "b.jpg": None})
    with pytest.warns(UserWarning, match="skipped") as caught:
        (sample,) = DataSet(tmp_path).training()
    assert (sample.names, sample.boxes) == (("a",), ((0, 10, 50, 100),))
    assert [str(w.message).split(": ", 1)[1] for w in caught] == [
        "skipped images with no label, or in no split: 1, such as b.jpg",
        "skipped boxes with no area: 2, such as in a.jpg",
    ]


def test_images_open_upright_and_in_8_bits(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("L", SIZE[::-1], 90).save(tmp_path / "a.jpg", exif=exif)
    (sample,) = DataSet(write(tmp_path, {"a.xml": VOC})).training()
    assert open_image(sample.image).size == sample.size == SIZE
    Image.fromarray(np.full((4, 4), 90 * 257, np.uint16)).save(tmp_path / "deep.png")
    assert open_image(tmp_path / "deep.png").getpixel((0, 0)) == (90, 90, 90)
    Image.new("F", SIZE, 0.9).save(tmp_path / "float.tif")
    with pytest.raises(InputError, match=r"float\.tif: .*floating-point"):
        open_image(tmp_path / "float.tif")


def test_validation_is_split_off_in_blocks_and_leaves_every_class():
    samples = [Sample(i, SIZE, ("rare" if i == 85 else "a",), ()) for i in range(800)]
    training, validation = hold_out(samples)
    assert [s.image for s in validation] == [
        i for start in (240, 400, 560, 720) for i in range(start, start + 20)
    ]
    assert sorted(training + validation, key=lambda s: s.image) == samples
    assert class_names(training) == ["a", "rare"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_zip_gives_what_its_folder_gives(tmp_path, layout, wrapped):
    root = write(tmp_path / "my set", LAYOUTS[layout])
    inside = (tmp_path, "my set") if wrapped else (root,)
    (packed,) = DataSet(shutil.make_archive(tmp_path / "set", "zip", *inside)).training()
    (loose,) = DataSet(root).training()
    assert (packed.names, packed.boxes) == (loose.names, loose.boxes)


def test_a_zip_that_is_cut_off_or_too_large_is_refused(tmp_path, monkeypatch):
    path = Path(
        shutil.make_archive(tmp_path / "set", "zip", write(tmp_path / "a", {"a.jpg": None}))
    )
    (tmp_path / "cut.zip").write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match=r"cut\.zip: cannot be unpacked"):
        DataSet(tmp_path / "cut.zip")
    monkeypatch.setattr(archive, "_MOST_BYTES", 100)
    with pytest.raises(InputError, match=r"set\.zip: .*there is room for"):
        DataSet(path)


def test_cvats_other_shapes_count_as_their_boxes_or_are_counted(tmp_path):
    shapes = (
        '<box label="a" xtl="40" ytl="40" xbr="80" ybr="60" rotation="90"/><tag label="day"/>'
        '<ellipse label="a" cx="50" cy="50" rx="20" ry="10"/><points label="a" points="1,2"/>'
        '<mask label="a" rle="1, 2" left="5" top="6" width="10" height="20"/>'
    )
    write(tmp_path, {"annotations.xml": cvat(shapes), "images/a.jpg": None})
    with pytest.warns(UserWarning, match=r"skipped shapes with no area \(points, tag\): 2"):
        (sample,) = DataSet(tmp_path).training()
    np.testing.assert_allclose(sample.boxes, [(50, 30, 70, 70), (30, 40, 70, 60), (5, 6, 15, 26)])


def test_polygons_that_a_yolo_export_lost_are_not_learned_as_nothing(tmp_path):
    dataset = DataSet(write(tmp_path, LAYOUTS["cvat yolo"] | {"obj_Train_data/a.txt": ""}))
    with pytest.warns(UserWarning, match="1 of 1 images have no box"):
        samples = dataset.training()
    with pytest.raises(InputError, match=r"obj\.names: names crème & co, of which there is no box"):
        dataset.require_boxes(samples, ["no"])


def test_two_spellings_of_a_class_are_reported(tmp_path):
    objects = [("Can", (1, 1, 9, 9)), ("can", (1, 1, 9, 9))]
    with pytest.warns(UserWarning, match="'Can' and 'can' count as two classes"):
        DataSet(write(tmp_path, {"a.jpg": None, "a.xml": voc_xml(objects, SIZE)})).training()


def test_too_many_pixels_and_bytes_are_refused_unread(tmp_path):
    Image.new("1", (8, 8)).save(tmp_path / "a.bmp")
    with (tmp_path / "a.bmp").open("r+b") as file:
        file.seek(18)
        file.write(struct.pack("<ii", 14_000, 14_000))
    with pytest.raises(InputError, match=r"a\.bmp: .*exceeds limit"):
        open_image(tmp_path / "a.bmp")
    with (tmp_path / "labels.json").open("wb") as file:
        file.truncate(10**9 + 1)
    with pytest.raises(InputError, match=r"labels\.json: has 1,000,000,001 bytes"):
        DataSet(tmp_path)


def written_as(form, objects):
    names = sorted({name for name, _ in objects})
    if form == "voc":
        return {"a.xml": voc_xml(objects, SIZE)}
    if form == "cvat":
        box = '<box label={} xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'
        return {"annotations.xml": cvat("".join(box.format(quoteattr(n), *b) for n, b in objects))}
    sized = [(names.index(n), x0, y0, x1 - x0, y1 - y0) for n, (x0, y0, x1, y1) in objects]
    if form == "yolo":
        lines = (
            f"{k} {(x + w / 2) / 200} {(y + h / 2) / 100} {w / 200} {h / 100}\r\n"
            for k, x, y, w, h in sized
        )
        return {"a.txt": "".join(lines), "data.yaml": yaml.safe_dump({"names": names})}
    content = json.loads(coco())
    content["categories"] = [{"id": 5 - k, "name": name} for k, name in enumerate(names)]
    content["annotations"] = [{"image_id": 7, "category_id": 5 - k, "bbox": b} for k, *b in sized]
    return {"labels.json": json.dumps(content)}


BOXES = st.tuples(
    st.integers(0, 99), st.integers(0, 49), st.integers(100, 200), st.integers(50, 100)
)
CLASSES = st.text("an0 é&<'\":#罐", min_size=1).filter(lambda name: name == name.strip())


@pytest.mark.parametrize("form", ["voc", "cvat", "yolo", "coco"])
@given(objects=st.lists(st.tuples(CLASSES, BOXES), min_size=1, max_size=4))
def test_any_objects_are_read_as_they_were_written(form, objects, tmp_path_factory):
    root = write(tmp_path_factory.mktemp(form), {"a.jpg": None} | written_as(form, objects))
    (sample,) = DataSet(root).training()
    assert list(sample.names) == [name for name, _ in objects]
    np.testing.assert_allclose(sample.boxes, [box for _, box in objects], atol=1e-9)


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=300)
@given(data=st.data())
def test_a_damaged_label_file_gives_sound_boxes_or_a_message(data, tmp_path_factory):
    files = dict(LAYOUTS[data.draw(st.sampled_from(sorted(LAYOUTS.keys() - {"voc utf-16"})))])
    name = data.draw(st.sampled_from([n for n, text in files.items() if isinstance(text, str)]))
    start, length = data.draw(st.integers(0, len(files[name]))), data.draw(st.integers(0, 8))
    patch = data.draw(st.sampled_from(["", "-", "nan", "1e999", "\0", "\n", "[", '"', "<a>", "/"]))
    files[name] = files[name][:start] + patch + files[name][start + length :]
    with suppress(InputError):
        for sample in DataSet(write(tmp_path_factory.mktemp("set"), files)).training():
            assert all(0 <= a < c <= 200 and 0 <= b < d <= 100 for a, b, c, d in sample.boxes)


def test_cvats_turned_boxes_are_upright_in_coco_and_voc_too(tmp_path):
    turn = "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>"
    for name, text in {
        "a.json": coco(bbox=[10, 45, 80, 10], attributes={"rotation": 90}),
        "a.xml": voc_xml([("a", (9, 44, 90, 55))], SIZE).replace("<bndbox>", f"{turn}<bndbox>"),
    }.items():
        (sample,) = DataSet(write(tmp_path / name, {"a.jpg": None, name: text})).training()
        np.testing.assert_allclose(sample.boxes[0], (45, 10, 55, 90))


@pytest.mark.parametrize("layout", ["yolo flat", "coco windows"])
def test_folders_of_boxes_are_not_taken_for_classes(layout, tmp_path):
    for day in ("day 1", "day 2"):
        write(tmp_path / day, LAYOUTS[layout])
    samples = DataSet(tmp_path).training()
    assert [one.names for one in samples] == [("no", "crème & co")] * 2
