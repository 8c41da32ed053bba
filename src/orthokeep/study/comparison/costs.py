"""What one step costs, measured."""

import math
import time
from collections.abc import Sequence
from statistics import median
from typing import TypedDict

import torch
from torch.utils.flop_counter import FlopCounterMode

from orthokeep.study.comparison.methods import Learner
from orthokeep.vision.data import Sample


class Cost(TypedDict):
    bytes: int
    operations: int
    seconds: float
    against_sgd: float  # the ratio of the times, taken in turn on the same images


def _each_output(*_: object, out_shape: Sequence[int], **__: object) -> int:
    return math.prod(out_shape)


def _matrix_by_vector(matrix: Sequence[int], *_: object, **__: object) -> int:
    return 2 * math.prod(matrix)


def _added_product(_: object, a: Sequence[int], b: Sequence[int], **__: object) -> int:
    return 2 * math.prod(a) * b[-1]


# Torch counts matrix products and convolutions. Projections also use these.
_aten = torch.ops.aten
_MORE_OPERATIONS = {
    _aten.mv: _matrix_by_vector,
    **dict.fromkeys((_aten.addmm_, _aten.baddbmm_), _added_product),
    **dict.fromkeys((_aten.add, _aten.sub, _aten.sub_, _aten.div), _each_output),
    **dict.fromkeys((_aten.mul, _aten.mul_, _aten.reciprocal_), _each_output),
}


def measure(learner: Learner, sgd: Learner, samples: Sequence[Sample]) -> Cost:
    """Both learners are used up.

    Reading an image and a frozen backbone's work are not counted, unless the learner makes views
    of its own.
    """
    times, device = [], sgd.adapter.device
    for sample in samples:
        sgd.step(sample)  # prepares the image
        times.append((_seconds(learner, sample, device), _seconds(sgd, sample, device)))
    with FlopCounterMode(display=False, custom_mapping=_MORE_OPERATIONS) as counter:
        learner.step(samples[0])
    own, plain = map(median, zip(*times, strict=True))
    operations = counter.get_total_flops()
    if learner.lesson and learner.lesson.old.schedule.epochs:  # Its steps wait for all images.
        start = time.perf_counter()
        with FlopCounterMode(display=False, custom_mapping=_MORE_OPERATIONS) as counter:
            learner.lesson.adapter()
        own += (time.perf_counter() - start) / len(learner.lesson.seen)
        operations += counter.get_total_flops() // len(learner.lesson.seen)
    return {
        "bytes": learner.nbytes,
        "operations": operations,
        "seconds": own,
        "against_sgd": own / plain,
    }


def _seconds(learner: Learner, sample: Sample, device: torch.device) -> float:
    start = time.perf_counter()
    learner.step(sample)
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - start
