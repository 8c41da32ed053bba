"""`history`: the lessons that a model has had."""

from copy import deepcopy

from orthokeep.vision.models.loading import ModelSource, open_model, path_of
from orthokeep.vision.models.saving.records import Entry


def history(model: ModelSource) -> list[Entry]:
    """An entry for each lesson, change of classes and merge, the oldest first."""
    return deepcopy([*open_model(model, "cpu" if path_of(model) else None).history.entries])
