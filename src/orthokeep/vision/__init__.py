"""Object detectors that keep learning. There is one function for each command."""

from typing import TYPE_CHECKING

from orthokeep.lazy import lazy_names

if TYPE_CHECKING:
    from orthokeep.vision.teaching import learn, remember, train
    from orthokeep.vision.using import evaluate, inspect, predict

__all__ = ["evaluate", "inspect", "learn", "predict", "remember", "train"]

__getattr__, __dir__ = lazy_names(
    __name__,
    {"teaching": ["learn", "remember", "train"], "using": ["evaluate", "inspect", "predict"]},
)
