"""The name under which version 0.1 released `orthokeep.plant.layout`."""

from orthokeep.plant.layout import *  # noqa: F403
