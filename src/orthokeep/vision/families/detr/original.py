"""The original DETR, with learned queries and a last output that means "no object"."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from orthokeep.vision.devices import fast_arithmetic
from orthokeep.vision.families.detr.network import LEARNING_LAYERS, Network, Queries

_VIVIDNESS = 2.0  # at the strength of real features, the model sees nothing in scrambled ones


class Original(Network):
    softmax = True

    def encode(self, pixels: Mapping[str, Tensor]) -> list[Tensor]:
        """The decoder's inputs, and last the makings of `imagined_scene`."""
        body, values = self.model.model, pixels["pixel_values"]
        mask = pixels.get("pixel_mask", torch.ones_like(values[:, 0]))
        features, mask = body.backbone(values, mask)[-1]
        positions = body.position_embedding(features.shape, values.device, values.dtype, mask)
        projected = body.input_projection(features)
        encoded = self._encoded(_tokens(projected), _tokens(positions), mask.flatten(1))
        return [*encoded, _tokens(self._scrambled(features, projected))]

    def decode(self, encoded: Sequence[Tensor]) -> Queries:
        return self._answers(self._through(self.learning_layers(), *encoded[:4])[-1])

    def maps(self, encoded: Sequence[Tensor], size: Sequence[int]) -> list[Tensor]:
        """Its cells are in one row, which is folded to about the image's shape."""
        cells, (width, height) = encoded[1].shape[1], size
        divisors = (rows for rows in range(1, cells + 1) if cells % rows == 0)
        rows = min(divisors, key=lambda rows: abs(rows - (cells * height / width) ** 0.5))
        return [encoded[1].transpose(1, 2).unflatten(2, (rows, -1))]

    def decode_for_learning(self, batch: Sequence[Sequence[Tensor]]) -> list[Queries]:
        padded = [pad_sequence([one[n][0] for one in batch], batch_first=True) for n in range(4)]
        with fast_arithmetic(batch[0][0].device):
            _, *hidden = self._through(self.learning_layers(), *padded)
        return [self._answers(own) for own in torch.stack(hidden, 1).float()]

    def class_layers(self) -> list[nn.Linear]:
        return [self.model.class_labels_classifier]

    @torch.no_grad()
    def imagined_scene(self, encoded: Sequence[Tensor]) -> list[Tensor]:
        _, _, positions, mask, scrambled = encoded
        return self._encoded(scrambled, positions, mask)

    def _scrambled(self, features: Tensor, projected: Tensor) -> Tensor:
        """With the backbone's channels shuffled, objects keep their shapes but become other things.

        The order depends on the image alone, so that the result can be cached.
        """
        projection, scrambled = self.model.model.input_projection, []
        bias = projection.bias[:, None, None]
        for maps, real in zip(features, projected, strict=True):
            generator = torch.Generator().manual_seed(int(maps.count_nonzero()))
            shuffled = projection(maps[torch.randperm(len(maps), generator=generator)]) - bias
            gain = _VIVIDNESS * (real - bias).norm() / shuffled.norm().clamp(min=1e-12)
            scrambled.append(bias + gain * shuffled)
        return torch.stack(scrambled)

    def _encoded(self, tokens: Tensor, positions: Tensor, mask: Tensor) -> list[Tensor]:
        """Through the encoder and the decoder's frozen layers."""
        body = self.model.model
        image = body.encoder(
            inputs_embeds=tokens, attention_mask=mask, spatial_position_embeddings=positions
        ).last_hidden_state
        start = image.new_zeros(len(image), *body.query_position_embeddings.weight.shape)
        frozen = body.decoder.layers[:-LEARNING_LAYERS]
        return [self._through(frozen, start, image, positions, mask)[-1], image, positions, mask]

    def _through(
        self,
        layers: Sequence[nn.Module],
        start: Tensor,
        image: Tensor,
        positions: Tensor,
        mask: Tensor,
    ) -> list[Tensor]:
        """The queries as they start, and after each layer."""
        body, padding, states = self.model.model, None, [start]
        if not mask.all():
            padding = torch.where(mask, 0, -torch.inf)[:, None, None]
        for layer in layers:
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
        return states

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
