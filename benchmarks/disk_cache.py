"""Frozen features kept on disk, for benchmarks that resume and that share their images."""

from dataclasses import replace
from hashlib import sha256
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from orthokeep.io.tensorfile import write_plain
from orthokeep.vision.models.inference.features import FeatureCache
from orthokeep.vision.models.inference.features import Key


class DiskCache(FeatureCache):
    """In 16 bits, with no bound on its size."""

    def __init__(self, folder: Path) -> None:
        super().__init__(dtype="float16")
        self.folder = folder

    def get(self, key: Key) -> list[np.ndarray] | None:
        if not key[0] or not (path := self._path(key)).exists():
            return None
        tensors = load_file(path)
        return [tensors[str(index)] for index in range(len(tensors))]

    def put(self, key: Key, tensors: list[np.ndarray]) -> None:
        if key[0]:
            write_plain(self._path(key), {str(index): one for index, one in enumerate(tensors)})

    def _path(self, key: Key) -> Path:
        network, view = key
        image = view.sample.image.resolve()
        view = replace(view, sample=replace(view.sample, image=image))
        name = sha256(repr((network, view, image.stat().st_size)).encode()).hexdigest()
        return self.folder / f"{name[:32]}.safetensors"
