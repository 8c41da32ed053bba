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

from orthokeep.arrays import Array, cast, to_numpy
from orthokeep.threads import thread_count
from orthokeep.vision.data import Sample
from orthokeep.vision.models.inference.views import View
from orthokeep.vision.models.protocols import Predictor, Solvable, Steppable
from orthokeep.vision.runtime import inference

CACHE_BYTES = 3 * 10**9

Key = tuple[str | None, View]  # the adapter's `frozen_key`, and a view without its labels

_active: "ContextVar[FeatureCache | None]" = ContextVar("feature cache", default=None)


def view_features(adapter: Predictor, views: Sequence[View]) -> Any:
    """The model's `inputs` for them. The views must share their canvas."""
    return _through(_active.get(), adapter, views)


def mixed_precision_features(adapter: Predictor, views: Sequence[View]) -> Any:
    """For our own families in bfloat16 where that is faster, which is off by about a hundredth."""
    if not (isinstance(adapter, Solvable) and isinstance(adapter, Steppable)):
        return view_features(adapter, views)
    from orthokeep.vision.devices import mixed_precision  # which imports torch

    with mixed_precision(adapter.device):
        return [cast(maps, "float32") for maps in view_features(adapter, views)]


def cached(inputs: Sequence[Array], dtype: str) -> list[NDArray[Any]]:
    """A copy of frozen features to keep, with its fractions in that precision."""
    rounded = (cast(one, dtype) if "float" in str(one.dtype) else one for one in inputs)
    return [to_numpy(one).copy(order="K") for one in rounded]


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
        self._outer = _active.get()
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

    def features(self, adapter: Predictor, views: Sequence[View]) -> Any:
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
        return adapter.inputs_from([*map(np.concatenate, each)])

    def _computed(self, adapter: Predictor, views: Sequence[View]) -> list[list[NDArray[Any]]]:
        if not adapter.frozen_key:
            return [[np.asarray(picture)] for picture in _pictures(views)]
        with inference():  # What is kept must not depend on whoever asks first.
            parts = _through(self._outer, adapter, views)
        rows = ([part[row : row + 1] for part in parts] for row in range(len(views)))
        return [cached(own, self.dtype) for own in rows]


def _through(cache: FeatureCache | None, adapter: Predictor, views: Sequence[View]) -> Any:
    return cache.features(adapter, views) if cache else adapter.prepare_images(_pictures(views))


def _pictures(views: Sequence[View]) -> list[Image.Image]:
    if len(views) == 1:
        return [views[0].picture()]
    with ThreadPoolExecutor(thread_count()) as pool:
        return list(pool.map(View.picture, views))


def _without_labels(view: View) -> View:
    return replace(view, sample=Sample(view.sample.image, view.sample.size, (), ()))
