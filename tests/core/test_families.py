"""The three lines, on the libraries' own architectures at a small size."""

import pytest
import timm
import torch
import torch.nn.functional as F
from torchvision.models.detection import FasterRCNN, RetinaNet
from torchvision.models.detection.anchor_utils import AnchorGenerator
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

from orthokeep import protect, remember
from orthokeep.core.memory.memory import header_of


def classifier(name, **options):
    def batch():
        return torch.randn(2, 3, 32, 32), torch.randint(5, (2,))

    def loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], reduction="none")

    return timm.create_model(name, num_classes=5, drop_rate=0.1, **options), batch, loss


def detector(kind, **options):
    backbone = torch.nn.Sequential(torch.nn.Conv2d(3, 16, 8, 8), torch.nn.BatchNorm2d(16))
    backbone.out_channels = 16
    anchors = {
        "rpn_" * (kind is FasterRCNN) + "anchor_generator": AnchorGenerator(((16, 24),), ((1.0,),))
    }

    def batch():
        truth = {"boxes": torch.tensor([[4.0, 4, 24, 24]]), "labels": torch.tensor([1])}
        return [torch.rand(3, 32, 32)], [truth]

    def loss(model, batch):  # of one image, since these models sum over a batch
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return sum(model(*batch).values())[None]

    return kind(backbone, 2, min_size=32, max_size=32, **anchors, **options), batch, loss


def text(kind, family, **options):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 200}

    def batch():
        mask = torch.tensor([[1, 1, 1, 1], [1, 1, 1, 0]])
        return {"input_ids": torch.randint(1, 200, (2, 4)), "attention_mask": mask}

    def loss(model, batch):
        return -model(**batch).logits.log_softmax(-1)[..., 1].view(2, -1).sum(1)

    return kind.from_config(AutoConfig.for_model(family, **sizes, **options)), batch, loss


FAMILIES = {
    "resnet": lambda: classifier("test_resnet"),
    "mobilenet": lambda: classifier("mobilenetv3_small_050"),
    "vit": lambda: classifier("test_vit", img_size=32, drop_path_rate=0.1),
    "retinanet": lambda: detector(RetinaNet),
    "faster r-cnn": lambda: detector(FasterRCNN, box_batch_size_per_image=4),
    "bert": lambda: text(AutoModelForSequenceClassification, "bert", intermediate_size=32),
    "gpt-2": lambda: text(AutoModelForCausalLM, "gpt2", bos_token_id=0, eos_token_id=0),
    "llama": lambda: text(AutoModelForCausalLM, "llama", intermediate_size=32),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", FAMILIES)
def test_every_parameter_is_protected_and_the_model_still_learns(name):
    model, batch, loss = FAMILIES[name]()
    old, new = batch(), batch()
    memory = remember(model.train(), [old], loss, damping=1e-6, budget="1GB")
    assert not header_of(memory).free

    def losses():
        with torch.no_grad():
            model.train(isinstance(model, FasterRCNN | RetinaNet))
            return loss(model, old), loss(model, new).sum()

    optimizer = protect(torch.optim.AdamW(model.parameters(), 1e-5), model, memory)
    old_before, new_before = losses()
    for _ in range(5):
        optimizer.zero_grad()
        loss(model.train(), new).sum().backward()
        optimizer.step()
    old_after, new_after = losses()
    assert (old_after - old_before).abs().max() < 0.02 * (new_before - new_after)
