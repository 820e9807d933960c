"""GPT-NeoX, the architecture of Pythia."""

from typing import Any

import torch

from trainer.models.decoder import Decoder, PackLayout
from trainer.models.family import TextLayers


class NeoXDecoder(Decoder):
    def before_layers(self, embeddings: torch.Tensor) -> torch.Tensor:
        dropped: torch.Tensor = self.model.emb_dropout(embeddings)
        return dropped

    def run_layer(self, layer: Any, hidden: torch.Tensor, layout: PackLayout) -> torch.Tensor:
        attention = layer.attention
        fused = attention.query_key_value(layer.input_layernorm(hidden))
        query, key, value = fused.unflatten(-1, (-1, 3 * attention.head_size)).chunk(3, dim=-1)
        if attention.query_key_value.bias is not None:
            key = key - _unrotated_key_bias(attention, layout)
        dropout = attention.attention_dropout.p if self.training else 0.0
        attended = layout.attend(layout.wanted(query), key, value, dropout)
        hidden = layout.wanted(hidden)
        attended = layer.post_attention_dropout(attention.dense(attended))
        mlp_input = hidden if layer.use_parallel_residual else attended + hidden
        update: torch.Tensor = layer.post_mlp_dropout(layer.mlp(layer.post_attention_layernorm(mlp_input)))
        return update + attended + hidden if layer.use_parallel_residual else update + mlp_input

    def final_norm(self, hidden: torch.Tensor) -> torch.Tensor:
        normed: torch.Tensor = self.model.final_layer_norm(hidden)
        return normed


def _unrotated_key_bias(attention: Any, layout: PackLayout) -> torch.Tensor:
    """Returns the part of the keys' bias that adds the same to all of a query's logits, so that softmax ignores it.

    In Pythia it takes the logits to 77,000, where fp32 rounds them by 0.004.
    """
    bias: torch.Tensor = attention.query_key_value.bias.detach().view(-1, 3, attention.head_size)[:, 1]
    rotary_size = layout.rotation[0].shape[-1]
    return torch.nn.functional.pad(bias[:, rotary_size:], (rotary_size, 0))


FAMILY = TextLayers(NeoXDecoder)
