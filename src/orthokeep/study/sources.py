"""The name under which version 0.1 released `orthokeep.study.twin_run.sources`."""

from orthokeep.study.twin_run.sources import Recorded, Simulated, read_samples

__all__ = ["Recorded", "Simulated", "read_samples"]
