"""`discover` and the operator's page, with an operator who answers from the true labels.

    python benchmarks/noticing.py DATA [--out DIR] [--only PART]... [--seeds N]...

DATA holds real-belt, trashnet-boxes and ppe. The models are 8-bit exports, as a device would run.
It resumes. The part "costs" needs the machine to itself.
"""

import json
import random
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory

import psutil
from common import SEEDS, arguments_for_parts, print_table, spread
from noticing_cases import Scene, scenes
from PIL import ImageEnhance
from scripted_operator import Operator
from subsets import write_dataset

from orthokeep import vision
from orthokeep.page.state import lookalikes_view
from orthokeep.page.station import WINDOW, Station
from orthokeep.study.comparison.journal import Journal
from orthokeep.vision.data import Sample, class_names
from orthokeep.vision.data.images import open_image
from orthokeep.vision.discovery.groups import discovery_in
from orthokeep.vision.discovery.looks import look_at
from orthokeep.vision.learning.targets.new_images import choose_stream
from orthokeep.vision.scoring import IOU
from orthokeep.vision.scoring import overlaps

_DRAWS, _TICKS, _FULL = 5, 60, 100
_FIRST, _PURE = 20, 14  # objects of a group, and how many of them must be the new class


@cache
def _model(path: Path):
    return vision.load_model(path)


@cache
def _look(path: Path, sample: Sample):
    return look_at(_model(path).adapter, open_image(sample.image))


def _discoveries(model: Path, frames: Sequence[Sample]) -> Iterator:
    for draw in range(_DRAWS):
        chosen = sorted(random.Random(draw).sample(range(len(frames)), min(WINDOW, len(frames))))
        looks = {frames[n]: _look(model, frames[n]) for n in chosen}
        yield looks, discovery_in(looks, _model(model).statistics)


def noticed(scene: Scene) -> list[dict]:
    def right(group) -> int:
        on = (overlaps(one.box, one.frame.only([scene.new]).boxes) >= IOU for one in group.objects)
        return sum(bool(one.any()) for one in islice(on, _FIRST))

    return [
        {
            "share": fmean(name == scene.new for one in looks for name in one.names),
            "new": found.new,
            "right": [*map(right, found.groups[:3])],
            "notabilities": [one.notability for one in found.groups[:3]],
        }
        for looks, found in _discoveries(scene.model(), scene.watched())
    ]


def nothing_new(scene: Scene) -> list[dict]:
    """On frames without the class. If too few lack it, the model learns it first."""
    frames = scene.without()
    model, frames = (scene.model(), frames) if frames else (fully_taught(scene), scene.watched())
    runs = (found for _, found in _discoveries(model, frames))
    return [
        {"new": run.new, "notabilities": [one.notability for one in run.groups[:3]]} for run in runs
    ]


def fully_taught(scene: Scene) -> Path:
    if not (path := scene.folder / "fully-taught.onnx").exists():
        chosen = choose_stream(scene.labelled(), scene.new, _FULL, 0)
        data = write_dataset(scene.folder / "full", class_names(chosen), train=chosen)
        vision.learn(scene.model(), data, path, labels="all")
    return path


def scores(scene: Scene, model: Path) -> dict:
    f1 = {name: one["f1"] for name, one in vision.evaluate(model, scene.test())["classes"].items()}
    return {"new": f1.pop(scene.new), "old": fmean(f1.values())}


def operated(scene: Scene, seed: int, *, at_random: bool) -> dict:
    with TemporaryDirectory() as folder:
        _model(scene.model()).save(model := Path(folder, "model.onnx"))
        station = Station(model, Path(folder, "page"), 1e9, None)
        station.index.looks = _looks_on_the_page(scene)
        operator = Operator(station, scene.stream(), scene.new, seed)
        _looks_on_the_page(scene).update(station.index.looks)
        operator.draw_one_box()
        (operator.tick_at_random if at_random else operator.tick_lookalikes)(_TICKS)
        operator.learn_and_accept()
        return scores(scene, model) | {"right": operator.right}


@cache
def _looks_on_the_page(_: Scene) -> dict:
    """Shared by the runs on one scene, which all start from the same model."""
    return {}


