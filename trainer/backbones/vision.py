"""What the vision families share. They export as their base class, with the head in a file beside it."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoProcessor

from trainer.backbones.decoder import Decoder
from trainer.backbones.family import LOCAL_ONLY, Family, family_class, refuse_missing, with_fixed_date
from trainer.backbones.scorer import ImageEncoder, Scorer, fresh_head
from trainer.backbones.tokenizing import ConversationTokenizer
from trainer.errors import BadInput
from trainer.recipe.schema import ModelSection

HEAD_FILE = "score_head.safetensors"


class VisionFamily(Family):
    card_template = "vision.md"
    model_class: ClassVar[Any]
    ends_with_eos: ClassVar[bool]
    """Whether EOS follows the chat template's text, because the template has no end-of-turn token."""

    def __init__(self, folder: Path, settings: ModelSection) -> None:
        super().__init__(folder, settings)
        language = family_class(self.config.text_config.model_type, f"the language model of {settings.source}")
        self.decoder_class: type[Decoder] = language.decoder_class
        self.processor = AutoProcessor.from_pretrained(folder, **LOCAL_ONLY)
        if not hasattr(self.processor, "image_processor") or not self.processor.chat_template:
            raise BadInput(
                f"{settings.source} has no processor with a chat template.",
                "Add the model's preprocessor_config.json and chat_template.json, or take a newer revision.",
            )
        self.processor.chat_template = with_fixed_date(self.processor.chat_template)
        self.image_token = str(self.processor.image_token)
        tokenizer = self.processor.tokenizer
        self.tokenizer = ConversationTokenizer(tokenizer, (self.image_token,))
        self.image_token_id = tokenizer.convert_tokens_to_ids(self.image_token)
        if tokenizer("x")["input_ids"][0] == tokenizer.bos_token_id:
            self.first_tokens = (tokenizer.bos_token_id,)

    @abstractmethod
    def image_text(self, width: int, height: int) -> str:
        """What the processor puts in the place of one picture."""

    @abstractmethod
    def parts(self) -> tuple[Any, ImageEncoder]:
        """The loaded model's language model, without its LM head, and its way to see."""

    def render(self, prompt: str, response: str, image_sizes: Sequence[tuple[int, int]]) -> str:
        messages = [
            {"role": "user", "content": [*({"type": "image"} for _ in image_sizes), {"type": "text", "text": prompt}]},
            {"role": "assistant", "content": [{"type": "text", "text": response}]},
        ]
        text, *after_images = self.processor.apply_chat_template(messages).split(self.image_token)
        if len(after_images) != len(image_sizes):
            raise BadInput(f"the model's chat template does not write one {self.image_token} for each picture.")
        for size, following in zip(image_sizes, after_images, strict=True):
            text += self.image_text(*size) + following
        return str(text + self.processor.tokenizer.eos_token if self.ends_with_eos else text)

    def load(self, dtype: torch.dtype, device: torch.device, seed: int) -> Scorer:
        refuse_missing(self._load_weights(self.model_class, dtype, device))
        language_model, image_encoder = self.parts()
        if (self.folder / HEAD_FILE).exists():
            head = load_file(self.folder / HEAD_FILE)["weight"]
        else:
            head = fresh_head(self.config.text_config.hidden_size, seed)
        return Scorer(self.decoder_class(language_model), image_encoder, head)

    def save(self, scorer: Scorer, folder: Path) -> None:
        self.processor.save_pretrained(folder)
        self._save_model(folder, self._weights_on_cpu())
        save_file({"weight": scorer.head.weight.detach().to("cpu", copy=True)}, folder / HEAD_FILE)
