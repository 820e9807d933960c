"""The engine that shards the weights too: DeepSpeed's ZeRO-3, with its own reduction, clipping and step."""

from collections.abc import Iterator, Mapping

import torch
from torch import nn

from core.recipe.schema import Recipe
from trainer.engine.engine import Engine
from trainer.engine.sharding import Sharding
from trainer.engine.shards import ParameterShard
from trainer.runtime.ranks import Ranks


class Zero3(Engine):
    def __init__(self, network: nn.Module, sharding: Sharding, recipe: Recipe, ranks: Ranks) -> None:
        super().__init__(network, recipe, ranks)
        self._groups = [list(group["params"]) for group in self._adam.param_groups]
        self._sharding, self._deepspeed = sharding, sharding.start(self._adam)

    @property
    def masters(self) -> list[torch.Tensor]:
        return list(self._deepspeed.optimizer.fp32_partitioned_groups_flat)

    def shards(self, names: Mapping[nn.Parameter, str]) -> list[ParameterShard]:
        shards = []
        for parameter, tensors in self._states():
            _, start, length = self._sharding.shard_of(parameter)
            if length:
                shards.append(ParameterShard(names[parameter], start, tuple(each[:length] for each in tensors)))
        return shards

    def _states(self) -> Iterator[tuple[nn.Parameter, tuple[torch.Tensor, ...]]]:
        """Yields each parameter with this rank's fp32 weights and Adam moments. A group's shards lie end to end."""
        for parameters, master in zip(self._groups, self.masters, strict=True):
            sizes = [len(self._sharding.shard_of(each)[0]) for each in parameters]
            by_tensor = (each.split(sizes) for each in self._master_and_moments(master))
            yield from zip(parameters, zip(*by_tensor, strict=True), strict=True)

    def _copy_masters(self) -> None:
        for parameter, (master, *_) in self._states():
            self._sharding.shard_of(parameter)[0].copy_(master)

    def _add_gradients(self, loss: torch.Tensor) -> None:
        self._deepspeed.backward(loss * self._ranks.count)  # ZeRO averages over ranks, and we want the sum

    def _finish_gradients(self) -> list[list[torch.Tensor]]:
        self._sharding.release()
        return [[each] for each in self._gradients.split([len(each) for each in self.masters])]

    def _apply(self, norm: torch.Tensor) -> None:
        self._deepspeed.step()
        # DeepSpeed overwrites only the gradients that arrive in an update's first pass.
        for each in (self._gradients, *(master.grad for master in self.masters)):
            if each is not None:
                each.zero_()

    @property
    def _gradients(self) -> torch.Tensor:
        gradients: torch.Tensor = self._deepspeed.optimizer.grad_partitions_flat_buffer
        return gradients
