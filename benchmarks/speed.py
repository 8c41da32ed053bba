"""What `full`'s factors, a protected step and `remember` cost, each beside its plain counterpart.

    python benchmarks/speed.py PHOTOS MNIST.npz [--out DIR] [--steps]

PHOTOS is any folder with 1,000 JPEG files below it. It resumes, and needs an idle machine.
`--steps` times only the steps.
"""

import argparse
import copy
import resource
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from unittest.mock import patch

import language
import timm
import torch
import torch.nn.functional as F
from common import print_table
from mnist import PROTOCOLS, TWO_TASKS
from PIL import Image
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW
from torch.utils.data import DataLoader
from torchvision.transforms.functional import pil_to_tensor

import orthokeep
from orthokeep.core.memory import projectors
from orthokeep.study.comparison.journal import Journal

IMAGES, BATCH, ROUNDS, BUDGET = 1000, 25, 60, "16MB"
OPTIMIZERS = {"SGD": SGD, "SGD, momentum": partial(SGD, momentum=0.9), "Adam": Adam}

Batch = tuple[Tensor, Tensor]


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def in_turn(*works: Callable[[], object]) -> list[float]:
    """Each one's median time, with all of them under the same conditions."""
    rounds = [[seconds(work) for work in works] for _ in range(ROUNDS)]
    return [median(times) for times in zip(*rounds, strict=True)]


def factors_against_dense() -> list[str]:
    torch.manual_seed(0)
    layer, x = nn.Linear(1024, 2048, bias=False), torch.randn(256, 1024)
    deltas, gradient = torch.randn(256, 2048), torch.randn(2048, 1024)
    memory = orthokeep.remember(
        layer, [x], lambda layer, x: (layer(x) * deltas).sum(1), method="full", alpha=1
    )
    columns = (deltas[:, :, None] * x[:, None]).flatten(1)
    inverse = torch.linalg.inv(columns @ columns.T + torch.eye(256))

    def dense() -> Tensor:
        return gradient - (inverse @ (columns @ gradient.flatten()) @ columns).view_as(gradient)

    def factored() -> Tensor:
        return memory.project({"weight": gradient})["weight"]

    slow, fast = in_turn(dense, factored)
    return [
        f"{(factored() - dense()).norm() / (gradient - dense()).norm():.0e}",
        f"{memory.nbytes / 1e6:.1f} MB, {columns.nbytes / memory.nbytes:.0f}× smaller",
        f"{1000 * fast:.1f} ms, {slow / fast:.1f}× faster",
    ]


def resnet() -> nn.Module:
    return timm.create_model("resnet18.a1_in1k", pretrained=True)


def loss(model: nn.Module, batch: Batch) -> Tensor:
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


def step(model: nn.Module, optimizer: torch.optim.Optimizer, batch: Batch) -> None:
    optimizer.zero_grad()
    loss(model, batch).mean().backward()
    optimizer.step()


def photos(folder: Path, count: int) -> list[Tensor]:
    paths = sorted(folder.rglob("*.jpg"))[:count]
    return [pil_to_tensor(Image.open(path).convert("RGB").resize((224, 224))) for path in paths]


def batches(images: list[Tensor]) -> Iterator[Batch]:
    for pixels in DataLoader(images, BATCH):
        yield (pixels / 255 - 0.45) / 0.225, torch.randint(1000, (len(pixels),))


def remembering(folder: Path, out: Path, repeats: int) -> dict[str, float]:
    """Over the same photos so many times, so that the data takes the same RAM."""
    torch.manual_seed(0)
    model, images = resnet(), photos(folder, IMAGES) * repeats
    start = time.perf_counter()
    memory = orthokeep.remember(model, batches(images), loss, budget=BUDGET)
    took, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    memory.save(out / f"memory{repeats}.safetensors")
    return {"seconds": took, "kilobytes": peak}


def epoch(folder: Path) -> float:
    model, images = resnet(), photos(folder, IMAGES)
    optimizer = SGD(model.parameters(), 1e-4, momentum=0.9)
    return sum(seconds(partial(step, model, optimizer, batch)) for batch in batches(images))


