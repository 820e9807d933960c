"""The matrix products of an update, by formula. Attention counts only the causal half."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

IMAGE_SIZE = 640, 480
QWEN_PATCHES = 46 * 34
"""In an image of that size."""


@dataclass(frozen=True)
class Lengths:
    """One pair's, in tokens."""

    prefix: int
    sequences: tuple[int, int]
    images: int

    @property
    def packed(self) -> int:
        return sum(self.sequences) - self.prefix


@dataclass(frozen=True)
class Work:
    """Forward FLOPs."""

    layers: int
    per_token: int
    """In one layer."""
    keys_per_token: int
    width: int
    encoder_layers: int = 0
    encoder_layers_used: int = 0
    per_encoder_layer: int = 0
    lm_head: int = 0
    """For one token, in DPO. Else 0."""

    @classmethod
    def of(cls, config: Any, kind: str = "rm") -> "Work":
        text = config.get_text_config()
        width = text.hidden_size
        keys = 2 * width * text.num_key_value_heads * width // text.num_attention_heads
        sizes = text.num_hidden_layers, 2 * (2 * width**2 + keys + 3 * width * text.intermediate_size), 2 * keys, width
        if (encoder := getattr(config, "vision_config", None)) is None:
            return cls(*sizes, lm_head=2 * width * text.vocab_size * (kind == "dpo"))
        if config.model_type == "qwen2_5_vl":  # attention within a window is left out, as it is negligible
            patches, size = QWEN_PATCHES, encoder.hidden_size
            attention = 4 * patches * size * len(encoder.fullatt_block_indexes) // encoder.depth
            layer = patches * (2 * (4 * size**2 + 3 * size * encoder.intermediate_size) + attention)
            return cls(*sizes, encoder.depth, encoder.depth, layer)
        patches, size = (encoder.image_size // encoder.patch_size) ** 2, encoder.hidden_size
        layer = patches * (2 * (4 * size**2 + 2 * size * encoder.intermediate_size) + 4 * patches * size)
        used = getattr(config, "vision_feature_layer", -1) % (encoder.num_hidden_layers + 1)
        return cls(*sizes, encoder.num_hidden_layers, used, layer)

    def shared(self, batch: Sequence[Lengths]) -> float:
        """Ours: a pair's prefix once, no padding, only keys and values in the last layer, and nothing across rows."""
        tokens = sum(row.packed for row in batch)
        attended = sum(sum(length**2 for length in row.sequences) - row.prefix**2 for row in batch) / 2
        if self.lm_head:  # the reference's pass is a fourth, and the responses' logits are made twice
            logits = self.lm_head * sum(row.packed - row.prefix for row in batch)
            return 4 * self.layers * (tokens * self.per_token + 4 * self.width * attended) + 5 * logits
        layer = tokens * self.per_token + 4 * self.width * attended
        forward = (self.layers - 1) * layer + tokens * self.keys_per_token
        return 3 * forward + sum(row.images for row in batch) * self.encoder_layers_used * self.per_encoder_layer

    def padded(self, batch: Sequence[Lengths], is_checkpointed: bool = False) -> float:
        """Both sequences of each pair, padded to the batch's longest, and each image twice."""
        longest = max(max(row.sequences) for row in batch)
        forward = self.layers * 2 * len(batch) * (longest * self.per_token + 2 * self.width * longest**2)
        if self.lm_head:
            return 4 * (forward + self.lm_head * sum(sum(row.sequences) - 2 * row.prefix for row in batch))
        encoder = 2 * sum(row.images for row in batch) * self.encoder_layers * self.per_encoder_layer
        return (4 if is_checkpointed else 3) * forward + encoder
