"""Builds `tiny-llava`: LLaVA-1.5's architecture, tokenizer style and text format, small and random."""

import re
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    CLIPImageProcessor,
    CLIPVisionConfig,
    LlamaConfig,
    LlamaTokenizerFast,
    LlavaConfig,
    LlavaForConditionalGeneration,
    LlavaProcessor,
)

from trainer.data.synthetic import ANSWERS, COLOURS, PICTURE_SIZE, QUESTIONS

CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '' if message['role'] == 'system' else message['role'] | upper + ': ' }}"
    "{% for part in message['content'] if part['type'] == 'image' %}{{ '<image>\\n' }}{% endfor %}"
    "{% for part in message['content'] if part['type'] == 'text' %}{{ part['text'] + ' ' }}{% endfor %}"
    "{% endfor %}"
    "{{ 'ASSISTANT:' if add_generation_prompt else '' }}"
)
PATCH_SIZE = 8


def build_tiny_llava(folder: Path) -> None:
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<pad>", "additional_special_tokens": ["<image>"]})
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = LlavaConfig(
        vision_config=CLIPVisionConfig(image_size=PICTURE_SIZE, patch_size=PATCH_SIZE, **shape),
        text_config=LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=4096, **shape),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        image_seq_length=(PICTURE_SIZE // PATCH_SIZE) ** 2,
        pad_token_id=tokenizer.pad_token_id,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        LlavaForConditionalGeneration(config).save_pretrained(folder)
    images = CLIPImageProcessor(size={"shortest_edge": PICTURE_SIZE}, crop_size=PICTURE_SIZE)
    LlavaProcessor(images, tokenizer, chat_template=CHAT_TEMPLATE).save_pretrained(folder)


def tiny_tokenizer() -> Any:
    """Knows the synthetic data's words, and spells any other text in bytes."""
    text = " ".join(["USER ASSISTANT", *QUESTIONS, *ANSWERS, *COLOURS])
    words = sorted({f"▁{word}" for word in re.findall(r"[A-Za-z]+", text)})
    merges = list(dict.fromkeys((word[:end], word[end]) for word in words for end in range(1, len(word))))
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *sorted(set("".join(words)))]
    vocabulary = {token: index for index, token in enumerate([*tokens, *map("".join, merges)])}
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return LlamaTokenizerFast(tokenizer_object=backend, legacy=False)
