"""The fitted plant file: the given one, with its comments, and new tables."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import tomlkit
from torch import Tensor

from orthokeep.io.files import read_text, write_text
from orthokeep.plant.description import KG_PER_SECOND, Description


class Splits(NamedTuple):
    over: dict[str, list[float]]
    shares: Tensor  # (values in `over`, exits, materials)


def write_plant(
    plant: Description, out: Path, tables: Mapping[str, Splits], expected: Mapping[str, Tensor]
) -> None:
    document: Any = tomlkit.parse(read_text(plant.path))
    for name, node in document["nodes"].items():
        if name in expected:
            flows = (expected[name] / KG_PER_SECOND[plant.twin.unit]).tolist()
            node["expected"] = _inline(
                dict(zip(plant.materials, map(_rounded, flows), strict=True))
            )
        if name in tables:
            _set_table(node, plant, [*plant.nodes[name].routes()], tables[name])
        for table, key in ((node, "model"), (node, "weights"), (node.get("camera", {}), "model")):
            if key in table and (key != "model" or table is not node or ".py:" in table[key]):
                table[key] = Path(
                    os.path.relpath(plant.path.parent / table[key], out.parent)
                ).as_posix()
    write_text(out, tomlkit.dumps(document))


def _set_table(node: Any, plant: Description, exits: list[str], table: Splits) -> None:
    for key in ("model", "options", "weights", "over", "splits", "model_error"):
        node.pop(key, None)
    if table.over:
        node["over"] = _inline(table.over)
    splits = (
        tomlkit.inline_table() if isinstance(node, tomlkit.items.InlineTable) else tomlkit.table()
    )
    for material, own in zip(plant.materials, table.shares.permute(2, 1, 0).tolist(), strict=True):
        rows = ([round(share, 4) for share in row] for row in own[:-1])  # The last takes the rest.
        splits[material] = _inline(
            {k: row if table.over else row[0] for k, row in zip(exits, rows, strict=False)}
        )
    node["splits"] = splits


def _inline(values: Mapping[str, object]) -> Any:
    (table := tomlkit.inline_table()).update(values)
    return table


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")
