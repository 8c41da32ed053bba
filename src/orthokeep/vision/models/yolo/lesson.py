"""A YOLO's lesson. The vetoes are solved at once, and the student then learns by steps."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import count, cycle, islice

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import box_iou

from orthokeep.arrays import to_numpy
from orthokeep.vision.data.boxes import as_boxes
from orthokeep.vision.devices import DepthwiseInFloat32, mixed_precision
from orthokeep.vision.models.letterbox import letterbox_in
from orthokeep.vision.models.pytorch.tensors import Example, LessonData, StepLoss, Targets
from orthokeep.vision.models.yolo.backgrounds import clutter, like_the_old_data
from orthokeep.vision.models.yolo.cells import Cells
from orthokeep.vision.models.yolo.layout import Maps
from orthokeep.vision.models.yolo.losses import MARGIN, TeacherOutputs, head_loss
from orthokeep.vision.models.yolo.mosaics import REFUTED, Mosaics, Photo
from orthokeep.vision.models.yolo.network import Extended
from orthokeep.vision.models.yolo.vetoes import solve_vetoes

_VIEWS, _TILED = 8, 5  # in a step, and how many of them are made of four photos
PHOTOS_IN_A_STEP = _VIEWS + 3 * _TILED

_CANVAS = 0.8  # of the input's sides. Smaller views give more steps in the same time.
_ERASED = 0.1
_MOST_PHOTOS = 200  # from which the vetoes and the backgrounds are made
_AS_THEY_ARE, _VETO_BATCHES, _STAND_IN_BATCHES = 64, 14, 6
_BACKGROUNDS_IN_A_STEP, _BACKGROUND_BATCHES, _BACKGROUND_BYTES = 2, 12, 40e6
_LEAST_CHANCE = 0.05  # of a background to be drawn, beside the best score that it last gave
_SAME_IOU = 0.6
_NOTING_PERIOD = 8  # steps


def start_lesson(new: Extended, old: Extended, data: LessonData) -> StepLoss | None:
    """None if the vetoes are all that the lesson needs."""
    views = _Views(new, data)
    counts = Counter(one for photo in views.photos for one in photo.classes.tolist())
    labelled = {one: counts[one] for one in data.labelled}
    solve_vetoes(new, views.plain(), views.typical(), labelled, data.unlabelled)
    taught = old.student.taught().nonzero()[:, 0].tolist()
    refuted = any(REFUTED in photo.classes for photo in views.photos)
    if not (data.labelled or {*taught} - {*data.unlabelled} or (taught and refuted)):
        return None
    activate(new, data.labelled)
    return _StudentLoss(new, old, views, data)


@torch.no_grad()
def activate(model: Extended, classes: Sequence[int]) -> None:
    """Let the student detect these: a known one as the original does, a new one as its average."""
    classes = [one for one in {*classes} if not model.student.taught()[one]]
    places, each = model.layout.taught_levels, len(model.layout.levels)
    given = [one for n, one in enumerate(model.original_class_layers()) if n % each in places]
    for own, theirs in zip(model.student.class_layers(), given, strict=True):
        for row in classes:
            for held, rows in zip(own.parameters(), theirs.parameters(), strict=True):
                held[row] = rows[row] if row < len(rows) else rows.mean(0)
            own.bias[row] -= MARGIN
    model.student.active.fill_(1)


class _Views:
    """Batches of the frozen features of a lesson's views, and of stand-ins for the old scenes."""

    def __init__(self, model: Extended, data: LessonData) -> None:
        self.model, self.device = model, model.room.device
        self.examples = [*islice(data.examples, _MOST_PHOTOS)]
        self.photos = [*map(_photo_of, self.examples)]
        self.old_photos = [*map(_photo_of, data.old_scenes)]
        self.rng = np.random.default_rng(int(torch.randint(2**31, ())))
        sides = (math.ceil(_CANVAS * side / model.cell) for side in model.room.tolist())
        self.mosaics = Mosaics(
            [model.cell * side for side in sides], self.rng, mirror=model.mirrors
        )

    def frozen(self, views: Sequence[Photo]) -> tuple[Maps, list[Targets]]:
        pixels = torch.from_numpy(np.stack([view.pixels for view in views])).to(self.device)
        objects = [Targets(*(torch.from_numpy(x).to(self.device) for x in v[1:])) for v in views]
        with mixed_precision(self.device):
            return self.model.frozen(pixels), objects

    def batches(self, photos: Sequence[Photo], tiled: int = 0) -> Iterator[list[Photo]]:
        each = cycle(photos)
        while photos:
            yield [self.mosaics.view(each, tiled=number < tiled) for number in range(_VIEWS)]

    def plain(self) -> Iterator[tuple[Maps, list[Targets]]]:
        """The photos as Ultralytics will show them, and then varied."""
        for example, photo in zip(self.examples[:_AS_THEY_ARE], self.photos, strict=False):
            boxes = photo.boxes + as_boxes(letterbox_in(example.inputs).corner * 2)
            yield self.frozen([Photo(to_numpy(example.inputs[0][0]), boxes, photo.classes)])
        yield from map(self.frozen, islice(self.batches(self.photos), _VETO_BATCHES))

    def typical(self) -> Iterator[Maps]:
        """The lesson's photos with the old data's statistics, and any real old ones."""
        for batch in islice(self.batches(self.photos), _STAND_IN_BATCHES):
            yield self._stand_in(batch)
        for batch in islice(self.batches(self.old_photos), 2 * _STAND_IN_BATCHES):
            yield self.frozen(batch)[0]

    def backgrounds(self) -> Iterator[Maps]:
        """Without end. They show no new object, and most are real if there are old photos."""
        own, real = self.batches(self.photos, _VIEWS // 2), self.batches(self.old_photos)
        nothing, size = self.photos[0][1:], (self.mosaics.width, self.mosaics.height)
        for stride in cycle([None, 4, 8]):
            yield from (self.frozen(batch)[0] for batch in islice(real, 2))
            drawn = (Photo(clutter(*size, self.rng), *nothing) for _ in range(_VIEWS))
            yield self._stand_in(next(own) if stride else [*drawn], stride)

    def _stand_in(self, batch: Sequence[Photo], shuffled_stride: int | None = None) -> Maps:
        with like_the_old_data(self.model, shuffled_stride):
            return self.frozen(batch)[0]


def _photo_of(example: Example) -> Photo:
    letterbox = letterbox_in(example.inputs)
    boxes = letterbox.to_scaled(torch.cat([example.objects.boxes, example.refuted]))
    classes = F.pad(example.objects.classes, (0, len(example.refuted)), value=REFUTED)
    return Photo(*map(to_numpy, (letterbox.unpadded(example.inputs[0][0]), boxes, classes)))


class _StudentLoss:
    """Each step has fresh views of the photos, and the backgrounds that fool the student most."""

    def __init__(self, new: Extended, old: Extended, views: _Views, data: LessonData) -> None:
        self.new, self.old, self.views, self.steps = new, old, views, count()
        (self.taught,) = new.student.taught().nonzero().T
        self.places = new.student.taught().cumsum(0) - 1  # of each class among the taught ones
        self.unlabelled = torch.isin(self.taught, self.taught.new_tensor([*data.unlabelled]))
        self.backgrounds: list[tuple[Maps, list[TeacherOutputs] | None]] = []
        room = _BACKGROUND_BYTES * (2 if views.old_photos else 1)
        for maps in islice(
            views.backgrounds(), _BACKGROUND_BATCHES * (2 if views.old_photos else 1)
        ):
            kept = self._teacher(maps) if (self.taught < old.outputs).any() else None
            read = {row: maps[row] for row in new.student.reads}
            self.backgrounds += [
                (
                    {row: own[image : image + 1] for row, own in read.items()},
                    kept
                    and [TeacherOutputs(*(x[image : image + 1] for x in head)) for head in kept],
                )
                for image in range(_VIEWS)
            ]
            if (room := room - sum(own.nbytes for own in read.values())) < 0:
                break
        self.hardness = torch.full([len(self.backgrounds)], 100.0)  # Each is tried early.

    def __call__(self, batch: Sequence[Example]) -> Tensor:
        photos, mosaics = cycle([*map(_photo_of, batch)]), self.views.mosaics
        views = [mosaics.view(photos, tiled=n < _TILED, erased=_ERASED) for n in range(_VIEWS)]
        maps, objects = self.views.frozen(views)
        chosen = torch.multinomial(self.hardness + _LEAST_CHANCE, _BACKGROUNDS_IN_A_STEP)
        behind, kept_behind = zip(*(self.backgrounds[one] for one in chosen), strict=True)
        noting = next(self.steps) % _NOTING_PERIOD == 0
        student, inputs = self.new.student, {}
        for row in student.reads:
            joined = torch.cat([one[row] for one in (maps, *behind)])
            inputs[row] = joined.contiguous(memory_format=torch.channels_last)
        with (
            student.noting_moments() if noting else nullcontext(),
            mixed_precision(self.views.device),
            DepthwiseInFloat32(),
        ):
            heads = [one._replace(logits=one.logits[..., self.taught]) for one in student(inputs)]
        self.hardness[chosen] = heads[0].logits[_VIEWS:].detach().amax((1, 2)).sigmoid().cpu()

        kept: Sequence[TeacherOutputs | None] = [None] * len(heads)
        if kept_behind[0]:
            here = self._kept_in(maps, objects, heads)
            kept = [
                TeacherOutputs(*map(torch.cat, zip(*own, strict=True)))
                for own in zip(here, *kept_behind, strict=True)
            ]
        real = [
            Targets(boxes[classes != REFUTED], self.places[classes[classes != REFUTED]])
            for boxes, classes in objects
        ]
        losses = [head_loss(one, number, real, kept[number]) for number, one in enumerate(heads)]
        return torch.stack(losses).sum()

    @torch.no_grad()
    def _kept_in(
        self, maps: Maps, objects: Sequence[Targets], now: Sequence[Cells]
    ) -> list[TeacherOutputs]:
        """In the lesson's photos, it holds for unlabelled classes, and not on labelled objects."""
        if not self.unlabelled.any():
            return [TeacherOutputs(one.logits[:_VIEWS] * 0, one.sides[:_VIEWS] * 0) for one in now]
        kept = self._teacher(maps)
        for (scores, sides), cells in zip(kept, now, strict=True):
            scores *= self.unlabelled
            for image, (boxes, _) in enumerate(objects):
                (firing,) = (scores[image].amax(1) > 0.01).nonzero().T
                theirs = cells._replace(sides=sides).boxes(image, firing)
                scores[image, firing[(box_iou(theirs, boxes) > _SAME_IOU).any(1)]] = 0
        return kept

    @torch.no_grad()
    def _teacher(self, maps: Maps) -> list[TeacherOutputs]:
        """The old student's answers, and for the classes that it lacked the original's scores."""
        old, padding = self.old, (0, self.new.outputs - self.old.outputs)
        with mixed_precision(self.views.device):
            heads: list[Cells] = old.student(maps)
            scores = [(head.logits + MARGIN).sigmoid() for head in heads]
            if not old.student.taught()[self.taught[self.taught < old.outputs]].all():
                theirs = old.original_cells(maps).logits[:, : scores[0].shape[1]].sigmoid()
                scores[0] = scores[0].where(old.student.taught(), theirs)
        return [
            TeacherOutputs(F.pad(own, padding)[..., self.taught], head.sides)
            for own, head in zip(scores, heads, strict=True)
        ]
