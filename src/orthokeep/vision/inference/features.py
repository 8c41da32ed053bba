"""A model's inputs for views of images, and the one cache that keeps them."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, Token
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from typing_extensions import Self

from orthokeep.arrays import cast
from orthokeep.vision.data import Sample
from orthokeep.vision.families.base import BaseAdapter
from orthokeep.vision.heap import HeapTrimmer
from orthokeep.vision.inference.views import View
from orthokeep.vision.threads import thread_count

CACHE_BYTES = 3 * 10**9

Key = tuple[str | None, View]  # the adapter's `frozen_key`, and a view without its labels

_active: "ContextVar[FeatureCache | None]" = ContextVar("feature cache", default=None)


def view_features(adapter: BaseAdapter, views: Sequence[View]) -> Any:
    """The model's `inputs` for them. The views must share their canvas."""
    return _through(_active.get(), adapter, views)


def rough_features(adapter: BaseAdapter, views: Sequence[View]) -> Any:
    """For our own families in bfloat16 where that is faster, which is off by about a hundredth."""
    if not adapter.solvable():
        return view_features(adapter, views)
    with adapter.roughly():
        return [cast(maps, "float32") for maps in view_features(adapter, views)]


class FeatureCache:
    """Keeps a frozen backbone's features, or else the scaled pixels, up to so many bytes.

    What does not fit is computed again each time. Inside `with cache:`, `view_features` goes
    through it. All the models that share one must share their frozen weights.
    """

    def __init__(
        self, nbytes: int = CACHE_BYTES, dtype: str = "float32", *, varied: bool = True
    ) -> None:
        """Features are rounded to `dtype`. Without `varied`, augmented views are not kept."""
        self.room, self.dtype, self.varied = nbytes, dtype, varied
        self._outer, self._heap = _active.get(), HeapTrimmer()
        self._kept: dict[Key, list[NDArray[Any]]] = {}
        self._tokens: list[Token[FeatureCache | None]] = []

    def __enter__(self) -> Self:
        self._tokens.append(_active.set(self))
        return self

    def __exit__(self, *_: object) -> None:
        _active.reset(self._tokens.pop())

    def get(self, key: Key) -> list[NDArray[Any]] | None:
        return self._kept.get(key)

    def put(self, key: Key, tensors: list[NDArray[Any]]) -> None:
        if (nbytes := sum(tensor.nbytes for tensor in tensors)) <= self.room:
            self._kept[key], self.room = tensors, self.room - nbytes

    def features(self, adapter: BaseAdapter, views: Sequence[View]) -> Any:
        self._heap.trim_if_grown()
        if not self.varied and any(view.light is not None for view in views):
            return _through(self._outer, adapter, views)
        keys = [(adapter.frozen_key, _without_labels(view)) for view in views]
        found = {key: tensors for key in keys if (tensors := self.get(key))}
        if missing := [key for key in dict.fromkeys(keys) if key not in found]:
            fresh = self._computed(adapter, [view for _, view in missing])
            for key, tensors in zip(missing, fresh, strict=True):
                found[key] = tensors
                self.put(key, tensors)
        if not adapter.frozen_key:
            return adapter.prepare_images([Image.fromarray(found[key][0]) for key in keys])
        each = zip(*(found[key] for key in keys), strict=True)
        return adapter.unpacked([*map(np.concatenate, each)])

    def _computed(self, adapter: BaseAdapter, views: Sequence[View]) -> list[list[NDArray[Any]]]:
        if not adapter.frozen_key:
            return [[np.asarray(picture)] for picture in _pictures(views)]
        with adapter.exactly():  # What is kept must not depend on whoever asks first.
            parts = _through(self._outer, adapter, views)
        rows = ([part[row : row + 1] for part in parts] for row in range(len(views)))
        return [adapter.packed(own, self.dtype) for own in rows]


def _through(cache: FeatureCache | None, adapter: BaseAdapter, views: Sequence[View]) -> Any:
    return cache.features(adapter, views) if cache else adapter.prepare_images(_pictures(views))


def _pictures(views: Sequence[View]) -> list[Image.Image]:
    if len(views) == 1:
        return [views[0].picture()]
    with ThreadPoolExecutor(thread_count()) as pool:
        return list(pool.map(View.picture, views))


def _without_labels(view: View) -> View:
    return replace(view, sample=Sample(view.sample.image, view.sample.size, (), ()))
