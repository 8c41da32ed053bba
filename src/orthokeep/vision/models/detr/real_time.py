"""RT-DETR, its second version and D-FINE, whose encoders select the queries by their scores."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from orthokeep.vision.models.detr.network import LEARNING_LAYERS, Network, Queries


class RealTime(Network):
    softmax = False

    def encode(self, pixels: Mapping[str, Tensor]) -> list[Tensor]:
        body, values = self.model.model, pixels["pixel_values"]
        levels = body.backbone(values, pixels.get("pixel_mask", torch.ones_like(values[:, 0])))
        projected = [body.encoder_input_proj[level](one[0]) for level, one in enumerate(levels)]
        return list(body.encoder(projected).last_hidden_state)

    def decode(self, encoded: Sequence[Tensor]) -> Queries:
        # Given the encoder's outputs, the model reads only the batch size from `inputs_embeds`.
        outputs = self.model(None, inputs_embeds=encoded[0], encoder_outputs=(list(encoded),))
        (logits,), (boxes,) = outputs.enc_outputs_class, outputs.enc_outputs_coord_logits
        candidates = Queries(logits, boxes.sigmoid(), torch.arange(len(logits)).to(logits.device))
        selected = logits[None].amax(-1).topk(self.model.config.num_queries).indices[0]
        return Queries(outputs.logits[0], outputs.pred_boxes[0], selected, candidates)

    def class_layers(self) -> list[nn.Linear]:
        body = self.model.model
        twins = getattr(self.model, "class_embed", [])  # usually tied to the decoder's
        return [body.enc_score_head, *body.decoder.class_embed] + [
            twin
            for twin, layer in zip(twins, body.decoder.class_embed, strict=False)
            if twin.weight is not layer.weight
        ]

    def deciding_layers(self) -> list[nn.Linear]:
        body = self.model.model
        return [body.enc_score_head, body.decoder.class_embed[self._depth() - 1]]

    def class_embeddings(self) -> list[nn.Embedding]:
        body = self.model.model
        return [body.denoising_class_embed] if self.model.config.num_denoising > 0 else []

    def learning_layers(self) -> Sequence[nn.Module]:
        return self.model.model.decoder.layers[: self._depth()][-LEARNING_LAYERS:]

    def _depth(self) -> int:
        """How many layers the detections pass through. D-FINE may have more, for training."""
        decoder = self.model.model.decoder
        return getattr(decoder, "eval_idx", len(decoder.layers) - 1) + 1
