"""Detectors and classifiers that keep learning: our own in model files, and the user's."""

from typing import TYPE_CHECKING

from orthokeep.lazy import lazy_names

if TYPE_CHECKING:
    from orthokeep.vision.commands.add_classes import add_classes
    from orthokeep.vision.commands.evaluate import evaluate, inspect
    from orthokeep.vision.commands.export import export
    from orthokeep.vision.commands.learn import learn, remember, train
    from orthokeep.vision.commands.predict import predict, weigh
    from orthokeep.vision.commands.watch import watch
    from orthokeep.vision.families.adapter import Adapter
    from orthokeep.vision.runtime.mass_flow import Material, mass_flow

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
        "families.adapter": ["Adapter"],
        "commands.add_classes": ["add_classes"],
        "commands.export": ["export"],
        "runtime.mass_flow": ["Material", "mass_flow"],
        "commands.predict": ["predict", "weigh"],
        "commands.learn": ["learn", "remember", "train"],
        "commands.evaluate": ["evaluate", "inspect"],
        "commands.watch": ["watch"],
    },
)
