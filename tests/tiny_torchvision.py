"""torchvision's detectors, small enough to train in a test."""

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.fcos import FCOSHead
from torchvision.ops import MultiScaleRoIAlign
from torchvision.transforms.functional import to_tensor

from orthokeep import vision
from orthokeep.vision.data import DataSet
from orthokeep.vision.models.inference.views import view_of
from orthokeep.vision.models.pytorch.tensors import Targets

OLD = ["background", "bar", "disc"]


def small(family, outputs):
    backbone = nn.Sequential()
    for inputs, width, stride in ((3, 16, 2), (16, 32, 2), (32, 32, 2), (32, 32, 1)):
        backbone.extend([nn.Conv2d(inputs, width, 3, stride, 1), nn.BatchNorm2d(width), nn.ReLU()])
    backbone.out_channels, sizes = 32, {"min_size": 64, "max_size": 96}
    if family == "fcos":
        anchors, head = AnchorGenerator(((8,),), ((1.0,),)), FCOSHead(32, 1, outputs, 2)
        return detection.FCOS(backbone, outputs, anchor_generator=anchors, head=head, **sizes)
    anchors = AnchorGenerator(((22,),), ((0.5, 1.0),))
    if family == "retinanet":
        return detection.RetinaNet(backbone, outputs, anchor_generator=anchors, **sizes)
    return detection.FasterRCNN(
        backbone,
        rpn_anchor_generator=anchors,
        box_roi_pool=MultiScaleRoIAlign(["0"], 3, 1),
        box_head=TwoMLPHead(32 * 9, 64),
        box_predictor=FastRCNNPredictor(64, outputs),
        box_batch_size_per_image=32,
        **sizes,
    )


def write_trained(family, path, scenes):
    model = small(family, 3)
    adapter, optimizer = (
        vision.load_model(model, classes=OLD).adapter,
        torch.optim.Adam(model.parameters(), 3e-3),
    )
    views = [view_of(adapter, sample) for sample in DataSet(scenes).training()[::2]]
    examples = [
        (to_tensor(view.picture()), Targets.of(view.labels(adapter.classes), "cpu"))
        for view in views
    ]
    for step in range(180):
        images, truth = zip(*examples[step % 30 :: 30], strict=True)
        optimizer.zero_grad()
        sum(model(images, [{"boxes": b, "labels": c} for b, c in truth]).values()).backward()
        optimizer.param_groups[0]["lr"] = 3e-3 * min(1, 3 - step / 60)
        optimizer.step()
    save_file(model.state_dict(), path)


def held(family, path):
    model = small(family, 3).eval()
    model.load_state_dict(load_file(path))
    return model


class ByHand(vision.Adapter):
    """FCOS, as a user would write it against the first release."""

    stride, name, image_size = torch.tensor([8]), "mine", (96, 64)  # their own, and not ours

    def class_layers(self):
        return [self.model.head.classification_head.cls_logits]

    def learning(self):
        return [self.model.head]

    def loss(self, inputs, boxes, classes):
        losses = self.model(list(inputs), [{"boxes": boxes, "labels": classes}])
        return losses["bbox_regression"] + losses["bbox_ctrness"], losses["classification"]

    def detect(self, inputs):
        (found,) = self.model(list(inputs))
        return found["boxes"], found["labels"], found["scores"]

    def add_classes(self, names):
        super().add_classes(names)
        self.model.head.classification_head.num_classes = len(self.classes)
