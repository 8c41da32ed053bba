"""`merge`: one model from what several devices have learned."""

from collections import Counter
from collections.abc import Sequence

from orthokeep.errors import InputError, listing
from orthokeep.io.files import StrPath
from orthokeep.vision.commands.written import Edited, edited, rewriting
from orthokeep.vision.learning.merging import lessons_since, merged
from orthokeep.vision.models.loading import ModelSource, open_model, path_of
from orthokeep.vision.models.saving.records import edit
from orthokeep.vision.review.guard import Guard, Limits
from orthokeep.vision.review.review import compared
from orthokeep.vision.runtime import seeded

_ADVICE = "Are two classes one thing under two names? To merge them anyway, give --force"


def merge(
    base: ModelSource,
    models: Sequence[ModelSource],
    out: StrPath,
    *,
    check: StrPath | None = None,
    force: bool = False,
) -> Edited:
    """Write a model that knows all that `models` have learned since they were copies of `base`.

    Classes of the same name are the same class. It needs no image, and `undo` gives back `base`.

    Args:
        check: A data set on which to measure each model's classes, before and after.
        force: Accept the result whatever it costs.

    Raises:
        ForgettingError: If it costs a class of any of the models too much. Nothing is written.
    """
    limits = Limits.of(check, None, None, force=force)
    if path_of(models) or len(models) < 2:
        raise InputError("merging needs the base, and two or more models that learned from it")
    with rewriting(base, out) as start, seeded(0):
        device = start.adapter.device and str(start.adapter.device)
        replicas = [
            (str(path_of(one) or f"model {number}"), open_model(one, device))
            for number, one in enumerate(models, 1)
        ]
        lessons = lessons_since(start, replicas)
        result, entries = merged(start, replicas, lessons), [one for own in lessons for one in own]
        for name, replica in replicas:
            reviewed = compared(replica, result.adapter, Guard(limits, replica.adapter))
            with_name = reviewed.refusal and f"against {name}, {reviewed.refusal}"
            reviewed._replace(refusal=with_name).raise_if_refused(_ADVICE)
        change = edit("merge", f"Merged {listing(name for name, _ in replicas)}.")
        change["new_classes"] = [name for name in result.classes if name not in start.classes]
        change["objects"] = dict(sum((Counter(one["objects"]) for one in entries), Counter()))
        change["joined"] = [own for one in entries for own in (*one["joined"], one["id"])]
        result = result.after(start, change)
        result.save(out)
    return edited(result, result)
