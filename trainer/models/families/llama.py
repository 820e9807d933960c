"""Llama, whose layers Mistral and Qwen2 share."""

from typing import Any

import torch

from trainer.models.decoder import Decoder, PackLayout
from trainer.models.family import TextLayers
from trainer.models.fused import gated_mlp, rms_norm


class LlamaDecoder(Decoder):
    def run_layer(self, layer: Any, hidden: torch.Tensor, layout: PackLayout) -> torch.Tensor:
        attention = layer.self_attn
        normed = rms_norm(layer.input_layernorm, hidden)
        projected = attention.q_proj(layout.wanted(normed)), attention.k_proj(normed), attention.v_proj(normed)
        query, key, value = (each.unflatten(-1, (-1, attention.head_dim)) for each in projected)
        dropout = attention.attention_dropout if self.training else 0.0
        attended: torch.Tensor = attention.o_proj(layout.attend(query, key, value, dropout))
        hidden = layout.wanted(hidden) + attended
        return hidden + gated_mlp(layer.mlp, rms_norm(layer.post_attention_layernorm, hidden))

    def final_norm(self, hidden: torch.Tensor) -> torch.Tensor:
        return rms_norm(self.model.norm, hidden)


FAMILY = TextLayers(LlamaDecoder)
