"""Small detectors of transformers, with random weights or trained on the drawn scenes."""

import torch
import transformers
from PIL import Image
from torchvision.ops import box_convert
from transformers import AutoModelForObjectDetection

from orthokeep.vision.data import DataSet

KINDS = ("detr", "rt_detr", "rt_detr_v2", "d_fine")
OLD = ("bar", "disc")


def config_of(kind, names, **changes):
    shared = {
        "id2label": dict(enumerate(names)),
        "label2id": {name: index for index, name in enumerate(names)},
        "d_model": 32,
        "encoder_layers": 1,
        "decoder_layers": 2,
        "encoder_ffn_dim": 64,
        "decoder_ffn_dim": 64,
        "encoder_attention_heads": 4,
        "decoder_attention_heads": 4,
        "num_queries": 6,
        "dropout": 0.0,
    }
    if kind == "detr":
        backbone = transformers.ResNetConfig(
            depths=[1] * 3, hidden_sizes=[8, 16, 32], embedding_size=8, layer_type="basic"
        )
        return transformers.DetrConfig(backbone_config=backbone, **shared | changes)
    backbone = transformers.RTDetrResNetConfig(
        depths=[1] * 4, hidden_sizes=[16] * 4, embedding_size=8, out_indices=[2, 3, 4]
    )
    shared |= {"encoder_in_channels": [16] * 3, "decoder_in_channels": [32] * 3}
    shared |= {
        "encoder_hidden_dim": 32,
        "num_denoising": 4,
        "num_queries": 20,
        "hidden_expansion": 0.5,
    }
    return transformers.AutoConfig.for_model(kind, backbone_config=backbone, **shared | changes)


def processor_of(kind, **changes):
    if kind == "detr":
        size = {"shortest_edge": 64, "longest_edge": 96}
        return transformers.DetrImageProcessor(**{"size": size} | changes)
    return transformers.RTDetrImageProcessor(size={"height": 64, "width": 96})


def random_model(kind, names=OLD, **changes):
    """With weights that are large enough for its outputs to depend on the image."""
    model = AutoModelForObjectDetection.from_config(config_of(kind, names, **changes)).eval()
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(module.weight, nonlinearity="linear")
        elif isinstance(module, torch.nn.Embedding) and kind == "detr":
            torch.nn.init.normal_(module.weight)
        elif isinstance(module, torch.nn.Linear) and kind == "detr":
            gain = 1 if name.endswith(("q_proj", "k_proj")) else 0.5
            torch.nn.init.xavier_uniform_(module.weight, gain)
            torch.nn.init.normal_(module.bias, std=0.1)
    return model


def write(path, model, processor=None):
    model.save_pretrained(path)
    (processor or processor_of(model.config.model_type)).save_pretrained(path)
    return path


def write_trained(path, scenes, steps=700):
    """An RT-DETR that knows bars and discs. The original DETR would need thousands of steps.

    A network that saw only those two would lack the general features of a pretrained one. So it
    is trained on crosses as well, and then loses their rows.
    """
    names, changes = (*OLD, "cross"), {"freeze_backbone_batch_norms": False, "num_denoising": 0}
    changes |= {"initializer_bias_prior_prob": 0.05, "weight_loss_vfl": 2.0}
    model, smaller = (
        AutoModelForObjectDetection.from_config(config_of("rt_detr", one, **changes))
        for one in (names, OLD)
    )
    samples = DataSet(scenes).training()
    images = [Image.open(one.image) for one in samples]
    pixels = processor_of("rt_detr")(images, return_tensors="pt")["pixel_values"]
    corners = torch.tensor([one.boxes for one in samples]) / torch.tensor([96, 64] * 2)
    boxes = box_convert(corners, "xyxy", "cxcywh")
    classes = torch.tensor([[*map(names.index, one.names)] for one in samples])
    _enlarge_candidates(model)
    optimizer = torch.optim.Adam(model.train().parameters(), fused=True)
    rates = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, steps, pct_start=0.1)
    for _ in range(steps):
        rows = torch.randperm(len(samples))[:16]
        labels = [{"class_labels": classes[row], "boxes": boxes[row]} for row in rows]
        model(pixels[rows], labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        rates.step()
    weights = model.state_dict()
    for name, tensor in smaller.state_dict().items():
        tensor.copy_(weights[name][: len(tensor)] if tensor.dim() else weights[name])
    write(path, smaller)


def held(path):
    return AutoModelForObjectDetection.from_pretrained(path)


def settled(kind, images):
    """With random weights, but normalised for these images, and with all of its scores low."""
    model = random_model(kind, freeze_backbone_batch_norms=False)
    pictures = [*map(Image.open, images.glob("*.png"))]
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.train().momentum = 1
            torch.nn.init.ones_(module.weight)
    with torch.no_grad():
        model(**processor_of(kind)(pictures, return_tensors="pt"))
        for layer in (model.model.enc_score_head, *model.model.decoder.class_embed):
            layer.bias.fill_(-5)
        _enlarge_candidates(model)
        for head in model.model.decoder.bbox_embed:  # whose last layers start at zero
            for layer in head.layers:
                torch.nn.init.xavier_uniform_(layer.weight)
    return model.eval()


def _enlarge_candidates(model):
    """They start at a twentieth of the image, and the shapes are a third of it."""
    model.model.enc_bbox_head.layers[-1].bias.data[2:] = 1.8
