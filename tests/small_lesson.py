"""What the tests of training loops share."""

import torch
from dense import squared_error, task_for
from torch import nn

from orthokeep import protect, remember


class Lesson:
    """A small network that has an old task to keep, and a new one to learn."""

    def __init__(self, dtype=torch.float64):
        layers = nn.Linear(12, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 2)
        self.model = nn.Sequential(*layers).to(dtype).eval()
        self.old, self.new = task_for(self.model, 3, 12), task_for(self.model, 6, 12, seed=1)
        self.outputs, self.first_loss = self.model(self.old[0]).detach(), self.loss().detach()
        damping = 1e-10 if dtype == torch.float64 else 1e-5
        self.memory = remember(self.model, self.old[:1], lambda m, x: m(x)[:, 0], damping=damping)
        self.model.train()

    def protected(self, optimizer):
        return protect(optimizer, self.model, self.memory)

    def loss(self, rows=slice(None)):
        return squared_error(self.model, [part[rows] for part in self.new]).mean()

    def train(self, optimizer, steps=40):
        for _ in range(steps):
            optimizer.zero_grad()
            self.loss().backward()
            optimizer.step()

    def assert_learned_and_kept(self, tolerance=1e-6):
        self.model.eval()
        assert self.loss() < 0.7 * self.first_loss
        assert (self.model(self.old[0]) - self.outputs).abs().max() < tolerance
