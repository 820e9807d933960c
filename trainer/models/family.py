"""The one interface behind which every model family stands."""

import copy
import importlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from jinja2 import TemplateError
from PIL.Image import Image
from transformers import AutoConfig

from core.architectures.scorer_layouts import backbone_config, is_scalar_model
from core.base.documents import read_json_object
from core.base.errors import BadInput
from core.data.examples import Span, common_length, packed_length
from core.data.problems import RowProblem
from core.data.rows import Turn, Turns, exchange
from core.recipe.schema import ModelSection
from trainer.models.families import module_of
from trainer.models.networks import Network, Policy, Scorer, fresh_head
from trainer.models.tokenizer import ConversationTokenizer
from trainer.models.weights import LOCAL_ONLY, Weights, weights_on_cpu

Sizes = Sequence[tuple[int, int]]
"""Each image's width and height."""
PLACEHOLDER = "\ufdd1"
# Llama 3's chat template writes today's date into the prompt, which would change every run's tokens.
FIXED_DATE = "{%- macro strftime_now(format) -%}26 Jul 2024{%- endmacro -%}"


class Family(ABC):
    """Opening a family reads the config and the tokenizer. Only `load` reads weights."""

    card_template: ClassVar[str]
    tokenizer: ConversationTokenizer
    image_token_id: int | None = None
    template_writes_bos = True
    """If not, BOS goes in front as a token. As text, it would change how the first word is split."""
    ends_with_eos = False
    """Whether EOS follows the chat template's text, because the template has no end-of-turn token."""
    model: Any
    """The transformers model that was loaded, whose parameters the network shares."""

    def __init__(self, folder: Path, settings: ModelSection) -> None:
        self.folder = folder
        self.saved_config = read_json_object(folder / "config.json")
        if is_scalar_model(self.saved_config):
            self.config = AutoConfig.for_model(**backbone_config(self.saved_config))
        else:
            self.config = AutoConfig.from_pretrained(folder, **LOCAL_ONLY)

    @property
    def context_length(self) -> int:
        """Up to here every token sees all before it, at rotations that do not depend on the length."""
        text = self.config.get_text_config()
        limits = [text.max_position_embeddings]
        if getattr(text, "use_sliding_window", text.model_type == "mistral") and text.sliding_window:
            limits.append(text.sliding_window)
        scaling = getattr(text, "rope_scaling", None) or {}
        if scaling.get("rope_type", scaling.get("type")) == "longrope":
            limits.append(getattr(text, "original_max_position_embeddings", limits[0]))
        return int(min(limits))

    def tokens(self, turns: Turns, image_sizes: Sizes = ()) -> list[int]:
        tokenizer, first = self.tokenizer, turns[0]
        if first.role == "text":
            return [*tokenizer.first_tokens, *tokenizer.encode(tokenizer.escape(first.text) + tokenizer.eos)]
        if first.role == "templated":
            return self._templated_tokens(first.text)
        return self._encode(self._rendered(turns, image_sizes) + (tokenizer.eos if self.ends_with_eos else ""))

    def targets(self, prompt: Turns, response: Turns, image_sizes: Sizes, tokens: list[int]) -> list[Span]:
        """What the assistant says in the response, with the tokens that close each turn."""
        if response[0].role == "text":
            return [(1, len(tokens))] if len(tokens) > 1 else []
        spans = []
        for index, turn in enumerate(response):
            if turn.role == "assistant":
                before, end = (*prompt, *response[:index]), len(tokens)
                opening = self._rendered((*before, Turn("assistant", (PLACEHOLDER,))), image_sizes)
                # A space before the first word belongs to that word's token.
                start = common_length(tokens, self._encode(opening.rpartition(PLACEHOLDER)[0].rstrip(" ")))
                if index < len(response) - 1:
                    end = common_length(tokens, self._encode(self._rendered((*before, turn), image_sizes)))
                spans += [(max(1, start), end)] if max(1, start) < end else []
        return spans

    @cached_property
    def frame(self) -> tuple[str, str]:
        """What the template writes between a prompt and its response, and after the response."""
        _, between, after = self.render(exchange(PLACEHOLDER, PLACEHOLDER), ()).rsplit(PLACEHOLDER, 2)
        return between, after + (self.tokenizer.eos if self.ends_with_eos else "")

    def _templated_tokens(self, text: str) -> list[int]:
        """The scored token is the template's last, so what is missing of the closing text is added."""
        closing, eos = self.frame[1], self.tokenizer.eos
        # Some callers leave a batch's padding on, or the space that follows a turn off.
        pad, head = self.tokenizer.pad, closing.partition(eos)[0] if eos and eos in closing else closing.rstrip()
        marks = [each for each in (closing, pad, eos) if each.strip()]
        end, start = len(text), 0
        while mark := next((each for each in marks if text.endswith(each, 0, end)), ""):
            end -= len(mark)
        while pad and pad != self.tokenizer.bos and text.startswith(pad, start):
            start += len(pad)
        is_closed = text.startswith(closing, end)
        text = (text[start:end] if is_closed else text[start:end].removesuffix(head)) + closing
        bos = self.tokenizer.bos if self.tokenizer.first_tokens and not self.template_writes_bos else ""
        tokens = self._encode(text.removeprefix(bos))
        if self.image_token_id in tokens:
            raise RowProblem(None, "templated text cannot hold an image. Send the row to /v1/score.")
        return tokens

    def _encode(self, rendered: str) -> list[int]:
        return [*(() if self.template_writes_bos else self.tokenizer.first_tokens), *self.tokenizer.encode(rendered)]

    def _rendered(self, turns: Turns, image_sizes: Sizes) -> str:
        escape = self.tokenizer.escape
        turns = tuple(Turn(turn.role, tuple(part and escape(part) for part in turn.parts)) for turn in turns)
        try:
            text = self.render(turns, image_sizes)
        except TemplateError as error:
            raise RowProblem(None, f"the model's chat template refuses it: {error}") from error
        if any(turn.role == "system" and turn.text.strip() not in text for turn in turns):
            raise RowProblem(None, "the model's chat template would leave its system prompt out.")
        return text

    @abstractmethod
    def render(self, turns: Turns, image_sizes: Sizes) -> str:
        """The chat template's text, special tokens and all."""

    def cost(self, sequences: Sequence[Sequence[int]]) -> int:
        """What a row takes to train on, counted in the work of one token's linear layers."""
        text, tokens = self.config.get_text_config(), packed_length(sequences)
        attention: float = tokens * max(map(len, sequences)) / (12 * text.hidden_size)
        return round(tokens + attention + sequences[0].count(self.image_token_id or -1) * self.vision_cost)

    @property
    def vision_cost(self) -> float:
        """For each image token, in the units of `cost`."""
        return 0.0

    def pixels(self, images: Sequence[Image]) -> torch.Tensor | None:
        return None

    @abstractmethod
    def load(self, dtype: torch.dtype, device: torch.device, seed: int | None) -> Scorer:
        """Keeps the model's score head if it has one. Else `seed` draws one, and with no seed that is an error."""

    @abstractmethod
    def load_policy(self, dtype: torch.dtype, device: torch.device) -> Policy: ...

    @classmethod
    @abstractmethod
    def skeleton(cls, config: Any, is_policy: bool) -> tuple[Any, Network]:
        """Builds the model and its network from a config alone, for the meta device."""

    @abstractmethod
    def save(self, network: Network, folder: Path) -> None:
        """Writes it so that plain transformers loads it, with any adapters merged in."""

    @abstractmethod
    def save_beside_adapter(self, network: Network, folder: Path) -> str | None:
        """Writes what an adapter needs and peft does not save, and returns peft's name for the task."""

    def _new_head(self, seed: int | None) -> torch.Tensor:
        if seed is None:
            raise BadInput("the model has no score head, so it is no scorer.", "`scorewright train rm` trains one.")
        return fresh_head(self.config.get_text_config().hidden_size, seed)

    def trained_parameter_names(self, network: Network) -> dict[torch.nn.Parameter, str]:
        """As transformers names them. Checkpoints hold these names, so they cannot change."""
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        if isinstance(network, Scorer):
            names[network.head.weight] = "score_head.weight"
        return {parameter: names[parameter] for parameter in network.parameters() if parameter.requires_grad}

    @property
    def has_adapters(self) -> bool:
        return hasattr(self.model, "peft_config")

    def _plain_weights(self) -> Weights:
        if not self.has_adapters:
            return weights_on_cpu(self.model)
        from trainer.models.adapters import merged

        return merged(self.model, weights_on_cpu(self.model))

    def _save_model(self, folder: Path, weights: Weights, **config_changes: object) -> None:
        self.model.save_pretrained(folder, state_dict=weights)
        config = copy.deepcopy(self.model.config)
        config.update({"name_or_path": "", **config_changes})
        vars(config).pop("auto_map", None)
        config.save_pretrained(folder)


def with_fixed_date(template: str) -> str:
    return FIXED_DATE + template if "strftime_now" in template and FIXED_DATE not in template else template


def family_class(model_type: object, place: str) -> Any:
    return importlib.import_module(module_of(model_type, place)).FAMILY


def open_family(folder: Path, settings: ModelSection) -> Family:
    config = backbone_config(read_json_object(folder / "config.json"))
    chosen = family_class(config.get("model_type"), settings.source)
    try:
        family: Family = chosen(folder, settings)
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise BadInput(
            f"transformers cannot read the config, tokenizer or processor of {settings.source}: {error}",
            "The model's folder needs all the files that `save_pretrained` writes for each of them.",
        ) from error
    return family
