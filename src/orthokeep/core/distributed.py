"""Sharing one `remember` among the processes of a group. For a lone process it changes nothing."""

import json
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import load, save
from torch.utils.data import DataLoader, DistributedSampler

from orthokeep.arrays import all_to_numpy, all_to_torch
from orthokeep.core.memory.memory import Memory, from_section, to_section
from orthokeep.io.tensorfile import Section


def place() -> tuple[int, int]:
    """This process's rank, and how many there are."""
    grouped = dist.is_available() and dist.is_initialized()
    return (dist.get_rank(), dist.get_world_size()) if grouped else (0, 1)


def own_share(batches: Iterable[Any]) -> Iterable[Any]:
    """The processes take the batches in turn."""
    rank, size = place()
    sampler = getattr(getattr(batches, "batch_sampler", None), "sampler", None)
    prepared = hasattr(type(batches), "total_batch_size")  # by accelerate, which divides it
    if size == 1 or prepared or isinstance(sampler, DistributedSampler):
        return batches
    if isinstance(batches, DataLoader) and hasattr(batches.dataset, "__len__") and sampler:
        # Its order may be shuffled differently in each process, and loading is the costly part.
        order = json.dumps([list(map(int, batch)) for batch in batches.batch_sampler or ()])
        return DataLoader(
            batches.dataset,
            batch_sampler=json.loads(_broadcast(order.encode(), 0))[rank::size],
            num_workers=batches.num_workers,
            collate_fn=batches.collate_fn,
            worker_init_fn=batches.worker_init_fn,
        )
    return islice(batches, rank, None, size)


def counts(own: int) -> list[int]:
    """Every process's number, by rank."""
    rank, size = place()
    if size == 1:
        return [own]
    numbers = torch.zeros(size, dtype=torch.long, device=_device())
    numbers[rank] = own
    dist.all_reduce(numbers)
    return numbers.tolist()


def exchanged(own: Memory) -> Iterator[Memory]:
    """Every process's memory, by rank. They travel as JSON and safetensors."""
    if (size := place()[1]) == 1:
        yield own
        return
    section = to_section(own)
    tensors = save({key: one.contiguous() for key, one in all_to_torch(section.tensors).items()})
    for source in range(size):
        header = json.loads(_broadcast(json.dumps(section.header).encode(), source))
        received = Section(section.version, header, all_to_numpy(load(_broadcast(tensors, source))))
        yield from_section(received, f"process {source}")


def _broadcast(own: bytes, source: int) -> bytes:
    length = counts(len(own))[source]
    content = bytearray(own if place()[0] == source else length)
    tensor = torch.frombuffer(content, dtype=torch.uint8).to(_device())
    dist.broadcast(tensor, source)
    return tensor.cpu().numpy().tobytes()


def _device() -> str:
    return "cuda" if dist.get_backend() == "nccl" else "cpu"
