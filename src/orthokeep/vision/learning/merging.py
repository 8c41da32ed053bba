"""Joining what several copies of one model have learned, with none of their images."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from statistics import fmean

import numpy as np

from orthokeep.core.memory.memory import Memory, blank, header_of, states_of
from orthokeep.core.memory.statistics import RunningStatistics, Statistics
from orthokeep.core.memory.summing import added, check_kinds, finished, without
from orthokeep.errors import InputError, listing, warn
from orthokeep.vision.learning import class_head
from orthokeep.vision.learning.targets.new_classes import new_classes
from orthokeep.vision.models.model import Model
from orthokeep.vision.models.outputs import is_spare, reported
from orthokeep.vision.models.protocols import Editable, Predictor, Replica, Solvable
from orthokeep.vision.models.saving.records import Entry
from orthokeep.vision.models.saving.watch_record import WatchRecord


def lessons_since(base: Model, models: Sequence[tuple[str, Model]]) -> list[list[Entry]]:
    """For each named model. One that did not learn from `base`, and only that, is refused."""
    origin, known = base.history.id_of(base.editable), base.adapter.classes
    owners, lessons = dict[str, str](), []
    for name, model in models:
        parents = [entry["parent"] for entry in model.history.entries]
        if model.history.id_of(model.editable) == origin:
            raise InputError(f"{name}: is the base itself, and has learned nothing since")
        if origin not in parents:
            raise InputError(f"{name}: its history shows no lesson that started from this base")
        lessons.append([*model.history.entries[parents.index(origin) :]])
        edited = any(entry["command"] == "classes" for entry in lessons[-1])
        outputs = model.adapter.classes
        if outputs[: len(known)] != known or (edited and any(map(is_spare, outputs[len(known) :]))):
            raise InputError(
                f"{name}: has renamed, merged, removed or replaced a class since the base; merge "
                "first, and change the classes afterwards"
            )
        _check_memory(name, base, model)
        if type(model.adapter) is not type(base.adapter):
            raise InputError(f"{name}: it and the base must both be ONNX, or neither")
        for one in {one for entry in lessons[-1] for one in (entry["id"], *entry["joined"])}:
            if one in owners:
                raise InputError(
                    f"{name}: shares the lesson {one} with {owners[one]}, which would count twice"
                )
            owners[one] = name
    return lessons


def _check_memory(name: str, base: Model, model: Model) -> None:
    if not model.memory or model.memory.method != "input":
        raise InputError(f"{name}: only models whose memory has the method auto or input can merge")
    if not base.memory:
        return
    own, start = model.statistics, base.statistics
    fewer = own and start and bool((own.counts[: len(start.counts)] < start.counts - 0.01).any())
    if (
        fewer
        or bool(own) != bool(start)
        or header_of(model.memory).tasks < header_of(base.memory).tasks
    ):
        raise InputError(f"{name}: its memory does not go on from the base's; one was made again")
    if not own:
        check_kinds(base.memory, model.memory)


def merged(
    base: Model, models: Sequence[tuple[str, Model]], lessons: Sequence[Sequence[Entry]]
) -> Model:
    adapter, known = base.editable.copy(), len(base.adapter.classes)
    places = [_outputs_for(adapter, model.adapter.classes[known:], name) for name, model in models]
    taught = [{name for entry in own for name in entry["objects"]} for own in lessons]
    replicas = [
        Replica(model.editable, model.required_memory, known, [*range(known), *own], share)
        for (_, model), own, share in zip(models, places, _shares(taught), strict=True)
    ]
    theirs = [model for _, model in models]
    adapter.merge(replicas)
    adapter.class_thresholds = _thresholds(base.adapter, [one.adapter for one in theirs])
    statistics = _solved(adapter, base, theirs, replicas)
    if not statistics:
        warn(
            f"this kind of model learns by steps, so the changes of its weights were combined. "
            f"That is not exact; evaluate it on {listing(sorted(set().union(*taught)))}"
        )
    memory = finished(_summed_memory(base, theirs), statistics)
    watched = WatchRecord.joined([one.watched for one in (base, *theirs) if one.watched])
    return Model(adapter, memory, watched=watched)


def _shares(taught: Sequence[Collection[str]]) -> list[float]:
    """Replicas that learned one class have each made the whole change, so theirs are averaged.

    The changes for different classes add up. Lessons with no labels count as one class.
    """
    each = [set(names) or {""} for names in taught]
    replicas = Counter(name for names in each for name in names)
    return [1 / max(replicas[name] for name in names) for names in each]


def _outputs_for(adapter: Editable, added: Sequence[str], source: str) -> list[int]:
    """Where a replica's added outputs go. A class shares its namesake's, and a correction none."""
    new, places = new_classes(adapter.classes, reported(added), source), []
    for name in added:
        if is_new := name in new or is_spare(name):
            adapter.add_classes([name])
        places.append(len(adapter.classes) - 1 if is_new else adapter.classes.index(name))
    return places


def _thresholds(base: Predictor, replicas: Sequence[Predictor]) -> Mapping[str, float]:
    """The mean over those who have added a class, or changed its threshold."""
    start, each = base.thresholds(), [one.thresholds() for one in replicas]
    changed = {name for own in each for name in own if own[name] != start.get(name)}
    means = {
        name: round(
            fmean(own[name] for own in each if own.get(name) not in (None, start.get(name))), 3
        )
        for name in changed
    }
    return {name: one for name, one in (start | means).items() if one != base.threshold}


def _solved(
    adapter: Predictor, base: Model, models: Sequence[Model], replicas: Sequence[Replica[Predictor]]
) -> Statistics | None:
    """Solve the class head from everybody's objects, and return their statistics."""
    each = [own for model in models if (own := model.statistics)]
    if len(each) < len(models):
        return None
    new, old, count = Solvable.of(adapter), Solvable.of(base.adapter), len(adapter.classes)
    if len({one.size for one in each}) > 1:
        raise InputError("the models' memories were made from different images, and do not fit")
    sums = (
        RunningStatistics.resumed(own, count, one.outputs)
        for own, one in zip(each, replicas, strict=True)
    )
    running = reduce(RunningStatistics.take, sums)
    if earlier := base.statistics:
        running.take(RunningStatistics.resumed(earlier, count), times=1 - len(models))
        # Rounding must not look like objects that a class of the base has gained.
        close = np.isclose(counts := running.counts[: len(earlier.counts)], earlier.counts)
        counts[close] = earlier.counts[close]
    statistics = running.statistics(keeps_rows=each[0].keeps_rows)
    earlier = earlier or replace(statistics, counts=statistics.counts[: len(old.classes)])
    class_head.solve(new, RunningStatistics.resumed(statistics, count), old, earlier)
    return statistics


def _summed_memory(base: Model, models: Sequence[Model]) -> Memory:
    """Each replica's memory holds the base's."""
    memories = [model.required_memory for model in models]
    if all(model.statistics for model in models) and not all(map(states_of, memories)):
        start = header_of(base.memory).tasks if base.memory else 0  # No layer takes steps.
        tasks = start + sum(header_of(one).tasks - start for one in memories)
        return blank(header_of(memories[0]).settings, (), tasks)
    check_kinds(*memories)
    summed = reduce(added, memories)
    return without(summed, base.memory, len(models) - 1) if base.memory else summed
