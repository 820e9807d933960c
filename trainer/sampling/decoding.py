"""Runs a backbone over each prompt once, and then over one token of each seated response at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from trainer.attention.kv_cache import CachedPrompt, KvCache
from trainer.batching.packing import Pack, newest_tokens, send
from trainer.models.backbones.base import Backbone
from trainer.sampling.cuda_graph import GraphedStep, Step


class Decoding(ABC):
    """Prompts are numbered in the order in which they are computed. A response that is seated comes last in a step."""

    @property
    @abstractmethod
    def cached_prompts(self) -> int: ...

    @abstractmethod
    def prefill(self, pack: Pack, responses: int) -> torch.Tensor:
        """Computes prompts that will each have this many responses, and returns the state that those start from."""

    @abstractmethod
    def seat(self, prompt: int) -> None: ...

    @abstractmethod
    def step(self, tokens: Sequence[int], positions: Sequence[int]) -> torch.Tensor:
        """Takes each seated response's newest token, and returns its state, which is valid until the next step."""

    @abstractmethod
    def keep(self, is_kept: Sequence[bool]) -> list[int]:
        """Drops the other responses, and returns the old index of each one in the new order."""


class SharedDecoding(Decoding):
    def __init__(
        self,
        backbone: Backbone,
        cache: KvCache,
        device: torch.device,
        on_graph_fault: Callable[[str], None] | None,
        gathers_weights: bool = False,
    ) -> None:
        """With `on_graph_fault`, the steps are replayed as a CUDA graph, which needs a cache of fixed shapes."""
        self._backbone, self._cache = backbone, cache
        # On a CPU it makes each view cheaper. A GPU's compiled kernels would be built again for it, and weights that
        # are gathered in it could not be changed outside it.
        self._has_inference_mode = device.type == "cpu" and not gathers_weights
        self._prompts: list[CachedPrompt] = []
        self._inputs = torch.empty((2, cache.size.seats), dtype=torch.long, device=device)
        step = partial(_newest_states, backbone, cache, self._inputs)  # a method would keep the cache alive in a cycle
        self._step: Step = GraphedStep(step, on_graph_fault) if on_graph_fault else step

    @property
    def cached_prompts(self) -> int:
        return len(self._cache.prompts)

    def prefill(self, pack: Pack, responses: int) -> torch.Tensor:
        self._prompts += self._cache.begin_prompts(pack.rows, responses)
        return self._backbone.with_kv_cache(pack, self._cache)

    def seat(self, prompt: int) -> None:
        self._cache.seat(self._prompts[prompt])

    def step(self, tokens: Sequence[int], positions: Sequence[int]) -> torch.Tensor:
        padding = [0] * (self._cache.size.seats - len(tokens))
        self._inputs.copy_(torch.tensor([[*tokens, *padding], [*positions, *padding]]), non_blocking=True)
        with torch.inference_mode() if self._has_inference_mode else nullcontext():
            self._cache.begin_token()
            return self._step()[: len(tokens)]

    def keep(self, is_kept: Sequence[bool]) -> list[int]:
        return self._cache.keep(is_kept)


def _newest_states(backbone: Backbone, cache: KvCache, inputs: torch.Tensor) -> torch.Tensor:
    tokens, positions = inputs[:, : cache.rows]
    return backbone.with_kv_cache(newest_tokens(tokens, positions), cache)


class OwnCacheDecoding(Decoding):
    """For a model that cannot use our attention. It takes one prompt, whose responses must all start together."""

    def __init__(self, backbone: Backbone, device: torch.device) -> None:
        self._backbone, self._device = backbone, device
        self._cache: Any = None

    @property
    def cached_prompts(self) -> int:
        return int(self._cache is not None)

    def prefill(self, pack: Pack, responses: int) -> torch.Tensor:
        states, self._cache = self._backbone.with_own_cache(pack, None)
        self._cache.reorder_cache(send(torch.tensor([0] * responses), self._device))
        return states

    def seat(self, prompt: int) -> None:
        """Each response already has its copy of the prompt's cache."""

    def step(self, tokens: Sequence[int], positions: Sequence[int]) -> torch.Tensor:
        pack = newest_tokens(*send(torch.tensor([tokens, positions]), self._device))
        states, self._cache = self._backbone.with_own_cache(pack, self._cache)
        return states

    def keep(self, is_kept: Sequence[bool]) -> list[int]:
        order = [index for index, stays in enumerate(is_kept) if stays]
        if order:
            self._cache.reorder_cache(send(torch.tensor(order), self._device))
        return order
