"""The one interface behind which every model family stands."""

import copy
import importlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, ClassVar

import torch
from PIL.Image import Image
from safetensors import SafetensorError
from transformers import AutoConfig

from trainer.backbones.families import module_of
from trainer.backbones.scorer import Scorer
from trainer.backbones.tokenizing import ConversationTokenizer
from trainer.documents import read_json_object
from trainer.errors import BadInput, listing
from trainer.recipe.schema import ModelSection

LOCAL_ONLY = {"local_files_only": True, "trust_remote_code": False}
# Llama 3's chat template writes today's date into the prompt, which would change every run's tokens.
FIXED_DATE = "{%- macro strftime_now(format) -%}26 Jul 2024{%- endmacro -%}"


class Family(ABC):
    """Opening a family reads the config and the tokenizer. Only `load` reads weights."""

    card_template: ClassVar[str]
    tokenizer: ConversationTokenizer
    image_token_id: int | None = None
    first_tokens: tuple[int, ...] = ()
    """What the tokenizer puts before the text. As text, BOS would change how the first word is split."""
    model: Any
    """The transformers model that `load` made, whose parameters the scorer shares."""

    def __init__(self, folder: Path, settings: ModelSection) -> None:
        self.folder = folder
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

    def tokens(self, prompt: str, response: str, image_sizes: Sequence[tuple[int, int]]) -> list[int]:
        escape = self.tokenizer.escape
        return [*self.first_tokens, *self.tokenizer.encode(self.render(escape(prompt), escape(response), image_sizes))]

    @abstractmethod
    def render(self, prompt: str, response: str, image_sizes: Sequence[tuple[int, int]]) -> str:
        """The whole conversation, special tokens and all. Sizes are (width, height)."""

    def pixels(self, images: Sequence[Image]) -> torch.Tensor | None:
        return None

    @abstractmethod
    def load(self, dtype: torch.dtype, device: torch.device, seed: int) -> Scorer:
        """Keeps the model's score head if it has one; else `seed` draws one."""

    @abstractmethod
    def save(self, scorer: Scorer, folder: Path) -> None:
        """Writes the scorer so that plain transformers loads it."""

    def _load_weights(self, model_class: Any, dtype: torch.dtype, device: torch.device) -> list[str]:
        """Sets `model`, and returns the names of the weights that the files lack."""
        for config in (self.config, *(getattr(self.config, name) for name in self.config.sub_configs)):
            config.torch_dtype = dtype
        try:
            self.model, report = model_class.from_pretrained(
                self.folder,
                config=self.config,
                torch_dtype=dtype,
                device_map={"": device},
                weights_only=True,
                output_loading_info=True,
                **LOCAL_ONLY,
            )
        except (OSError, SafetensorError, UnpicklingError) as error:
            raise BadInput(
                f"the model's weights cannot be loaded: {error}",
                "A file is damaged, or is a .bin that holds more than weights, which is never run. Fetch them again.",
            ) from error
        return list(report["missing_keys"])

    def trained_parameter_names(self, scorer: Scorer) -> dict[torch.nn.Parameter, str]:
        """As transformers names them. Checkpoints hold these names, so they cannot change."""
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        names[scorer.head.weight] = "score_head.weight"
        return {parameter: names[parameter] for parameter in scorer.parameters() if parameter.requires_grad}

    def _weights_on_cpu(self) -> dict[str, torch.Tensor]:
        # Copied one by one: as views of ZeRO's flat buffers, transformers would clone them all on the GPU.
        copies: dict[int, torch.Tensor] = {}
        weights = {}
        for name, tensor in self.model.state_dict().items():
            if tensor.data_ptr() not in copies:
                copies[tensor.data_ptr()] = tensor.detach().to("cpu", copy=True)
            weights[name] = copies[tensor.data_ptr()]
        return weights

    def _save_model(self, folder: Path, weights: dict[str, torch.Tensor], **config_changes: object) -> None:
        self.model.save_pretrained(folder, state_dict=weights)
        config = copy.deepcopy(self.model.config)
        config.update({"name_or_path": "", **config_changes})
        vars(config).pop("auto_map", None)
        config.save_pretrained(folder)


def refuse_missing(names: list[str]) -> None:
    if names:
        raise BadInput(
            f"the model's files lack these weights, which would be left random:\n{listing(names, 5)}",
            "Use a whole model, in the layout that transformers 4.48 saves.",
        )


def with_fixed_date(template: str) -> str:
    return FIXED_DATE + template if "strftime_now" in template and FIXED_DATE not in template else template


def family_class(model_type: object, place: str) -> Any:
    return importlib.import_module(module_of(model_type, place)).FAMILY


def open_family(folder: Path, settings: ModelSection) -> Family:
    chosen = family_class(read_json_object(folder / "config.json").get("model_type"), settings.source)
    try:
        family: Family = chosen(folder, settings)
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise BadInput(
            f"transformers cannot read the config, tokenizer or processor of {settings.source}: {error}",
            "The model's folder needs all the files that `save_pretrained` writes for each of them.",
        ) from error
    return family
