"""Detectors and classifiers that keep learning: our own in model files, and the user's."""

from typing import TYPE_CHECKING

from orthokeep.lazy import lazy_names

if TYPE_CHECKING:
    from orthokeep.vision.adapter import Adapter
    from orthokeep.vision.adding import add_classes
    from orthokeep.vision.exporting import export
    from orthokeep.vision.flow import Material, mass_flow
    from orthokeep.vision.predicting import predict, weigh
    from orthokeep.vision.teaching import learn, remember, train
    from orthokeep.vision.using import evaluate, inspect
    from orthokeep.vision.watching import watch

__all__ = [
    "Adapter",
    "Material",
    "add_classes",
    "evaluate",
    "export",
    "inspect",
    "learn",
    "mass_flow",
    "predict",
    "remember",
    "train",
    "watch",
    "weigh",
]

__getattr__, __dir__ = lazy_names(
    __name__,
    {
        "adapter": ["Adapter"],
        "adding": ["add_classes"],
        "exporting": ["export"],
        "flow": ["Material", "mass_flow"],
        "predicting": ["predict", "weigh"],
        "teaching": ["learn", "remember", "train"],
        "using": ["evaluate", "inspect"],
        "watching": ["watch"],
    },
)
