"""What the page shows, as JSON."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

from orthokeep.errors import printable
from orthokeep.page.dealing import Card
from orthokeep.page.errors import GoneError
from orthokeep.page.feed import Feed
from orthokeep.page.station import Station
from orthokeep.page.verdicts import worth_giving
from orthokeep.page.views import objects_in, place
from orthokeep.vision.discovery.groups import Group

Json = dict[str, Any]

_GROUPS, _OF_A_GROUP = 3, 10
_HISTORY = 20


def state_of(station: Station, feed: Feed) -> Json:
    index, recent, lesson = station.index, station.recent, station.lessons.current
    model, proposals, groups = index.model, index.proposals, station.groups()
    unnamed = station.unnamed(groups or [])
    entries = model.history.entries
    seen = [id for id in recent if id in proposals]
    return {
        "model": {
            "name": printable(station.path.resolve().name),
            "id": index.id,
            "classes": model.classes,
            "taught": [name for one in entries for name in one["new_classes"]],
            "has_boxes": model.adapter.traits.has_boxes,
        },
        "source": {
            "name": feed.name,
            "status": feed.status,
            "frames": feed.frames,
            "error": feed.error or None,
        },
        "trouble": feed.trouble or None,
        "frame": frame_view(station, seen[-1]) if seen else None,
        "indexed": len(seen),
        "counts": Counter(name for id in seen for name in proposals[id].found.names),
        "passed": feed.passed,
        "new": any(one.notable for one in groups or ()),
        "notice": next((one for g in unnamed for one in _group(station, g)["objects"]), None),
        "groups": groups and [_group(station, one) for one in groups[:_GROUPS]],
        "topics": [*_topics(station)],
        "kept": {"bytes": station.store.nbytes(), "most": station.store.most_bytes},
        "lesson": lesson and lesson.model_dump(exclude={"answers"}),
        "history": [
            {"id": one["id"], "time": one["time"], "text": one["text"]}
            for one in entries[-_HISTORY:]
        ],
        "decisions": station.store.decisions(_HISTORY),
        "can_undo": bool(model.history.steps),
    }


def frame_view(station: Station, id: str, step: int = 0) -> Json:
    """Of the frame that lies so many after this one, or of the nearest that is kept."""
    if step:
        if not (ids := [*station.recent]):
            raise GoneError("There are no frames.")
        number = ids.index(id) + step if id in ids else 0
        id = ids[min(max(number, 0), len(ids) - 1)]
    frame = station.frame(id)
    objects = objects_in(station.index.in_frame(frame).found)
    return {"frame": id, "name": frame.name, "size": frame.size, "objects": objects}


def lookalikes_view(station: Station, name: str, count: int) -> Json:
    name = station.known_name(name)
    objects = [place(*one[:3]) for one in islice(station.lookalikes(name), count)]
    return {"objects": objects, "answers": _answers(station, name, None)}


def cards_view(station: Station, by: str, name: str, held: list[Card], skipped: list[Card]) -> Json:
    cards = station.cards(by, name := station.known_name(name), held, skipped)
    return {"objects": [place(*one) for one in cards], "answers": _answers(station, name, by)}


def _answers(station: Station, name: str, by: str | None) -> list[Json]:
    stored, counted = station.store.stored(), station.answers()
    return [
        {
            "id": id,
            "right": one.right,
            "own": by is not None and author == by,
            **place(one.frame, station.index.in_frame(one.frame).size, one.box),
        }
        for id, (one, _, author) in stored.items()
        if one.name == name and id in counted
    ]


def _group(station: Station, group: Group[str]) -> Json:
    kept = (one for one in group.objects if one.frame in station.recent)
    return {
        "notable": group.notable,
        "count": len(group.objects),
        "taken_for": group.taken_for,
        "objects": [place(*one[:3]) for one in islice(kept, _OF_A_GROUP)],
    }


def _topics(station: Station) -> Iterator[Json]:
    answers, waiting = station.answers().values(), station.waiting().values()
    aside = station.set_aside().values()
    for name in dict.fromkeys(one.name for one in (*answers, *aside)):
        right = [one.right for one in answers if one.name == name]
        yield {
            "name": name,
            "right": sum(right),
            "wrong": len(right) - sum(right),
            "waiting": sum(one.name == name for one in waiting),
            "set_aside": sum(one.name == name for one in aside),
            "more": worth_giving(len(right), sum(right)),
        }
