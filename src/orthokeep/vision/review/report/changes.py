"""The objects that a lesson changes unasked, in sentences and as crops."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from PIL import Image

from orthokeep.errors import InputError
from orthokeep.io.html import photo
from orthokeep.vision.data import spread
from orthokeep.vision.data.images import open_image
from orthokeep.vision.review.changes import Outcome
from orthokeep.vision.review.report.sheets import contact_sheet

_MOST_KINDS, _MOST_CROPS = 6, 16


class Crops(NamedTuple):
    text: str
    url: str  # of a contact sheet


def crops_of(outcomes: Iterable[Outcome]) -> list[Crops]:
    """The commonest kinds of change first."""
    kinds = defaultdict[tuple[str, str, str | None], list[Outcome]](list)
    for one in outcomes:
        shown_as_renamed = one.kind == "new" and one.other
        if one.kind != "kept" and not one.asked and not shown_as_renamed:
            kinds[one.kind, one.name, one.other].append(one)
    commonest = sorted(kinds.values(), key=len, reverse=True)[:_MOST_KINDS]
    sheets = ((own, [*_objects(spread(own, _MOST_CROPS))]) for own in commonest)
    return [Crops(_sentence(own), photo(contact_sheet(shown))) for own, shown in sheets if shown]


def _objects(outcomes: Iterable[Outcome]) -> Iterator[tuple[Image.Image, tuple[float, ...]]]:
    for one in outcomes:
        with suppress(InputError):  # It may be gone by now.
            yield open_image(one.sample.image), one.box


def _sentence(alike: list[Outcome]) -> str:
    one, these = alike[0], f"These {len(alike)}" if alike[1:] else "This one"
    if one.kind == "new":
        return f"{these} would newly be found as {one.name}."
    fate = f"be called {one.other}" if one.other else "no longer be found"
    return f"{these}, now called {one.name}, would {fate}."
