"""Per-sample gradients, as factors. Each kind of layer has its rules in a file of its own."""

from orthokeep.core.capture import attention, conv, embedding, linear, norm  # noqa: F401  (they register)
from orthokeep.core.capture.backward import Backward
from orthokeep.core.capture.grouping import Grouping
from orthokeep.core.capture.outliers import OutlierLimiter
from orthokeep.core.capture.thinning import Thinner
from orthokeep.core.capture.tracer import Tracer
from orthokeep.core.capture.zero_start import ZeroStart

__all__ = ["Backward", "Grouping", "OutlierLimiter", "Thinner", "Tracer", "ZeroStart"]
