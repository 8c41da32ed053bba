"""The methods that a comparison can cover."""

from orthokeep.core.memory import method_names

PAPER = ("full", "fisher", "lowrank", "neig")
MEMORIES = ("auto", *PAPER, *(name for name in method_names.NAMES if name not in PAPER))
BASELINES = {
    "sgd": "plain SGD, with no protection",
    "unprotected": "self-sized steps and averaging, with no memory",
    "ewc": "Elastic Weight Consolidation",
    "output": "training only the new class's output",
    "replay": "SGD with stored old images",
    "retrain": "training again on the old and the new images",
}
ALL = (*MEMORIES, *BASELINES)
DEFAULT = ("auto", *PAPER, "sgd", "retrain")


def describe(name: str) -> str:
    if name == "auto":
        return "orthokeep's default, which is not tuned"
    return BASELINES.get(name) or "a memory of loss gradients, with tuned learning rates"
