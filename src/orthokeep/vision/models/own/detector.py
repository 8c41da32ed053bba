"""The detector that `train` makes by default.

All of it is frozen once it is trained, but for three linear layers. A lesson solves two of them:
the class head (`classifier`) and the dense head (`finder`). The third, a `correction` of the
objectness, moves only in a lesson by steps. These attributes' names are keys in stored files, as is
`describer` for the embedding backbone.
"""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn
from typing_extensions import Self

from orthokeep.arrays import digest_of, to_numpy, to_torch
from orthokeep.errors import InputError
from orthokeep.io.tensorfile import Section
from orthokeep.vision.data.scaling import canvas_of
from orthokeep.vision.models.cells import (
    DENSE_HEAD,
    EXTRA,
    MIN_OBJECTNESS,
    STRIDES,
    CellOutputs,
    DenseHead,
    Grid,
    decoded,
    encoded,
    inputs_of,
)
from orthokeep.vision.models.own.backbones import Backbone, make_backbone
from orthokeep.vision.models.own.common import Header, OwnDetector
from orthokeep.vision.models.own.embedding import EMBEDDING_STRIDE, FINE, EmbeddingBackbone
from orthokeep.vision.models.own.export import MOST_DETECTIONS, MOST_PROPOSALS
from orthokeep.vision.models.own.learnable import detector_parts
from orthokeep.vision.models.own.losses import objectness_term
from orthokeep.vision.models.own.pyramid import RARE, WIDTH, Pyramid, at_cells, boxes_from
from orthokeep.vision.models.protocols import DenseSolvable, LearnableExportable
from orthokeep.vision.models.pytorch.adapter import learning_parameters, load_weights
from orthokeep.vision.models.pytorch.class_rows import pooling_of
from orthokeep.vision.models.pytorch.geometry import (
    best_of_their_class,
    distinct,
    grid_of,
    overlap,
    resampled,
)
from orthokeep.vision.models.pytorch.pooling import jittered
from orthokeep.vision.models.pytorch.tensors import Loss, Targets, Term, signed_sum
from orthokeep.vision.models.registry import register
from orthokeep.vision.models.settings import Traits

if TYPE_CHECKING:
    from orthokeep.vision.models.onnx.learnable import Learnable

_MOST_CHANNELS = 128  # that later layers read of each of the backbone's two finer maps
_MOST_FOUND = 100  # of the dense head's boxes
_AGREED_IOU = 0.5
_DAMPING_EACH = 1 / 3000  # of the class head, for each input, since more of them fit more noise
_EVIDENCE = 2.0  # the power of a cell's confidence in a class, in that class's probability


class _Header(Header):
    describer: str | None
    overhead: bool
    added: NonNegativeInt  # how many of the classes, the last ones, have a row in the dense head
    patch_stride: PositiveInt = 24  # of the embedding backbone. Version 2 has no other.


class _Maps(NamedTuple):
    """What `prepare` gives, by its source."""

    mixed: Sequence[Tensor]
    for_boxes: Sequence[Tensor]
    for_scores: Sequence[Tensor]
    backbone: Sequence[Tensor]
    embeddings: Sequence[Tensor]

    @classmethod
    def of(cls, inputs: Sequence[Tensor]) -> "_Maps":
        return cls(inputs[:3], inputs[3:6], inputs[6:9], inputs[9:11], inputs[11:])


class _Candidates(NamedTuple):
    boxes: Tensor
    confidence: Tensor  # (boxes, classes), as are the next two
    evidence: Tensor  # what the box's cell says about the class
    allowed: Tensor  # 0 for a class that the box cannot have


class DenseHeadLayer(nn.Module):
    scores: Tensor
    shifts: Tensor
    trust: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        for name, part in DenseHead.unsolved(0, features + EXTRA)._asdict().items():
            self.register_buffer(name, to_torch(part))

    def forward(self, cell_outputs: CellOutputs) -> tuple[Tensor, Tensor]:
        """Each cell's own score for each class, and its box for the likeliest of them."""
        weights = torch.cat([self.scores[..., None], self.shifts], 3).permute(1, 2, 0, 3).flatten(2)
        inputs = inputs_of(cell_outputs)
        outputs = torch.cat([x @ weights[level] for level, x in enumerate(inputs)])
        scores = outputs[:, ::5]
        columns = 5 * scores.argmax(1, keepdim=True) + torch.arange(1, 5, device=scores.device)
        codes = encoded(cell_outputs.boxes, cell_outputs.grid) + outputs.gather(1, columns)
        return scores, decoded(codes, cell_outputs.grid)


