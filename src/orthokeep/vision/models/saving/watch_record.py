"""The record, inside a model file, of the images that `watch` has learned."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from orthokeep.errors import InputError
from orthokeep.io import tensorfile

SECTION, _VERSION = "watched", 2
VERSIONS = {SECTION: _VERSION}

ANY_LABELS = 0  # as their digest, in version 1, which kept none


@dataclass(frozen=True)
class WatchRecord:
    origin: int  # the digest of the model from which watching began
    images: Mapping[int, int] = field(default_factory=dict)  # digests: of each, and of its labels
    remembered: int = 0  # how many of them, the first ones, need not enter the layers' memory
    renamed: Mapping[str, str] = field(default_factory=dict)  # the classes, by their label's name

    def has(self, image: int, labels: int) -> bool:
        return self.images.get(image) in (labels, ANY_LABELS)

    def with_images(self, images: Mapping[int, int]) -> "WatchRecord":
        """At its end, also those that it has with other labels."""
        settled = sum(key not in images for key in [*self.images][: self.remembered])
        others = {key: labels for key, labels in self.images.items() if key not in images}
        return replace(self, images={**others, **images}, remembered=settled)

    def with_names(self, renamed: Mapping[str, str]) -> "WatchRecord":
        later = {label: renamed.get(name, name) for label, name in self.renamed.items()}
        return replace(self, renamed={**renamed, **later})

    def passing_over(self, later: "WatchRecord") -> "WatchRecord":
        """With the images of a lesson that was undone, so that they are not learned again."""
        more = {key: labels for key, labels in later.images.items() if key not in self.images}
        images = {**more, **self.images, **later.images}
        return replace(self, images=images, remembered=self.remembered + len(more))

    @classmethod
    def joined(cls, records: Sequence["WatchRecord"]) -> "WatchRecord | None":
        images = {key: labels for one in records for key, labels in one.images.items()}
        return replace(records[0], images=images, remembered=len(images)) if records else None

    def section(self) -> tensorfile.Section:
        header = {"origin": str(self.origin), "folded": self.remembered, "renamed": self.renamed}
        images, labels = (np.array([*one], np.int64) for one in (self.images, self.images.values()))
        return tensorfile.Section(_VERSION, header, {"images": images, "labels": labels})

    @classmethod
    def from_section(cls, section: tensorfile.Section, path: object) -> "WatchRecord":
        header, tensors = section.header, section.tensors
        try:
            if section.version == 1:
                header = header | {"renamed": {}}
                tensors = tensors | {"labels": np.full_like(tensors["images"], ANY_LABELS)}
            images = dict(zip(tensors["images"].tolist(), tensors["labels"].tolist(), strict=True))
            return cls(int(header["origin"]), images, int(header["folded"]), header["renamed"])
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path}: damaged: its record of images is incomplete") from error
