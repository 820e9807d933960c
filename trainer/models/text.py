"""What the text families share. A scorer exports as `AutoModelForSequenceClassification`."""

import copy
from pathlib import Path
from typing import Any, ClassVar

import torch
from transformers import (
    MODEL_MAPPING,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

from core.architectures.scorer_layouts import is_classifier, is_scalar_model
from core.base.errors import BadInput
from core.data.rows import Turns
from core.recipe.schema import ModelSection
from trainer.models.decoder import Decoder
from trainer.models.family import Family, Sizes, with_fixed_date
from trainer.models.networks import Network, Policy, Scorer
from trainer.models.tokenizer import ConversationTokenizer
from trainer.models.weights import LOCAL_ONLY, load_model, read_weights

# The TL;DR models read a query and its summary with nothing between them.
JOINED_TEMPLATE = "{% for message in messages %}{{ message['content'] }}{% endfor %}{{ eos_token }}"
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
        if is_classifier(self.saved_config) and self.config.num_labels != 1:
            raise BadInput(
                f"{settings.source} is a classifier with {self.config.num_labels} labels.",
                "Use a language model, or a scorer with one label.",
            )
        self._saved = AutoTokenizer.from_pretrained(folder, config=self.config, **LOCAL_ONLY)
        self.tokenizer = ConversationTokenizer(self._saved)
        self._saved.chat_template = self._chat_template()

    def _chat_template(self) -> str:
        if is_scalar_model(self.saved_config):
            return JOINED_TEMPLATE
        if self._saved.chat_template:
            return with_fixed_date(self._saved.get_chat_template())
        return ("{{ bos_token }}" if self.tokenizer.first_tokens else "") + PLAIN_TEMPLATE

    def render(self, turns: Turns, image_sizes: Sizes) -> str:
        messages = [{"role": turn.role, "content": turn.text} for turn in turns]
        return str(self._saved.apply_chat_template(messages, tokenize=False))

    def load(self, dtype: torch.dtype, device: torch.device, seed: int | None) -> Scorer:
        self.config.num_labels = 1
        if is_scalar_model(self.saved_config):
            return self._load_scalar_model(dtype, device)
        may_lack = "" if is_classifier(self.saved_config) else "score.weight"
        model_class = AutoModelForSequenceClassification
        self.model, has_head = load_model(model_class, self.folder, self.config, dtype, device, may_lack)
        head = self.model.score.weight if has_head else self._new_head(seed)
        scorer = Scorer(self.decoder_class(self.model.base_model), None, head)
        self.model.score = scorer.head
        return scorer

    def _load_scalar_model(self, dtype: torch.dtype, device: torch.device) -> Scorer:
        weights = read_weights(self.folder)
        if not {"scalar_head.weight", "scalar_head.bias"} <= weights.keys():
            raise BadInput("the model's files lack scalar_head.weight or scalar_head.bias.", "Fetch them again.")
        offset = weights["scalar_head.bias"].item() - float(self.saved_config.get("bias") or 0)
        backbone = {name.removeprefix("lm_backbone."): each for name, each in weights.items() if "lm_backbone." in name}
        self.model, _ = load_model(MODEL_MAPPING[type(self.config)], backbone, self.config, dtype, device)
        return Scorer(self.decoder_class(self.model), None, weights["scalar_head.weight"], offset)

    def load_policy(self, dtype: torch.dtype, device: torch.device) -> Policy:
        self.model, _ = load_model(AutoModelForCausalLM, self.folder, self.config, dtype, device)
        return Policy(self.decoder_class(self.model.base_model), None, self.model.get_output_embeddings())

    @classmethod
    def skeleton(cls, config: Any, is_policy: bool) -> tuple[Any, Network]:
        model = (AutoModelForCausalLM if is_policy else AutoModel).from_config(config)
        decoder = cls.decoder_class(model.base_model)
        if is_policy:
            return model, Policy(decoder, None, model.get_output_embeddings())
        return model, Scorer(decoder, None, torch.empty(1, config.hidden_size))

    def save(self, network: Network, folder: Path) -> None:
        weights = self._plain_weights()
        if isinstance(network, Policy):
            self._saved.save_pretrained(folder)
            return self._save_model(folder, weights)
        tokenizer = _with_unused_pad_token(self._saved)
        tokenizer.save_pretrained(folder)
        embedding = self.model.get_input_embeddings().weight
        name = next(name for name, parameter in self.model.named_parameters() if parameter is embedding)
        new_rows = max(0, tokenizer.pad_token_id + 1 - len(embedding))
        weights[name] = torch.nn.functional.pad(weights[name], (0, 0, 0, new_rows))
        return self._save_model(folder, weights, pad_token_id=tokenizer.pad_token_id, vocab_size=len(weights[name]))

    def save_beside_adapter(self, network: Network, folder: Path) -> str | None:
        self._saved.save_pretrained(folder)
        return "CAUSAL_LM" if isinstance(network, Policy) else "SEQ_CLS"


def _with_unused_pad_token(original: Any) -> Any:
    """transformers 4.48 scores the token before the first pad id, so no conversation may hold that id."""
    tokenizer = copy.deepcopy(original)
    tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"
    turns = [{"role": role, "content": "text"} for role in ("user", "assistant") * 2]
    taken = {*tokenizer.apply_chat_template(turns), tokenizer.eos_token_id, tokenizer.bos_token_id}
    if tokenizer.pad_token_id in (None, tokenizer.unk_token_id, *taken):
        tokenizer.add_special_tokens({"pad_token": SPARE_PAD})
    return tokenizer
