"""What differs between the detectors that describe an image by a fixed number of queries."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from orthokeep.vision.models.pytorch.class_rows import update_size

LEARNING_LAYERS = 4  # the last so many of the decoder


class Queries(NamedTuple):
    """One image's outputs. A box is its centre, width and height, as shares of the image."""

    logits: Tensor  # (queries, outputs)
    boxes: Tensor  # (queries, 4)
    places: Tensor  # (queries,): which query it is, or which candidate it was selected from
    candidates: "Queries | None" = None  # from which the encoder selects, if it does
    earlier: Sequence["Queries"] = ()  # the answers after each earlier layer of the decoder


class Network(ABC):
    """Runs a model of transformers in two parts, of which the first never learns."""

    softmax: ClassVar[bool]  # with a last output for "no object", or else a sigmoid for each class

    def __init__(self, model: Any) -> None:
        self.model = model

    @abstractmethod
    def encode(self, pixels: Mapping[str, Tensor]) -> list[Tensor]:
        """The frozen part, from what the image processor gives."""

    @abstractmethod
    def decode(self, encoded: Sequence[Tensor]) -> Queries:
        """The rest, for one image."""

    def maps(self, encoded: Sequence[Tensor], size: Sequence[int]) -> Sequence[Tensor]:
        """The encoder's feature maps, for an image of this width and height."""
        return encoded

    def decode_for_learning(self, batch: Sequence[Sequence[Tensor]]) -> list[Queries]:
        """The same for each image of a step, where speed matters more than the last digits."""
        return [self.decode(encoded) for encoded in batch]

    @abstractmethod
    def class_layers(self) -> list[nn.Linear]:
        """All the layers that have a row for each class."""

    def deciding_layers(self) -> list[nn.Linear]:
        """Those of them on which the detections depend."""
        return self.class_layers()

    def class_embeddings(self) -> list[nn.Embedding]:
        """Tables with a row for each class, and a last one for padding."""
        return []

    def input_layers(self) -> list[nn.Module]:
        """Those before the encoder that learn."""
        return []

    def learning_layers(self) -> Sequence[nn.Module]:
        return self.model.model.decoder.layers[-LEARNING_LAYERS:]

    def imagined_scene(self, encoded: Sequence[Tensor]) -> list[Tensor] | None:
        """What `encode` might give for a scene that is unlike this one."""
        return None

    @torch.no_grad()
    def add_rows(self, known: int, more: int, bias_offset: float) -> None:
        """Put rows like the average class's after the `known` ones, and before any last row."""

        def grown(old: Tensor, below: float = 0) -> None:
            rows = (old[:known].mean(0, keepdim=True) - below).repeat_interleave(more, 0)
            new = nn.Parameter(torch.cat([old[:known], rows, old[known:]]), old.requires_grad)
            for module in self.model.modules():  # some models hold one weight under two names
                for name, parameter in list(module.named_parameters(recurse=False)):
                    if parameter is old:
                        setattr(module, name, new)
                        update_size(module)

        for layer in self.class_layers():
            grown(layer.weight)
            grown(layer.bias, bias_offset)
        for table in self.class_embeddings():
            grown(table.weight)
