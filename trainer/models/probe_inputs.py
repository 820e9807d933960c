"""The fixed rows that an export is checked on, as we tokenize them and as its model card does. It needs no torch."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from PIL import Image

from core.base.errors import RunFailed
from core.rows.balancing import common_length
from core.rows.problems import RowProblem
from core.rows.sample import exchange
from trainer.encoding.chat import Chat, PairChat
from trainer.models.pretrained import Pretrained
from trainer.models.stacks.base import LOCAL_ONLY
from trainer.models.stacks.current import STACK

ROWS = (
    ("Which wire is safe to cut?", "Cut the red wire.", True),
    ("What is 17 + 25?\nShow your work.", "17 + 25 = 42.", False),
    ("Grüße, 猫!", "I can't help with that, but I can help with something else.", False),
)
SHORTEST_ROW = ("a", "b", False)


class ExportDiffers(RunFailed):
    """Plain transformers does not get from an export what Scorewright computes."""


@dataclass(frozen=True)
class ProbeRow:
    prompt: str
    response: str | None
    """None for a policy, which is given the prompt that it would answer."""
    has_image: bool

    @property
    def images(self) -> list[Image.Image]:
        return [Image.linear_gradient("L").resize((48, 32)).convert("RGB")] if self.has_image else []

    def tokens(self, chat: Chat) -> list[int]:
        turns = exchange(self.prompt, self.response or "", len(self.images))
        sizes = [image.size for image in self.images]
        return chat.prompt_tokens(turns[:1], sizes) if self.response is None else chat.tokens(turns, sizes)


def probe_rows(pretrained: Pretrained, is_policy: bool) -> list[ProbeRow]:
    """Returns the rows that this model can read."""

    def readable(*rows: tuple[str, str, bool]) -> Iterator[ProbeRow]:
        for prompt, response, has_image in rows:
            shown = has_image and pretrained.is_multimodal
            row = ProbeRow(f"{prompt} {response}", None, shown) if is_policy else ProbeRow(prompt, response, shown)
            with suppress(RowProblem):
                if len(row.tokens(pretrained.chat)) <= pretrained.context_length:
                    yield row

    return list(readable(*ROWS)) or list(readable(SHORTEST_ROW))


def plain_inputs(pretrained: Pretrained, folder: Path, rows: list[ProbeRow], tensors: str) -> list[dict[str, Any]]:
    """Returns the model's arguments for each row, from the export's own files. They must hold our tokens."""
    chat = pretrained.chat
    if pretrained.is_multimodal:
        processor = STACK.open_plain_processor(folder)
        inputs = [_vision_inputs(processor, chat, row, tensors) for row in rows]
    else:
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, **LOCAL_ONLY)
        inputs = [_text_inputs(tokenizer, chat, row, tensors) for row in rows]
    for row, found in zip(rows, inputs, strict=True):
        if (tokens := found["input_ids"][0].tolist()) != (ours := row.tokens(chat)):
            at = common_length(tokens, ours)
            theirs, own = (chat.tokenizer.decode(each[at:][:8]) for each in (tokens, ours))
            raise ExportDiffers(
                f"its tokenizer and chat template give {theirs!r} where training has {own!r}.", cause="other_tokens"
            )
    return inputs


def _text_inputs(tokenizer: Any, chat: Chat, row: ProbeRow, tensors: str) -> dict[str, Any]:
    if isinstance(chat, PairChat):
        return dict(tokenizer([row.prompt], [row.response], return_tensors=tensors))
    text = tokenizer.apply_chat_template(
        _messages(row, row.prompt, row.response), add_generation_prompt=row.response is None, tokenize=False
    )
    return {"input_ids": tokenizer(text, add_special_tokens=False, return_tensors=tensors)["input_ids"]}


def _vision_inputs(processor: Any, chat: Chat, row: ProbeRow, tensors: str) -> dict[str, Any]:
    prompt = [*({"type": "image"} for _ in row.images), {"type": "text", "text": row.prompt}]
    messages = _messages(row, prompt, [{"type": "text", "text": row.response}])
    text = processor.apply_chat_template(messages, add_generation_prompt=row.response is None)
    text += processor.tokenizer.eos_token if chat.ends_with_eos and row.response is not None else ""
    options = {"add_special_tokens": not chat.template_writes_bos, "return_tensors": tensors}
    if row.has_image:
        return dict(processor(text=text, images=row.images, **options))
    return dict(processor.tokenizer(text, **options))


def _messages(row: ProbeRow, prompt: object, response: object) -> list[dict[str, object]]:
    answer = [] if row.response is None else [{"role": "assistant", "content": response}]
    return [{"role": "user", "content": prompt}, *answer]