def costs(scene: Scene) -> dict:
    """The frames come round again, each time in slightly other light, so that each is a new one."""
    images, megabytes = [open_image(one.image) for one in scene.stream()[:50]], {}
    with TemporaryDirectory() as folder:
        station = Station(scene.model(), Path(folder), 200e6, None)
        for number, image in enumerate(islice(cycle(images), 10_000), 1):
            station.see("", ImageEnhance.Brightness(image).enhance(0.7 + number / 20_000))
            if number % 100 == 0:
                station.tidy(idle=False)
            if number % 2000 == 0:
                megabytes[number] = psutil.Process().memory_info().rss / 1e6
    return {"megabytes": megabytes}


def waiting(scene: Scene) -> dict:
    """Seconds from an answer to the next look-alikes, with 1,000 frames indexed."""
    with TemporaryDirectory() as folder:
        station, seconds = Station(scene.model(), Path(folder), 200e6, None), []
        operator = Operator(station, scene.stream(), scene.new, 0)
        for number, one in enumerate(islice(cycle(scene.stream()), 1000 - len(station.recent))):
            station.see(
                "", ImageEnhance.Brightness(open_image(one.image)).enhance(0.7 + number / 4000)
            )
        station.tidy(idle=True)
        operator.draw_one_box()
        for tick in range(_TICKS):
            start = time.perf_counter()
            first, *_ = lookalikes_view(station, scene.new, 16)["objects"]
            station.answer(first["frame"], tuple(first["box"]), scene.new, tick % 2 == 0, None)
            seconds.append(time.perf_counter() - start)
    return {"median": median(seconds), "longest": max(seconds), "frames": len(station.index.looks)}


def parts(all_scenes: dict[str, Scene], seeds: Sequence[int]) -> Iterator[tuple[str, Callable]]:
    for name, scene in all_scenes.items():
        yield f"noticed/{name}", partial(noticed, scene)
        yield f"nothing/{name}", partial(nothing_new, scene)
        yield f"taught/{name}/full", lambda scene=scene: scores(scene, fully_taught(scene))
        for seed in seeds:
            yield f"taught/{name}/ticks-{seed}", partial(operated, scene, seed, at_random=False)
            yield f"taught/{name}/random-{seed}", partial(operated, scene, seed, at_random=True)
    yield "costs/waiting", partial(waiting, all_scenes["real-belt"])
    yield "costs/ram", partial(costs, all_scenes["simulated"])


def print_tables(folder: Path, names: Sequence[str]) -> None:
    def read(pattern: str) -> list:
        return [json.loads(path.read_text()) for path in sorted(folder.glob(f"{pattern}.json"))]

    def runs(pattern: str, test: Callable) -> str:
        own = [run for one in read(pattern) for run in one]
        return f"{sum(map(bool, map(test, own)))} of {len(own)}"

    def f1(name: str, kind: str) -> list[float]:
        return [one["new"] for one in read(f"taught/{name}/{kind}*")]

    print_table(
        ["scene", "a group is the new class", "says new", "says new, with nothing new"],
        (
            [
                name,
                runs(f"noticed/{name}", lambda run: max(run["right"], default=0) >= _PURE),
                *(
                    runs(f"{kind}/{name}", lambda run: run["new"])
                    for kind in ("noticed", "nothing")
                ),
            ]
            for name in names
        ),
    )
    rows = []
    for name in names:
        if all(own := [f1(name, kind) for kind in ("full", "ticks", "random")]):
            cells = (f"{spread(one)} ({fmean(one) / own[0][0]:.0%})" for one in own[1:])
            rows.append([name, spread(own[0]), *cells])
    print_table(["scene", "100 images", "a box and 60 ticks", "a box and 60 random objects"], rows)
    print("\n", *read("costs/*"))


def main(data: Path, out: Path, only: list[str] | None, seeds: list[int] | None) -> None:
    journal, all_scenes = Journal(out / "noticing-results", {}), scenes(data, out)
    for name, work in parts(all_scenes, seeds or SEEDS):
        if any(one in name for one in only or [""]):
            print(name, json.dumps(journal.once(name, work)), flush=True)
    print_tables(journal.folder, [*all_scenes])


if __name__ == "__main__":
    main(**arguments_for_parts(__doc__, "runs/real-scenes"))
