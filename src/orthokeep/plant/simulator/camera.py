"""The camera over a belt. A frame is as long as the belt moves in a second."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageFilter

from orthokeep.errors import InputError
from orthokeep.plant.layout import Camera, Conveyor, Layout
from orthokeep.plant.simulator import belt
from orthokeep.plant.simulator.items import Placed
from orthokeep.plant.simulator.looks import LOOKS, Surface
from orthokeep.plant.simulator.paint import Plane, coat, mottle, smooth_noise
from orthokeep.plant.simulator.simulation import Plant

_PIXELS_A_METRE = 1000
WIDTH, HEIGHT = round(belt.SPEED * _PIXELS_A_METRE), round(belt.WIDTH * _PIXELS_A_METRE)
_BELT_LOOP = 4500  # pixels, after which its stains come round again
_MARGIN = 20  # around an object, for its shadow
_LEAST_SHOWN = 1 / 3  # of its box, for an object on the frame's edge to be labelled
_DIRT = (0.30, 0.24, 0.16)

Box = tuple[int, int, int, int]


@dataclass(frozen=True)
class Frame:
    time: float
    image: Image.Image
    objects: list[tuple[str, Box]]
    masses: dict[str, float]  # kg by material, of the objects whose middle is in this frame


def frames(layout: Layout, seed: int) -> Iterator[Frame]:
    """Run the plant without end, and film its first conveyor with a camera."""
    cameras = {n: c.camera for n, c in layout.nodes.items() if isinstance(c, Conveyor) and c.camera}
    if not cameras:
        raise InputError("no conveyor of the plant has a camera")
    name, camera = next(iter(cameras.items()))
    plant, renderer = Plant(layout, seed), Renderer(camera, seed)
    while True:
        second = plant.step()
        yield from renderer.film(second.landed[name], second.time)


class Renderer:
    def __init__(self, camera: Camera, seed: int) -> None:
        self.camera = camera
        self.stretches: list[Sequence[Placed]] = []
        self.rng = rng = np.random.default_rng([seed % 2**64, 1])
        self.phases = rng.uniform(0, math.tau, 7)
        self.belt = _belt_texture(camera, rng)
        self.grain = rng.normal(0, 2.5, (HEIGHT + 64, WIDTH + 64, 3)).astype(np.float32)

    def film(self, landed: Sequence[Placed], time: int, fps: int = 1) -> list[Frame]:
        """The frames up to the second before, since objects slide into neighbouring stretches."""
        self.stretches = [*self.stretches[-3:], landed]
        nearby = [placed for stretch in self.stretches for placed in stretch]
        times = (time - 1 - earlier / fps for earlier in reversed(range(fps)))
        return [self.frame(nearby, one) for one in times if one >= 0]

    def frame(self, nearby: Sequence[Placed], time: float) -> Frame:
        left = round(time * WIDTH)
        pixels = self.belt[:, left % _BELT_LOOP :][:, :WIDTH].copy()
        periods = np.array([47, 113, 71, 29, 191, 83, 59])
        drift = np.sin(self.phases + time * math.tau / periods).tolist()
        lamp = 0.45 * drift[0], -0.35 + 0.25 * drift[1]
        objects, masses = [], defaultdict[str, float](float)
        for placed in sorted(nearby, key=lambda placed: placed.on_top):
            x, y = placed.along * _PIXELS_A_METRE - left, placed.across * _PIXELS_A_METRE
            if 0 <= x < WIDTH:
                masses[placed.item.name] += placed.item.mass
            if box := _draw(pixels, placed, x, y, lamp):
                objects.append((placed.item.name, box))
        self._expose(pixels, drift[2:])
        image = Image.fromarray(pixels.clip(0, 255, out=pixels).astype(np.uint8))
        return Frame(time, image, objects, dict(masses))

    def _expose(self, pixels: Plane, drift: list[float]) -> None:
        """Uneven light that changes in strength and colour, and the sensor's grain."""
        xs, ys = np.linspace(-1, 1, WIDTH)[:, None], np.linspace(-1, 1, HEIGHT)[:, None, None]
        strength = 255 * (1.05 + 0.12 * drift[0] + 0.06 * drift[1] + self.rng.normal(0, 0.02))
        tint = self.camera.light * (1 + 0.06 * drift[2] * np.array([1, 0, -1]))
        pixels *= (strength * tint * (1 + 0.15 * drift[3] * xs - 0.15 * xs**2)).astype(np.float32)
        pixels *= (1 + 0.08 * drift[4] * ys - 0.08 * ys**2).astype(np.float32)
        top, left = self.rng.integers(64, size=2)
        pixels += self.grain[top : top + HEIGHT, left : left + WIDTH]


