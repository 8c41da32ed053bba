"""What each process runs under `torchrun`."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from dense import METHODS, squared_error, task_for
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from orthokeep import remember

CASES = [*METHODS, "shuffled", "sharded already", "stream", "one batch", "capped", "previous"]


def network():
    torch.random.manual_seed(0)  # which ORTHOKEEP_TEST_SEED does not shift, in any process
    return nn.Sequential(nn.Linear(6, 5), nn.LayerNorm(5), nn.Tanh(), nn.Linear(5, 2)).double()


def remembered(model, case):
    """The memory, and how many samples this process looked at."""
    data, sizes = TensorDataset(*task_for(network(), 14, 6)), []
    batches, options = DataLoader(data, 3), {"method": case if case in METHODS else "auto"}
    match case:
        case "shuffled":
            order = torch.Generator().manual_seed(dist.get_rank() if dist.is_initialized() else 9)
            batches = DataLoader(data, 3, shuffle=True, generator=order)
        case "sharded already" if dist.is_initialized():
            batches = DataLoader(data, 3, sampler=DistributedSampler(data))
        case "stream":
            batches = iter(batches)
        case "one batch":
            batches = [data.tensors]
        case "capped":
            options["samples"] = 10
        case "previous":
            options["previous"] = remember(model, [data[:2]], squared_error)

    def loss(model, batch):
        sizes.append(len(batch[0]))
        return squared_error(model, batch)

    return remember(model, batches, loss, **options), sum(sizes)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    model = DistributedDataParallel(network())
    for case in CASES:
        memory, seen = remembered(model, case)
        path = Path(sys.argv[1], f"{case}-{dist.get_rank()}")
        memory.save(path.with_suffix(".safetensors"))
        path.with_suffix(".count").write_text(str(seen))
    dist.destroy_process_group()
