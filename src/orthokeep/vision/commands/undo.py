"""`undo`: the model as it was before its last lesson."""

from orthokeep.errors import about
from orthokeep.io.files import StrPath
from orthokeep.vision.commands.written import Edited, edited, rewriting
from orthokeep.vision.models.loading import ModelSource, name_of


def undo(model: ModelSource, out: StrPath) -> Edited:
    """Write the model exactly as it was before the last entry of its history, which is returned.

    That includes its memory. A model can go back five changes.
    """
    with rewriting(model, out) as start:
        with about(name_of(model)):
            earlier = start.undone()
        earlier.save(out)
    return edited(earlier, start)
