"""What each shape looks like from above, before it is lit.

Each function takes a list of pixels, as coordinates along and across the object from its middle.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from orthokeep.plant.simulator.paint import Plane, coat, colour, filled, mottle

_METAL = (0.76, 0.77, 0.80)
_WHITE = (0.93, 0.92, 0.89)
_BLACK = (0.12, 0.12, 0.13)


@dataclass
class Surface:
    colours: Plane
    cover: Plane  # 1 inside the outline, 0 outside
    slope: tuple[Plane, Plane]  # the normal's components along and across the object
    gloss: float
    opacity: Plane | float = 1.0


class _Tube:
    """A body of revolution on its side, dented, and tilted so that one end shows."""

    def __init__(
        self,
        x: Plane,
        y: Plane,
        half: tuple[float, float],
        rng: Generator,
        profile: dict[float, float],  # radius by position, both as fractions of `half`
    ) -> None:
        self.x, self.y, self.rng, (length, self.width) = x, y, rng, half
        depth = rng.uniform(0.15, 0.45) * self.width  # half the short axis of the end's ellipse
        length = max(length - depth, 0.3 * length)
        crush = rng.uniform(0, 1) ** 2
        dents = crush * mottle(rng, x, y, 22), crush * mottle(rng, x, y, 16)
        radius = self.width * np.interp(x / length, [*profile], [*profile.values()])
        radius = (radius * (1 + 0.07 * dents[0])).astype(np.float32)
        self.v = (y / radius).clip(-1, 1)  # around the visible half, from −1 to 1
        bulge = depth * np.sqrt(1 - self.v**2) * radius / self.width
        self.u = (x + bulge) / length  # along the axis; its contours follow the tilted rings
        # Distance from the middle of the visible end, which is 1 at its rim.
        self.end = np.hypot((x - length) / depth, y / self.width) / [*profile.values()][-1]
        side = np.minimum(radius - abs(y), np.minimum(x + bulge + length, length - x))
        cover = np.maximum(side + 0.5, (1 - self.end) * depth + 0.5).clip(0, 1)
        on_end = self.end < 1
        slope = np.where(on_end, 0.5, 0.4 * dents[0]), np.where(on_end, 0, self.v + 0.3 * dents[1])
        self.surface = Surface(filled(x, colour(rng)), cover, slope, gloss=0.1)

    def coat(self, where: ArrayLike, paint: ArrayLike) -> None:
        coat(self.surface.colours, where, paint)

    def band(self, start: float, stop: float) -> Plane:
        return ((start < self.u) & (self.u < stop)).astype(np.float32)

    def print_label(self, start: float, stop: float) -> None:
        """A wrapper with some of: a stripe, a round logo and lines of text."""
        rng, band = self.rng, self.band(start, stop)
        t = (2 * self.u - start - stop) / (stop - start)
        around = np.arcsin(self.v) + rng.uniform(-0.7, 0.7)
        if rng.random() < 0.6:
            self.coat(band, colour(rng))
        if rng.random() < 0.6:
            wave = t + rng.uniform(-0.7, 0.7) + rng.uniform(0, 0.4) * np.sin(2 * around)
            self.coat(band * (abs(wave) < rng.uniform(0.08, 0.3)), colour(rng))
        if rng.random() < 0.6:
            disc = np.hypot(self.x + rng.uniform(-0.3, 0.3) * self.width, around * self.width)
            self.coat(band * (disc < 0.5 * self.width), colour(rng))
            self.coat(band * (abs(disc - 0.3 * self.width) < 1.5), _WHITE)
        if rng.random() < 0.7:
            lines = (np.sin(around * 14) > 0.3) & (abs(around) < 0.8) & (abs(t - 0.2) < 0.55)
            letters = mottle(rng, self.x, self.y, 2) > -0.2
            self.coat(0.8 * band * (lines & letters), _WHITE if rng.random() < 0.5 else _BLACK)

    def hollow_end(self, rim: float, inside: ArrayLike) -> None:
        shade = (0.55 - 0.3 * self.y / self.width)[..., None]
        self.coat(self.end < rim, shade * np.asarray(inside, dtype=np.float32))


def bottle(x: Plane, y: Plane, half: tuple[float, float], rng: Generator) -> Surface:
    shoulder, waist, neck = rng.uniform(0.2, 0.5), rng.uniform(0.82, 1), rng.uniform(0.36, 0.46)
    profile = {-1: 0.85, -0.9: 1, -0.6: 1, -0.35: waist, 0: 1, shoulder: 1, 0.66: 0.68, 0.8: neck}
    tube = _Tube(x, y, half, rng, profile | {1: neck})
    start, stop = rng.uniform(-0.5, -0.2), shoulder - 0.05
    tube.coat(0.25 * (np.sin(tube.u * 38) > 0.5) * tube.band(-0.9, start), _WHITE)  # ribs
    tube.print_label(start, stop)
    tube.coat(tube.u > 0.86, colour(rng))
    solid = np.maximum(tube.band(start, stop), tube.band(0.86, 2))
    tube.surface.opacity = np.maximum(solid, rng.uniform(0.4, 1) + 0.5 * tube.v**2).clip(0, 1)
    tube.surface.gloss = rng.uniform(0.4, 0.9)
    return tube.surface


def cup(x: Plane, y: Plane, half: tuple[float, float], rng: Generator) -> Surface:
    tube = _Tube(x, y, half, rng, {-1: rng.uniform(0.58, 0.78), 0.88: 0.92, 0.92: 1, 1: 1})
    tube.print_label(*((-0.45, 0.45) if rng.random() < 0.5 else (-0.95, 0.85)))
    top = (_WHITE, _WHITE, _METAL, _BLACK)[rng.integers(4)]
    tube.coat(tube.u > 0.87, top)
    if rng.random() < 0.5:  # a lid
        tube.coat(0.35 * (abs(tube.end - 0.65) < 0.1), (0.4, 0.4, 0.4))
    else:
        tube.hollow_end(0.86, _WHITE)
    tube.surface.gloss = rng.uniform(0.05, 0.6)
    return tube.surface


def can(x: Plane, y: Plane, half: tuple[float, float], rng: Generator) -> Surface:
    tube = _Tube(x, y, half, rng, {-1: 0.82, -0.88: 1, 0.8: 1, 0.95: 0.85, 1: 0.87})
    tube.print_label(-0.9, 0.85)
    tube.coat(abs(tube.u) > 0.89, _METAL)
    tube.coat(0.5 * (abs(tube.end - 0.78) < 0.08), _BLACK)
    tube.coat(0.85 * ((tube.end < 0.55) & (y > 0.1 * half[1])), _BLACK)  # the opening
    tube.surface.gloss = rng.uniform(0.4, 1.0)
    return tube.surface


def roll(x: Plane, y: Plane, half: tuple[float, float], rng: Generator) -> Surface:
    tube = _Tube(x, y, half, rng, {-1: 1, 1: 1})
    paper = tube.surface.colours[0].copy()
    if rng.random() < 0.3:
        tube.print_label(-0.6, 0.6)
    seam = np.sin(tube.u * rng.uniform(4, 7) + 1.6 * np.arcsin(tube.v) + rng.uniform(0, 6))
    tube.coat(0.45 * (seam > 0.975), _BLACK)
    tube.surface.colours *= (1 + 0.04 * mottle(rng, x, y, 2))[..., None]
    tube.hollow_end(0.85, 0.6 * paper)
    return tube.surface


def ball(x: Plane, y: Plane, half: tuple[float, float], rng: Generator) -> Surface:
    """Crumpled paper: flat facets, each with its own tilt, inside a ragged outline."""
    u, v = x / half[0], y / half[1]
    corners = np.linspace(-np.pi, np.pi, 13, endpoint=False)
    outline = np.interp(np.arctan2(v, u), corners, rng.uniform(0.8, 1.08, 13), period=2 * np.pi)
    cover = ((outline - np.hypot(u, v)) * half[1] + 0.5).clip(0, 1).astype(np.float32)
    seeds, tilts = rng.uniform(-1, 1, (2, 2, 28)).astype(np.float32)
    distances = np.sqrt((u[:, None] - seeds[0]) ** 2 + (v[:, None] - seeds[1]) ** 2)
    facet, nearest = distances.argmin(1), np.partition(distances, 1)
    colours = filled(x, colour(rng))
    if rng.random() < 0.6:
        lines = np.sin((x * tilts[0, facet] + y * tilts[1, facet]) * 1.3) > 0.5
        coat(colours, 0.6 * (lines & (mottle(rng, x, y, 16) > 0)), colour(rng))
    coat(colours, 0.3 * (nearest[..., 1] - nearest[..., 0] < 0.035), _BLACK)  # creases
    slope = 0.5 * u + 0.45 * tilts[0, facet], 0.5 * v + 0.45 * tilts[1, facet]
    return Surface(colours, cover, slope, gloss=0.05)


LOOKS: dict[str, Callable[[Plane, Plane, tuple[float, float], Generator], Surface]] = {
    look.__name__: look for look in (bottle, cup, can, roll, ball)
}