def ratios(
    original: nn.Module, kind: Callable, step: Callable, *memories: orthokeep.Memory
) -> list[str]:
    """The plain step's time, and the protected ones' as multiples of it.

    The third memory projects as it would on a CPU without bfloat16.
    """
    works = []
    for number, memory in enumerate((None, *memories)):
        model = copy.deepcopy(original)
        optimizer = kind([p for p in model.parameters() if p.requires_grad], 1e-6)
        without = patch.object(projectors, "has_bfloat16", return_value=False)
        if memory:
            with without if number == 3 else nullcontext():
                orthokeep.protect(optimizer, model, memory)
        works.append(partial(step, model, optimizer))
    plain, *protected = in_turn(*works)
    cells = [f"{1000 * plain:.3g} ms", *(f"{own / plain:.2f}×" for own in protected)]
    return cells + [""] * (3 - len(memories))


def resnet_steps(folder: Path, out: Path) -> list[list[str]]:
    """The plain step holds BatchNorm's statistics too, so that only the projection differs."""
    model, (batch,) = resnet().eval(), batches(photos(folder, 1))
    fisher = orthokeep.remember(model, [batch], loss, method="fisher")  # its cost is fixed
    usual, work = orthokeep.load(out / "memory1.safetensors"), partial(step, batch=batch)
    return [
        [f"ResNet-18, {name}", *ratios(model, kind, work, usual, fisher, usual)]
        for name, kind in OPTIMIZERS.items()
    ]


def mnist_steps(data: Path) -> list[list[str]]:
    """Twenty steps are timed at once, so that each model has the processor's cache to itself."""
    model, (old, new) = TWO_TASKS.network(), TWO_TASKS.tasks(data)
    some = [*zip(*(part[:800].split(TWO_TASKS.batch) for part in new.training), strict=True)]

    def steps(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        for batch in some:
            step(model, optimizer, batch)

    return [
        [f"MNIST, {name}", *ratios(model, SGD, steps, PROTOCOLS[name].remember(model, old))]
        for name in ("two tasks", "two tasks, small")
    ]


def lora_steps(out: Path) -> list[list[str]]:
    batch = language.texts()["new"]["training"][: language.BATCH]

    def step(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        optimizer.zero_grad()
        language.losses(model, batch).mean().backward()
        optimizer.step()

    times = ratios(language.adapted(0), AdamW, step, language.memory_in(out))
    return [["distilgpt2 with LoRA, AdamW", *times]]


def main(folder: Path, data: Path, out: Path, steps: bool) -> None:
    journal = Journal(out, {})

    def measured(name: str, work: Callable[..., object], *arguments: object):
        """In a process of its own, for its peak RAM."""
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            return journal.once(name, lambda: pool.submit(work, *arguments).result())

    few = measured("few", remembering, folder, out, 1)
    rows = measured("resnet", resnet_steps, folder, out) + measured("mnist", mnist_steps, data)
    header = ["step", "plain", "`input`", "`fisher`", "`input` without bfloat16"]
    print_table(header, rows + measured("lora", lora_steps, out))
    if steps:
        return
    print_table(["difference", "size", "projection"], [measured("full", factors_against_dense)])
    plain = measured("epoch", epoch, folder)
    print(f"\nAn epoch takes {plain:.0f} s, and `remember` {few['seconds'] / plain:.2f}× that.")
    many = measured("many", remembering, folder, out, 10)
    print(
        f"Ten times the images take {many['seconds'] / few['seconds']:.1f}× the time, and "
        f"{many['kilobytes'] / few['kilobytes']:.2f}× the peak RAM of {few['kilobytes']:,} kB."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", metavar="PHOTOS", type=Path)
    parser.add_argument("data", metavar="MNIST.npz", type=Path)
    parser.add_argument("--steps", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("runs/speed"))
    main(**vars(parser.parse_args()))
