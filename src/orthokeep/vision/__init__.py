"""Detectors and classifiers that keep learning: our own, and those of other libraries."""

from typing import TYPE_CHECKING

from orthokeep.lazy import lazy_names

if TYPE_CHECKING:
    from orthokeep.vision.commands.add_classes import add_classes
    from orthokeep.vision.commands.classes import classes
    from orthokeep.vision.commands.count import count, weigh
    from orthokeep.vision.commands.discover import discover
    from orthokeep.vision.commands.evaluate import evaluate
    from orthokeep.vision.commands.export import export
    from orthokeep.vision.commands.history import history
    from orthokeep.vision.commands.inspect import inspect
    from orthokeep.vision.commands.learn import learn
    from orthokeep.vision.commands.merge import merge
    from orthokeep.vision.commands.predict import frames, predict
    from orthokeep.vision.commands.remember import remember
    from orthokeep.vision.commands.train import train
    from orthokeep.vision.commands.undo import undo
    from orthokeep.vision.commands.watch import watch
    from orthokeep.vision.models.loading import load_model
    from orthokeep.vision.models.pytorch.adapter import Adapter

__all__ = [
    "Adapter",
    "add_classes",
    "classes",
    "count",
    "discover",
    "evaluate",
    "export",
    "frames",
    "history",
    "inspect",
    "learn",
    "load_model",
    "merge",
    "predict",
    "remember",
    "train",
    "undo",
    "watch",
    "weigh",
]

__getattr__, __dir__ = lazy_names(
    __name__,
    {
        "commands.add_classes": ["add_classes"],
        "commands.classes": ["classes"],
        "commands.count": ["count", "weigh"],
        "commands.discover": ["discover"],
        "commands.evaluate": ["evaluate"],
        "commands.export": ["export"],
        "commands.history": ["history"],
        "commands.inspect": ["inspect"],
        "commands.learn": ["learn"],
        "commands.merge": ["merge"],
        "commands.predict": ["frames", "predict"],
        "commands.remember": ["remember"],
        "commands.train": ["train"],
        "commands.undo": ["undo"],
        "commands.watch": ["watch"],
        "models.pytorch.adapter": ["Adapter"],
        "models.loading": ["load_model"],
    },
)
