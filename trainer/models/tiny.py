"""Builds `tiny-llava`: LLaVA-1.5's architecture, tokenizer style and text format, small and random."""

import copy
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    CLIPImageProcessor,
    LlamaTokenizerFast,
    LlavaConfig,
    LlavaForConditionalGeneration,
    LlavaProcessor,
)

from core.architectures.tiny import ADDED_TOKENS, MERGES, TINY_CONFIG, TOKENS
from core.rows.synthetic import IMAGE_SIZE

CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '' if message['role'] == 'system' else message['role'] | upper + ': ' }}"
    "{% for part in message['content'] if part['type'] == 'image' %}{{ '<image>\\n' }}{% endfor %}"
    "{% for part in message['content'] if part['type'] == 'text' %}{{ part['text'] + ' ' }}{% endfor %}"
    "{% endfor %}"
    "{{ 'ASSISTANT:' if add_generation_prompt else '' }}"
)


def build_tiny_llava(folder: Path) -> None:
    tokenizer = tiny_tokenizer()
    pad, image = ADDED_TOKENS
    tokenizer.add_special_tokens({"pad_token": pad, "additional_special_tokens": [image]})
    config = LlavaConfig.from_dict(copy.deepcopy(TINY_CONFIG))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        LlavaForConditionalGeneration(config).save_pretrained(folder)
    images = CLIPImageProcessor(size={"shortest_edge": IMAGE_SIZE}, crop_size=IMAGE_SIZE)
    LlavaProcessor(images, tokenizer, chat_template=CHAT_TEMPLATE).save_pretrained(folder)


def tiny_tokenizer() -> Any:
    vocabulary = {token: index for index, token in enumerate(TOKENS)}
    backend = Tokenizer(models.BPE(vocabulary, MERGES, unk_token="<unk>", byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return LlamaTokenizerFast(tokenizer_object=backend, legacy=False)
