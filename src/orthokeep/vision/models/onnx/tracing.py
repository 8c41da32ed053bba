"""From PyTorch code to an ONNX graph."""

import io
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from orthokeep.vision.models.onnx.graphs import OPSET, quietly

if TYPE_CHECKING:
    from onnx import ModelProto


class Port(NamedTuple):
    """An input of a graph."""

    example: Tensor
    free: Sequence[int] = ()  # the axes that may have any size


class Call(nn.Module):
    """A function of a network and of a graph's inputs, as a module that can be traced."""

    def __init__(self, network: Any, work: Callable[[Any, Sequence[Tensor]], Any]) -> None:
        super().__init__()
        self.network, self.work = network, work

    def forward(self, given: Sequence[Tensor]) -> Any:
        return self.work(self.network, given)


def pixels(size: Sequence[int], *, fixed: bool = True) -> dict[str, Port]:
    """One image."""
    return {"pixels": Port(torch.rand(1, 3, *size), () if fixed else (2, 3))}


def traced(
    network: nn.Module, inputs: Mapping[str, Port], outputs: Sequence[str], *, quick: bool = False
) -> "ModelProto":
    """The network is called on a list of the inputs.

    A graph with free sizes takes torch's older exporter, since the newer one needs minutes to
    reason about them. `quick` takes the older one for fixed sizes too.
    """
    import onnx

    example, modern = ([one.example for one in inputs.values()],), torch.__version__ >= "2.9"
    options: dict[str, Any] = {"input_names": [*inputs], "output_names": [*outputs]}
    if free := {name: [*one.free] for name, one in inputs.items() if one.free}:
        options["dynamic_axes"] = free
    if modern and (quick or free):
        modern, options["dynamo"] = False, False
    file: Any = None if modern else io.BytesIO()
    with quietly(), torch.no_grad():
        program = torch.onnx.export(network.eval(), example, file, opset_version=OPSET, **options)
    graph = program.model_proto if program else onnx.load_from_string(file.getvalue())
    for part in (graph.graph, *graph.graph.node):  # which hold stack traces, with local paths
        del part.metadata_props[:]
        part.doc_string = ""
    return graph
