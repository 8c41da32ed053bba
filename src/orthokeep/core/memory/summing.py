"""Adding memories together: earlier tasks, other machines' tasks, and shards of one task."""

from collections.abc import Sequence
from functools import reduce

from array_api_compat import device

from orthokeep.core.memory.budget import beside, fit_budget
from orthokeep.core.memory.inputs import InputCovariance
from orthokeep.core.memory.memory import Header, Memory, grown, header_of, states_of, statistics_in
from orthokeep.core.memory.settings import Settings
from orthokeep.core.memory.statistics import RunningStatistics, Statistics
from orthokeep.errors import InputError, listing, warn


def merge(first: Memory, *others: Memory) -> Memory:
    """The memory of all these memories' tasks, under the first one's settings and budget.

    They must be of one model, one method and the same classes. None of them is changed.
    """
    memories = first, *others
    for other in others:
        _check_classes(first, other)
    check_kinds(first, *others)
    statistics = [own for one in memories if (own := statistics_in(one))]
    if 0 < len(statistics) < len(memories):
        warn("only some of the memories have class statistics, so the merged one has none")
    summed = _summed(statistics) if len(statistics) == len(memories) else None
    classes = next((one.classes for one in memories if one.classes), ())
    return finished(reduce(added, others, first), summed, classes)


def finished(summed: Memory, statistics: Statistics | None, classes: Sequence[str] = ()) -> Memory:
    """Completed, and with class statistics and names, all within its budget."""

    def layers(settings: Settings) -> Memory:
        header = header_of(summed).model_copy(update={"settings": settings})
        return completed(Memory(header, states_of(summed)))

    return beside(statistics, classes, header_of(summed).settings, layers)


def _check_classes(first: Memory, other: Memory) -> None:
    if first.classes and other.classes and first.classes != other.classes:
        raise InputError(
            f"the memories are of different classes: {listing(first.classes)} against "
            f"{listing(other.classes)}; to join models, use `orthokeep merge`"
        )
    own, theirs = statistics_in(first), statistics_in(other)
    if own and theirs and own.means.shape != theirs.means.shape:
        raise InputError("the memories are of different classes: their class statistics differ")


def _summed(statistics: Sequence[Statistics]) -> Statistics:
    sums = (RunningStatistics.resumed(one, len(one.counts)) for one in statistics)
    return reduce(RunningStatistics.take, sums).statistics(keeps_rows=statistics[0].keeps_rows)


def check_kinds(first: Memory, *others: Memory) -> None:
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
        states[name] = own.plus(state.to(device(own.like)), layer.shape) if own else state
    header = Header(
        settings=headers[0].settings,
        tasks=sum(header.tasks for header in headers),
        layers=layers,
        free=[key for key in dict.fromkeys(headers[0].free + headers[1].free) if key not in shapes],
    )
    return Memory(header, states)


def without(whole: Memory, part: Memory, times: int) -> Memory:
    """A sum under `input`, less so many repeats of a memory that is in it."""
    states = dict(states_of(whole))
    for name, state in states_of(part).items():
        own = states[name]
        assert isinstance(own, InputCovariance)
        assert isinstance(state, InputCovariance)
        states[name] = own.minus(state, times)
    tasks = header_of(whole).tasks - times * header_of(part).tasks
    return Memory(header_of(whole).model_copy(update={"tasks": tasks}), states)


def completed(memory: Memory) -> Memory:
    """Ready to project, and within its budget."""
    header = header_of(memory)
    states = {name: state.completed(header.settings) for name, state in states_of(memory).items()}
    return fit_budget(Memory(header, states))


def as_one_task(raw: Memory) -> Memory:
    """From raw sums, which it takes over."""
    header, states = header_of(raw).model_copy(update={"tasks": 1}), states_of(raw)
    for name, layer in () if header.settings.alpha else header.layers.items():
        states[name] = states[name].normalised(layer.shape)  # in place: two copies may not fit
    return Memory(header, states)
