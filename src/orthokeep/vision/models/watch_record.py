"""The record, inside a model file, of the images that `watch` has learned."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from orthokeep.errors import InputError
from orthokeep.io import tensorfile

SECTION, _VERSION = "watched", 1
VERSIONS = {SECTION: _VERSION}


@dataclass(frozen=True)
class WatchRecord:
    origin: int  # the digest of the model from which watching began
    images: tuple[int, ...] = ()  # their digests, in the order learned
    remembered: int = 0  # how many of them are in the layers' memory too

    def section(self) -> tensorfile.Section:
        header = {"origin": str(self.origin), "folded": self.remembered}
        images = np.array(self.images, np.int64)
        return tensorfile.Section(_VERSION, header, {"images": images})

    @classmethod
    def read(cls, path: Path) -> "WatchRecord | None":
        section = tensorfile.read_if_present(path, SECTION, _VERSION)
        return cls.from_section(section, path) if section else None

    @classmethod
    def from_section(cls, section: tensorfile.Section, path: object) -> "WatchRecord":
        try:
            images = tuple(section.tensors["images"].tolist())
            return cls(int(section.header["origin"]), images, int(section.header["folded"]))
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path}: damaged: its record of images is incomplete") from error