@register
class TunedDetector(DenseSolvable, OwnDetector, LearnableExportable):
    traits = Traits(background=0, stride=STRIDES[-1], zoom=(0.6, 1.45))
    file_versions = 2, 3
    same_object_iou = 1.0  # its proposals are already without repeats

    def __init__(
        self,
        backbone: Backbone,
        classes: Sequence[str],
        image_size: int,
        describer: str | None = None,
        *,
        download: bool = False,
        patch_stride: int = FINE,
    ) -> None:
        super().__init__(backbone, classes, image_size)
        side, _ = canvas_of([(image_size, image_size)], STRIDES[-1])
        self.pyramid = Pyramid(backbone.channels)
        self.to(memory_format=torch.channels_last)
        self.describer = (
            EmbeddingBackbone(describer, side, patch_stride, download=download)
            if describer
            else None
        )
        embeddings = self.describer.channels if self.describer else []
        shared = 3 * WIDTH + sum(min(count, _MOST_CHANNELS) for count in backbone.channels[:2])
        self.classifier = nn.Linear(shared + sum(embeddings), len(classes))
        self.head_damping = _DAMPING_EACH * self.classifier.in_features
        self.finder = DenseHeadLayer(shared + sum(embeddings[-1:]))
        self.correction = nn.Linear(shared + sum(embeddings[-1:]), 1)
        for parameter in self.correction.parameters():
            nn.init.zeros_(parameter)
        self.eval()

    @property
    def overhead(self) -> bool:
        """Whether its objects have no top and bottom, as under a camera that looks down."""
        return 1 in self.traits.mirrors

    @overhead.setter
    def overhead(self, value: bool) -> None:
        self.traits = replace(self.traits, mirrors=(0, 1) if value else (0,))

    def learning(self) -> list[nn.Module]:
        return [self.correction, self.classifier]

    def _frozen(self) -> list[nn.Module]:
        return [self.backbone, self.pyramid, *filter(None, [self.describer])]

    @cached_property
    def frozen_key(self) -> str:
        return digest_of(self.pyramid.state_dict()).hex()  # it was trained with its backbone

    @torch.no_grad()
    def freeze(self) -> None:
        """End its training. The frozen weights are rounded as its file will round them."""
        # The correction takes over the objectness's prior, so that a change in it has a scale.
        moved = RARE - self.correction.bias
        self.correction.bias.add_(moved)
        for layer in self.pyramid.objectness:
            layer.get_parameter("bias").sub_(moved)
        for part in self._frozen():
            for parameter in part.eval().requires_grad_(False).parameters():
                parameter.copy_(_stored(parameter))
        vars(self).pop("frozen_key", None)

    def copy(self) -> "TunedDetector":
        """A detector that can learn by itself. The frozen parts are shared."""
        return deepcopy(self, {id(part): part for part in self._frozen()})

    def prepare(self, images: Tensor) -> list[Tensor]:
        maps = self.backbone(images)
        mixed, for_boxes, for_scores = self.pyramid(maps)
        finer = [level[:, :_MOST_CHANNELS] for level in maps[:2]]
        embeddings = self.describer(images) if self.describer else []
        return [*mixed, *for_boxes, *for_scores, *finer, *embeddings]

    def class_head_maps(self, inputs: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[int]]:
        maps = _Maps.of(inputs)
        strides = [*STRIDES, *STRIDES[:2], *[EMBEDDING_STRIDE] * len(maps.embeddings)]
        return [*maps.for_scores, *maps.backbone, *maps.embeddings], strides

    def cell_outputs(self, inputs: Sequence[Tensor]) -> CellOutputs:
        maps, features = _Maps.of(inputs), []
        others = [*zip(maps.backbone, STRIDES, strict=False)]
        others += [(last, EMBEDDING_STRIDE) for last in maps.embeddings[-1:]]
        for *own, stride in zip(maps.mixed, maps.for_boxes, maps.for_scores, STRIDES, strict=True):
            parts = [*own, *(resampled(one, theirs, stride) for one, theirs in others)]
            features.append(torch.cat([part[0].movedim(0, 2) for part in parts], 2).flatten(0, 1))
        grid = grid_of(maps.mixed)
        boxes = boxes_from(self.pyramid.side_logits(maps.for_boxes)[0], grid)
        logits = at_cells(self.pyramid.objectness, maps.for_scores)[0]
        logits = logits + torch.cat([self.correction(level) for level in features])
        return CellOutputs(features, boxes, logits[:, 0], grid)

    @torch.no_grad()
    def cells(self, inputs: Sequence[Tensor]) -> CellOutputs:
        features, boxes, logits, grid = self.cell_outputs(inputs)
        return CellOutputs(
            [*map(to_numpy, features)],
            to_numpy(boxes),
            to_numpy(logits),
            Grid(*map(to_numpy, grid)),
        )

    @torch.no_grad()
    def detect(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Everything in one image that might be an object, the surest first."""
        return self.ranked(inputs, pooling_of(self.classes))

    def ranked(
        self, inputs: Sequence[Tensor], pooling: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        boxes, objectness, probabilities = self._proposals(inputs, pooling, fixed=False)
        probability, classes = probabilities.max(1)
        scores, order = (objectness * probability.sqrt()).sort(descending=True)
        kept = order[scores > 0]
        return boxes[kept], classes[kept], scores[scores > 0]

    def fixed_proposals(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        boxes, objectness, probabilities = self._proposals(
            inputs, pooling_of(self.classes), fixed=True
        )
        rows = (0, MOST_PROPOSALS - boxes.shape[0])
        return (
            F.pad(boxes, (0, 0, *rows)),
            F.pad(objectness, rows),
            F.pad(probabilities, (0, 0, *rows)),
        )

    def _proposals(
        self, inputs: Sequence[Tensor], pooling: Tensor | None, *, fixed: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        boxes, confidence, evidence, allowed = self._candidates(
            self.cell_outputs(inputs), fixed=fixed
        )
        logits = (
            self.classify(inputs, [boxes]) + _EVIDENCE * evidence.clamp(MIN_OBJECTNESS, 1.0).log()
        )
        probabilities = logits.softmax(1) * allowed
        if pooling is not None:
            confidence = (confidence * probabilities) @ pooling.to(probabilities)
            probabilities = probabilities @ pooling.to(probabilities)
            confidence = confidence / (probabilities + 1e-30)
        probability, classes = probabilities.max(1)
        objectness = confidence.gather(1, classes[:, None])[:, 0].clamp(0.0, 1.0)
        kept = best_of_their_class(boxes, classes, objectness * probability.sqrt())
        return (boxes, objectness * kept, probabilities)

    def _candidates(self, cell_outputs: CellOutputs, *, fixed: bool) -> _Candidates:
        """The box head's boxes, which may be of any class, and then the dense head's.

        The dense head helps to classify every box, but vouches only for its own. The others may be
        a mere part of a new object, or something that holds one.
        """
        objectness, rows = cell_outputs.logits.sigmoid(), self.finder.trust.shape[0]
        trained = self.classifier.bias.shape[0] - rows  # by their shapes, which an export follows
        boxes, cells, real = distinct(
            cell_outputs.boxes, objectness, MOST_PROPOSALS, MOST_DETECTIONS, fixed=fixed
        )
        by_box_head = objectness[:, None] * F.pad(self.finder.trust, (trained, 0), value=1.0)
        confidence = by_box_head[cells] * real[:, None]
        if not rows:
            return _Candidates(boxes, confidence, confidence, torch.ones_like(confidence))
        scores, adjusted = self.finder(cell_outputs)
        found, own, real = distinct(
            adjusted, scores.amax(1), MOST_DETECTIONS, _MOST_FOUND, fixed=fixed
        )
        agreed = overlap(cell_outputs.boxes, adjusted)[:, None] >= _AGREED_IOU
        added = (scores + by_box_head[:, trained:] * agreed)[own] * real[:, None]
        added = F.pad(added, (trained, 0))
        return _Candidates(
            torch.cat([boxes, found]),
            torch.cat([confidence, added]),
            (F.pad(scores, (trained, 0)) + by_box_head)[torch.cat([cells, own])],
            torch.cat([torch.ones_like(confidence), (added > 0).float()]),
        )

    def loss_terms(self, inputs: Sequence[Tensor], targets: Targets) -> Loss:
        logits = self.classify(inputs, [jittered(targets.boxes)])
        entropy = F.cross_entropy(logits, targets.classes, reduction="sum")
        locating = objectness_term(self.cell_outputs(inputs), targets.boxes)
        return Loss(locating, Term(entropy, len(logits), logits))

    def memory_probe(self, inputs: Sequence[Tensor], targets: Targets) -> Tensor:
        logits = self.cell_outputs(inputs).logits
        curvature = (logits.sigmoid() * (-logits).sigmoid()).detach()
        named = self.classify(inputs, [jittered(targets.boxes)])
        return signed_sum(torch.cat([logits * curvature.sqrt(), named.flatten()]))

    def learnable_graphs(self) -> "Learnable":
        from orthokeep.vision.models.onnx.learnable import Learnable  # which needs onnx

        names = [*learning_parameters(self), *DENSE_HEAD]
        return Learnable.of(
            self, *detector_parts(self), self.weights(*names), head_damping=self.head_damping
        )

    def file_header(self) -> dict[str, Any]:
        return _Header(
            **self.header().model_dump(),
            describer=self.describer.name if self.describer else None,
            overhead=self.overhead,
            patch_stride=self.describer.patch_stride if self.describer else FINE,
            added=len(self.classes) - self.trained,
        ).model_dump()

    def stored_weights(self) -> dict[str, Tensor]:
        frozen = {id(parameter) for part in self._frozen() for parameter in part.parameters()}
        weights = self.state_dict(keep_vars=True).items()
        return {name: (_stored(t) if id(t) in frozen else t).detach() for name, t in weights}

    @classmethod
    def from_section(cls, section: Section) -> Self:
        header = _Header.model_validate(section.header)
        if header.added >= len(header.classes):
            raise InputError("damaged: its dense head does not fit its classes")
        backbone = make_backbone(header.backbone, download=False)
        detector = cls(
            backbone,
            header.classes,
            header.image_size,
            header.describer,
            patch_stride=header.patch_stride,
        )
        detector.threshold, detector.overhead = header.threshold, header.overhead
        detector.set_dense_head(detector.dense_head().grown(header.added))
        detector.traits = detector.traits if header.mirror else replace(detector.traits, mirrors=())
        load_weights(detector, section)
        return detector


def _stored(weight: Tensor) -> Tensor:
    return weight.half() if weight.ndim > 1 else weight
