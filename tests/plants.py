"""Small plant files."""

from orthokeep.plant.layout import read_layout
from orthokeep.twin import Twin
from orthokeep.twin.run.run import operate
from orthokeep.twin.run.sources import Simulated

LINE = """
version = 1
[materials]
cup = { length = 0.11, width = 0.08, mass = 0.012 }
can = { length = 0.12, width = 0.07, mass = 0.03, magnetic = 1.0 }
[twin]
timeout = 5
[nodes.feed]
type = "feed"
rates = { cup = 6, can = 2 }
scale = { noise = 0.01 }
to = "magnet"
[nodes.magnet]
type = "magnetic_sorter"
field = { value = 0.15, min = 0.1, max = 1 }
metal = "metal"
non_metal = "rest"
[nodes.metal]
type = "outlet"
scale = { noise = 0.011 }
wants = ["can"]
[nodes.rest]
type = "outlet"
scale = { noise = 0.012 }
wants = ["cup"]
"""

BELT = LINE.replace('to = "magnet"', 'to = "belt"') + (
    '[nodes.belt]\ntype = "conveyor"\ndelay = 7\ncamera = { counting = true }\nto = "magnet"\n'
)

PRICED = LINE.replace('["can"]', '["can"]\nprice = 900\nmin_purity = 0.9').replace(
    '["cup"]', '["cup"]\nprice = -50'
)

# What is large goes back to the siever.
LOOP = (
    LINE.replace('to = "magnet"', 'to = "join"')
    + """
[nodes.join]
type = "junction"
to = "siever"
[nodes.siever]
type = "siever"
cuts = [0.09, 0.12]
speed = { value = 10, min = 4, max = 40 }
small = "rest"
medium = "magnet"
large = "back"
[nodes.back]
type = "conveyor"
delay = 6
scale = { noise = 0.01 }
to = "join"
"""
)


def written(folder, text, *changes):
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    (folder / "plant.toml").write_text(text)
    return folder / "plant.toml"


def ran(path, seconds, samples=(), **options):
    """Each period's statuses, and the simulator's truth."""
    layout = read_layout(path)
    twin, source = Twin(layout, **options), Simulated(layout, 0)
    return list(operate(layout, twin, source, seconds, samples, **options)), source.truth


def events(periods, kind):
    found = (event for one in periods for status in one.values() for event in status.events)
    return [event.text for event in found if event.kind == kind]
