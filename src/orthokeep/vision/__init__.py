"""Object detectors that keep learning: a function for each command, and the mass-flow sensor."""

from typing import TYPE_CHECKING

from orthokeep.lazy import lazy_names

if TYPE_CHECKING:
    from orthokeep.vision.flow import Material, mass_flow
    from orthokeep.vision.teaching import learn, remember, train
    from orthokeep.vision.using import evaluate, inspect, predict

__all__ = ["Material", "evaluate", "inspect", "learn", "mass_flow", "predict", "remember", "train"]

__getattr__, __dir__ = lazy_names(
    __name__,
    {
        "flow": ["Material", "mass_flow"],
        "teaching": ["learn", "remember", "train"],
        "using": ["evaluate", "inspect", "predict"],
    },
)
