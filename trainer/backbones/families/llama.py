"""Llama, whose layers Mistral and Qwen2 share."""

from typing import Any

import torch

from trainer.backbones.decoder import Decoder, View
from trainer.backbones.text import TextFamily


class LlamaDecoder(Decoder):
    def run_layer(self, layer: Any, hidden: torch.Tensor, view: View) -> torch.Tensor:
        attention = layer.self_attn
        normed = layer.input_layernorm(hidden)
        projected = attention.q_proj(view.wanted(normed)), attention.k_proj(normed), attention.v_proj(normed)
        query, key, value = (each.unflatten(-1, (-1, attention.head_dim)) for each in projected)
        dropout = attention.attention_dropout if self.training else 0.0
        hidden = view.wanted(hidden) + attention.o_proj(view.attend(query, key, value, dropout))
        output: torch.Tensor = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        return output

    def final_norm(self, hidden: torch.Tensor) -> torch.Tensor:
        normed: torch.Tensor = self.model.norm(hidden)
        return normed


class Llama(TextFamily):
    decoder_class = LlamaDecoder


FAMILY = Llama
