"""The models that `train` makes for a scenario, each trained once and then kept."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from orthokeep.io.files import replacing
from orthokeep.vision.data import Sample
from orthokeep.vision.defaults import BACKBONE
from orthokeep.vision.devices import seeded
from orthokeep.vision.families.detector.detector import Detector
from orthokeep.vision.lesson.memory import memorise, memory_settings
from orthokeep.vision.lesson.steps import learning_parameters
from orthokeep.vision.model import Model
from orthokeep.vision.training import pipeline as training
from orthokeep.vision.training.batches import Batches

Samples = Sequence[Sample]


class Workshop:
    """`train` in its stages, so that the slow one is never done twice."""

    def __init__(self, heads: Path, models: Path) -> None:
        self.heads, self.models = heads, models

    def base(self, name: str, samples: Samples, validation: Samples, seed: int) -> Model:
        path = self.models / f"{name}-{seed}.safetensors"
        if not path.exists():
            with seeded(seed):
                detector, batches = self.descended(name, samples, seed)
                batches.capacity = 0  # one pass needs no cache
                statistics = training.solve_classifier(detector, batches)
                training.choose_threshold(detector, validation)
                settings = memory_settings("auto", None)
                memory = memorise(detector, samples, settings, statistics=statistics)
            Model(detector, memory).save(path)
        return Model.load(path, torch.device("cpu"))

    def descended(self, name: str, samples: Samples, seed: int) -> tuple[Detector, Batches]:
        """After the gradient steps, before the classifier is solved. Only the head is stored."""
        path = self.heads / f"{name}-{seed}.safetensors"
        with seeded(seed):
            detector = training.new_detector(samples, BACKBONE, None)
            batches = Batches(detector, samples, training.BATCH_SIZE, seed)
            if not path.exists():
                for _ in training.training_steps(
                    detector, batches, training.steps_for(len(samples))
                ):
                    pass
                head = {
                    n: p.detach().contiguous() for n, p in learning_parameters(detector).items()
                }
                with replacing(path) as temporary:
                    save_file(head, temporary)
        detector.load_state_dict(load_file(path), strict=False)
        return detector, batches
