"""One self-contained HTML page for a twin's run."""

from collections.abc import Iterator

from orthokeep.io import html
from orthokeep.io.figures import style
from orthokeep.plant.description import KG_PER_SECOND
from orthokeep.plant.layout import Feed, Layout, MagneticSorter, describe
from orthokeep.twin.messages import Event
from orthokeep.twin.run import figures, flow_sheet, summary
from orthokeep.twin.run.logbook import Logbook
from orthokeep.twin.run.totals import Totals
from orthokeep.twin.topology import Topology

_MOST_OF_A_KIND = {"sample": 4, "held": 8, "write": 8}  # events in the story


def report_page(
    book: Logbook, totals: Totals, *, advisory: bool, shift: str = "", refresh: int = 0
) -> str:
    """With `refresh`, a browser loads it again every so many seconds."""
    story = [(time, "simulated", text) for time, text in _changes(book.layout) if time <= book.end]
    story = story if book.truth else []
    events: list[tuple[float, Event]] = [(time, event) for time, _, event in book.events()]
    for kind in {event.kind for _, event in events}:
        own = [(time, kind, event.text) for time, event in events if event.kind == kind]
        story += own[-_MOST_OF_A_KIND.get(kind, 40) :]
    cameras = [name for name, node in book.layout.nodes.items() if getattr(node, "camera", None)]
    by_material = cameras or [n for n, node in book.layout.nodes.items() if isinstance(node, Feed)]
    with style():
        template = html.templates(__package__).get_template("twin.html.jinja")
        return template.render(
            book=book,
            figures=figures,
            totals=totals,
            shift=shift,
            summary=summary,
            sheet=flow_sheet.flow_sheet(Topology(describe(book.layout))),
            box=(flow_sheet.WIDTH, flow_sheet.HEIGHT),
            per_unit=KG_PER_SECOND[book.layout.twin.unit],
            refresh=refresh,
            advisory=advisory,
            story=sorted(story),
            lessons=[
                (time, [html.data_url("image/jpeg", one) for one in event.pictures])
                for time, event in events
                if event.pictures
            ][-1:],
            materials=[
                (name, material)
                for name in by_material
                for status in book.statuses[name][-1:]
                for material in status.flows
            ],
        )


def _changes(layout: Layout) -> Iterator[tuple[float, str]]:
    """What the simulator does, of which the twin is not told."""
    for name, node in layout.nodes.items():
        for change in node.changes if isinstance(node, Feed) else ():
            rates = ", ".join(f"{material} {rate:g}" for material, rate in change.rates.items())
            yield change.at, f"{name} changes, in objects a second, to {rates}"
        if node.scale and node.scale.fault:
            yield node.scale.fault.at, f"{name}.scale breaks"
        if isinstance(node, MagneticSorter) and (wear := node.wear):
            yield wear.at, f"{name} loses {wear.loses:.0%} of any field above {wear.above:g}"
