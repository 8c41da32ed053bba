"""The outside baselines of `real_scenes.py`: two networks under Ultralytics' own trainer.

YOLO11n starts from random weights, since COCO's were not to be had. The other is YOLO11n's neck and
head on ResNet-18 with ImageNet's weights. Each gets our input size, and as many epochs as take
twice the processor time of our `train`. That time is measured on short runs, so that the long ones
may run on any device, and in mixed precision where the CPU has bfloat16.
"""

import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import timm
import torch
import yaml
from torch.utils._pytree import tree_map
from yolo_training import YOLO, trained

from orthokeep.arrays import to_numpy
from orthokeep.vision.data import Sample
from orthokeep.vision.defaults import CLASSIFIER_BACKBONE
from orthokeep.vision.devices import DepthwiseInFloat32, fast_arithmetic
from orthokeep.vision.data.boxes import Detections

RIVALS = ("yolo11n", "resnet18")
# Its default batch and optimizer, but with a step for each batch, since the runs are short.
_SETTINGS = {"batch": 16, "nbs": 16, "optimizer": "auto"}
_TIMED_SHARE = 0.12  # of an epoch


def start_of(rival: str, folder: Path) -> Path | str:
    if rival == "yolo11n":
        return "yolo11n.yaml"
    description = YOLO("yolo11n.yaml").model.yaml
    levels = {4: 1, 6: 2, 10: 3}  # YOLO11's backbone layers, and ours that stand in for them

    def moved(source: int | list[int]) -> int | list[int]:
        if isinstance(source, list):
            return [*map(moved, source)]
        return source if source < 0 else levels.get(source, source - 7)

    backbone = [[-1, 1, "TorchVision", [512, "resnet18", None, True, 2, True]]]
    backbone += [[0, 1, "Index", [128 * 2**level, 6 + level]] for level in range(3)]
    head = [[moved(source), *rest] for source, *rest in description["head"]]
    own = {
        "nc": 80,
        "scales": {"n": description["scales"]["n"]},
        "backbone": backbone,
        "head": head,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "yolo11n-resnet18.yaml").write_text(yaml.safe_dump(own))
    model = YOLO(folder / "yolo11n-resnet18.yaml")
    resnet = timm.create_model(CLASSIFIER_BACKBONE, pretrained=True)
    with torch.no_grad():  # Ultralytics does not normalise its input, so the first layers must.
        mean, std = (torch.tensor(resnet.pretrained_cfg[k]).view(3, 1, 1) for k in ("mean", "std"))
        resnet.conv1.weight /= std
        resnet.bn1.running_mean += (resnet.conv1.weight * mean).sum((1, 2, 3))
    for theirs, ours in zip(model.model.model[0].m, resnet.children(), strict=False):
        theirs.load_state_dict(ours.state_dict())
    torch.save({"model": model.model, "train_args": {}}, folder / "resnet18.pt")
    return folder / "resnet18.pt"


def seconds_an_epoch(rival: str, dataset: Path, size: int) -> float:
    """Of processor time, without the trainer's start-up and its last validation."""
    moments = []
    with TemporaryDirectory() as scratch:
        callbacks = dict.fromkeys(
            ("on_train_epoch_start", "on_train_epoch_end"),
            lambda _: moments.append(time.process_time()),
        )
        start, out = start_of(rival, Path(scratch)), Path(scratch, "timed.pt")
        short = {"epochs": 2, "fraction": _TIMED_SHARE, "close_mosaic": 0}
        trained(start, dataset, out, callbacks, imgsz=size, **_SETTINGS, **short)
    return (moments[3] - moments[2]) / _TIMED_SHARE


def rival_model(rival: str, dataset: Path, out: Path, overhead: bool, **settings: object) -> Path:
    from ultralytics.nn.tasks import DetectionModel  # after `yolo_training` has taken it offline

    forward = DetectionModel.predict

    def mixed(model: DetectionModel, images: torch.Tensor, *args: object, **kwargs: object):
        """Its trainer has mixed precision only on a GPU. The loss stays in float32."""
        if not model.training:
            return forward(model, images, *args, **kwargs)
        with fast_arithmetic(images.device), DepthwiseInFloat32():
            return tree_map(torch.Tensor.float, forward(model, images, *args, **kwargs))

    views = {"close_mosaic": 10, "flipud": 0.5 * overhead}
    with patch.object(DetectionModel, "predict", mixed):
        return trained(start_of(rival, out.parent), dataset, out, **views, **_SETTINGS, **settings)


def rival_detections(path: Path, samples: Sequence[Sample], size: int) -> list[Detections]:
    """With the settings of Ultralytics' own `val`, in which a box may have several classes."""
    from ultralytics.utils import nms  # after `yolo_training` has taken it offline

    model, suppress = YOLO(path), partial(nms.non_max_suppression, multi_label=True)
    with patch.object(nms, "non_max_suppression", suppress):
        found = [model(s.image, imgsz=size, conf=0.001, verbose=False)[0].boxes for s in samples]
    return [Detections(*map(to_numpy, (one.xyxy, one.cls.long(), one.conf))) for one in found]
