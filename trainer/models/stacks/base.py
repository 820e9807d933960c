"""What the trainer needs from a version of transformers. Only its methods for models may import torch."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from core.protocol.findings import Computation
from core.recipe.schema import StackName
from trainer.encoding.image_inputs import VisionFamily

if TYPE_CHECKING:
    import torch
    from torch import nn

    from trainer.models.backbone import Backbone

LOCAL_ONLY = {"local_files_only": True, "trust_remote_code": False}
MAX_SHARD = "5GB"


class StackApi(ABC):
    name: ClassVar[StackName]
    dtype_option: ClassVar[str]
    """What `from_pretrained` and a config call the dtype."""
    slow_image_option: ClassVar[str]
    """The argument with which a model card's code asks for the image processor that uses Pillow."""
    can_keep_features: ClassVar[bool] = False
    """Whether the vision encoder is run by our own code, which can keep an image's features."""
    tested_computation: ClassVar[Computation | None] = None
    """How every model is computed, if the stack has so few types that the tests prove it for each."""

    @abstractmethod
    def vision_family(self, config: Any) -> VisionFamily | None: ...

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

    @abstractmethod
    def backbone(self, module: Any, computation: Computation) -> Backbone:
        """Returns the backbone of a decoder, whichever head `module` has. It freezes any vision encoder."""

    @abstractmethod
    def lm_head(self, module: Any) -> nn.Module:
        """Returns the module that turns hidden states, as (tokens, width), into logits."""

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
