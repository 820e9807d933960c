"""The interface of a model without its head."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import nn

from core.recipe.schema import AttentionKernel
from trainer.attention.kv_cache import KvCache
from trainer.batching.packing import Pack
from trainer.models.backbones.image_encoder import ImageEncoder


class Backbone(nn.Module, ABC):
    recompute_layers = 0
    """How many of the first layers are recomputed in the backward pass."""
    kernel: AttentionKernel = "tiled"
    """The attention kernel, where the model uses our attention."""
    image_encoder: ImageEncoder | None = None
    """Set if images are embedded apart from the model's `forward`."""
    takes_kv_cache = False
    """Whether it generates through `with_kv_cache`. If not, a decoder generates through `with_own_cache`."""

    @property
    @abstractmethod
    def layers(self) -> nn.ModuleList:
        """The language model's layers, which LoRA adapts and quantization shrinks."""

    @property
    def layers_run_once(self) -> list[nn.Module]:
        """Those that every pass calls exactly once, whatever its rows. Only they can be gathered one at a time."""
        return []

    @abstractmethod
    def forward(self, pack: Pack, only_last: bool) -> torch.Tensor:
        """Returns the head's input: one row for each sequence if `only_last`, else one for each predicted token."""

    def with_kv_cache(self, pack: Pack, cache: KvCache) -> torch.Tensor:
        """Returns the state of each sequence's last token. The pack holds prompts, or each response's newest token."""
        raise NotImplementedError

    def with_own_cache(self, pack: Pack, cache: Any) -> tuple[torch.Tensor, Any]:
        """Like `with_kv_cache`, for one prompt. It also returns the model's own cache, which is None at first."""
        raise NotImplementedError

    def last_positions(self, pack: Pack) -> torch.Tensor:
        """Returns the rotary position of each sequence's last token. An image may take fewer positions than tokens."""
        return pack.positions[pack.last_tokens]

    def head_layers(self) -> dict[str, nn.Module]:
        """Returns, by name, the layers that belong to the head although they run here. LoRA trains them in full."""
        return {}
