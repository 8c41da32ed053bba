"""The original DETR, with learned queries and a last output that means "no object"."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from orthokeep.vision.devices import mixed_precision
from orthokeep.vision.models.detr.network import LEARNING_LAYERS, Network, Queries

_VIVIDNESS = 2.0  # at the strength of real features, the model sees nothing in scrambled ones


class Original(Network):
    softmax = True

    def encode(self, pixels: Mapping[str, Tensor]) -> list[Tensor]:
        """The backbone's cells in a row, their positions, and which of them show the image."""
        body, values = self.model.model, pixels["pixel_values"]
        mask = pixels.get("pixel_mask", torch.ones_like(values[:, 0]))
        features, mask = body.backbone(values, mask)[-1]
        positions = body.position_embedding(features.shape, values.device, values.dtype, mask)
        return [_tokens(features), _tokens(positions), mask.flatten(1)]

    def decode(self, encoded: Sequence[Tensor]) -> Queries:
        return self._answers(self._decoded(*encoded)[-1])

    def maps(self, encoded: Sequence[Tensor], size: Sequence[int]) -> list[Tensor]:
        """Its cells are in one row, which is folded to about the image's shape."""
        cells, (width, height) = encoded[0].shape[1], size
        divisors = (rows for rows in range(1, cells + 1) if cells % rows == 0)
        rows = min(divisors, key=lambda rows: abs(rows - (cells * height / width) ** 0.5))
        return [self._encoded(*encoded).transpose(1, 2).unflatten(2, (rows, -1))]

    def decode_for_learning(self, batch: Sequence[Sequence[Tensor]]) -> list[Queries]:
        with mixed_precision(batch[0][0].device):
            states = [torch.cat(self._decoded(*one)[-LEARNING_LAYERS:]) for one in batch]
        return [self._answers(own.float()) for own in states]

    def input_layers(self) -> list[nn.Module]:
        return [self.model.model.input_projection]

    def class_layers(self) -> list[nn.Linear]:
        return [self.model.class_labels_classifier]

    @torch.no_grad()
    def imagined_scene(self, encoded: Sequence[Tensor]) -> list[Tensor]:
        """With the channels shuffled, objects keep their shapes but become other things."""
        real, *others = encoded
        shuffled = real[..., torch.randperm(real.shape[2])]
        weight = self.model.model.input_projection.weight.flatten(1)
        gain = (real @ weight.T).norm() / (shuffled @ weight.T).norm().clamp(min=1e-12)
        return [_VIVIDNESS * gain * shuffled, *others]

    def _encoded(self, cells: Tensor, positions: Tensor, mask: Tensor) -> Tensor:
        body = self.model.model
        tokens = _tokens(body.input_projection(cells.transpose(1, 2)[..., None]))
        return body.encoder(
            inputs_embeds=tokens, attention_mask=mask, spatial_position_embeddings=positions
        ).last_hidden_state

    def _decoded(self, cells: Tensor, positions: Tensor, mask: Tensor) -> list[Tensor]:
        """The queries after each layer of the decoder."""
        body, image, padding = self.model.model, self._encoded(cells, positions, mask), None
        states = [image.new_zeros(len(image), *body.query_position_embeddings.weight.shape)]
        if not mask.all():
            padding = torch.where(mask, 0, -torch.inf)[:, None, None]
        for layer in body.decoder.layers:
            hidden = layer(
                states[-1],
                spatial_position_embeddings=positions,
                object_queries_position_embeddings=body.query_position_embeddings.weight[None],
                encoder_hidden_states=image,
                encoder_attention_mask=padding,
            )
            if self.model.config.auxiliary_loss:  # as transformers does, also in inference
                hidden = body.decoder.layernorm(hidden)
            states.append(hidden)
        return states[1:]

    def _answers(self, hidden: Tensor) -> Queries:
        """From one image's queries after each of some layers, which all share the heads."""
        hidden = self.model.model.decoder.layernorm(hidden)
        logits = self.model.class_labels_classifier(hidden)
        boxes = self.model.bbox_predictor(hidden).sigmoid()
        places = torch.arange(hidden.shape[1], device=hidden.device)
        *earlier, last = (Queries(*own, places) for own in zip(logits, boxes, strict=True))
        return last._replace(earlier=earlier)


def _tokens(maps: Tensor) -> Tensor:
    return maps.flatten(2).transpose(1, 2)
