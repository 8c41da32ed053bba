"""Small Ultralytics detectors, made with Ultralytics' own classes and loss."""

from copy import deepcopy
from types import SimpleNamespace

import torch
from PIL import Image
from torchvision.ops import box_convert
from torchvision.transforms.functional import pil_to_tensor

from orthokeep.vision.data import DataSet
from orthokeep.vision.models.yolo.library import networks

OLD = ["bar", "disc"]
_YAML = {
    "nc": len(OLD),
    "yaml_file": "tiny-yolo.yaml",
    "backbone": [
        [-1, 1, "Conv", [8, 3, 2]],
        [-1, 1, "Conv", [16, 3, 2]],
        [-1, 1, "Conv", [32, 3, 2]],
        [-1, 1, "Conv", [64, 3, 2]],
    ],
    "head": [
        [-1, 1, "nn.Upsample", [None, 2, "nearest"]],
        [[-1, 2], 1, "Concat", [1]],
        [-1, 1, "C3k2", [64, False]],
        [[6, 3], 1, "Detect", ["nc"]],
    ],
}
_YOLO26 = _YAML | {"end2end": True, "reg_max": 1}
YOLOV8 = _YAML | {"head": [*_YAML["head"][:2], [-1, 1, "C2f", [32]], _YAML["head"][-1]]}


def held(path):
    networks()
    from ultralytics import YOLO

    return YOLO(path)


def save(network, path, key="model", side=96):
    torch.save({key: network, "train_args": {"imgsz": side, "task": "detect", "lr0": 0.02}}, path)
    return path


def assert_built_by_its_yaml(path):
    network = held(path).model
    built = networks().DetectionModel(deepcopy(network.yaml), verbose=False)
    built.load_state_dict(network.state_dict())


def untrained(name, classes, **yaml):
    """From one of Ultralytics' yaml files. Its features vary with the image, as trained ones do."""
    yaml = networks().yaml_model_load(f"{name}.yaml") | {"nc": classes} | yaml
    network = networks().DetectionModel(yaml, verbose=False)
    network.names = {index: f"class {index}" for index in range(classes)}
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
            torch.nn.init.uniform_(layer.weight, 0.2, 0.4)
            torch.nn.init.normal_(layer.bias, std=0.2)
    with torch.no_grad():
        network.train()(torch.rand(4, 3, 8, 8).repeat_interleave(16, 2).repeat_interleave(16, 3))
    return network.eval()


def write_trained(path, scenes, yaml=_YOLO26, steps=250):
    samples = [one for one in DataSet(scenes).training() if set(one.names) <= set(OLD)]
    images = torch.stack([pil_to_tensor(Image.open(one.image)) for one in samples]) / 255
    boxes = torch.tensor([one.boxes for one in samples])
    classes = torch.tensor([[*map(OLD.index, one.names)] for one in samples])
    network = networks().DetectionModel(dict(yaml), verbose=False)
    network.names, network.args = (
        dict(enumerate(OLD)),
        SimpleNamespace(box=7.5, cls=1, dfl=1.5, epochs=1),
    )
    optimizer = torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)
    for step, chosen in enumerate(torch.randint(len(samples), (steps, 8))):
        margin = 16 * (step % 4 == 0)  # Ultralytics validates with such a grey margin.
        corners = (boxes[chosen] + margin) / (torch.tensor([96, 64, 96, 64]) + 2 * margin)
        batch = {
            "img": torch.nn.functional.pad(images[chosen], [margin] * 4, value=114 / 255),
            "batch_idx": torch.arange(8).repeat_interleave(2),
            "cls": classes[chosen].flatten(),
            "bboxes": box_convert(corners.flatten(0, 1), "xyxy", "cxcywh"),
        }
        network(batch)[0].sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    del network.criterion, network.args
    save(network.eval().half(), path)
