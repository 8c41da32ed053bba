"""Per-sample gradients, as factors. Each layer type has one rule, in a file of its own."""

from orthokeep.capture import conv, linear  # noqa: F401  (importing a rule registers it)
from orthokeep.capture.recorder import Recorder

__all__ = ["Recorder"]
