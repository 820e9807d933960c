"""Chooses a model's chat template, and builds the `Chat` that applies it."""

from typing import Any

from core.data.problems import RowProblem
from core.data.rows import Turns
from trainer.models.chat import Chat, Sizes
from trainer.models.image_inputs import ImageInputs
from trainer.models.tokenizer import ConversationTokenizer

# The TL;DR models read a query and its summary with nothing between them.
JOINED_TEMPLATE = "{% for message in messages %}{{ message['content'] }}{% endfor %}{{ eos_token }}"
PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ ('' if loop.first else '\\n\\n') + message['role'] | capitalize + ': ' + message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '\\n\\nAssistant:' }}{% endif %}"
)
# Llama 3's chat template writes today's date into the prompt, which would change every run's tokens.
FIXED_DATE = "{%- macro strftime_now(format) -%}26 Jul 2024{%- endmacro -%}"


def text_chat(tokenizer: Any, is_scalar_model: bool) -> Chat:
    """Builds a text model's chat. The template is also set on `tokenizer`, so that the export keeps it."""
    conversations = ConversationTokenizer(tokenizer)
    if is_scalar_model:
        tokenizer.chat_template = JOINED_TEMPLATE
    elif tokenizer.chat_template:
        tokenizer.chat_template = _with_fixed_date(tokenizer.get_chat_template())
    else:
        tokenizer.chat_template = ("{{ bos_token }}" if conversations.first_tokens else "") + PLAIN_TEMPLATE

    def render(turns: Turns, image_sizes: Sizes) -> str:
        messages = [{"role": turn.role, "content": turn.text} for turn in turns]
        return str(tokenizer.apply_chat_template(messages, tokenize=False))

    return Chat(conversations, render)


def vision_chat(processor: Any, images: ImageInputs, ends_with_eos: bool) -> Chat:
    """Builds a multimodal model's chat, which expands each image into its tokens without decoding it."""
    processor.chat_template = _with_fixed_date(processor.chat_template)

    def render(turns: Turns, image_sizes: Sizes) -> str:
        messages = [{"role": turn.role, "content": [_part(part) for part in turn.parts]} for turn in turns]
        text, *after_images = processor.apply_chat_template(messages).split(images.token)
        if len(after_images) != len(image_sizes):
            raise RowProblem(None, f"the model's chat template does not write one {images.token} for each image.")
        for size, following in zip(image_sizes, after_images, strict=True):
            text += images.placeholder(*size) + following
        return str(text)

    return Chat(
        ConversationTokenizer(processor.tokenizer, (images.token,)),
        render,
        image_token_id=processor.tokenizer.convert_tokens_to_ids(images.token),
        template_writes_bos=False,
        ends_with_eos=ends_with_eos,
    )


def _with_fixed_date(template: str) -> str:
    return FIXED_DATE + template if "strftime_now" in template and FIXED_DATE not in template else template


def _part(part: str | None) -> dict[str, str]:
    return {"type": "image"} if part is None else {"type": "text", "text": part}
