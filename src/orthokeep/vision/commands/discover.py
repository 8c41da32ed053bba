"""`discover`: what unlabelled images show that a model does not know."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from typing_extensions import NotRequired, TypedDict

from orthokeep.errors import InputError, warn
from orthokeep.io.files import StrPath, check_writable, replacing_folder
from orthokeep.vision.data import Sample
from orthokeep.vision.data.images import image_size, open_image
from orthokeep.vision.data.live_names import is_live
from orthokeep.vision.data.sources import distinct_frames
from orthokeep.vision.data.writing import write_coco_archive, write_label_studio
from orthokeep.vision.discovery.groups import (
    LEAST_FRAMES,
    Discovery,
    Group,
    commonest,
    discovery_in,
)
from orthokeep.vision.discovery.proposals import FrameProposals, features_in, proposals_in
from orthokeep.vision.discovery.search import Metric, matches
from orthokeep.vision.learning.targets.pseudo_labels import with_detections
from orthokeep.vision.models.loading import ModelSource, open_model
from orthokeep.vision.models.model import Model
from orthokeep.vision.review.report import sheets

_MOST_FRAMES = 2000
_USEFUL = 30  # images
_LABELLED_GROUPS = 3


class Object(TypedDict):
    image: str
    frame: NotRequired[int]  # of a video
    box: list[float]


class ListedGroup(TypedDict):
    objects: list[Object]  # the most typical first
    notable: bool
    taken_for: str | None


class Discovered(TypedDict):
    new: bool
    groups: list[ListedGroup]  # the most notable first
    images: int


class _Frame(NamedTuple):
    name: str
    number: int | None
    copy: Path  # upright, as a JPEG


def discover(
    model: ModelSource,
    images: StrPath,
    out: StrPath,
    *,
    like: str | None = None,
    device: str | None = None,
) -> Discovered:
    """Group the unfamiliar objects in a folder of images or in a video.

    Args:
        out: A new or empty folder, for a contact sheet of each group and a pre-labelled data set.
        like: One example, as "IMAGE:x0,y0,x1,y1". Its look-alikes are then the only group.
    """
    if is_live(images):
        raise InputError("a camera or a stream has no end; record a video, or use `serve`")
    check_writable((out := Path(out)) / "group-1.jpg")
    if out.exists() and any(out.iterdir()):
        raise InputError(f"{out}: exists and is not an empty folder")
    example = None if like is None else _example(like, Path(images))
    loaded = open_model(model, device)
    with TemporaryDirectory() as scratch:
        proposals = _proposals(loaded, Path(images), Path(scratch))
        found = discovery_in(proposals, loaded.statistics_of_every_class)
        if example:
            features = features_in(loaded.adapter, open_image(example[0]), example[1])
            best = matches(proposals, Metric.of([*proposals.values()]).likeness([features], []))
            alike = [*islice(best, sheets.MOST)]
            taken_for = commonest(proposals[one.frame].taken_for(one.box) for one in alike)
            found = Discovery(found.new, [Group(alike, taken_for, 0, found.new)] if alike else [])
        if len(proposals) < LEAST_FRAMES and not example:
            warn(f"{images}: to say that something is new takes {LEAST_FRAMES} images or more")
        with replacing_folder(out) as folder:
            _write(folder, found.groups, proposals, loaded)
    return {"new": found.new, "groups": [*map(_listed, found.groups)], "images": len(proposals)}


def _example(like: str, images: Path) -> tuple[Path, list[float]]:
    """Its image may also be named as it is within `images`."""
    try:
        name, sides = like.rsplit(":", 1)
        x0, y0, x1, y1 = map(float, sides.split(","))
    except ValueError:
        raise InputError(f"--like takes IMAGE:x0,y0,x1,y1, in pixels, not {like}") from None
    path = images / name if not Path(name).exists() and (images / name).exists() else Path(name)
    width, height = image_size(path)
    x0, y0, x1, y1 = max(x0, 0), max(y0, 0), min(x1, width), min(y1, height)
    if not (x1 - x0 >= 2 and y1 - y0 >= 2):
        raise InputError(
            f"{path}: is {width}×{height}, and the box has no area in it; give its corners"
        )
    return path, [x0, y0, x1, y1]


def _proposals(model: Model, images: Path, scratch: Path) -> dict[_Frame, FrameProposals]:
    """Whenever there are too many, every other one is dropped."""
    proposals, every, count = dict[_Frame, FrameProposals](), 1, 0
    for count, (name, _, picture, number) in enumerate(distinct_frames(images), 1):
        if (count - 1) % every == 0:
            stem = re.sub(r"[^\w-]", "_", Path(name).stem, flags=re.ASCII)[:80]
            (image := picture.image).save(copy := scratch / f"{count:05}-{stem}.jpg", quality=92)
            proposals[_Frame(name, number, copy)] = proposals_in(model.adapter, image)
        if len(proposals) > _MOST_FRAMES:
            for frame in [*proposals][1::2]:
                del proposals[frame]
                frame.copy.unlink()
            every *= 2
    if every > 1:
        warn(f"{images}: used {len(proposals):,} of its {count:,} images, evenly spaced")
    return proposals


def _write(
    folder: Path,
    groups: Sequence[Group[_Frame]],
    proposals: dict[_Frame, FrameProposals],
    model: Model,
) -> None:
    for number, group in enumerate(groups, 1):
        shown = ((open_image(o.frame.copy), o.box.tolist()) for o in group.objects[: sheets.MOST])
        sheets.contact_sheet(shown).save(folder / f"group-{number}.jpg", quality=90)
    labelled = [one for one in groups if one.notable] or groups[:_LABELLED_GROUPS]
    merit, samples = defaultdict[_Frame, float](float), []
    for rank, group in enumerate(labelled, 1):
        for place, one in enumerate(group.objects):
            merit[one.frame] += (2 * len(group.objects) - place) / rank**2
    for frame in sorted(merit, key=merit.__getitem__, reverse=True)[:_USEFUL]:
        own = {
            tuple(one.box.tolist()): f"group-{number}"
            for number, group in reversed([*enumerate(labelled, 1)])
            for one in group.objects
            if one.frame == frame
        }
        (path := folder / "images" / frame.copy.name).parent.mkdir(exist_ok=True)
        path.write_bytes(frame.copy.read_bytes())
        sample = Sample(path, proposals[frame].size, (*own.values(),), (*own,))
        known = proposals[frame].found
        samples.append(with_detections(sample, known, model.classes, model.classes))
    if samples:
        write_coco_archive(folder / "coco.zip", samples, "Pre-labelled by orthokeep")
        write_label_studio(folder, samples)


def _listed(group: Group[_Frame]) -> ListedGroup:
    objects: list[Object] = []
    for frame, _, box, _ in group.objects:
        objects.append({"image": frame.name, "box": [round(side, 1) for side in box.tolist()]})
        if frame.number is not None:
            objects[-1]["frame"] = frame.number
    return {"objects": objects, "notable": group.notable, "taken_for": group.taken_for}