def _belt_texture(camera: Camera, rng: np.random.Generator) -> Plane:
    """Worn rubber with scratches, stains and crumbs, and one frame more of it to wrap round."""

    def noise(down: float, along: float) -> Plane:
        return smooth_noise(rng, (HEIGHT, _BELT_LOOP), (down, along))

    grain, blotches = noise(1.5, 1.5), noise(70, 110)
    wear = 1 + 0.05 * grain + 0.06 * noise(2, 300) + 0.07 * blotches
    texture = wear[..., None] * np.array(camera.belt_colour, dtype=np.float32)
    coat(texture, (0.5 * (noise(30, 45) + 0.15 * grain - 1.1)).clip(0, 0.7), _DIRT)
    coat(texture, (2 * (noise(6, 6) - 0.3 * blotches - 3.2)).clip(0, 0.8), (0.68, 0.62, 0.52))
    texture[:, :5] *= 0.6  # the splice
    texture[:7] = texture[-7:] = 0.42  # the side walls
    return np.concatenate([texture, texture[:, :WIDTH]], 1)


def _draw(
    pixels: Plane, placed: Placed, x: float, y: float, lamp: tuple[float, float]
) -> Box | None:
    """Paint an object and its shadow, and return its box if enough of it is in the frame."""
    item, cos, sin = placed.item, math.cos(placed.angle), math.sin(placed.angle)
    half = item.length * _PIXELS_A_METRE / 2, item.width * _PIXELS_A_METRE / 2
    reach_x = round(half[0] * abs(cos) + half[1] * abs(sin)) + _MARGIN
    reach_y = round(half[0] * abs(sin) + half[1] * abs(cos)) + _MARGIN
    left, top = round(x) - reach_x, round(y) - reach_y
    if left >= WIDTH or left + 2 * reach_x <= 0:
        return None
    ys = np.arange(-reach_y, reach_y, dtype=np.float32)[:, None]
    xs = np.arange(-reach_x, reach_x, dtype=np.float32)
    along, across = xs * cos + ys * sin, ys * cos - xs * sin
    near = (abs(along) < 1.08 * half[0] + 1) & (abs(across) < 1.2 * half[1] + 1)
    along, across, rng = along[near], across[near], np.random.default_rng(item.look)
    surface = LOOKS[item.material.shape](along, across, half, rng)
    grime = 0.4 * (mottle(rng, along, across, 9) - rng.uniform(0.6, 2.5))
    coat(surface.colours, grime.clip(0, 0.7), _DIRT)

    lit = _lit(surface, (lamp[0] * cos + lamp[1] * sin, lamp[1] * cos - lamp[0] * sin))
    cover, opacity, *colours = planes = np.zeros((5, *near.shape), np.float32)
    values = surface.cover, surface.cover * surface.opacity, *lit
    for plane, value in zip(planes, values, strict=True):
        plane[near] = value
    outline = Image.fromarray((opacity * 255).astype(np.uint8))
    cast = outline.rotate(0, translate=(round(-20 * lamp[0]), round(-20 * lamp[1])))
    shadow = np.asarray(cast.filter(ImageFilter.BoxBlur(6)), dtype=np.float32) / 255

    patch = pixels[max(top, 0) : top + 2 * reach_y, max(left, 0) : left + 2 * reach_x]
    row, column = max(-top, 0), max(-left, 0)
    shown = np.s_[row : row + patch.shape[0], column : column + patch.shape[1]]
    through = (1 - 0.65 * shadow[shown]) * (1 - opacity[shown])
    for channel, colour in enumerate(colours):
        patch[..., channel] = patch[..., channel] * through + colour[shown] * opacity[shown]

    whole, part = _extent(cover), _extent(cover[shown])
    if not whole or not part or _area(part) < _LEAST_SHOWN * _area(whole):
        return None
    left, top = max(left, 0), max(top, 0)
    return left + part[0], top + part[1], left + part[2], top + part[3]


def _lit(surface: Surface, lamp: tuple[float, float]) -> list[Plane]:
    """Each channel under diffuse light and a glint. `lamp` is in the object's own axes."""
    along, across = surface.slope
    upward = np.sqrt((1 - along**2 - across**2).clip(0.02))
    facing = along * lamp[0] + across * lamp[1] + upward * math.sqrt(1 - math.hypot(*lamp) ** 2)
    facing = facing.clip(0, 1)
    glint = 0.55 * surface.gloss * np.exp(-28 * (across - lamp[1] / 2) ** 2) * facing**2
    diffuse = 0.35 + 0.7 * facing
    return [channel * diffuse + glint for channel in surface.colours.T]


def _extent(cover: Plane) -> Box | None:
    return Image.fromarray(cover > 0.5).getbbox()


def _area(box: Box) -> int:
    return (box[2] - box[0]) * (box[3] - box[1])
