"""Learn two new classes in your own training loop, and keep the two old ones.

python examples/own_loop.py
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import orthokeep

torch.manual_seed(0)
PATTERNS = torch.randn(3, 16, 16) + 0.7 * torch.randn(4, 3, 16, 16)  # four classes that look alike


def images_of(*classes):
    labels = torch.tensor(classes).repeat(100)
    images = PATTERNS[labels] + 0.3 * torch.randn(len(labels), 3, 16, 16)
    return DataLoader(TensorDataset(images, labels), batch_size=10, shuffle=True)


def loss(model, batch):  # one loss for each sample
    images, labels = batch
    return F.cross_entropy(model(images), labels, reduction="none")


def train(model, optimizer, loader):
    for _ in range(5):
        for batch in loader:
            optimizer.zero_grad()
            loss(model.train(), batch).mean().backward()
            optimizer.step()


def accuracy(model, *classes):
    images, labels = images_of(*classes).dataset.tensors
    return float((model.eval()(images).argmax(1) == labels).float().mean())


model = nn.Sequential(
    *(nn.Conv2d(3, 16, 3, 2), nn.BatchNorm2d(16), nn.ReLU()),
    *(nn.Flatten(), nn.Linear(16 * 7 * 7, 32), nn.ReLU(), nn.Linear(32, 4)),
)
train(model, torch.optim.AdamW(model.parameters(), 1e-3), images_of(0, 1))
memory = orthokeep.remember(model, images_of(0, 1), loss)
plain = copy.deepcopy(model)

# A projected step is shorter, so it may take a few times the usual step size.
optimizer = orthokeep.protect(torch.optim.AdamW(model.parameters(), 3e-3), model, memory)
train(model, optimizer, images_of(2, 3))
train(plain, torch.optim.AdamW(plain.parameters(), 1e-3), images_of(2, 3))

for name, one in (("protected", model), ("plain", plain)):
    print(f"{name}: old classes {accuracy(one, 0, 1):.0%}, new classes {accuracy(one, 2, 3):.0%}")
