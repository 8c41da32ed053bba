"""Each labelling tool's own conventions, and that no file goes unaccounted for."""

import json
import re
import warnings
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin
from scenes import voc_xml

from orthokeep import InputError, text_encoding
from orthokeep.vision.data import DataSet, photos_in
from orthokeep.vision.data.totals import read_totals

SIZE, BOX = (64, 48), (24, 12, 40, 36)
ROW, VOC = "0 0.5 0.5 0.25 0.5", voc_xml([("can", BOX)], SIZE)
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{64 * 'a'}\nsize 6200000\n"
HEIC_HEADER = b"\0\0\0\x18ftypheic\0\0\0\0mif1heic"


def write(root, files):
    """`None` stands for an image, and a `Path` for a link."""
    for name, content in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.new("RGB", SIZE).save(path, {".jfif": "JPEG"}.get(path.suffix))
        elif isinstance(content, Path):
            path.symlink_to(content)
        else:
            content = content if isinstance(content, str | bytes) else json.dumps(content)
            path.write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def labelme(*shapes, image="a.jpg"):
    shapes = shapes or [{"points": [[40, 12], [24, 36]], "shape_type": "rectangle"}]
    return {"shapes": [{"label": "can"} | one for one in shapes], "imagePath": image}


def coco(name="a.jpg", category=None, **annotation):
    return {
        "images": [{"id": 1, "file_name": name}],
        "categories": [{"id": 1, "name": "can"} | (category or {})],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [24, 12, 16, 24]} | annotation],
    }


def label_studio(*values, url="/data/upload/3/0a1b2c3d-a.jpg"):
    size = {"original_width": 64, "original_height": 48}
    results = [{"id": "x", "from_name": "label", "value": value, **size} for value in values]
    return [{"data": {"image": url}, "annotations": [{"result": results}]}]


RECTANGLE = {"x": 37.5, "y": 25, "width": 25, "height": 50}
STUDIO = RECTANGLE | {"rectanglelabels": ["can"]}
MASK = {"iscrowd": 1, "segmentation": {"counts": [1, 2], "size": [48, 64]}}
YOLO = {"images/a.jpg": None, "classes.txt": "can"}
FROM_0 = VOC.replace(">25<", ">24<").replace(">13<", ">12<")

STUDIO_COCO = coco(ignore=0, image_id=2) | {
    "images": [{"id": number, "file_name": "a.jpg"} for number in (1, 2, 3)]
}
STUDIO_COCO["annotations"].append(STUDIO_COCO["annotations"][0] | {"image_id": 1, "bbox": [1] * 4})
NDJSON = [
    {"type": "dataset", "task": "detect", "class_names": {"0": "can"}},
    {"file": "a.jpg", "split": "val", "annotations": {"boxes": []}},
    {"file": "a.jpg", "split": "train", "annotations": {"boxes": [[0, 0.5, 0.5, 0.25, 0.5]]}},
]

