"""A neural model of a magnetic sorter. Run this file to train it on a log of its operation."""

import csv
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

MATERIALS = ["bottle", "cup", "paper_ball", "paper_roll", "can"]


class Magnet(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        # Bumps along the field let one range change without the others.
        self.register_buffer("centres", torch.linspace(0, 1, 11))
        self.hidden = nn.Linear(len(self.centres) + 1, width)
        self.output = nn.Linear(width, len(MATERIALS))

    def forward(self, flows, set_points, materials):
        bumps = (-(((set_points["field"][:, None] - self.centres) / 0.12) ** 2)).exp()
        load = flows.sum(1, keepdim=True) / 0.25 - 0.5
        metal = self.output(self.hidden(torch.cat([bumps, load], 1)).tanh()).sigmoid()
        return torch.stack([metal, 1 - metal], 1)


def trained(log):
    """Each row of the log has the `field`, and the kg/s of each material at each exit."""
    with Path(log).open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    set_points = {"field": torch.tensor([float(row["field"]) for row in rows])}
    columns = [[f"{exit}.{name}" for name in MATERIALS] for exit in ("metal", "rest")]
    exits = torch.tensor([[[float(row[key]) for key in own] for own in columns] for row in rows])
    model = Magnet()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.1)
    for _ in range(600):
        optimizer.zero_grad()
        shares = model(exits.sum(1), set_points, MATERIALS)
        (-(exits * (shares + 1e-9).log()).sum() / exits.sum()).backward()
        optimizer.step()
    return model


if __name__ == "__main__":
    torch.manual_seed(0)
    here = Path(__file__).parent
    log = sys.argv[1] if len(sys.argv) > 1 else here / "magnet-log.csv"
    save_file(trained(log).state_dict(), here / "magnet.safetensors")
