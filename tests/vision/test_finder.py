"""Finding a class that the locator has learned to ignore."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import ImageDraw
from scenes import draw_scene, voc_xml

from orthokeep import vision
from orthokeep.core.memory.statistics import Tally
from orthokeep.vision.data import Sample
from orthokeep.vision.families.cells import STRIDES, Grid, Located
from orthokeep.vision.families.detector.geometry import grid_of
from orthokeep.vision.families.finder import EXTRA, Finder, decoded, encoded, inputs_of
from orthokeep.vision.families.types import Objects
from orthokeep.vision.head import cells
from orthokeep.vision.lesson import finding
from orthokeep.vision.runtime.detections import Detections, Labels
from orthokeep.vision.runtime.scoring import Scorer

GRID = grid_of([torch.zeros(64 // stride, 96 // stride) for stride in STRIDES])
NUMPY_GRID = Grid(*(part.numpy() for part in GRID))


def with_badges(folder, count, seed, labelled):
    """Two shapes, the first of which carries a red badge, as a person carries a helmet."""
    folder.mkdir()
    rng = random.Random(seed)
    for index in range(count):
        image, objects = draw_scene(rng.sample(["disc", "bar"], 2), rng)
        x, y, *_ = rng.choice(objects)[1]
        ImageDraw.Draw(image).rectangle(badge := (x + 2, y, x + 16, y + 14), (255, 20, 20))
        objects = [one for one in [*objects, ("badge", badge)] if one[0] in labelled]
        image.save(folder / f"{index}.png")
        (folder / f"{index}.xml").write_text(voc_xml(objects, image.size))
    return folder


@pytest.fixture(scope="module")
def badges(tmp_path_factory, offline):
    root = tmp_path_factory.mktemp("badges")
    old = with_badges(root / "old", 150, 0, ["disc", "bar"])
    with_badges(root / "new", 24, 1, ["badge"])
    with_badges(root / "test", 40, 2, ["disc", "bar", "badge"])
    vision.train(old, root / "base", backbone="small", describer="test_vit", quick=True)
    return root


def f1_by_class(model, data):
    return {name: one["f1"] for name, one in vision.evaluate(model, data)["classes"].items()}


@pytest.mark.parametrize(("photos", "least"), [(1, 0.1), (5, 0.2), (24, 0.4)])
def test_what_was_background_inside_an_old_object_is_learned(badges, tmp_path, photos, least):
    vision.learn(badges / "base", badges / "new", tmp_path / "new", limit=photos)
    before, after = (
        f1_by_class(one, badges / "test") for one in (badges / "base", tmp_path / "new")
    )
    assert after["badge"] > least
    assert after["disc"] + after["bar"] > before["disc"] + before["bar"] - 0.15 > 1.5


def test_a_later_lesson_adds_to_a_class_and_leaves_it_alone_otherwise(
    badges, beside_a_cross, tmp_path
):
    def finder():
        return vision.load_model(path).adapter.finder_rows()

    vision.learn(badges / "base", badges / "new", path := tmp_path / "model", limit=4)
    vision.learn(path, badges / "new", path, limit=6, seed=1)
    before = finder()
    assert before.objects.tolist() == [10]
    vision.learn(path, beside_a_cross, path, limit=3)
    assert finder().objects.tolist() == [10, 3]
    assert np.array_equal(finder().scores[:1], before.scores)
    assert f1_by_class(path, badges / "test")["badge"] > 0.2


def random_view(features):
    each = [torch.randn(int((GRID.strides == stride).sum()), features) for stride in STRIDES]
    boxes = torch.cat([GRID.centres - 10, GRID.centres + 14], 1) + 4 * torch.rand(
        len(GRID.strides), 4
    )
    corners = 30 * torch.rand(3, 2)
    truth = torch.cat([corners, corners + torch.tensor([[20], [45], [90]])], 1)
    return Located(each, boxes, torch.zeros(len(boxes)), GRID), Objects(truth, torch.randperm(3))


def in_numpy(located, objects):
    features, boxes = [one.numpy() for one in located.features], located.boxes.numpy()
    return Located(features, boxes, None, NUMPY_GRID), Labels(*(part.numpy() for part in objects))


@given(st.integers(0, 99), st.integers(1, 5))
def test_the_sums_give_the_ridge_regression_on_all_cells(seed, features):
    torch.manual_seed(seed)
    views, tallies = [random_view(features) for _ in range(6)], []
    for fold in range(2):
        tallies.append(cells.CellTally([0, 2], features + EXTRA))
        for view in views[fold::2]:
            tallies[-1].add(*in_numpy(*view), views=1)
    scores, _ = cells.solved(tallies)

    for level in range(3):
        x = torch.cat([inputs_of(located)[level] for located, _ in views]).double()
        y = []
        for _, (boxes, classes) in views:
            bumps = torch.from_numpy(
                cells._bumps(NUMPY_GRID, boxes[classes.argsort()[[0, 2]]].numpy())
            )
            y.append((bumps * (bumps == bumps.amax(1, True)))[GRID.strides == STRIDES[level]])
        variances = x.var(0, correction=0)
        variances = variances + 0.05 * variances.mean()
        variances[-1] = 1 / cells._SHIFT_DAMPING
        prior = (cells._SCORE_DAMPING * len(x) * variances).sqrt().diag()
        y = F.pad(torch.cat(y), (0, 0, 0, len(prior))).double()
        wanted = torch.linalg.lstsq(torch.cat([x, prior]), y).solution
        torch.testing.assert_close(scores[:, level], wanted.T.float().numpy(), atol=1e-5, rtol=1e-3)


@given(st.integers(0, 99))
def test_the_sums_give_the_mean_score_on_the_objects(seed):
    torch.manual_seed(seed)
    trials, scores, heights = [], [0.3], [1.0]
    for _ in range(2):
        located, objects = in_numpy(*random_view(3))
        weights, tally = torch.randn(1, 3, 3 + EXTRA).numpy(), cells.CellTally([1], 3 + EXTRA)
        tally.add(located, objects, views=1)
        trials.append((weights, tally))
        for x, row in zip(inputs_of(located), weights[0], strict=True):
            scores += [*(x.astype(np.float64) @ row)]
        heights += [*cells._bumps(NUMPY_GRID, objects.boxes[objects.classes == 1])[:, 0]]
    wanted = np.average(scores, weights=heights)
    assert cells.mean_scores(trials, usual=0.3) == pytest.approx([wanted], abs=1e-4)


@pytest.mark.parametrize(
    ("names", "wanted"),
    [(["badge"], 0.6), (["badge", "badge", "disc"], 0.3), (["badge", "disc", "bar"], 0.15)],
)
def test_a_class_that_is_shown_alone_needs_a_higher_score(names, wanted, badges, monkeypatch):
    monkeypatch.setattr(finding, "mean_scores", lambda *_: np.array([0.6 / 0.85]))
    adapter = vision.load_model(badges / "base").adapter
    adapter.add_classes(["badge"])
    lesson = finding.FinderLesson(adapter, [2], folds=None)
    lesson.note(0, Sample(Path("0.png"), (20, 20), tuple(names), ((0, 0, 9, 9),) * len(names)))
    assert lesson._likely_scores({}) == pytest.approx([wanted])


def test_a_high_threshold_does_not_push_the_scale_up():
    """Confidences end at 1, so a smaller scale cannot be tried by raising the threshold past it."""
    box = (0, 0, 9, 9)
    images = [Sample(Path(f"{n}.png"), (20, 20), ("can",), (box,)) for n in range(500)]
    sure = Detections(np.array([box], np.float32), np.array([0]), np.ones(1, np.float32))
    scorers = [Scorer(["can"], images, [sure] * len(images))] * 3
    assert finding._best(scorers, "can", len(images), 0.88) == pytest.approx([0.5, 1.0])


def test_the_finders_boxes_do_not_borrow_the_objectness_of_what_holds_them(badges):
    model = vision.load_model(badges / "base")
    model.adapter.add_classes(["badge"])
    model.adapter.classifier.bias.data[-1] = 1e4
    model.adapter.finder.scores[..., -1] = 0.1
    model.adapter.finder.shifts[:, :, -1, 2:] = -1.5  # a box about a fifth as wide
    found = model(badges / "test" / "0.png", threshold=0)
    small = found.boxes[:, 2] - found.boxes[:, 0] < 8
    assert found.scores[small].max() < 0.3 < found.scores[~small].max()


def test_a_box_survives_its_encoding():
    boxes = random_view(1)[0].boxes
    torch.testing.assert_close(decoded(encoded(boxes, GRID), GRID), boxes, atol=1e-4, rtol=0)


def test_rows_are_averaged_by_their_objects():
    finder = Finder.unsolved(2, 7)
    for value, objects in ((1.0, 1), (5.0, 3)):
        rows = Finder(*(np.full_like(part[:1], value) for part in finder))
        finder = finder.blended(np.array([1]), rows._replace(objects=np.array([objects])))
    assert finder.trust.tolist() == [1, 4]
    assert np.unique(finder.scores).tolist() == [0, 4]


def test_a_tally_without_a_part_is_the_tally_of_the_rest():
    features, classes = torch.randn(30, 4).numpy(), np.arange(30) % 3
    whole, part, rest = (Tally(3, 4) for _ in range(3))
    for tally, rows in ((whole, slice(None)), (part, slice(10)), (rest, slice(10, None))):
        tally.add(features[rows], classes[rows], views=3)
    torch.testing.assert_close(vars(whole.take(part, times=-1)), vars(rest))
