"""What people do today to add a class to DETR: our own loop around transformers' own loss.

Each gets the steps, batches and new class rows that `learn` gets, and keeps the backbone and the
encoder's layers frozen as it does. Like `learn`, each has a loss on every decoder layer, as in
DETR's own training. transformers leaves that off by default, as the first baseline shows.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import replace
from itertools import count, islice
from pathlib import Path

import torch
from detr_cases import SURE, detections
from PIL import Image
from torchvision.ops import box_convert

from orthokeep import vision
from orthokeep.vision.data import Sample, class_names
from orthokeep.vision.models.pytorch.tensors import Material
from orthokeep.vision.runtime import seeded
from orthokeep.vision.learning.optimizers import descend

BASELINES = {
    "default": "plain fine-tuning, last layer's loss only",
    "plain": "plain fine-tuning",
    "frozen": "frozen layers, old detections as labels",
    "replay": "replay of 50 old images",
}
REPLAYED = 50
FROZEN_LAYERS = 2  # of the decoder, except in plain fine-tuning


def fine_tune(
    kind: str, base: Path, new: list[Sample], old: list[Sample], out: Path, seed: int, rate: float
) -> None:
    """`old` are labelled images of the old scene, which only replay looks at."""
    start, rng = vision.load_model(base).adapter, random.Random(seed)
    adapter, schedule = start.copy(), start.traits.schedule
    adapter.add_classes(class_names(new))
    adapter.start_lesson(start, Material([], [], [], []))
    model, decoder = adapter.model.requires_grad_(False), adapter.model.model.decoder
    parts = [decoder, model.model.query_position_embeddings]
    if kind in ("frozen", "replay"):
        new, parts = with_detections(base, new), [decoder.layers[FROZEN_LAYERS:], decoder.layernorm]
    rows = model.class_labels_classifier.requires_grad_()
    body = torch.nn.ModuleList(
        [*parts, model.model.input_projection, model.bbox_predictor]
    ).requires_grad_()
    groups = [{"params": body.parameters()}, {"params": rows.parameters()}]
    groups[1]["peak"] = schedule.class_rate
    replayed = old[:REPLAYED] if kind == "replay" else []
    images = (one for _ in count() for one in rng.sample(new, len(new)))

    def layer_loss(hidden: torch.Tensor, labels: dict[str, torch.Tensor]) -> torch.Tensor:
        hidden = decoder.layernorm(hidden)
        boxes = model.bbox_predictor(hidden).sigmoid()
        return model.loss_function(rows(hidden), [labels], hidden.device, boxes, model.config)[0]

    def loss_of(sample: Sample) -> torch.Tensor:
        pixels = adapter.processor(Image.open(sample.image).convert("RGB"), return_tensors="pt")
        boxes = torch.tensor(sample.boxes).view(-1, 4) / torch.tensor(sample.size * 2)
        classes = torch.tensor([*map(adapter.classes.index, sample.names)], dtype=torch.long)
        labels = {"class_labels": classes, "boxes": box_convert(boxes, "xyxy", "cxcywh")}
        outputs = model(**pixels, labels=[labels], output_hidden_states=True)
        earlier = () if kind == "default" else outputs.decoder_hidden_states[1:-1]
        return sum((layer_loss(one, labels) for one in earlier if one.requires_grad), outputs.loss)

    def next_loss() -> torch.Tensor:
        batch = list(islice(images, schedule.batch))
        batch += rng.sample(replayed, schedule.old_batch) if replayed else []
        return torch.stack([*map(loss_of, batch)]).mean()

    steps = min(schedule.steps, math.ceil(schedule.epochs * len(new) / schedule.batch))
    with seeded(seed):
        for _ in descend(next_loss, [torch.optim.AdamW(groups, fused=True)], rate, steps):
            pass
    adapter.write_file(out)


def with_detections(base: Path, samples: Sequence[Sample]) -> list[Sample]:
    labelled = list(samples)
    for found in detections(base, samples):
        if found["score"] >= SURE and found["name"] != "N/A":
            one = labelled[found["image_id"]]
            names, boxes = (*one.names, found["name"]), (*one.boxes, tuple(found["box"]))
            labelled[found["image_id"]] = replace(one, names=names, boxes=boxes)
    return labelled
