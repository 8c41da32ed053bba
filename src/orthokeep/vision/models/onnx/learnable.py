"""The file that `export --learnable` writes: a plain model that can be taken apart again.

Its graph is the frozen network, then a head whose weights learn. The frozen nodes are known by
their names. The metadata holds the small graphs that a lesson runs on the frozen network's feature
maps. The head is among them, with its weights as inputs.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Annotated, Any

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper
from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat

from orthokeep.arrays import Named
from orthokeep.errors import InputError
from orthokeep.vision.models.cells import DENSE_HEAD
from orthokeep.vision.models.onnx.files import Metadata, check_version, parsed
from orthokeep.vision.models.onnx.frozen import FrozenGraph
from orthokeep.vision.models.onnx.graphs import prefixed, with_metadata
from orthokeep.vision.models.onnx.preparation import Preparation, Side
from orthokeep.vision.models.outputs import reported
from orthokeep.vision.models.protocols import Predictor

KEY = "learnable"  # in the metadata
HEAD = "classifier.weight", "classifier.bias"

_VERSION = 2
_OBJECTS = DENSE_HEAD[-1]
_FROZEN = "frozen/"
_LARGE = 10_000  # numbers, from which a weight is worth a node that widens it


class About(BaseModel, frozen=True):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    version: int = _VERSION
    network: str
    outputs: Annotated[list[str], Field(min_length=1)]  # the classes, and the spare outputs
    head_damping: PositiveFloat
    mirrors: tuple[Annotated[int, Field(ge=0, le=1)], ...]
    zoom: tuple[PositiveFloat, PositiveFloat]
    maps: list[str]  # the frozen network's outputs
    weights: list[str]  # those that learn
    objects: list[NonNegativeFloat] = []  # the dense head's, which the graph has no use for
    graphs: dict[str, bytes]
    digest: str = ""  # of the frozen weights
    letterbox: tuple[tuple[Side, Side], Side] | None = None  # a YOLO's room, and its cell


@dataclass(frozen=True)
class Learnable:
    metadata: Metadata
    about: About
    frozen: FrozenGraph  # from `pixels` to the maps
    weights: Named

    @classmethod
    def of(
        cls,
        model: Predictor,
        frozen: ModelProto,
        graphs: Mapping[str, ModelProto],
        weights: Named,
        preparation: Preparation | None = None,
        **facts: Any,
    ) -> "Learnable":
        """From the traced graphs of a model in PyTorch, and `facts` for its `About`."""
        network, side = model.network_summary()
        metadata = Metadata(
            classes=reported(model.classes),
            thresholds=dict(model.class_thresholds),
            threshold=model.threshold,
            image_size=side,
            preparation=preparation,
        )
        usual: dict[str, Any] = {
            "outputs": model.classes,
            "mirrors": model.traits.mirrors,
            "zoom": model.traits.zoom,
        }
        about = About(
            network=network,
            maps=[one.name for one in frozen.graph.output],
            weights=[],
            graphs={name: _loosened(one).SerializeToString() for name, one in graphs.items()},
            **usual | facts,
        )
        return cls(metadata, about, FrozenGraph(ModelProto()), weights).with_frozen(frozen)

    def with_frozen(self, frozen: ModelProto) -> "Learnable":
        about = self.about.model_copy(update={"digest": _digest(frozen)})
        return replace(self, about=about, frozen=FrozenGraph(prefixed(_loosened(frozen), _FROZEN)))

    def narrowed(self) -> "Learnable":
        """With each large frozen weight in 16 bits, if that changes none of its numbers."""
        frozen = parsed(self.frozen.content())
        for tensor in frozen.graph.initializer:
            array = numpy_helper.to_array(tensor)
            large = array.dtype == np.float32 and array.size >= _LARGE
            if large and np.array_equal(array, narrow := array.astype(np.float16)):
                name = tensor.name
                tensor.CopyFrom(numpy_helper.from_array(narrow, f"{name}/16"))
                frozen.graph.node.insert(
                    0, helper.make_node("Cast", [tensor.name], [name], to=TensorProto.FLOAT)
                )
        return self.with_frozen(frozen)

    @classmethod
    def read(cls, model: ModelProto, metadata: Mapping[str, Any]) -> "Learnable":
        """It uses up `model`."""
        stored = metadata[KEY]
        check_version(KEY, isinstance(stored, dict) and stored.get("version"), _VERSION)
        about, graph = About.model_validate_json(json.dumps(stored)), model.graph
        for one in about.graphs.values():
            parsed(one)
        weights = {t.name: _array(t) for t in graph.initializer if t.name in about.weights}
        for parts in (graph.node, graph.initializer):
            for index in reversed(range(len(parts))):
                if not parts[index].name.startswith(_FROZEN):
                    del parts[index]
        if weights.keys() != {*about.weights} or _digest(model) != about.digest:
            raise InputError("damaged, or changed by another program since it was exported")
        del graph.input[:], graph.output[:], model.metadata_props[:]
        graph.input.append(
            helper.make_tensor_value_info("pixels", TensorProto.FLOAT, [1, 3, None, None])
        )
        graph.output.extend(
            helper.make_tensor_value_info(n, TensorProto.FLOAT, None) for n in about.maps
        )
        if dense := weights.keys() & DENSE_HEAD:  # The graph may have one more row, unsolved.
            weights |= {name: weights[name][: len(about.objects)] for name in dense}
            weights[_OBJECTS] = np.array(about.objects, np.float32)
        if not all(np.isfinite(one).all() for one in weights.values()):
            raise InputError("damaged: its weights are not finite")
        if len(weights.get(HEAD[1], ())) != len(about.outputs):
            raise InputError("damaged: its list of outputs does not fit its network")
        return cls(Metadata.model_validate(metadata), about, FrozenGraph(model), weights)

    def joined(self, weights: Named, given: Named, outputs: Sequence[str]) -> ModelProto:
        """The frozen network but for its weights, and then the head with what it is `given`."""
        model, head = (
            self.frozen.without_weights(),
            prefixed(parsed(self.about.graphs["head"]), "head/"),
        )
        given = {name: one for name, one in given.items() if name != _OBJECTS}
        if not all(np.isfinite(one).all() for one in given.values()):
            raise InputError("not written, since its weights are not finite")
        model.graph.node.extend(head.graph.node)
        model.graph.initializer.extend(head.graph.initializer)
        model.graph.initializer.extend(numpy_helper.from_array(a, n) for n, a in given.items())
        now = {"outputs": [*outputs], "weights": [name for name in weights if name in given]}
        now["objects"] = np.asarray(weights.get(_OBJECTS, [])).tolist()
        return with_metadata(
            model, **{KEY: self.about.model_copy(update=now).model_dump(mode="json")}
        )


def _loosened(model: ModelProto) -> ModelProto:
    """Without the sizes that the exporter worked out, whose names would clash between graphs."""
    del model.graph.value_info[:]
    for port in (*model.graph.input, *model.graph.output):
        for size in port.type.tensor_type.shape.dim:
            size.ClearField("dim_param")
    return model


def _array(tensor: TensorProto) -> Any:
    return numpy_helper.to_array(tensor).copy()


def _digest(frozen: ModelProto) -> str:
    digest = sha256()
    for tensor in frozen.graph.initializer:
        digest.update(tensor.raw_data)
    return digest.hexdigest()
