"""A model's inputs for views of images, and the one cache that keeps them."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, Token
from dataclasses import replace
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor
from typing_extensions import Self

from orthokeep.vision.data import Sample
from orthokeep.vision.devices import fast_arithmetic
from orthokeep.vision.families.adapter import Adapter
from orthokeep.vision.inference.heap import HeapTrimmer
from orthokeep.vision.inference.views import View

CACHE_BYTES = 3 * 10**9

Key = tuple[str | None, View]  # the adapter's `frozen_key`, and a view without its labels

_active: "ContextVar[FeatureCache | None]" = ContextVar("feature cache", default=None)


def view_features(adapter: Adapter, views: Sequence[View]) -> Any:
    """What the model's `prepare` makes of them. The views must share their canvas."""
    return _through(_active.get(), adapter, views)


def rough_features(adapter: Adapter, views: Sequence[View]) -> Any:
    """For our own families in bfloat16 where that is faster, which is off by about a hundredth."""
    if not adapter.solvable():
        return view_features(adapter, views)
    with fast_arithmetic(adapter.device):
        return [maps.float() for maps in view_features(adapter, views)]


class FeatureCache:
    """Keeps a frozen backbone's features, or else the scaled pixels, up to so many bytes.

    What does not fit is computed again each time. Inside `with cache:`, `view_features` goes
    through it. All the models that share one must share their frozen weights.
    """

    def __init__(
        self, nbytes: int = CACHE_BYTES, dtype: torch.dtype = torch.float32, *, varied: bool = True
    ) -> None:
        """Features are rounded to `dtype`. Without `varied`, augmented views are not kept."""
        self.room, self.dtype, self.varied = nbytes, dtype, varied
        self._outer, self._heap = _active.get(), HeapTrimmer()
        self._kept: dict[Key, list[Tensor]] = {}
        self._tokens: list[Token[FeatureCache | None]] = []

    def __enter__(self) -> Self:
        self._tokens.append(_active.set(self))
        return self

    def __exit__(self, *_: object) -> None:
        _active.reset(self._tokens.pop())

    def get(self, key: Key) -> list[Tensor] | None:
        return self._kept.get(key)

    def put(self, key: Key, tensors: list[Tensor]) -> None:
        if (nbytes := sum(tensor.nbytes for tensor in tensors)) <= self.room:
            self._kept[key], self.room = tensors, self.room - nbytes

    def features(self, adapter: Adapter, views: Sequence[View]) -> Any:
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
        device = adapter.device
        parts = [torch.cat(one).to(device) for one in zip(*map(found.get, keys), strict=True)]
        if not adapter.frozen_key:
            return adapter.prepare(parts[0] / 255)
        return [one.float() if one.is_floating_point() else one for one in parts]

    def _computed(self, adapter: Adapter, views: Sequence[View]) -> list[list[Tensor]]:
        if not adapter.frozen_key:
            return [[pil_to_tensor(picture)[None]] for picture in _pictures(views)]
        # What is kept must not depend on the precision of whoever asks first.
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            parts = _through(self._outer, adapter, views)
        return [[self._copy(part[row : row + 1]) for part in parts] for row in range(len(views))]

    def _copy(self, tensor: Tensor) -> Tensor:
        dtype = self.dtype if tensor.is_floating_point() else tensor.dtype
        return tensor.to("cpu", dtype, copy=True)


def _through(cache: FeatureCache | None, adapter: Adapter, views: Sequence[View]) -> Any:
    return cache.features(adapter, views) if cache else adapter.prepare_images(_pictures(views))


def _pictures(views: Sequence[View]) -> list[Image.Image]:
    if len(views) == 1:
        return [views[0].picture()]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(View.picture, views))


def _without_labels(view: View) -> View:
    return replace(view, sample=Sample(view.sample.image, view.sample.size, (), ()))
