"""distilgpt2 learns one kind of text through LoRA, and should stay as good at other text.

    apt-get install bible-kjv fortunes
    python benchmarks/language.py [--out DIR] [--validation] [--seeds N]... [--only METHOD]...

The new text is the King James Bible, and the old one is the prose among Debian's fortunes. Each
method has one knob, which gives it a curve of forgetting against learning. EWC and replay are our
own code. It resumes, and nothing here is timed.
"""

import argparse
import random
import re
import subprocess
import warnings
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import torch
import torch.nn.functional as F
from common import SEEDS
from language_curves import draw, print_tables
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import orthokeep
from orthokeep.core.memory.memory import retuned
from orthokeep.core.modes import has_bfloat16
from orthokeep.study.comparison.journal import Journal

NAME, TARGETS = "distilbert/distilgpt2", ["c_attn", "c_proj", "c_fc"]
FORTUNES = Path("/usr/share/games/fortunes")
PROSE = "art cookie education law literature people politics science wisdom work".split()  # noqa: SIM905
LENGTH, BATCH, STEPS = 64, 4, 60  # tokens a passage, and passages a step
HELD_OUT, REMEMBERED = 48, 256  # passages
REPLAYED = 1  # passages a step, beside the new ones
BUDGET = 8 * 10**6

RATE = 3e-3  # of the methods whose knob is another
KNOBS = {
    "unprotected": (1e-4, 3e-4, 1e-3, 3e-3),  # the learning rate
    "`protect`": (0.05, 0.3, 2),  # the damping
    "EWC": (3e2, 3e3, 3e4),  # the strength
    "replay": (3e-4, 1e-3, 3e-3),  # the learning rate
}


@cache
def texts() -> dict[str, dict[str, Tensor]]:
    """Whole chapters and whole fortunes go to one split."""
    bible = subprocess.check_output(["bible", "-l9999", "gen1:1-rev22:21"], text=True)
    chapters = re.split(r"\n\w[\w ]* \d+\n", re.sub(r"\n +\d+ ", " ", bible))
    fortunes = [one for name in PROSE for one in (FORTUNES / name).read_text().split("\n%\n")]
    fortunes = [one.partition("\t-- ")[0] for one in fortunes]  # without their authors
    tokenizer, splits = AutoTokenizer.from_pretrained(NAME), {}
    for kind, pieces in (("new", chapters), ("old", [f for f in fortunes if len(f) > 150])):
        random.Random(0).shuffle(pieces)
        parts = {"validation": pieces[::10], "test": pieces[1::10]}
        parts["training"] = [one for n, one in enumerate(pieces) if n % 10 > 1]
        splits[kind] = {name: _passages(tokenizer, own) for name, own in parts.items()}
    return splits


def _passages(tokenizer: Callable, pieces: list[str]) -> Tensor:
    tokens = tokenizer("\n".join(" ".join(one.split()) for one in pieces), verbose=False).input_ids
    rows = torch.tensor(tokens[: len(tokens) // LENGTH * LENGTH]).view(-1, LENGTH)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


def base() -> nn.Module:
    dtype = torch.bfloat16 if has_bfloat16(torch.device("cpu")) else torch.float32
    return AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype, use_cache=False)


def adapted(seed: int) -> nn.Module:
    torch.manual_seed(seed)
    config = LoraConfig(r=8, lora_alpha=16, target_modules=TARGETS, fan_in_fan_out=True)
    return get_peft_model(base(), config).eval()


def losses(model: nn.Module, passages: Tensor) -> Tensor:
    """Each passage's mean, in nats a token."""
    logits = model(passages[:, :-1]).logits.flatten(0, 1).float()
    each = F.cross_entropy(logits, passages[:, 1:].flatten(), reduction="none")
    return each.view(len(passages), -1).mean(1)


@torch.no_grad()
def scores(model: nn.Module, split: str) -> dict[str, float]:
    held = {kind: own[split][:HELD_OUT].split(BATCH) for kind, own in texts().items()}
    return {k: float(torch.cat([losses(model, b) for b in own]).mean()) for k, own in held.items()}


def memory_in(out: Path) -> orthokeep.Memory:
    """Of the base model, before there is any adapter, with default settings."""
    if not (path := out / "memory.safetensors").exists():
        model = base()
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name.split(".")[-2] in TARGETS)
        old = texts()["old"]["training"][:REMEMBERED]
        orthokeep.remember(model, old.split(2 * BATCH), budget=BUDGET).save(path)
    return orthokeep.load(path)


def ewc_penalty(model: nn.Module, out: Path, seed: int) -> Callable[[], Tensor]:
    """On the adapter's weights. While B is zero, only B has any Fisher information."""
    own = [p for name, p in model.named_parameters() if "lora_B" in name]

    def fisher() -> list:
        old = texts()["old"]["training"][: REMEMBERED // 4].split(1)
        sums = [torch.zeros_like(p) for p in own]
        for passage in old:
            gradients = torch.autograd.grad(losses(model, passage).sum(), own)
            for total, gradient in zip(sums, gradients, strict=True):
                total += gradient.square() * LENGTH / len(old)
        return [total.tolist() for total in sums]

    weights = [*map(torch.tensor, Journal(out, {}).once(f"fisher/{seed}", fisher))]
    return lambda: sum((f * p.square()).sum() for f, p in zip(weights, own, strict=True)) / 2


def run(method: str, knob: float, seed: int, out: Path, split: str) -> dict[str, float]:
    model = adapted(seed)
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, RATE if method in ("EWC", "`protect`") else knob)
    decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
    if method == "`protect`":
        orthokeep.protect(optimizer, model, retuned(memory_in(out), damping=knob))
    penalty = ewc_penalty(model, out, seed) if method == "EWC" else None
    draws, new = torch.Generator().manual_seed(seed), texts()["new"]["training"]
    stored = texts()["old"]["training"][: BUDGET // (2 * LENGTH)]  # two bytes hold a token
    for batch in new[torch.randperm(len(new), generator=draws)[: STEPS * BATCH]].split(BATCH):
        if method == "replay":
            again = stored[torch.randint(len(stored), (REPLAYED,), generator=draws)]
            batch = torch.cat([batch, again])
        optimizer.zero_grad()
        (losses(model, batch).mean() + (knob * penalty() if penalty else 0)).backward()
        optimizer.step()
        decay.step()
    return scores(model, split)


def main(out: Path, validation: bool, seeds: list[int] | None, only: list[str] | None) -> None:
    warnings.simplefilter("ignore")
    split = "validation" if validation else "test"
    journal, runs = Journal(out / split, {}), {}
    before = journal.once("before", lambda: scores(base(), split))
    for seed in seeds or SEEDS:
        for method in (one for one in KNOBS if not only or one.strip("`") in only):
            for knob in KNOBS[method]:
                name = f"{method.strip('`')}/{knob:g}/{seed}"
                after = journal.once(name, partial(run, method, knob, seed, out, split))
                runs.setdefault(method, {}).setdefault(knob, []).append(after)
                print(
                    name, {kind: round(after[kind] - before[kind], 3) for kind in after}, flush=True
                )
    print_tables(before, runs)
    draw(before, runs, out / f"{split}.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/language"))
    parser.add_argument("--validation", action="store_true")
    parser.add_argument("--seeds", type=int, action="append")
    parser.add_argument("--only", action="append")
    main(**vars(parser.parse_args()))
