"""Detectors and classifiers that keep learning: our own in model files, and the user's."""

from typing import TYPE_CHECKING

from orthokeep.lazy import lazy_names

if TYPE_CHECKING:
    from orthokeep.vision.adapter import Adapter
    from orthokeep.vision.adding import add_classes
    from orthokeep.vision.flow import Material, mass_flow
    from orthokeep.vision.teaching import learn, remember, train
    from orthokeep.vision.using import evaluate, inspect, predict

__all__ = [
    "Adapter",
    "Material",
    "add_classes",
    "evaluate",
    "inspect",
    "learn",
    "mass_flow",
    "predict",
    "remember",
    "train",
]

__getattr__, __dir__ = lazy_names(
    __name__,
    {
        "adapter": ["Adapter"],
        "adding": ["add_classes"],
        "flow": ["Material", "mass_flow"],
        "teaching": ["learn", "remember", "train"],
        "using": ["evaluate", "inspect", "predict"],
    },
)
