"""The twin on a line that it did not simulate, by that line's own scorer.

    python benchmarks/line.py LINE [--out DIR] [--only PART]... [--seeds N]...

LINE is the folder with the line's simulator, scorer and plant files. It resumes. The part "speed"
needs a core to itself. The settings were chosen on the seeds from 101 on.
"""

import csv
import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import tomlkit
import torch
from common import arguments_for_parts
from line_tables import FAULT_AT, print_tables
from shared_start import SharedStart

from orthokeep import study
from orthokeep.plant.description import Outlet
from orthokeep.plant.layout import read_layout
from orthokeep.study.comparison.journal import Journal
from orthokeep.twin.run import run
from orthokeep.twin.run import shift

SEEDS = (1, 2, 3, 4, 5)
_STOPS = (120, 300, 480, 660, 900)  # seconds, for each seed in turn
_SHIFT = 8 * 3600
_RAMPS = {"step": 1, "drift": 1200}


class Line:
    def __init__(self, folder: Path) -> None:
        sys.path.insert(0, str(folder))
        sys.dont_write_bytecode = True
        self.folder, self.sim, self.scorer = folder, import_module("sim"), import_module("score")
        self.datasheet = folder / "plant-datasheet.toml"
        self.shared = SharedStart(FAULT_AT // self.scorer.STEP - 1)

    def parts(self, seeds: Sequence[int]) -> Iterator[tuple[str, Callable[[], object]]]:
        for seed in seeds:
            yield f"sound/{seed}", partial(self.scored, seed=seed)
            stop = {"stop": FAULT_AT, "stop_for": _STOPS[seed % len(_STOPS)]}
            yield f"stop/{seed}", partial(self.scored, seed=seed, **stop)
            for (kind, ramp), scale, gain in product(_RAMPS.items(), self.sim.NOISE, (0.15, -0.15)):
                fault = {"drift": FAULT_AT, "ramp": ramp, "scale": scale, "gain": gain}
                yield (
                    f"{kind}/{scale}/{100 * gain:+.0f}/{seed}",
                    partial(self.scored, seed=seed, **fault),
                )
            yield f"fit/{seed}", partial(self.fitted, seed)
        yield "speed", self.speed

    def scored(self, plant: Path | None = None, **case: object) -> dict:
        """The scorer's own figures, and when which scale was named or suspected."""
        with TemporaryDirectory() as folder:
            name, out = f"{folder}/run", Path(folder, "out")
            self.sim.run(name, **case)
            twin = run.Twin if plant or "stop" in case else self.shared.twin_class(case["seed"])
            with patch.object(run, "write_report") as report, patch.object(run, "Twin", twin):
                score = self.scorer.score(plant or self.datasheet, name, out, f"{name}-quality.csv")
            book = report.call_args.args[0]
        named = {
            node: {"time": first.period * book.step, "gain": first.gain[0], "last": own[-1].gain[0]}
            for node, own in book.statuses.items()
            if (first := next((one for one in own if "scale" in one.flagged), None))
        }
        to_check = [one.name for one in shift.scales(book) if one.to_check]
        blind = [one.name for one in shift.scales(book) if one.text.startswith("cannot")]
        models = sorted(
            {s.node for own in book.statuses.values() for s in own if "model" in s.flagged}
        )
        return (
            score | case | {"named": named, "to_check": to_check, "blind": blind, "models": models}
        )

    def fitted(self, seed: int) -> dict:
        """The first guess is the data sheet's splits as run, the same at every setting."""
        with TemporaryDirectory() as folder:
            name, first, out = f"{folder}/log", Path(folder, "first.toml"), Path(folder, "fit.toml")
            self.sim.run(name, seconds=_SHIFT, seed=1000 + seed, trials=True)
            first.write_text(self._constant_plant())
            start = time.process_time()
            study.fit_twin(first, out, readings=f"{name}.csv", quality=f"{name}-quality.csv")
            result = {"fit_seconds": time.process_time() - start} | self.scored(out, seed=seed)
            purities = self._purities(out)
        true = self.sim.steady(self.sim.U0)[1]
        return result | {"purity_errors": {k: purities[k] - float(true[k][0]) for k in purities}}

    def _constant_plant(self) -> str:
        plant, flows = tomlkit.parse(self.datasheet.read_text()), self.sim.steady(self.sim.U0)[0]
        for name, node in plant["nodes"].items():
            if node.pop("model", None):
                points = {
                    k: torch.tensor([one["value"]]) for k, one in node.get("set_points", {}).items()
                }
                machine = import_module("models").Machine(**node.pop("options"))
                shares = machine(torch.tensor(flows[name])[None], points, None)[0].T.tolist()
                node["splits"] = {
                    material: dict(zip(node["to"], own, strict=True))
                    for material, own in zip(plant["materials"], shares, strict=True)
                }
        return tomlkit.dumps(plant)

    def _purities(self, path: Path) -> dict[str, float]:
        """As the fitted file alone gives them, at the set-points as run."""
        plant = read_layout(path)
        twin = run.Twin(plant, advisory=True)
        *_, last = (twin.step(period) for period in range(1, 15))
        outlets = (
            name for name, one in plant.nodes.items() if isinstance(one, Outlet) and one.wants
        )
        return {name: last[name].outlooks[0].purity for name in outlets}

    def speed(self) -> dict:
        """Of a whole shift at the finest step, with its report."""
        with TemporaryDirectory() as folder:
            text = self.datasheet.read_text().replace("step = 30", "step = 10")
            (plant := Path(folder, "plant.toml")).write_text(
                text.replace("models.py", (self.folder / "models.py").resolve().as_posix())
            )
            self.sim.run(name := f"{folder}/log", seconds=_SHIFT)
            start = time.process_time()
            study.run_twin(plant, folder, readings=f"{name}.csv", quality=f"{name}-quality.csv")
            with Path(folder, "events.csv").open(encoding="utf-8-sig") as file:
                flags = [row["text"] for row in csv.DictReader(file) if row["kind"] == "flagged"]
        return {"minutes": (time.process_time() - start) / 60, "flags": flags}


def main(data: Path, out: Path, only: list[str] | None, seeds: list[int] | None) -> None:
    torch.set_num_threads(1)
    journal = Journal(out / "line-results", {})
    for name, work in Line(data).parts(seeds or SEEDS):
        if name.startswith(tuple(only or [""])):
            print(name, json.dumps(journal.once(name, work)), flush=True)
    print_tables(journal.folder)


if __name__ == "__main__":
    main(**arguments_for_parts(__doc__, "runs/line"))
