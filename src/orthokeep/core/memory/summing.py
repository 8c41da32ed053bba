"""Adding memories together: earlier tasks, other machines' tasks, and shards of one task."""

from functools import reduce

from orthokeep.core.memory.budget import fit_budget
from orthokeep.core.memory.memory import Header, Memory, grown, header_of, states_of
from orthokeep.errors import InputError, listing


def merge(first: Memory, *others: Memory) -> Memory:
    """The memory of all these memories' tasks, under the first one's settings and budget.

    They must be of one model and one method. None of them is changed.
    """
    own = header_of(first)
    for other in map(header_of, others):
        if differing := own.parameter_names() ^ other.parameter_names():
            raise InputError(
                f"the memories are of different models: only one has {listing(sorted(differing))}"
            )
        if other.settings.method != own.settings.method:
            raise InputError(
                f"cannot merge a {other.settings.method!r} memory into a "
                f"{own.settings.method!r} one"
            )
        if bool(other.settings.alpha) != bool(own.settings.alpha):
            raise InputError("cannot merge a memory summed for alpha with one summed for damping")
    return completed(reduce(added, others, first))


def added(first: Memory, second: Memory) -> Memory:
    """Their sum, which is neither completed nor within a budget."""
    headers = header_of(first), header_of(second)
    shapes: dict[str, tuple[int, ...]] = {}
    for header in headers:
        for layer in header.layers.values():
            shapes |= {key: max(own, shapes.get(key, own)) for key, own in layer.parameters.items()}
    first, second = grown(first, shapes), grown(second, shapes)

    layers, states = dict(header_of(first).layers), dict(states_of(first))
    for name, state in states_of(second).items():
        layer = header_of(second).layers[name]
        if layers.setdefault(name, layer) != layer:
            raise InputError(f"cannot merge {name}: the memories saw it used in different ways")
        own = states.get(name)
        if own and own.like.dtype != state.like.dtype:
            raise InputError(f"cannot add {name} in {state.like.dtype} to it in {own.like.dtype}")
        states[name] = own.plus(state.to(own.like.device), layer.shape) if own else state
    header = Header(
        settings=headers[0].settings,
        tasks=sum(header.tasks for header in headers),
        layers=layers,
        free=[key for key in dict.fromkeys(headers[0].free + headers[1].free) if key not in shapes],
    )
    return Memory(header, states)


def completed(memory: Memory) -> Memory:
    """Ready to project, and within its budget."""
    header = header_of(memory)
    states = {name: state.completed(header.settings) for name, state in states_of(memory).items()}
    return fit_budget(Memory(header, states))
