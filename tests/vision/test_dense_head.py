"""Finding a class that the box head has learned to ignore."""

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
from orthokeep.core.memory.statistics import RunningStatistics
from orthokeep.vision.data import Sample
from orthokeep.vision.data.boxes import Detections
from orthokeep.vision.learning.solved import dense_head, least_squares
from orthokeep.vision.models.cells import (
    EXTRA,
    STRIDES,
    CellOutputs,
    DenseHead,
    DenseSettings,
    Grid,
    decoded,
    encoded,
    inputs_of,
)
from orthokeep.vision.models.pytorch.geometry import grid_of
from orthokeep.vision.models.pytorch.tensors import Targets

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
    def head():
        return vision.load_model(path).adapter.dense_head()

    vision.learn(badges / "base", badges / "new", path := tmp_path / "model", limit=4)
    vision.learn(path, badges / "new", path, limit=6, seed=1)
    before = head()
    assert before.objects.tolist() == [10]
    vision.learn(path, beside_a_cross, path, limit=3)
    assert head().objects.tolist() == [10, 3]
    assert np.array_equal(head().scores[:1], before.scores)
    assert f1_by_class(path, badges / "test")["badge"] > 0.2


def random_view(features):
    each = [torch.randn(int((GRID.strides == stride).sum()), features) for stride in STRIDES]
    boxes = torch.cat([GRID.centres - 10, GRID.centres + 14], 1) + 4 * torch.rand(
        len(GRID.strides), 4
    )
    corners = 30 * torch.rand(3, 2)
    truth = torch.cat([corners, corners + torch.tensor([[20], [45], [90]])], 1)
    return CellOutputs(each, boxes, torch.zeros(len(boxes)), GRID), Targets(
        truth, torch.randperm(3)
    )


def in_numpy(cell_outputs, objects):
    features, boxes = [one.numpy() for one in cell_outputs.features], cell_outputs.boxes.numpy()
    return CellOutputs(features, boxes, None, NUMPY_GRID), Detections.labelled(
        *(part.numpy() for part in objects)
    )


@given(st.integers(0, 99), st.integers(1, 5), st.sampled_from([0, 10]), st.sampled_from([0, 60]))
def test_the_sums_give_the_ridge_regression_on_all_cells(seed, features, emphasis, few_images):
    settings = DenseSettings(emphasis=emphasis, few_images=few_images)
    torch.manual_seed(seed)
    views, equations = [random_view(features) for _ in range(6)], []
    for fold in range(2):
        equations.append(least_squares.NormalEquations([0, 2], features + EXTRA, settings))
        for view in views[fold::2]:
            equations[-1].add(*in_numpy(*view), views=1)
    scores, _ = least_squares.solved(equations)

    for level in range(3):
        x = torch.cat([inputs_of(cell_outputs)[level] for cell_outputs, _ in views]).double()
        y = []
        for _, (boxes, classes) in views:
            bumps = torch.from_numpy(
                least_squares._bumps(NUMPY_GRID, boxes[classes.argsort()[[0, 2]]].numpy())
            )
            y.append((bumps * (bumps == bumps.amax(1, True)))[GRID.strides == STRIDES[level]])
        variances = x.var(0, correction=0)
        variances = variances + 0.05 * variances.mean()
        variances[-1] = 1 / settings.shift_damping
        damping = settings.score_damping * (1 + few_images / len(views))
        prior = (damping * len(x) * variances).sqrt().diag()
        roots = (1 + emphasis * torch.cat(y).amax(1, True)).sqrt()
        x, y = x * roots, F.pad(torch.cat(y) * roots, (0, 0, 0, len(prior))).double()
        wanted = torch.linalg.lstsq(torch.cat([x, prior]), y).solution
        torch.testing.assert_close(scores[:, level], wanted.T.float().numpy(), atol=2e-4, rtol=1e-3)


@given(st.integers(0, 99))
def test_the_sums_give_the_mean_score_on_the_objects(seed):
    torch.manual_seed(seed)
    trials, scores, heights = [], [0.3], [1.0]
    for _ in range(2):
        cell_outputs, objects = in_numpy(*random_view(3))
        weights, running = (
            torch.randn(1, 3, 3 + EXTRA).numpy(),
            least_squares.NormalEquations([1], 3 + EXTRA),
        )
        running.add(cell_outputs, objects, views=1)
        trials.append((weights, running))
        for x, row in zip(inputs_of(cell_outputs), weights[0], strict=True):
            scores += [*(x.astype(np.float64) @ row)]
        heights += [*least_squares._bumps(NUMPY_GRID, objects.boxes[objects.classes == 1])[:, 0]]
    wanted = np.average(scores, weights=heights)
    assert least_squares.mean_scores(trials, usual=0.3) == pytest.approx([wanted], abs=1e-4)


@pytest.mark.parametrize(
    ("names", "wanted"),
    [(["badge"], 0.6), (["badge", "badge", "disc"], 0.3), (["badge", "disc", "bar"], 0.15)],
)
def test_a_class_that_is_shown_alone_needs_a_higher_score(names, wanted, badges, monkeypatch):
    monkeypatch.setattr(dense_head, "mean_scores", lambda *_: np.array([0.6 / 0.85]))
    adapter = vision.load_model(badges / "base").adapter
    adapter.add_classes(["badge"])
    lesson = dense_head.DenseHeadLesson(adapter, [2])
    lesson.note(0, Sample(Path("0.png"), (20, 20), tuple(names), ((0, 0, 9, 9),) * len(names)))
    assert lesson._likely_scores() == pytest.approx([wanted])


def test_the_dense_heads_boxes_do_not_borrow_the_objectness_of_what_holds_them(badges):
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
    head = DenseHead.unsolved(2, 7)
    for value, objects in ((1.0, 1), (5.0, 3)):
        rows = DenseHead(*(np.full_like(part[:1], value) for part in head))
        head = head.blended(np.array([1]), rows._replace(objects=np.array([objects])))
    assert head.trust.tolist() == [1, 4]
    assert np.unique(head.scores).tolist() == [0, 4]


def test_sums_without_a_part_are_those_of_the_others():
    features, classes = torch.randn(30, 4).numpy(), np.arange(30) % 3
    whole, part, rest = (RunningStatistics(3, 4) for _ in range(3))
    for running, rows in ((whole, slice(None)), (part, slice(10)), (rest, slice(10, None))):
        running.add(features[rows], classes[rows], views=3)
    torch.testing.assert_close(vars(whole.take(part, times=-1)), vars(rest))
