"""`learn --watch`: learning that stays on.

The record of what was learned is stored with the model, so one atomic write commits both.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path
from threading import Event
from typing import TypedDict

from orthokeep.errors import InputError, warn
from orthokeep.io.files import StrPath
from orthokeep.vision.commands.written import rewriting
from orthokeep.vision.data import Sample, class_names
from orthokeep.vision.data.arrivals import Arrivals, digest, labels_digest
from orthokeep.vision.data.formats import yolo
from orthokeep.vision.learning.ongoing import OngoingLesson
from orthokeep.vision.learning.targets.old_images import read_old_photos
from orthokeep.vision.learning.targets.pseudo_labels import unlabelled_classes
from orthokeep.vision.models.loading import ModelSource, name_of, path_of
from orthokeep.vision.models.model import Model
from orthokeep.vision.models.saving import storage
from orthokeep.vision.models.saving.records import Review
from orthokeep.vision.models.saving.watch_record import WatchRecord
from orthokeep.vision.review.guard import Guard, Limits
from orthokeep.vision.review.review import change_of, review, warn_of_doubts
from orthokeep.vision.runtime import seeded

POLLING_SECONDS = 1.0
BATCH = 25  # images, after which the model is saved at the latest


class Saved(TypedDict):
    classes: list[str]
    images: int  # since the last save
    total: int  # since watching began, over all restarts


def watch(
    model: ModelSource,
    folder: StrPath,
    out: StrPath,
    *,
    containing: str | None = None,
    limit: int | None = None,
    labels: str = "auto",
    image_size: int | None = None,
    old: StrPath | None = None,
    check: StrPath | None = None,
    max_forgetting: float | None = None,
    max_class_forgetting: float | None = None,
    force: bool = False,
    seed: int = 0,
    device: str | None = None,
    report: Callable[[Saved], object] | None = None,
    on_review: Callable[[Review], object] | None = None,
    stop: Event | None = None,
) -> None:
    """Learn each labelled image in `folder` once, as it arrives, until `stop` is set.

    Called again with the same `model` and `out`, it goes on from where it was. The other arguments
    are as for `learn`, and `limit` ends it once so many images have been learned in all.

    Args:
        report: Is called after each save.
        on_review: Is then given the review of the present lesson. By default, each doubt warns.
    """
    limits = Limits.of(check, max_forgetting, max_class_forgetting, force=force)
    stop = stop or Event()
    unlabelled_classes([], [], labels)
    with rewriting(model, out, device) as start, seeded(seed):
        resumed = _resumed(model, start, Path(out)).at_size(image_size)
        ongoing = OngoingLesson(resumed, start.classes, labels, read_old_photos(old))
        # Small losses must not add up over restarts. But renamed classes cannot be compared.
        comparable = resumed.adapter.classes[: len(start.adapter.classes)] == start.adapter.classes
        guard = Guard(limits, (start.at_size(image_size) if comparable else resumed).adapter)
        arrivals = Arrivals(Path(folder), boxes=start.adapter.traits.has_boxes)
        while not stop.is_set():
            arrived = arrivals.look()
            digests = {key: labels_digest(one) for key, one in arrived.items()}
            present = {
                key: _renamed(one, ongoing.record.renamed)
                for key, one in arrived.items()
                if containing is None or containing in one.names
            }
            if labels == "auto" and _lost_labels([*present.values()], ongoing.model.classes):
                present = {}
            saved, due = ongoing.record.images, ongoing.due(present, digests)
            # What a corrected label has taken back is learned again before the next save.
            room = max(BATCH, len(saved.keys() - ongoing.record.images.keys()))
            if limit is not None and (room := min(room, limit - len(ongoing.record.images))) <= 0:
                return
            batch = {key: digests[key] for key in islice(filter(arrivals.is_whole, due), room)}
            if not any(present[key].names or labels == "all" for key in batch):
                while not stop.wait(POLLING_SECONDS) and not arrivals.may_have_changed():
                    pass
            elif reviewed := _learned(ongoing, batch, present, guard, folder):
                ongoing.model.save(out)
                if report:
                    classes, total = ongoing.model.classes, len(ongoing.record.images)
                    report({"classes": classes, "images": len(batch), "total": total})
                (on_review or warn_of_doubts)(reviewed)


def _renamed(sample: Sample, names: Mapping[str, str]) -> Sample:
    return replace(sample, names=tuple(names.get(name, name) for name in sample.names))


def _learned(
    ongoing: OngoingLesson,
    batch: dict[int, int],
    present: dict[int, Sample],
    guard: Guard,
    folder: StrPath,
) -> Review | None:
    """None if the batch was not learned, because an image was refused or has just been removed."""
    try:
        if not (lesson := ongoing.shown([*batch], present)):
            return None
        new = [name for name in class_names(lesson.labelled) if name not in ongoing.parent.classes]
        reviewed = review(lesson, new, guard)
        reviewed.raise_if_refused()
        model = ongoing.result(batch, present)
    except InputError:
        if all(sample.image.is_file() for sample in present.values()):
            raise
        ongoing.start_afresh()
        return None
    parent = ongoing.parent
    change = change_of(lesson.labelled, new, reviewed.review, folder, Path(folder))
    unwatched = parent.watched and not parent.watched.images
    ongoing.model = model.after(replace(parent, watched=None) if unwatched else parent, change)
    return reviewed.review


def _resumed(source: ModelSource, start: Model, out: Path) -> Model:
    """`out`, if that has come from `start` in any way. Another model there is never replaced."""
    path, adapter = path_of(source), start.editable
    origin = digest(path) if path and path.is_file() else storage.fingerprint(adapter)
    in_place = path and path.exists() and out.exists() and out.samefile(path)
    if in_place or storage.is_empty(out):
        record = start.watched or WatchRecord(origin)
        return replace(start, watched=record if in_place else replace(record, origin=origin))
    live = Model.load(out, adapter.device, like=adapter)
    live.adapter.spare_ram()
    ancestors = {
        live.history.id_of(live.editable),
        *(one["parent"] for one in live.history.entries),
    }
    began_here = live.watched and live.watched.origin == origin
    if not began_here and start.history.id_of(adapter) not in ancestors:
        raise InputError(
            f"{out}: did not start as {name_of(source)}; go on from it by giving it as the model "
            "too, or choose another file"
        )
    return replace(live, watched=live.watched or WatchRecord(origin))


def _lost_labels(samples: list[Sample], classes: list[str]) -> bool:
    """Nothing is learned from an export that dropped its polygons, so a new one still can be."""
    lost = yolo.lost_classes(samples[0].image.parent, samples, classes) if samples else None
    if not lost or not lost.surely:
        return False
    warn(f"{lost.message}. Waiting for one; if that is as meant, give --labels")
    return True
