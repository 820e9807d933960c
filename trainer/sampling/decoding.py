"""Runs a backbone over a batch of prompts once, and then over one token of each response at a time."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch

from trainer.attention.kv_cache import KvCache
from trainer.batching.packing import Pack, newest_tokens, send
from trainer.models.backbones.base import Backbone


class Decoding(ABC):
    """The responses start in order, prompt by prompt. `keep` then drops and reorders them."""

    def __init__(self, backbone: Backbone, responses: int, device: torch.device) -> None:
        self._backbone, self._responses, self._device = backbone, responses, device
        self._positions = torch.empty(0, dtype=torch.long, device=device)

    def prefill(self, prompts: Sequence[int], pack: Pack) -> torch.Tensor:
        """Computes the next prompts of the batch, and returns the state that each of their responses starts from."""
        positions = self._backbone.last_positions(pack)
        self._positions = torch.cat([self._positions, positions.repeat_interleave(self._responses)])
        return self._prefill(prompts, pack).repeat_interleave(self._responses, dim=0)

    def step(self, tokens: Sequence[int]) -> torch.Tensor:
        self._positions = self._positions + 1
        return self._step(newest_tokens(send(torch.tensor(tokens), self._device), self._positions))

    def keep(self, order: Sequence[int]) -> None:
        self._positions = self._positions[send(torch.tensor(order), self._device)]
        self._keep(order)

    @abstractmethod
    def _prefill(self, prompts: Sequence[int], pack: Pack) -> torch.Tensor: ...

    @abstractmethod
    def _step(self, pack: Pack) -> torch.Tensor: ...

    @abstractmethod
    def _keep(self, order: Sequence[int]) -> None: ...


class SharedDecoding(Decoding):
    def __init__(
        self, backbone: Backbone, responses: int, device: torch.device, lengths: Sequence[int], new_tokens: int
    ) -> None:
        super().__init__(backbone, responses, device)
        self._cache = KvCache(lengths, responses, new_tokens, device)

    def _prefill(self, prompts: Sequence[int], pack: Pack) -> torch.Tensor:
        self._cache.begin_prompts(prompts)
        return self._backbone.with_kv_cache(pack, self._cache)

    def _step(self, pack: Pack) -> torch.Tensor:
        self._cache.begin_token()
        return self._backbone.with_kv_cache(pack, self._cache)

    def _keep(self, order: Sequence[int]) -> None:
        self._cache.keep(order)


class OwnCacheDecoding(Decoding):
    """For a model that cannot use our attention. It takes one prompt, whose cache is copied for each response."""

    def __init__(self, backbone: Backbone, responses: int, device: torch.device) -> None:
        super().__init__(backbone, responses, device)
        self._cache: Any = None

    def _prefill(self, prompts: Sequence[int], pack: Pack) -> torch.Tensor:
        states = self._step(pack)
        self._keep([0] * self._responses)
        return states

    def _step(self, pack: Pack) -> torch.Tensor:
        states, self._cache = self._backbone.with_own_cache(pack, self._cache)
        return states

    def _keep(self, order: Sequence[int]) -> None:
        self._cache.reorder_cache(send(torch.tensor(order), self._device))
