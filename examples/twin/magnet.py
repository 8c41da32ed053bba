"""A neural model of a magnetic sorter. Run this file to train it on a log of its operation."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

from orthokeep.plant.layout import read_layout
from orthokeep.twin.run.sources import Simulated

HERE = Path(__file__).parent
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


def logged(seed, steps=2400):
    """The field, and each material's kg/s at each exit, from the simulator before any wear."""
    layout = read_layout(HERE / "wear.toml")
    magnet = layout.nodes["magnet"]
    field = magnet.field.model_copy(update={"by_hand": None})
    layout.nodes["magnet"] = magnet.model_copy(update={"wear": None, "field": field})
    plant, fields = Simulated(layout, seed), torch.empty(steps).uniform_(field.min, field.max)
    for step, value in enumerate(fields.tolist()):
        plant.adjust("magnet", {"field": value})
        plant.until((step + 1) * layout.twin.step)
    exits = [
        [[*plant.truth[at, step].values()] for at in magnet.targets()] for step in range(steps)
    ]
    return fields, torch.tensor(exits)


def trained(fields, exits):
    model = Magnet()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.1)
    for _ in range(600):
        optimizer.zero_grad()
        shares = model(exits.sum(1), {"field": fields}, MATERIALS)
        (-(exits * (shares + 1e-9).log()).sum() / exits.sum()).backward()
        optimizer.step()
    return model


if __name__ == "__main__":
    torch.manual_seed(0)
    save_file(trained(*logged(1000)).state_dict(), HERE / "magnet.safetensors")
