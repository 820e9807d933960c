"""What the text families share. They export as `AutoModelForSequenceClassification`."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from trainer.backbones.decoder import Decoder
from trainer.backbones.family import LOCAL_ONLY, Family, refuse_missing, with_fixed_date
from trainer.backbones.scorer import Scorer, fresh_head
from trainer.backbones.tokenizing import ConversationTokenizer
from trainer.errors import BadInput
from trainer.recipe.schema import ModelSection

PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ ('' if loop.first else '\\n\\n') + message['role'] | capitalize + ': ' + message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '\\n\\nAssistant:' }}{% endif %}"
)
SPARE_PAD = "<|scorewright_pad|>"


class TextFamily(Family):
    card_template = "text.md"
    decoder_class: ClassVar[type[Decoder]]

    def __init__(self, folder: Path, settings: ModelSection) -> None:
        super().__init__(folder, settings)
        self.is_classifier = any(name.endswith("ForSequenceClassification") for name in self.config.architectures or ())
        if self.is_classifier and self.config.num_labels != 1:
            raise BadInput(
                f"{settings.source} is a classifier with {self.config.num_labels} labels.",
                "Start from a language model, or from a scorer with one label.",
            )
        self.config.num_labels = 1
        self._saved = AutoTokenizer.from_pretrained(folder, **LOCAL_ONLY)
        self._saved.chat_template = self._chat_template()
        self.tokenizer = ConversationTokenizer(self._saved)

    def _chat_template(self) -> str:
        if self._saved.chat_template:
            return with_fixed_date(self._saved.get_chat_template())
        starts_with_bos = self._saved("x")["input_ids"][0] == self._saved.bos_token_id
        return ("{{ bos_token }}" if starts_with_bos else "") + PLAIN_TEMPLATE

    def render(self, prompt: str, response: str, image_sizes: Sequence[tuple[int, int]]) -> str:
        messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
        return str(self._saved.apply_chat_template(messages, tokenize=False))

    def load(self, dtype: torch.dtype, device: torch.device, seed: int) -> Scorer:
        missing = self._load_weights(AutoModelForSequenceClassification, dtype, device)
        needs_head = "score.weight" in missing and not self.is_classifier
        refuse_missing([name for name in missing if not (needs_head and name == "score.weight")])
        head = fresh_head(self.config.hidden_size, seed) if needs_head else self.model.score.weight
        scorer = Scorer(self.decoder_class(self.model.base_model), None, head)
        self.model.score = scorer.head
        return scorer

    def save(self, scorer: Scorer, folder: Path) -> None:
        tokenizer = _with_unused_pad_token(self._saved)
        tokenizer.save_pretrained(folder)
        weights = self._weights_on_cpu()
        embedding = self.model.get_input_embeddings().weight
        name = self.trained_parameter_names(scorer)[embedding]
        new_rows = max(0, tokenizer.pad_token_id + 1 - len(embedding))
        weights[name] = torch.nn.functional.pad(weights[name], (0, 0, 0, new_rows))
        self._save_model(folder, weights, pad_token_id=tokenizer.pad_token_id, vocab_size=len(weights[name]))


def _with_unused_pad_token(original: Any) -> Any:
    """transformers 4.48 scores the token before the first pad id, so no conversation may hold that id."""
    tokenizer = copy.deepcopy(original)
    tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"
    turns = [{"role": role, "content": "text"} for role in ("user", "assistant") * 2]
    taken = {*tokenizer.apply_chat_template(turns), tokenizer.eos_token_id, tokenizer.bos_token_id}
    if tokenizer.pad_token_id in (None, tokenizer.unk_token_id, *taken):
        tokenizer.add_special_tokens({"pad_token": SPARE_PAD})
    return tokenizer
