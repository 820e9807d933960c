"""What the trainer needs from a version of transformers. Only its methods for models may import torch."""

from __future__ import annotations

import copy
import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from core.architectures.table import ARCHITECTURES
from core.protocol.findings import Computation
from core.recipe.schema import StackName
from trainer.encoding.vision import VisionFamily

if TYPE_CHECKING:
    import torch
    from torch import nn

LOCAL_ONLY = {"local_files_only": True, "trust_remote_code": False}
MAX_SHARD = "5GB"


class StackApi(ABC):
    name: ClassVar[StackName]
    dtype_option: ClassVar[str]
    """What `from_pretrained` and a config call the dtype."""
    slow_image_option: ClassVar[str]
    """The argument with which a model card's code asks for the image processor that uses Pillow."""
    tested_computation: ClassVar[Computation | None] = None
    """How every model is computed, if the stack has so few types that the tests prove it for each."""
    has_plain_lm_heads: ClassVar[bool] = False
    """Whether every model's logits are just the output of a linear layer."""

    def vision_family(self, config: Any) -> VisionFamily | None:
        architecture = ARCHITECTURES.get(config.model_type)
        if not (architecture and architecture.vision_family):
            return None
        family: VisionFamily = importlib.import_module(f"trainer.encoding.{architecture.vision_family}").FAMILY
        return family

    @abstractmethod
    def language_model_class(self, config: Any) -> Any:
        """Returns the class of the whole model, with its LM head."""

    @abstractmethod
    def classifier_class(self, config: Any) -> Any:
        """Returns the class that scores a sequence with a linear layer on its last token, or None if there is none."""

    @abstractmethod
    def open_tokenizer(self, folder: Path, config: Any) -> Any: ...

    @abstractmethod
    def open_processor(self, folder: Path) -> Any: ...

    def open_plain_processor(self, folder: Path) -> Any:
        """Opens a processor as a model card's code does."""
        return self.open_processor(folder)

    def save_processor(self, processor: Any, folder: Path) -> None:
        """Saves a processor or a tokenizer so that both stacks read it."""
        processor.save_pretrained(folder)

    def save_weights(self, module: Any, weights: dict[str, torch.Tensor], folder: Path) -> None:
        """Leaves the module as it is. transformers also writes a config, for the caller to replace."""
        shell = copy.copy(module)
        shell.config, shell.can_generate = copy.deepcopy(module.config), lambda: False
        shell.save_pretrained(folder, state_dict=weights, max_shard_size=MAX_SHARD)

    def portable_config(self, config: dict[str, Any], base: dict[str, Any]) -> dict[str, Any]:
        """Returns a config.json that both stacks read alike. `base` is that of the model that training started from."""
        return config

    @abstractmethod
    def length_limits(self, text_config: Any) -> list[int]:
        """Returns the limits on a sequence's length, beside the model's own, within which we compute it exactly."""

    @abstractmethod
    def without_initialization(self) -> AbstractContextManager[None]: ...

    def base_model(self, module: Any) -> Any:
        """Returns the model without its head. In a few classes, `base_model` fails to find it and returns the whole."""
        return module.get_decoder() if module.base_model is module else module.base_model

    @abstractmethod
    def set_attention(self, language_model: Any, name: str, attention: Callable[..., Any]) -> None:
        """Registers a function that has transformers' attention interface, and makes the model's layers call it."""

    @abstractmethod
    def arguments_for_attention(self, packed_rows: object) -> dict[str, Any]:
        """Returns the arguments of `forward` that carry `packed_rows` to that function."""

    @abstractmethod
    def use_fused_attention(self, tower: nn.Module) -> None:
        """Makes a vision encoder that is given no mask use torch's fused attention."""

    @abstractmethod
    def places_of(self, names: Iterable[str], model: Any, own: dict[str, Any]) -> dict[str, tuple[str, bool]]:
        """Returns each saved tensor's name in the model's state `own`, and whether it is split or joined on the way."""

    def join(self, outline: Any, saved: dict[str, torch.Tensor], target: str) -> torch.Tensor | None:
        """Returns the one weight that transformers makes of these saved tensors, or None if they do not make it."""
        return None

    def record_joins(self, model: Any, names: Iterable[str]) -> None:
        """Makes the model split its weights into these tensors again when it is saved, as if it had joined them."""
        assert not names

    @abstractmethod
    def refresh_ties(self, model: Any) -> None:
        """Call it after a change to `tie_word_embeddings`."""

    def config_to_load(self, config: Any) -> Any:
        """Returns the config itself, or its language model's if only that part of the model can be loaded."""
        return config

    def renamer(self, module: Any) -> Callable[[str], str]:
        """Returns a function from the name that an older transformers gave a weight to its name in `module`."""
        return lambda name: name

    def set_dtype(self, config: Any, dtype: torch.dtype) -> None:
        for each in filter(None, (config, *(getattr(config, name) for name in config.sub_configs))):
            vars(each).pop("dtype", None)  # 4.48 keeps this from a later version's config, and they would go by it
            setattr(each, self.dtype_option, dtype)

    def loading_options(self, config: Any, dtype: torch.dtype) -> dict[str, Any]:
        """Sets the dtype in `config`, and returns the arguments of `from_pretrained`."""
        self.set_dtype(config, dtype)
        return {"config": config, self.dtype_option: dtype, **LOCAL_ONLY}

    def empty_model(self, model_class: Any, config: Any) -> Any:
        """Builds a model on the meta device."""
        import torch

        with torch.device("meta"), self.without_initialization():
            module = model_class(config)
        module.tie_weights()
        return module

    def outline(self, model_class: Any, config: Any) -> Any:
        """Builds a model only for the names and shapes of its weights."""
        return self.empty_model(model_class, config)
