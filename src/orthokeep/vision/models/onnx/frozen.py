"""A frozen network's graph, whose weights are most of a lesson's RAM unless they are kept apart."""

from collections.abc import Callable
from io import BytesIO

import numpy as np
from onnx import GraphProto, ModelProto, helper, numpy_helper

from orthokeep.arrays import Named
from orthokeep.io.spool import Spool

_LARGE = 20_000  # bytes
_GRAPH_FIELD = bytes([ModelProto.GRAPH_FIELD_NUMBER << 3 | 2])  # protobuf's tag for a message


class FrozenGraph:
    def __init__(self, model: ModelProto) -> None:
        rest, file = (
            ModelProto(ir_version=model.ir_version, opset_import=model.opset_import),
            BytesIO(),
        )
        rest.graph.name = model.graph.name
        for name in ("node", "input", "output"):
            getattr(rest.graph, name).extend(getattr(model.graph, name))
        each = (
            GraphProto(initializer=[one]).SerializeToString() for one in model.graph.initializer
        )
        self._sizes = [*map(file.write, each)]
        weights, self._nodes = file.getvalue(), rest.SerializeToString()
        self._weights: Callable[[], bytes] = lambda: weights
        self.on_disk = False

    def to_disk(self) -> None:
        if not self.on_disk:
            self._weights, self.on_disk = Spool().put_bytes(self._weights()), True

    def without_weights(self) -> ModelProto:
        return ModelProto.FromString(self._nodes)

    def pieces(self, model: ModelProto) -> list[bytes]:
        """A model that lacks these weights, serialised with them, and with no copy of them.

        In protobuf, two messages in a row are one that has the fields of both.
        """
        graph = [self._weights(), model.graph.SerializeToString()]
        model.ClearField("graph")
        return [model.SerializeToString(), _GRAPH_FIELD, _varint(sum(map(len, graph))), *graph]

    def content(self) -> bytes:
        return b"".join(self.pieces(self.without_weights()))

    def with_matrices_as_inputs(self) -> tuple[bytes, Named]:
        """And those. The runtime then makes no copy of them, nor one in 32 bits, but is slower."""
        model, file, matrices = self.without_weights(), BytesIO(self._weights()), Named()
        # One block goes back to the system whole, where many would leave holes in the heap.
        block = np.empty(sum(self._sizes), np.uint8)
        for size in self._sizes:
            (tensor,) = GraphProto.FromString(file.read(size)).initializer
            if len(tensor.dims) != 2 or size < _LARGE:
                model.graph.initializer.append(tensor)
                continue
            name, array = tensor.name, numpy_helper.to_array(tensor)
            own, block = np.split(block, [array.nbytes])
            matrices[name] = own.view(array.dtype).reshape(array.shape)
            matrices[name][...] = array
            model.graph.input.append(
                helper.make_tensor_value_info(name, tensor.data_type, array.shape)
            )
        return model.SerializeToString(), matrices


def _varint(number: int) -> bytes:
    more, low = divmod(number, 128)
    return bytes([low + 128]) + _varint(more) if more else bytes([low])
