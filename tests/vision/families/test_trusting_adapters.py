"""An adapter is checked as its head grows."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from orthokeep import InputError, vision
from orthokeep.vision.data import DataSet
from orthokeep.vision.learning.targets.new_classes import with_classes_of


class LikeDetr(vision.Adapter):
    """Three queries: a bar, a disc, and one whose best output is the last, "no object"."""

    def __init__(self, classes):
        super().__init__(nn.Linear(3, 3), classes)
        self.model.weight.data, self.model.bias.data = 6 * torch.eye(3), torch.zeros(3)

    def class_layers(self):
        return [self.model]

    learning = class_layers

    def loss(self, inputs, boxes, classes):
        return None, F.cross_entropy(self.model(torch.eye(3)), torch.arange(3))

    def detect(self, inputs):
        scores, classes = self.model(torch.eye(3)).softmax(1)[:, :-1].max(1)
        return torch.tensor([[0.0, 0, 9, 9], [20, 20, 29, 29], [40, 40, 49, 49]]), classes, scores


class KeepsNoObjectLast(LikeDetr):
    def add_classes(self, names):
        for key, row in (("weight", torch.zeros(1, 3)), ("bias", torch.tensor([-9.0]))):
            old = getattr(self.model, key).data
            setattr(self.model, key, nn.Parameter(torch.cat([old[:-1], row, old[-1:]])))
        self.classes += names


class ForgetsTheName(KeepsNoObjectLast):
    def add_classes(self, names):
        super().add_classes([])


class MovesItsBoxes(KeepsNoObjectLast):
    def detect(self, inputs):
        boxes, classes, scores = super().detect(inputs)
        return boxes + 5 * len(self.classes), classes, scores


@pytest.mark.parametrize(
    ("adapter", "message"),
    [
        (LikeDetr(["bar", "disc"]), "2 class names do not fit a class layer with 3 outputs"),
        (
            LikeDetr(["bar", "disc", "none"]),
            "'none' on a trial image went from .* has to stay last",
        ),
        (KeepsNoObjectLast(["bar"]), "detects class number 1, but has only 1 names"),
        (ForgetsTheName(["bar", "disc"]), "must put the new names after the old ones"),
        (MovesItsBoxes(["bar", "disc"]), "boxes of 'bar' on a trial image moved"),
    ],
)
def test_one_that_changes_the_old_outputs_is_stopped(adapter, message, beside_a_cross):
    with pytest.raises(InputError, match=message):
        vision.add_classes(adapter, None, beside_a_cross)


def test_one_that_keeps_them_passes(beside_a_cross):
    grown = with_classes_of(KeepsNoObjectLast(["bar", "disc"]), DataSet(beside_a_cross).training())
    assert (grown.classes, len(grown.model.weight)) == (["bar", "disc", "cross"], 4)
