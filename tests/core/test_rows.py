import pytest
import torch
from torch import nn

from orthokeep.core.memory.statistics import TEMPERATURE, Tally
from orthokeep.vision.head.rows import fit_rows


@pytest.mark.parametrize("free", [[False, False, True], [True, False, True], [True] * 3])
def test_fitted_rows_name_objects_as_the_gaussians_do_and_the_others_stay(free):
    means, mixing = 2 * torch.randn(3, 8), torch.randn(8, 8) / 2
    classes = torch.arange(3).repeat(300)
    objects, free = means[classes] + torch.randn(900, 8) @ mixing, torch.tensor(free)
    tally, solved, layer = Tally(3, 8), nn.Linear(8, 3), nn.Linear(8, 3)
    tally.add(objects, classes)
    tally.solve_into(solved)
    with torch.no_grad():
        for own, theirs in zip(layer.parameters(), solved.parameters(), strict=True):
            own.copy_(theirs)[free] = 0
            theirs *= TEMPERATURE
    before = layer.weight.clone()
    fit_rows(layer, free, tally.statistics(), solved)
    assert torch.equal(layer.weight[~free], before[~free])
    assert (layer(objects).argmax(1) == solved(objects).argmax(1)).float().mean() > 0.98
