"""What the formats with one label file for a whole split share: COCO, CSV and the like."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from orthokeep.errors import InputError
from orthokeep.vision.data.directories import files_in, in_natural_order
from orthokeep.vision.data.formats import coco, kinds, label_studio, ndjson, table
from orthokeep.vision.data.formats.lookup import ImageLookup, Listed
from orthokeep.vision.data.formats.per_image import LABEL_FOLDERS
from orthokeep.vision.data.images import images_in
from orthokeep.vision.data.sample import Sample, labelled
from orthokeep.vision.data.splits import WHOLE, Split, Splits, readable, split_in

_Parser = Callable[[Path], list[Listed]]

# Of files in several formats, those of the first count.
PARSERS: dict[kinds.Kind, _Parser] = {
    kinds.COCO: coco.parse,
    kinds.LABEL_STUDIO: label_studio.parse,
    kinds.NDJSON: ndjson.parse,
    kinds.BOX_TABLE: table.parse,
}


def find(root: Path, *, formats: Sequence[kinds.Kind] = (*PARSERS,)) -> Splits:
    """Beside the images, or in a folder of labels."""
    folders = (root / name for name in (".", *LABEL_FOLDERS))
    paths = [
        one
        for folder in folders
        for one in files_in(folder, {".json", ".csv", ".ndjson", ".jsonl"})
    ]
    return of_files(images_root(root), paths, formats)


def images_root(folder: Path) -> Path:
    """For a folder of labels, the images are in a sibling."""
    apart = folder.resolve().name in LABEL_FOLDERS and not images_in(folder)
    return folder.resolve().parent if apart else folder


def of_files(
    root: Path, paths: Sequence[Path], formats: Sequence[kinds.Kind] = (*PARSERS,)
) -> Splits:
    found = {path: kinds.kind_of(path) for path in paths}
    if not (kind := next((one for one in formats if one in found.values()), None)):
        return {}
    files: dict[str, tuple[Path, _Parser]] = {}
    for path in (path for path in paths if found[path] == kind):
        for split, parse in _splits_of(path, kind).items():
            if not (first := files.setdefault(split, (path, parse))[0]).samefile(path):
                raise InputError(
                    f"{path}: {first.name} labels the same split; give one of them as the data"
                )
    return {
        split: Split(partial(_read, root, *own), partial(_files, root, *own))
        for split, own in files.items()
    }


def _splits_of(path: Path, kind: kinds.Kind) -> dict[str, _Parser]:
    if kind != kinds.NDJSON:
        return {split_in(path.stem) or WHOLE: PARSERS[kind]}
    images = PARSERS[kind](path)

    def of(split: str) -> _Parser:
        return lambda _: [one for one in images if one.split == split]

    return {one.split: of(one.split) for one in images}


def find_above(folder: Path) -> Splits:
    """The split whose images are in `folder`, where the labels lie further up."""
    folder = folder.resolve()
    if name := split_in(folder.name):
        root = folder.parents[1] if folder.parent.name == "images" else folder.parent
        if split := find(root).get(name):
            return {WHOLE: split}
    return {}


def _lookup(root: Path, path: Path) -> ImageLookup:
    names = path.stem.removeprefix("instances_"), split_in(path.stem) or WHOLE, "."
    return ImageLookup(root, [base / name for name in names for base in (root, root / "images")])


def _read(root: Path, path: Path, parse: _Parser) -> list[Sample]:
    lookup, images = _lookup(root, path), dict[Path, Listed]()
    for listed in parse(path):
        if images.setdefault(lookup.image(listed.names, path), listed) is not listed:
            raise InputError(f"{path}: lists {listed.names[0]} twice")

    def sample_of(image: Path) -> Sample:
        own = images[image]
        sample = labelled(image, own.objects, path, own.size, unit=own.unit)
        return replace(sample, crowds=tuple(own.crowds), refuted=tuple(own.refuted))

    return readable(sample_of, in_natural_order(images))


def _files(root: Path, path: Path, parse: _Parser) -> Iterator[Path]:
    yield path
    lookup = _lookup(root, path)
    for listed in parse(path):
        with suppress(InputError):
            yield lookup.image(listed.names, path)