ONE_CAN = {
    "yolo, percent-encoded": {
        "images/é 1.jpg": None,
        "labels/%C3%A9%201.txt": ROW,
        "classes.txt": "can",
    },
    "voc, percent-encoded": {"images/é 1.jpg": None, "labels/%C3%A9%201.xml": VOC},
    "coco, percent-encoded": {"é 1.jpg": None, "c.json": coco("%C3%A9%201.jpg")},
    "yolo, commas": YOLO | {"labels/a.txt": ROW.replace(" ", ",")},
    "yolo, commas and spaces": YOLO | {"labels/a.txt": ROW.replace(" ", ", ")},
    "yolo, decimal commas": YOLO | {"labels/a.txt": ROW.replace(".", ",")},
    "yolo, semicolons, apart": {
        "pics/a.jpg": None,
        "rows/a.txt": "0;0,5;0,5;0,25;0,5",
        "classes.txt": "can",
    },
    "yolo, UTF-16": YOLO | {"labels/a.txt": ROW.encode("utf-16")},
    "yolo, listed in the YAML": YOLO | {"labels/a.txt": ROW, "data.yaml": "train: [images/a.jpg]"},
    "yolo, from another machine": {
        "photos/train/images/a.jpg": None,
        "photos/train/labels/a.txt": ROW,
        "data.yaml": "path: C:\\line\\photos\ntrain: train/images\nnames: [can]",
    },
    "coco, ids as text": {"a.jpg": None, "c.json": coco(image_id="1", category_id="1")},
    "ndjson": {
        "images/train/a.jpg": None,
        "images/val/a.jpg": None,
        "belt.ndjson": "\r\n".join(map(json.dumps, NDJSON)),
    },
    "labelme": {"a.jpg": None, "a.json": labelme()},
    "labelme apart": {"pics/a.jpg": None, "json/a.json": labelme(image="..\\pics\\a.jpg")},
    "labelme in parts": {
        "a.jpg": None,
        "a.json": labelme(
            {"points": [[24, 12], [30, 12], [24, 20]], "group_id": 1},
            {"points": [[34, 30], [40, 30]], "shape_type": "circle", "group_id": 2, "label": "can"}
            | {"points": [[34, 30], [40, 30]], "group_id": 1},
        ),
    },
    "x-anylabeling": {
        "a.jpg": None,
        "a.json": labelme(
            {"points": [[24, 12], [40, 12], [40, 36], [24, 36]], "shape_type": "rotation"}
        ),
    },
    "label studio": {"images/a.jpg": None, "project-3.json": label_studio(STUDIO)},
    "label studio, local": {
        "my pics/a.jpg": None,
        "p.json": label_studio(
            RECTANGLE, {"labels": ["can"]}, url="/data/local-files/?d=my%20pics/a.jpg"
        ),
    },
    "label studio, turned": {
        "a.jpg": None,
        "p.json": label_studio(
            STUDIO | {"x": 62.5, "width": 37.5, "height": 100 / 3, "rotation": 90}
        ),
    },
    "label studio, ellipse": {
        "a.jpg": None,
        "p.json": label_studio(
            {"x": 50, "y": 50, "radiusX": 12.5, "radiusY": 25, "ellipselabels": ["can"]}
        ),
    },
    "label studio, min": {
        "0a1b2c3d-a.jpg": None,
        "p.json": [
            {
                "image": "/data/upload/3/0a1b2c3d-a.jpg",
                "label": [STUDIO | {"original_width": 64, "original_height": 48}],
            }
        ],
    },
    "csv": {
        "photos/a.jpg": None,
        "labels.csv": "filename,width,height,class,xmin,ymin,xmax,ymax\n"
        "a.jpg,64,48,can,24,12,40,36",
    },
    "csv of a spreadsheet": {
        "a.jpg": None,
        "b.csv": "\ufeffBoxes\r\nImage;Label;X Min;Y Min;X Max;Y Max\r\n"
        "a.jpg;can;24,0;12;40;36\r\n",
    },
    "csv of makesense": {
        "x/a.jpg": None,
        "y/b.csv": "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name\n"
        "can,24,12,16,24,a.jpg",
    },
    "voc, other folders": {"imgs/a.jpg": None, "xmls/a.xml": VOC},
    "voc in subfolders": {
        "JPEGImages/day1/a.jpg": None,
        "Annotations/day1/a.xml": VOC,
        "ImageSets/Main/default.txt": "day1/a",
    },
    "voc of cvat": {"a.jpg": None, "a.xml": FROM_0.replace("<bndbox>", "<attributes/><bndbox>")},
    "voc of roboflow": {
        "a.jpg": None,
        "a.xml": voc_xml([("can", (24, 12, 41, 37))], SIZE).replace(
            "<size>", "<source><database>roboflow.com</database></source><size>"
        ),
    },
    "voc, spaces that look alike": {"a.jpg": None, "a.xml": VOC.replace("can", "\xa0c\u200ban\n")},
    "yolo with a confidence": YOLO | {"labels/a.txt": f"{ROW} 0.87"},
    "yolo with a track": YOLO | {"labels/a.txt": f"{ROW} 0.87 12"},
    "yolo polygon with a confidence": YOLO | {"labels/a.txt": "0 .375 .25 .625 .25 .5 .75 .9"},
    "yolo, other folders": {"imgs/a.jpg": None, "txts/a.txt": ROW, "classes.txt": "can"},
    "yolo, names in a list": YOLO | {"labels/a.txt": ROW, "data.yaml": "train: images\nnc: 1"},
    "darknet": {
        "img/a.jpg": None,
        "img/a.txt": ROW,
        "my.names": "can",
        "train.txt": "data/img/a.jpg",
    },
    "coco with image info": {
        "images/default/a.jpg": None,
        "annotations/instances_train2017.json": coco(),
        "annotations/image_info_test2017.json": {"images": [{"id": 1, "file_name": "x.jpg"}]},
        "annotations/image_info_test-dev2017.json": {"images": [{"id": 1, "file_name": "x.jpg"}]},
    },
    "coco mask of cvat": {"a.jpg": None, "r.json": coco(**MASK, attributes={})},
    "coco mask of supervision": {
        "a.jpg": None,
        "r.json": coco(category={"supercategory": "common-objects"}, **MASK),
    },
    "coco, only a polygon": {
        "a.jpg": None,
        "r.json": coco(bbox=[], segmentation=[[24, 12, 40, 12, 30, 36]]),
    },
    "a linked folder, and loops": {
        "../elsewhere/a.jpg": None,
        "../elsewhere/a.xml": VOC,
        "day": Path("../elsewhere"),
        "../elsewhere/again": Path(),
        "up": Path(".."),
        "self": Path("self"),
    },
    **{
        suffix: {f"images/a{suffix}": None, "labels/a.txt": ROW, "classes.txt": "can"}
        for suffix in (".avif", ".heic", ".jfif", ".mpo")
    },
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("layout", ONE_CAN)
def test_each_tools_files_give_the_same_box(tmp_path, layout):
    (sample,) = DataSet(write(tmp_path / "set", ONE_CAN[layout])).training()
    assert (sample.size, sample.names) == (SIZE, ("can",))
    np.testing.assert_allclose(sample.boxes, [BOX], atol=1e-6)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (YOLO | {"labels/a.txt": "0,0,5,0,5,0,25,0,5"}, r"a\.txt: line 1: its commas may part"),
        ({"a.jpg": None, "c.json": "[" * 5000 + "]" * 5000}, r"nested too deep.*c\.json"),
        ({"a.jpg": POINTER, "a.xml": VOC}, r"a\.jpg: is a Git LFS pointer.*git lfs pull"),
    ],
)
def test_the_cause_and_the_file_are_named(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        DataSet(write(tmp_path, files)).training()


def test_of_an_image_that_label_studio_lists_for_each_annotator_the_last_labels_count(tmp_path):
    with pytest.warns(UserWarning, match="skipped earlier labels of an image: 2"):
        (sample,) = DataSet(write(tmp_path, {"a.jpg": None, "c.json": STUDIO_COCO})).training()
    assert sample.boxes == (BOX,)


@pytest.mark.parametrize("declared", [False, True])
def test_a_code_page_is_named_by_the_user_or_by_the_file(tmp_path, declared):
    head = '<?xml version="1.0" encoding="GBK"?>' * declared
    write(tmp_path, {"a.jpg": None, "a.xml": (head + VOC.replace("can", "易拉罐")).encode("gbk")})
    if not declared:
        with pytest.raises(InputError, match=r"a\.xml: not UTF-8 text; .*--encoding"):
            DataSet(tmp_path).training()
    with text_encoding("cp1252" if declared else "gbk"):
        assert DataSet(tmp_path).training()[0].names == ("易拉罐",)


def objects_and_warnings(data):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        samples = DataSet(data).training()
    return Counter(n for one in samples for n in one.names), " ".join(
        str(w.message) for w in caught
    )


@pytest.mark.parametrize(
    ("files", "objects", "warning"),
    [
        (
            {
                f"{day}/a.{s}": c
                for day in ("mon", "tue")
                for s, c in (("jpg", None), ("json", labelme()))
            },
            {"can": 2},
            "^$",
        ),
        (
            {
                "mon/a.json": labelme(),
                "mon/b.jpg": None,
                "mon/b.json": labelme(),
                "tue/a.jpg": None,
            },
            {"can": 1},
            r"LabelMe label files that fit no image.*: 1, such as mon/a.json; images with no label",
        ),
        ({"dataset/can/a.jpg": None, "dataset/cup/a.jpg": None}, {"can": 1, "cup": 1}, "^$"),
        ({"x/can/a.jpg": None, "x/cup/a.jpg": None}, {"can": 1, "cup": 1}, "took the folders in x"),
        (
            {"can/a.jpg": None, "cup/p.HEIC": HEIC_HEADER, "cup/q.CR2": b"", "cup/.r.jpg": None},
            {"can": 1},
            r"hidden files: 1.*do not open: 1, such as cup/p.HEIC.*saved as JPEG or PNG: 1",
        ),
        (YOLO | {"labels/a.txt": ROW, "flows.csv": "a.jpg,0,0.1,0.2,0.1,0.3,0"}, {"can": 1}, "^$"),
        ({"can/a.jpg": None, "list.csv": "file,label\ncan/a.jpg,can"}, {"can": 1}, "^$"),
        (
            YOLO | {f"labels/{n}.txt": ROW * (n != "d") for n in "abcd"},
            {"can": 1},
            "label files that fit no image.*: 3, such as labels/b.txt",
        ),
        (YOLO | {"labels/a.txt": f"{ROW}\n" * 3}, {"can": 1}, "repeated boxes: 2"),
        (
            {"images/a.jpg": None, "labels/a.txt": ROW, "data.yaml": "train: images\nnc: 1"},
            {"class_0": 1},
            "^$",
        ),
        ({"a.jpg": None, "r.json": coco(bbox=[])}, {}, "boxes with no area: 1, such as in a.jpg"),
        ({"a.jpg": None, "r.json": coco(**MASK)}, {}, "crowd regions: 1"),
        (
            {"train/a.jpg": None, "train/a.xml": VOC, "test/b.jpg": None, "more/c.jpg": None},
            {"can": 1},
            "images with no label, or in no split: 2, such as more/c.jpg",
        ),
    ],
)
def test_what_is_read_and_what_is_said(tmp_path, files, objects, warning):
    found, said = objects_and_warnings(write(tmp_path, files))
    assert found == objects
    assert re.search(warning, said)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (YOLO | {"labels/a.txt": f"{ROW} 0.87 1"}, "may be a triangle, or a box with a confidence"),
        (YOLO | {"labels/0a1b2c3d-a.txt": ROW}, "YOLO label files that fit no image.*0a1b2c3d-a"),
        ({"a.jpg": None, "r.json": coco(bbox=[0.3, 0.2, 0.2, 0.5])}, "fractions of the image, not"),
        ({"b2/a.jpg": None, "r.json": coco("b1/a.jpg")}, "its image b1/a.jpg is missing"),
        ({"b2/a.jpg": None, "r.json": coco("/x/b1/a.jpg")}, "its image /x/b1/a.jpg is missing"),
        ({"a.jpg": None, "a.json": labelme(), "b.jpg": None, "b.json": "{"}, r"b\.json: Invalid"),
        ({"p/a.jpg": None, "v.json": {"a": {"shape_attributes": {}}}}, "VGG .*export as COCO"),
        ({"p/a.jpg": None, "c.json": [{"label": "x", "coordinates": {}}]}, "Create ML"),
        ({"p/a.jpg": None, "x.tfrecord": b""}, "TFRecord"),
        ({"p/a.jpg": None, "k/a.txt": "Car" + " 1.0" * 14}, "KITTI"),
        ({"p/a.jpg": None, "p/a.json": {"boxes": [[1, 2, 3, 4]]}}, r"a\.json, which is an unknown"),
        ({"p/a.jpg": None, "b.csv": "a.jpg,1,2,3,4,can"}, "add the header"),
        ({"p/a.jpg": None, "b.csv": "file,label,x,y,w,h\na.jpg,can,1,2,3,4"}, "xmin, ymin"),
        ({"p/a.jpg": None, "b.csv": "file,label\na.jpg,can"}, "a folder for each class"),
        ({"p/a.jpg": None, "p.json": label_studio({"choices": ["x"]})}, "has no rectangle"),
        ({"a.jpg": None, "b.jpg": None}, "It has images: 2, such as a.jpg"),
    ],
)
def test_what_cannot_be_read_is_named_and_never_taken_for_classes(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        DataSet(write(tmp_path, files)).training()


@pytest.mark.filterwarnings("ignore:.*skipped")
@pytest.mark.parametrize("given", ["proj", "proj/data.yaml"])
def test_ultralytics_path_comes_before_the_files_own_folder(tmp_path, given):
    files = {
        f"{one}/{path}": c
        for one in ("proj", "v2")
        for path, c in (("images/a.jpg", None), ("labels/a.txt", ROW))
    }
    write(tmp_path, files | {"proj/data.yaml": "path: ../v2\ntrain: images\nnames: [can]"})
    (sample,) = DataSet(tmp_path / given).training()
    assert sample.image.resolve() == tmp_path / "v2/images/a.jpg"


def test_one_of_two_label_files_can_be_given_as_the_data(tmp_path):
    write(tmp_path, {"a.jpg": None, "old.json": coco(category={"name": "x"}), "new.json": coco()})
    with pytest.raises(InputError, match="give one of them as the data"):
        DataSet(tmp_path)
    assert DataSet(tmp_path / "new.json").training()[0].names == ("can",)


def test_a_label_is_written_as_the_models_class_that_it_looks_like(tmp_path):
    write(tmp_path, {"a.jpg": None, "a.xml": VOC.replace("can", "drink can")})
    dataset = DataSet(tmp_path).requiring(boxes=True, classes=["drink\xa0can"])
    assert dataset.training()[0].names == ("drink\xa0can",)


def test_unlabelled_photos_and_totals_account_for_their_files_too(tmp_path):
    totals = 'images,class,mass\none/*,can,"1,250.5"'
    write(tmp_path, {"one/a.jpg": None, "one/b.heic": HEIC_HEADER, "c.jpg": None, "t.csv": totals})
    with pytest.warns(UserWarning, match="images that do not open: 1"):
        assert len(photos_in(tmp_path)) == 2
    with pytest.warns(UserWarning, match="in no group of t.csv: 1, such as c.jpg; .* open: 1"):
        (group,) = read_totals(tmp_path / "t.csv", tmp_path)
    assert group.totals["can"].amount == 1250.5


def test_reading_a_data_set_decodes_no_png(tmp_path):
    write(tmp_path, {"a.png": None, "a.xml": VOC})
    with patch.object(PngImagePlugin.PngImageFile, "load", side_effect=AssertionError):
        assert DataSet(tmp_path).training()[0].size == SIZE


PLACES = [
    "",
    "train/",
    "val/",
    "images/",
    "labels/",
    "images/train/",
    "labels/train/",
    "x/",
    "x/y/",
]
FILES = {".jpg": None, ".avif": None, ".dng": b"", ".heic": HEIC_HEADER}
FILES |= {".txt": ROW, ".xml": VOC, ".json": labelme(image="")}
EXTRA = st.tuples(st.sampled_from(PLACES), st.sampled_from("ab"), st.sampled_from(sorted(FILES)))


@settings(max_examples=250)
@given(layout=st.sampled_from(sorted(ONE_CAN)), extra=st.lists(EXTRA, max_size=5))
def test_every_file_is_used_or_counted_once(layout, extra, tmp_path_factory):
    files = {name: one for name, one in ONE_CAN[layout].items() if ".." not in name}
    files = {"".join(parts): FILES[parts[2]] for parts in extra} | files
    root = write(tmp_path_factory.mktemp("set") / "set", files)
    aids = ("classes.txt", "train.txt", "default.txt", "2017.json", ".yaml", ".names")
    wanted = {
        name for name in files if "." in name and (not name.endswith(aids) or "instances" in name)
    }
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            dataset = DataSet(root)
            samples = [sample for split in dataset.splits for sample in dataset.read(split)]
        except InputError:
            return
    used = {
        path.relative_to(root).as_posix()
        for one in samples
        for path in (one.image, one.label)
        if path
    }
    said = " ".join(str(one.message) for one in caught if " skipped " in str(one.message))
    counted = sum(map(int, re.findall(r"(\d+), such as (?!in )", said)))
    assert counted == len(wanted - used), (wanted - used, said)
