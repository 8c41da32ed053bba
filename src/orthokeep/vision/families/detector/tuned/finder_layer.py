"""The finder as a layer of the network."""

import torch
from torch import Tensor, nn

from orthokeep.arrays import to_torch
from orthokeep.vision.families.cells import Located
from orthokeep.vision.families.finder import EXTRA, Finder, decoded, encoded, inputs_of


class FinderLayer(nn.Module):
    scores: Tensor
    shifts: Tensor
    trust: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        for name, part in Finder.unsolved(0, features + EXTRA)._asdict().items():
            self.register_buffer(name, to_torch(part))

    def forward(self, located: Located) -> tuple[Tensor, Tensor]:
        """Each cell's own score for each class, and its box for the likeliest of them."""
        weights = torch.cat([self.scores[..., None], self.shifts], 3).permute(1, 2, 0, 3).flatten(2)
        inputs = inputs_of(located)
        outputs = torch.cat([x @ weights[level] for level, x in enumerate(inputs)])
        scores = outputs[:, ::5]
        columns = 5 * scores.argmax(1, keepdim=True) + torch.arange(1, 5, device=scores.device)
        codes = encoded(located.boxes, located.grid) + outputs.gather(1, columns)
        return scores, decoded(codes, located.grid)
