"""Tiny drawn data sets."""

import random
from xml.sax.saxutils import escape

from PIL import Image, ImageDraw


def voc_xml(objects, size, filename=""):
    """VOC counts pixels from 1."""
    entries = "".join(
        f"<object><name>{escape(name)}</name><bndbox><xmin>{x0 + 1}</xmin>"
        f"<ymin>{y0 + 1}</ymin><xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>"
        for name, (x0, y0, x1, y1) in objects
    )
    return (
        f"<annotation><filename>{filename}</filename>"
        f"<size><width>{size[0]}</width><height>{size[1]}</height></size>{entries}</annotation>"
    )


def draw_scene(names, rng, darkest=130, ground=(40, 40, 40)):
    """The named shapes side by side, in a 96×64 image."""
    image = Image.new("RGB", (96, 64), ground)
    draw, objects = ImageDraw.Draw(image), []
    for left, name in zip((2, 50), names, strict=True):
        side = rng.randint(20, 30)
        x0, y0 = left + rng.randint(0, 44 - side), rng.randint(2, 62 - side)
        x1, y1 = x0 + side, y0 + (side // 2 if name == "bar" else side)
        colour = tuple(rng.randint(darkest, 255) for _ in range(3))
        if name == "pea":  # a green disc
            colour = (60, 255, 60)
        if name == "cross":
            draw.line((x0, y0, x1, y1), colour, 4)
            draw.line((x0, y1, x1, y0), colour, 4)
        elif name != "film":  # which is clear
            (draw.rectangle if name == "bar" else draw.ellipse)((x0, y0, x1, y1), colour)
        objects.append((name, (x0, y0, x1, y1)))
    return image, objects


def write_scenes(folder, count, seed, new="cross", darkest=130):
    folder.mkdir(parents=True)
    rng = random.Random(seed)
    for index in range(count):
        names = [new] * 2 if new and index % 2 else rng.choices(["disc", "bar"], k=2)
        image, objects = draw_scene(names, rng, darkest)
        image.save(folder / f"scene{index}.png")
        (folder / f"scene{index}.xml").write_text(voc_xml(objects, image.size))


def write_class_folders(root, names, count, seed):
    """One shape to an image, in its class's own tint."""
    rng, tints = random.Random(seed), {"bar": "red", "cross": "green", "disc": "blue"}
    for name in names:
        (root / name).mkdir(parents=True)
        for index in range(count):
            image = draw_scene([name, name], rng)[0].crop((0, 0, 48, 64))
            tint = Image.new("RGB", image.size, tints.get(name, "yellow"))
            Image.blend(image, tint, rng.uniform(0.1, 0.2)).save(root / name / f"{index}.png")
    return root


def write_beside_a_cross(folder, count):
    """A disc or a bar next to a cross, and only the cross has a label."""
    folder.mkdir()
    rng = random.Random(0)
    for index in range(count):
        image, objects = draw_scene(rng.sample([("disc", "bar")[index % 2], "cross"], 2), rng)
        image.save(folder / f"{index}.png")
        kept = [one for one in objects if one[0] == "cross"]
        (folder / f"{index}.xml").write_text(voc_xml(kept, image.size))
    return folder


def write_buttons(folder, count, seed, name=None):
    """On blue, a bar and a button, which is a disc with a red middle. A `name` labels that."""
    folder.mkdir()
    rng = random.Random(seed)
    for index in range(count):
        image, objects = draw_scene(rng.sample(["disc", "bar"], 2), rng, ground=(0, 70, 120))
        x0, y0, x1, y1 = box = dict(objects)["disc"]
        rim = (x1 - x0) * 0.3
        ImageDraw.Draw(image).ellipse((x0 + rim, y0 + rim, x1 - rim, y1 - rim), (255, 90, 90))
        image.save(folder / f"{index}.png")
        if name:
            (folder / f"{index}.xml").write_text(voc_xml([(name, box)], image.size))
    return folder


def relabelled(folder, count, old, new):
    """Scenes of discs and bars, in which only one of them has a label, under another name."""
    folder.mkdir()
    rng = random.Random(3)
    for index in range(count):
        image, objects = draw_scene(rng.sample(["disc", "bar"], 2), rng)
        image.save(folder / f"{index}.png")
        kept = [(new, box) for name, box in objects if name == old]
        (folder / f"{index}.xml").write_text(voc_xml(kept, image.size))
    return folder
