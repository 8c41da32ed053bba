"""COCO's DETR learns metal, beside plain fine-tuning. transformers' own inference scores both."""

import json
import random
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from hashlib import sha1
from itertools import count, islice
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.ops import box_convert
from transformers import AutoImageProcessor, AutoModelForObjectDetection
from transformers.models.detr.modeling_detr import DetrConvEncoder

from benchmarks.bench import Bench, command
from benchmarks.coco import average_precisions
from benchmarks.scenes import BELT, NEW, drawn, read, written
from benchmarks.tables import table
from orthokeep import vision
from orthokeep.vision.data import Sample
from orthokeep.vision.learning.optimizers import minimise
from orthokeep.vision.models.pytorch.tensors import LessonData
from orthokeep.vision.runtime import seeded

HUB, SIZE = "facebook/detr-resnet-50", {"shortest_edge": 640, "longest_edge": 640}
PHOTOS = 100
RATE = 3e-4  # of plain fine-tuning, chosen on validation images
SURE = 0.5

_features: dict[bytes, Tensor] = {}


def base(_: Bench, folder: Path) -> None:
    AutoModelForObjectDetection.from_pretrained(HUB).save_pretrained(folder / "model")
    AutoImageProcessor.from_pretrained(HUB, size=SIZE).save_pretrained(folder / "model")


def taught(bench: Bench, folder: Path, method: str) -> dict[str, float]:
    start, out, more = bench.folder(base) / "model", folder / "model", {}
    samples = drawn(read(bench.data(BELT), "train"), NEW, PHOTOS, 0)
    if method == "learn":
        cost = command(
            "learn", start, written(folder / "data", samples), "--out", out, "--force", "--json"
        )
        worst = max(json.loads(cost.output)["estimate"]["classes"].values())
        more = {"seconds": cost.cpu_seconds, "worst drop": worst}
    with _shared_backbone():
        if method == "fine-tuning":
            began = time.process_time()
            fine_tune(start, samples, out)
            more = {"seconds": time.process_time() - began}
        return scores(bench, start if method == "before" else out) | more


@contextmanager
def _shared_backbone() -> Iterator[None]:
    """No method changes the backbone, so it runs once for each image."""
    forward = DetrConvEncoder.forward

    def features(self: nn.Module, pixels: Tensor, mask: Tensor) -> list[tuple[Tensor, Tensor]]:
        if (key := sha1(pixels.contiguous().numpy()).digest()) not in _features:
            _features[key] = forward(self, pixels, mask)[-1][0]
        return [(_features[key], torch.ones_like(_features[key][:, 0], dtype=torch.bool))]

    with patch.object(DetrConvEncoder, "forward", features):
        yield


def fine_tune(start: Path, samples: list[Sample], out: Path) -> None:
    """Our own loop around transformers' loss on every decoder layer, with the steps of `learn`."""
    old, rng = vision.load_model(start).adapter, random.Random(0)
    adapter, epochs = old.copy(), old.schedule.epochs
    adapter.add_classes([NEW])
    adapter.start_lesson(old, LessonData([], [], [], []))
    model = adapter.model.requires_grad_(False)
    decoder, rows = model.model.decoder, model.class_labels_classifier.requires_grad_()
    parts = decoder, model.model.query_position_embeddings, model.model.input_projection
    body = nn.ModuleList([*parts, model.bbox_predictor]).requires_grad_()
    groups = [
        {"params": body.parameters()},
        {"params": rows.parameters(), "peak": epochs.class_rate},
    ]
    images = (one for _ in count() for one in rng.sample(samples, len(samples)))

    def layer_loss(hidden: Tensor, labels: dict[str, Tensor]) -> Tensor:
        hidden = decoder.layernorm(hidden)
        boxes = model.bbox_predictor(hidden).sigmoid()
        return model.loss_function(rows(hidden), [labels], hidden.device, boxes, model.config)[0]

    def loss_of(sample: Sample) -> Tensor:
        pixels = adapter.processor(Image.open(sample.image).convert("RGB"), return_tensors="pt")
        boxes = torch.tensor(sample.boxes) / torch.tensor(sample.size * 2)
        classes = torch.tensor([*map(adapter.classes.index, sample.names)])
        labels = {"class_labels": classes, "boxes": box_convert(boxes, "xyxy", "cxcywh")}
        outputs = model(**pixels, labels=[labels], output_hidden_states=True)
        earlier = outputs.decoder_hidden_states[1:-1]
        return sum((layer_loss(one, labels) for one in earlier), outputs.loss)

    def next_loss() -> Tensor:
        return torch.stack([*map(loss_of, islice(images, epochs.batch))]).mean()

    with seeded(0):
        minimise(next_loss, [torch.optim.AdamW(groups, fused=True)], RATE, epochs.steps)
    adapter.write_file(out)


def scores(bench: Bench, model: Path) -> dict[str, float]:
    scene, coco = (read(bench.data(name), "test") for name in (BELT, "coco-sample"))
    in_coco = detections(model, coco)
    return {
        "new": average_precisions(scene, detections(model, scene))[NEW][1],
        "old": fmean(ap for ap, _ in average_precisions(coco, in_coco).values()),
        "false": sum(one["name"] == NEW and one["score"] >= SURE for one in in_coco),
    }


@torch.no_grad()
def detections(folder: Path, samples: Sequence[Sample]) -> list[dict]:
    model = AutoModelForObjectDetection.from_pretrained(folder)
    processor, found = AutoImageProcessor.from_pretrained(folder), []
    for index, sample in enumerate(samples):
        outputs = model(**processor(Image.open(sample.image).convert("RGB"), return_tensors="pt"))
        (result,) = processor.post_process_object_detection(outputs, 0, [sample.size[::-1]])
        rows = zip(*(result[key].tolist() for key in ("labels", "boxes", "scores")), strict=True)
        found += [
            {"image_id": index, "name": model.config.id2label[label], "box": box, "score": score}
            for label, box, score in rows
        ]
    return found


def tables(bench: Bench) -> dict[str, str]:
    columns = {"new": ".1f", "old": ".1f", "false": "d", "seconds": ".0f", "worst drop": ".2f"}
    runs = {method: bench.result(taught, method) for method in ("before", "learn", "fine-tuning")}
    rows = (
        [method, *(format(own[key], form) if key in own else "" for key, form in columns.items())]
        for method, own in runs.items()
    )
    header = [
        "model",
        "AP50 of metal",
        "COCO's mAP",
        "false",
        "CPU seconds",
        "the guard's worst drop",
    ]
    return {"detr": table(header, rows)}
