"""The name under which version 0.1 released `orthokeep.study.twin_run.sources`."""

from orthokeep.study.twin_run.recordings import Recorded, read_samples
from orthokeep.study.twin_run.sources import Simulated

__all__ = ["Recorded", "Simulated", "read_samples"]
