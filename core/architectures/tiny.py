"""The vocabulary and config of `tiny-llava`, which `plan` needs without torch."""

import re
from typing import Any

from core.rows.synthetic import ANSWERS, COLOURS, IMAGE_SIZE, QUESTIONS

_TEXT = " ".join(["USER ASSISTANT", *QUESTIONS, *ANSWERS, *COLOURS])
_WORDS = sorted({f"▁{word}" for word in re.findall(r"[A-Za-z]+", _TEXT)})
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
_LAYERS = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}

# The tokenizer has merges for the synthetic data's words, and falls back to bytes for any other text.
MERGES = list(dict.fromkeys((word[:end], word[end]) for word in _WORDS for end in range(1, len(word))))
TOKENS = ["<unk>", "<s>", "</s>", *_BYTES, *sorted(set("".join(_WORDS))), *map("".join, MERGES)]
ADDED_TOKENS = ["<pad>", "<image>"]

TINY_CONFIG: dict[str, Any] = {
    "model_type": "llava",
    "vision_config": {"model_type": "clip_vision_model", "image_size": IMAGE_SIZE, "patch_size": 8, **_LAYERS},
    "text_config": {
        "model_type": "llama",
        "vocab_size": len(TOKENS + ADDED_TOKENS),
        "max_position_embeddings": 4096,
        **_LAYERS,
    },
    "image_seq_length": (IMAGE_SIZE // 8) ** 2,
    "pad_token_id": len(TOKENS),
    "image_token_index": len(TOKENS) + 1,
}
