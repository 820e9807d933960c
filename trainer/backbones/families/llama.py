"""Llama, whose layers Mistral and Qwen2 share."""

from collections.abc import Sequence
from typing import Any

import torch

from trainer.attention import packed_attention
from trainer.backbones.decoder import Decoder, Rotation, rotate
from trainer.backbones.text import TextFamily
from trainer.packing import Segments


class LlamaDecoder(Decoder):
    def run_layer(self, layer: Any, hidden: torch.Tensor, rotation: Rotation, rows: Sequence[Segments]) -> torch.Tensor:
        attention = layer.self_attn
        normed = layer.input_layernorm(hidden)
        query, key, value = (
            projection(normed).unflatten(-1, (-1, attention.head_dim))
            for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        dropout = attention.attention_dropout if self.training else 0.0
        attended = packed_attention(rotate(query, rotation), rotate(key, rotation), value, rows, dropout)
        hidden = hidden + attention.o_proj(attended)
        output: torch.Tensor = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        return output

    def final_norm(self, hidden: torch.Tensor) -> torch.Tensor:
        normed: torch.Tensor = self.model.norm(hidden)
        return normed


class Llama(TextFamily):
    decoder_class = LlamaDecoder


FAMILY = Llama
