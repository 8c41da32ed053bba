"""A belt seen from above, on which objects land, collide and slide to rest."""

import math
from collections.abc import Sequence

import pymunk
from numpy.random import Generator

from orthokeep.plant.simulator.items import Item, Placed

SPEED = 1.08  # m/s
WIDTH = 0.512  # m

_SUBSTEPS = 30
_SPEED_LEFT_AFTER_A_SECOND = 0.002
_LANDS_ON_TOP = 0.12
_SQUEEZE = 0.88  # objects are soft and round, so their outlines overlap where they touch
_FURTHEST_SLIDE = 0.4  # seconds of belt, out of the stretch that an object landed on
_CENTIMETRES = 100  # the solver's tolerances suit this unit


class Belt:
    """Works in the belt's own frame, one second's stretch at a time."""

    def __init__(self, rng: Generator) -> None:
        self.rng = rng
        self.resting: list[Placed] = []  # the last stretch, which the next one can bump into

    def land(self, items: Sequence[Item], second: int) -> list[Placed]:
        space = pymunk.Space()
        space.damping = _SPEED_LEFT_AFTER_A_SECOND
        length, width = SPEED * _CENTIMETRES, WIDTH * _CENTIMETRES
        for y in (-50, width + 50):  # thick side walls
            space.add(pymunk.Segment(space.static_body, (-length, y), (2 * length, y), 49))
        start = second * SPEED
        for placed in self.resting:
            _add(space, placed, start).body_type = pymunk.Body.STATIC

        dropped = [self._drop(item, start) for item in items]
        bodies = [_add(space, placed, start) for placed in dropped]
        for body in bodies:
            body.velocity = tuple(self.rng.normal(0, 40, 2))
            body.angular_velocity = self.rng.normal(0, 4)
        for _ in range(_SUBSTEPS):
            space.step(1 / _SUBSTEPS)

        self.resting = []
        for placed, body in zip(dropped, bodies, strict=True):
            x, y = body.position / _CENTIMETRES
            x = min(max(x, -_FURTHEST_SLIDE * SPEED), (1 + _FURTHEST_SLIDE) * SPEED)
            y = min(max(y, 0), WIDTH)
            self.resting.append(Placed(placed.item, start + x, y, body.angle, placed.on_top))
        return self.resting

    def _drop(self, item: Item, start: float) -> Placed:
        along, across, turn, chance = self.rng.random(4)
        across = WIDTH * (0.1 + 0.8 * across)
        return Placed(item, start + along * SPEED, across, turn * math.tau, chance < _LANDS_ON_TOP)


def _add(space: pymunk.Space, placed: Placed, start: float) -> pymunk.Body:
    item = placed.item
    body = pymunk.Body()
    body.position = (placed.along - start) * _CENTIMETRES, placed.across * _CENTIMETRES
    body.angle = placed.angle
    length, width = (side * _SQUEEZE * _CENTIMETRES for side in (item.length, item.width))
    rounding = min(length, width) / 4
    shape = pymunk.Poly.create_box(body, (length - 2 * rounding, width - 2 * rounding), rounding)
    shape.mass, shape.friction, shape.elasticity = item.mass, 0.5, 0.3
    # An object on top passes over those below, but still meets the walls and others on top.
    layer = 2 if placed.on_top else 1
    shape.filter = pymunk.ShapeFilter(categories=layer, mask=layer)
    space.add(body, shape)
    return body
