"""`classes`: rename, merge or remove a model's classes, or set their thresholds."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from orthokeep.errors import InputError, about
from orthokeep.io.files import StrPath
from orthokeep.vision.commands.written import Edited, edited, rewriting
from orthokeep.vision.learning.classes import renamed, with_thresholds, without_classes
from orthokeep.vision.models.loading import ModelSource, name_of
from orthokeep.vision.models.saving.records import edit


def classes(
    model: ModelSource,
    out: StrPath,
    *,
    rename: Mapping[str, str] | None = None,
    remove: Collection[str] = (),
    threshold: Mapping[str, float] | None = None,
) -> Edited:
    """Write the model with other classes. It needs no image, and `undo` takes it back.

    Args:
        rename: New names by the present ones. A name that another class has merges the two.
        remove: Classes, by their present names, that are no longer to be reported.
        threshold: For some classes, by their new names, the score from which a detection counts.
    """
    rename, threshold = rename or {}, threshold or {}
    remove = [remove] if isinstance(remove, str) else remove
    if not (rename or remove or threshold):
        raise InputError("nothing to change: give --rename, --remove or --threshold")
    if both := set(remove).intersection(rename):
        raise InputError(f"{min(both)!r} is to be both renamed and removed")
    with rewriting(model, out) as start:
        with about(name_of(model)):
            kept = without_classes(start, remove) if remove else start
            result = with_thresholds(renamed(kept, rename), threshold)
        staying = set(kept.classes).difference(rename)
        done = [f"removed {name}" for name in remove]
        for old, new in rename.items():
            done.append(f"merged {old} into {new}" if new in staying else f"renamed {old} to {new}")
            staying.add(new)
        done += [f"set the threshold of {name} to {one:g}" for name, one in threshold.items()]
        text = ", ".join(done)
        result = replace(result, watched=start.watched and start.watched.with_names(rename))
        result = result.after(start, edit("classes", f"{text[0].upper()}{text[1:]}."))
        result.save(out)
    return edited(result, result)
