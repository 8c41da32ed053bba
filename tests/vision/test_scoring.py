from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from orthokeep.cli.evaluate import _print_scores
from orthokeep.vision.data import Sample
from orthokeep.vision.data.boxes import Detections
from orthokeep.vision.scoring import Scorer


def sample(*objects):
    return Sample(None, (99, 99), tuple(n for n, _ in objects), tuple(b for _, b in objects))


def detections(*found):
    boxes, classes, scores = (torch.tensor([one[part] for one in found]) for part in range(3))
    return Detections(boxes.float().view(-1, 4).numpy(), classes.long().numpy(), scores.numpy())


def box(x):
    return x, 0, x + 10, 10


def test_a_worked_example():
    truth = [sample(("a", box(0)), ("a", box(20)), ("b", box(40)), ("new", box(60))), sample()]
    found = [
        detections(
            (box(41), 0, 0.95),  # the wrong class, but the right detection below comes first
            (box(1), 0, 0.9),
            (box(0), 0, 0.8),  # a duplicate
            (box(40), 1, 0.7),
            (box(60), 1, 0.6),  # takes the unknown class for b
            (box(20), 0, 0.2),  # below the threshold
        ),
        detections(),
    ]
    scores = Scorer(["a", "b", "absent"], truth, found).scores(0.5)
    assert scores["classes"]["a"] == pytest.approx({"precision": 1 / 3, "recall": 0.5, "f1": 0.4})
    assert scores["classes"]["new"] == {"precision": 0, "recall": 0, "f1": 0}
    assert scores["f1"] == pytest.approx((0.4 + 2 / 3 + 0) / 3)
    assert scores["confusion"] == {
        "labels": ["a", "b", "absent", "new", "background"],
        "counts": [[1, 0, 0, 0, 1], [0, 1, 0, 0, 0], [0] * 5, [0, 1, 0, 0, 0], [2, 0, 0, 0, 0]],
    }


def test_each_error_has_one_kind():
    truth = [sample(*(("a", box(x)) for x in (0, 20, 40, 60)))]
    found = [(box(0), 0, 0.9), (box(1), 0, 0.9), (box(20), 1, 0.8), (box(46), 0, 0.7)]
    found = [detections(*found, (box(80), 0, 0.7), (box(60), 1, 0.55))]
    (judged,) = Scorer(["a", "b"], truth, found).judged({"a": 0.5, "b": 0.6})
    assert judged.errors == [None, "duplicate", "wrong name", "loose box", "background"]
    assert judged.missed == [False, False, False, True]


def test_a_class_may_be_called_background():
    scores = Scorer(["background"], [sample(("background", box(0)))], [detections()]).scores(0.5)
    assert scores["confusion"] == {
        "labels": ["background", "(background)"],
        "counts": [[0, 1], [0, 0]],
    }


def test_a_table_of_a_thousand_classes_fits_the_terminal(capsys):
    names = [f"{'a long name ' * 8}{index}" for index in range(1000)]
    found = [detections((box(0), index // 2, 0.9)) for index in range(1000)]
    _print_scores(Scorer(names, [sample((name, box(0))) for name in names], found).evaluation(0.5))
    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= 100
    assert len(lines) < 300
    assert any("mistaken for" in line for line in lines)


def test_the_threshold_lies_midway_between_right_and_wrong():
    found = [detections((box(0), 0, 0.805), (box(50), 0, 0.395))]
    assert Scorer(["a"], [sample(("a", box(0)))], found).best_threshold() == 0.6


@given(seed=st.integers(0, 10_000))
def test_map_equals_pycocotools(seed):
    rng, names = np.random.default_rng(seed), ["a", "b", "c"]
    truth, found, annotations, results = [], [], [], []
    for image in range(6):
        corners = rng.uniform(0, 30, (rng.integers(1, 8), 2))
        real = [(int(rng.integers(3)), (x, y, x + 20, y + 20)) for x, y in corners.tolist()]
        guesses = [
            (
                (np.array(b) + rng.normal(0, 1.5, 4)).tolist(),
                c if rng.random() < 0.8 else 0,
                rng.random(),
            )
            for c, b in real * 2
            if rng.random() < 0.6
        ]
        crowd = {"image_id": image, "category_id": 0, "bbox": [0, 0, 35, 35], "iscrowd": 1}
        annotations += [crowd | {"id": len(annotations) + 1, "area": 1}] * (image % 2)
        crowds = (("a", (0, 0, 35, 35)),) * (image % 2)
        truth.append(replace(sample(*((names[c], b) for c, b in real)), crowds=crowds))
        found.append(detections(*sorted(guesses, key=lambda guess: -guess[2])))
        for entries, objects in ((annotations, [(b, c, 1) for c, b in real]), (results, guesses)):
            for (x0, y0, x1, y1), c, score in objects:
                entry = {"image_id": image, "category_id": c, "bbox": [x0, y0, x1 - x0, y1 - y0]}
                entries.append(
                    entry | {"id": len(entries) + 1, "score": score, "area": 1, "iscrowd": 0}
                )

    reference = COCO()
    reference.dataset = {
        "info": {},
        "images": [{"id": i} for i in range(6)],
        "categories": [{"id": i} for i in range(3)],
        "annotations": annotations,
    }
    reference.createIndex()
    judge = COCOeval(reference, reference.loadRes(results), "bbox")
    judge.evaluate()
    judge.accumulate()
    judge.summarize()
    scores = Scorer(names, truth, found).evaluation(0.5)
    assert [scores[key] for key in ("map", "map50", "map75")] == pytest.approx(judge.stats[:3])
