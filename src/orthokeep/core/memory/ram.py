"""Refusing a memory that would not fit in RAM, before any of it is gathered."""

from collections.abc import Mapping
from pathlib import Path

import psutil
import torch
from pydantic import ByteSize
from torch import Tensor

from orthokeep.core.memory.base import Load
from orthokeep.core.memory.methods import method_named
from orthokeep.core.memory.settings import Settings
from orthokeep.errors import InputError

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def available(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = psutil.virtual_memory().available
    if _CONTAINER_LIMIT.exists() and (limit := _CONTAINER_LIMIT.read_text().strip()).isdigit():
        return min(free, int(limit) - psutil.Process().memory_info().rss)
    return free


def check_ram(loads: Mapping[str, Load], settings: Settings, like: Tensor, free: int) -> None:
    method = method_named(settings.method)
    needs = {name: method.ram(load, settings) for name, load in loads.items()}
    numbers = sum(need.held for need in needs.values()) + max(n.working for n in needs.values())
    if (needed := numbers * max(like.element_size(), 4)) <= free:
        return
    largest = max(needs, key=lambda name: needs[name].held)
    ways = [f"freeze {largest or 'some parameters'}, which takes the most"]
    if method.keeps_samples:
        ways.insert(0, f"lower `samples` from {loads[largest].samples:,}")
    if not method.by_sample:
        ways.insert(0, "lower the budget" if settings.budget else "set a budget")
    else:
        ways.insert(0, 'use method="auto"')
    raise InputError(
        f"this {settings.method} memory needs about {_size(needed)} of RAM, and {_size(free)} is "
        f"free; {', or '.join(ways)}"
    )


def _size(nbytes: int) -> str:
    return ByteSize(nbytes).human_readable(decimal=True, separator=" ")
