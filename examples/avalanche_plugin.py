"""orthokeep as a plugin for any Avalanche strategy.

pip install avalanche-lib
python examples/avalanche_plugin.py
"""

import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.core import SupervisedPlugin
from avalanche.models import SimpleMLP, avalanche_forward
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from torch.utils.data import DataLoader, TensorDataset

import orthokeep


class OrthokeepPlugin(SupervisedPlugin):
    """Remembers each experience after training on it. `settings` are those of `remember`."""

    def __init__(self, **settings):
        super().__init__()
        self.settings, self.memory = settings, None

    def before_training_exp(self, strategy, **kwargs):
        if self.memory is not None:
            orthokeep.protect(strategy.optimizer, strategy.model, self.memory)

    def after_training_exp(self, strategy, **kwargs):
        def signed_outputs(model, batch):
            x, *_, tasks = (part.to(strategy.device) for part in batch)
            return orthokeep.signed_sum(avalanche_forward(model, x, tasks))

        batches = DataLoader(strategy.experience.dataset.eval(), strategy.train_mb_size)
        self.memory = orthokeep.remember(
            strategy.model, batches, signed_outputs, previous=self.memory, **self.settings
        )


def final_accuracy(plugins):
    """On six classes of noisy patterns, learned two at a time."""
    torch.manual_seed(0)
    patterns, labels = torch.randn(6, 100), torch.arange(6).repeat(100)
    train, test = (
        TensorDataset(patterns[labels] + 0.2 * torch.randn(600, 100), labels) for _ in range(2)
    )
    benchmark = nc_benchmark(train, test, n_experiences=3, task_labels=False, seed=0)
    model = SimpleMLP(num_classes=6, input_size=100, hidden_size=256, drop_rate=0)
    strategy = Naive(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9),
        train_mb_size=10,
        train_epochs=5,
        plugins=plugins,
        evaluator=EvaluationPlugin(loggers=[]),
    )
    for experience in benchmark.train_stream:
        strategy.train(experience)
    return float((model(test.tensors[0]).argmax(1) == labels).float().mean())


if __name__ == "__main__":
    print(f"protected: {final_accuracy([OrthokeepPlugin()]):.0%}")
    print(f"plain: {final_accuracy([]):.0%}")
