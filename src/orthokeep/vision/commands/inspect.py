"""`inspect`: what a model holds."""

from typing_extensions import TypedDict

from orthokeep.core.memory.memory import header_of, states_of
from orthokeep.vision.models.loading import ModelSource, open_model, path_of


class Description(TypedDict):
    kind: str  # detector or classifier
    classes: list[str]
    backbone: str
    image_size: int
    threshold: float
    thresholds: dict[str, float]  # of the classes that have one of their own
    method: str | None  # None if it has no memory yet
    budget: int | None
    tasks: int
    memory_bytes: int
    layers: dict[str, int]
    lessons: int  # the entries of its history
    undo_bytes: int  # that its file holds so that the last of them can be taken back


def inspect(model: ModelSource) -> Description:
    """A model's classes, network and memory. `layers` gives the bytes of each layer's memory."""
    loaded = open_model(model, "cpu" if path_of(model) else None)
    adapter, memory = loaded.adapter, loaded.memory
    header = header_of(memory) if memory else None
    layers = {name: state.nbytes for name, state in states_of(memory).items()} if memory else {}
    if loaded.statistics:
        layers["class statistics"] = loaded.statistics.nbytes
    history = loaded.history.sections(loaded.present_state())
    network, image_size = adapter.network_summary()
    return {
        "kind": "detector" if adapter.traits.has_boxes else "classifier",
        "classes": loaded.classes,
        "backbone": network,
        "image_size": image_size,
        "threshold": adapter.threshold,
        "thresholds": dict(adapter.class_thresholds),
        "method": header.settings.method if header else None,
        "budget": header.settings.budget if header else None,
        "tasks": header.tasks if header else 0,
        "memory_bytes": sum(layers.values()),
        "layers": layers,
        "lessons": len(loaded.history.entries),
        "undo_bytes": sum(t.nbytes for one in history.values() for t in one.tensors.values()),
    }
