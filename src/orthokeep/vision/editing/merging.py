"""Joining what several copies of one model have learned, with none of their images."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from statistics import fmean

import numpy as np

from orthokeep.core.memory.memory import Memory, header_of
from orthokeep.core.memory.statistics import Statistics, Tally
from orthokeep.core.memory.summing import added, check_kinds, finished, without
from orthokeep.errors import InputError, listing, warn
from orthokeep.vision.families.base import BaseAdapter
from orthokeep.vision.families.pupils import Pupil, shares
from orthokeep.vision.head import solving
from orthokeep.vision.lesson.new_classes import new_classes
from orthokeep.vision.models.model import Model
from orthokeep.vision.models.records import Entry
from orthokeep.vision.models.watch_record import WatchRecord
from orthokeep.vision.runtime.outputs import is_spare, reported


def lessons_since(base: Model, models: Sequence[tuple[str, Model]]) -> list[list[Entry]]:
    """For each named model. One that did not learn from `base`, and only that, is refused."""
    origin, known = base.history.id_of(base.adapter), base.adapter.classes
    owners, lessons = dict[str, str](), []
    for name, model in models:
        parents = [entry["parent"] for entry in model.history.entries]
        if model.history.id_of(model.adapter) == origin:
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
    if not model.memory or model.memory.method != "input" or model.rates:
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
    check_kinds(base.memory, model.memory)


def merged(
    base: Model, models: Sequence[tuple[str, Model]], lessons: Sequence[Sequence[Entry]]
) -> Model:
    adapter, known = base.adapter.copy(), len(base.adapter.classes)
    places = [_outputs_for(adapter, model.adapter.classes[known:], name) for name, model in models]
    taught = [{name for entry in own for name in entry["objects"]} for own in lessons]
    pupils = [
        Pupil(model.adapter, model.required_memory, known, [*range(known), *own], share)
        for (_, model), own, share in zip(models, places, shares(taught), strict=True)
    ]
    theirs = [model for _, model in models]
    adapter.join(pupils)
    adapter.own_thresholds = _thresholds(base.adapter, [one.adapter for one in theirs])
    statistics = _solved(adapter, base, theirs, pupils)
    if not statistics:
        warn(
            f"this kind of model learns by steps, so the changes of its weights were combined. "
            f"That is not exact; evaluate it on {listing(sorted(set().union(*taught)))}"
        )
    memory = finished(_summed_memory(base, theirs), statistics)
    watched = WatchRecord.joined([one.watched for one in (base, *theirs) if one.watched])
    return Model(adapter, memory, watched=watched)


def _outputs_for(adapter: BaseAdapter, added: Sequence[str], source: str) -> list[int]:
    """Where a pupil's added outputs go. A class shares its namesake's, and a correction none."""
    new, places = new_classes(adapter.classes, reported(added), source), []
    for name in added:
        if is_new := name in new or is_spare(name):
            adapter.add_classes([name])
        places.append(len(adapter.classes) - 1 if is_new else adapter.classes.index(name))
    return places


def _thresholds(base: BaseAdapter, pupils: Sequence[BaseAdapter]) -> Mapping[str, float]:
    """The mean over those who have added a class, or changed its threshold."""
    start, each = base.thresholds(), [one.thresholds() for one in pupils]
    changed = {name for own in each for name in own if own[name] != start.get(name)}
    means = {
        name: round(
            fmean(own[name] for own in each if own.get(name) not in (None, start.get(name))), 3
        )
        for name in changed
    }
    return {name: one for name, one in (start | means).items() if one != base.threshold}


def _solved(
    adapter: BaseAdapter, base: Model, models: Sequence[Model], pupils: Sequence[Pupil[BaseAdapter]]
) -> Statistics | None:
    """Solve the class head from everybody's objects, and return their statistics."""
    new, old, count = adapter.solvable(), base.adapter.solvable(), len(adapter.classes)
    each = [own for model in models if (own := model.statistics)]
    if not new or not old or len(each) < len(models):
        return None
    if len({one.size for one in each}) > 1:
        raise InputError("the models' memories were made from different images, and do not fit")
    tallies = (
        Tally.resumed(own, count, one.outputs) for own, one in zip(each, pupils, strict=True)
    )
    tally = reduce(Tally.take, tallies)
    if earlier := base.statistics:
        tally.take(Tally.resumed(earlier, count), times=1 - len(models))
        # Rounding must not look like objects that a class of the base has gained.
        close = np.isclose(counts := tally.counts[: len(earlier.counts)], earlier.counts)
        counts[close] = earlier.counts[close]
    statistics = tally.statistics(keeps_rows=each[0].keeps_rows)
    earlier = earlier or replace(statistics, counts=statistics.counts[: len(old.classes)])
    solving.solve(new, Tally.resumed(statistics, count), old, earlier)
    return statistics


def _summed_memory(base: Model, models: Sequence[Model]) -> Memory:
    """Each pupil's memory holds the base's."""
    memories = [model.required_memory for model in models]
    check_kinds(*memories)
    summed = reduce(added, memories)
    return without(summed, base.memory, len(models) - 1) if base.memory else summed
