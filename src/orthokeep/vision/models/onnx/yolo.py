"""A YOLO, as it learns in ONNX Runtime.

The whole YOLO is frozen, and goes on detecting its classes. Each class that a lesson labels gets a
row in the dense head. The class head names nothing here: it weighs a box's class against its
rivals, which for the YOLO's own boxes are the corrections of that class.

Two outputs come before the YOLO's, and have a mean in the class head like any other. One stands for
the old scenes, which no lesson shows, and one for what lessons show without a label.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import ModelProto
from PIL import Image
from typing_extensions import Self

from orthokeep.arrays import Floats, Named
from orthokeep.core.memory.statistics import RunningStatistics
from orthokeep.vision.data.boxes import Detections, as_boxes, overlaps
from orthokeep.vision.models.cells import DENSE_HEAD, CellOutputs, DenseHead, DenseSettings, Grid
from orthokeep.vision.models.letterbox import Letterbox, letterbox_in
from orthokeep.vision.models.onnx.adapters import Exported
from orthokeep.vision.models.onnx.graphs import extended, floats, with_metadata
from orthokeep.vision.models.onnx.learnable import HEAD, Learnable
from orthokeep.vision.models.onnx.sessions import planes_of
from orthokeep.vision.models.onnx.ultralytics import metadata_for
from orthokeep.vision.models.outputs import REMOVED, class_ids, destinations, reported
from orthokeep.vision.models.protocols import DenseSolvable, Replica
from orthokeep.vision.models.settings import Traits

BACKGROUNDS = [f"{REMOVED}the old scenes", f"{REMOVED}what has no label"]
OLD_SCENES, UNLABELLED = range(2)
TAUGHT = "finder.outputs"  # those that have a row in the dense head
OVERRULES = "classifier.overrules"  # for each output, the one that it corrects, or −1
MARGINS = "classifier.margins"  # by which an output must beat the old scenes to overrule another

_UNLABELLED_BOXES, _APART_IOU = 12, 0.3  # of an image, and from its labels
_FEW = 700  # such boxes in all, from which on the class head needs little damping
_CUT = 0.76  # from which an output overrules, on the way from the old scenes' mean to its own
_NEAR = 0.35  # of the squared distance to the old scenes
_ABSENT = f"{REMOVED}absent "
_SUREST = 1 - 1e-6


class ExportedYolo(DenseSolvable, Exported):
    traits = Traits(background=len(BACKGROUNDS), scales_frames=True, smooths=False)
    names_every_object = False
    dense_settings = DenseSettings(
        0.06, 500, few_images=60, emphasis=10, usual_score=0.3, most_cells=320
    )
    trained = 0
    keeps_ram = True
    shares_its_stem = True

    def __init__(self, parts: Learnable) -> None:
        super().__init__(parts)
        assert parts.about.letterbox
        self._room, self._cell = parts.about.letterbox

    # Detecting.

    def input_side(self, size: tuple[int, int]) -> int:
        letterbox = Letterbox.of(*size, self._room, self._cell)
        return max(letterbox.scaled_width, letterbox.scaled_height)

    def _letterbox(self, image: Any) -> Letterbox:
        return Letterbox.of(image.shape[1], image.shape[0], self._room, self._cell)

    def pixels(self, image: Image.Image) -> Floats:
        array = np.asarray(image)
        return planes_of(self._letterbox(array).pixels(array))

    def prepare_images(self, images: Sequence[Any]) -> list[Any]:
        arrays: list[Any] = [*map(np.asarray, images)]
        return [*super().prepare_images(arrays), np.array([*map(self._letterbox, arrays)])]

    def _run(self, graph: str, inputs: Sequence[Floats], more: Named) -> list[Any]:
        return super()._run(graph, inputs[:-1], more)

    def detections(self, inputs: Sequence[Floats]) -> Detections:
        boxes, outputs, scores = self._run("head", inputs, self.head_inputs())
        found = Detections(letterbox_in(inputs).to_image(boxes), outputs, scores)
        return found.at(scores > 0)

    def head_inputs(self) -> Named:
        solved = np.asarray(self._weights[HEAD[0]].any(1))
        solved[: len(BACKGROUNDS)] = True
        return self._weights | {
            "solved": np.flatnonzero(solved),
            "destinations": destinations(self.classes),
        }

    def embeddings(self, inputs: Sequence[Floats], boxes: Sequence[Floats]) -> Floats:
        return super().embeddings(inputs, [*map(letterbox_in(inputs).to_input, boxes)])

    def cells(self, inputs: Sequence[Floats]) -> CellOutputs:
        *features, boxes, logits, centres, strides = self._run("cells", inputs, {})
        corner = as_boxes(letterbox_in(inputs).corner * 2)
        return CellOutputs(features, boxes - corner, logits, Grid(centres - corner[:, :2], strides))

    # Learning.

    def examples(self, inputs: Any, labels: Detections, pseudo_labelled: Detections) -> Detections:
        """The YOLO's own objects too, since its statistics start with none, and its faint boxes."""
        faint = letterbox_in(inputs).to_image(self._run("proposed", inputs, {})[0])
        faint = faint[:_UNLABELLED_BOXES]
        faint = faint[(overlaps(faint, pseudo_labelled.boxes) < _APART_IOU).all(1)]
        classes = np.append(pseudo_labelled.classes, np.full(len(faint), UNLABELLED))
        return Detections.labelled(np.concatenate([pseudo_labelled.boxes, faint]), classes)

    def solve_head(self, running: RunningStatistics) -> None:
        """Real old scenes lie about halfway between the made-up ones and any other real photos.

        An untaught class's mean is of the YOLO's own detections. It is left out if it lies near
        that of objects which are known to be none, since those detections were false too.
        """
        few = _FEW / max(running.counts[UNLABELLED], _UNLABELLED_BOXES)
        head = running.solved(self.head_damping * (1 + few), unbiased=False)
        logits = head(running.sums / running.counts.clip(min=1e-9)[:, None])
        leads = (logits.diagonal()[:, None] - logits).clip(min=0)  # each at its own mean
        for output, said in enumerate(self._weights[OVERRULES].astype(np.int64)):
            guessed = self.classes[output].startswith(_ABSENT) and said not in self._weights[TAUGHT]
            if guessed and leads[output, said] < _NEAR * leads[output, OLD_SCENES]:
                head.weight[said] = 0
        self.set_head(head)
        self.assign({MARGINS: (2 * _CUT - 1) * leads[:, OLD_SCENES]})

    def add_classes(self, names: Sequence[str]) -> None:
        Exported.add_classes(self, names)
        for name, value in (OVERRULES, -1), (MARGINS, 0):
            self.assign({name: np.append(self._weights[name], [value] * len(names))})

    def add_correction(self, name: str, said: int, *, absent: bool) -> None:
        self.add_classes([_ABSENT + self.classes[said] if absent else name])
        self._weights[OVERRULES][-1] = said

    def dense_head(self) -> DenseHead:
        """With a row for every output. Only those that are solved are stored."""
        scores, shifts, _, objects = (self._weights.get(name) for name in DENSE_HEAD)
        assert scores is not None
        whole = DenseHead.unsolved(len(self.classes), scores.shape[2])
        taught = self._weights[TAUGHT].astype(np.int64)
        whole.scores[taught], whole.shifts[taught], whole.objects[taught] = scores, shifts, objects
        return whole

    def set_dense_head(self, rows: DenseHead) -> None:
        taught = np.flatnonzero(rows.objects) if rows.objects.any() else np.array([OLD_SCENES])
        parts = dict(zip(DENSE_HEAD, rows.at(taught), strict=True))
        self.assign({name: parts[name] for name in parts.keys() & self._weights} | {TAUGHT: taught})

    def merge(self, replicas: Sequence[Replica[Self]]) -> None:
        super().merge(replicas)
        overrules = self._weights[OVERRULES].copy()
        for one in replicas:
            places = np.array([*one.outputs, -1])
            overrules[one.outputs] = places[one.adapter._weights[OVERRULES].astype(np.int64)]
        self.assign({OVERRULES: overrules})

    # Its file.

    def _surrounded(self, network: ModelProto) -> ModelProto:
        """As Ultralytics' exports with NMS. Its one threshold gets the effect of each class's."""
        own = np.append(self.threshold, self.output_thresholds()).clip(1 - _SUREST, _SUREST)
        usual, *odds = own.astype(np.float64) / (1 - own)
        ids = class_ids(self.classes)
        after = f"""
            factors = Constant<value_floats={floats(usual / np.array(odds) * (ids >= 0))}>()
            factor = Gather(factors, ranked_outputs)
            one = Constant<value_float=1.0>()
            against = Sub(one, ordered)
            weighted = Mul(ordered, factor)
            total = Add(weighted, against)
            scores = Div(weighted, total)
            class_ids = Constant<value_floats={floats(ids.clip(0))}>()
            classes = Gather(class_ids, ranked_outputs)
            first = Constant<value_ints=[0]>()
            second = Constant<value_ints=[1]>()
            score_column = Unsqueeze(scores, second)
            class_column = Unsqueeze(classes, second)
            rows = Concat<axis=1>(ranked_corners, score_column, class_column)
            output0 = Unsqueeze(rows, first)
        """
        ports = "(float[1, 3, height, width] images) => (float[1, objects, 6] output0)"
        graph = extended(network, ports, "pixels = Identity(images)", after)
        for key, value in metadata_for(reported(self.classes), self._room, self._cell).items():
            graph.metadata_props.add(key=key, value=value)
        return with_metadata(graph, threshold=self.threshold, image_size=max(self._room))
