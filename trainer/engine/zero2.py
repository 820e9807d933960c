"""The engine that keeps whole weights on every rank, and shards the rest: DeepSpeed's ZeRO-2."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from core.recipe.schema import Recipe
from trainer.engine.engine import Engine, deepspeed_config, initialize_deepspeed
from trainer.engine.offloading import HostSums
from trainer.engine.scattering import Scatterer
from trainer.engine.shards import ParameterShard
from trainer.runtime.ranks import Ranks


class Zero2(Engine):
    def __init__(self, network: nn.Module, recipe: Recipe, ranks: Ranks) -> None:
        super().__init__(network, recipe, ranks)
        self._passes = 0
        elements = sum(parameter.numel() for group in self._adam.param_groups for parameter in group["params"])
        with _sparing_untrained(network, ranks.device):
            self._deepspeed = initialize_deepspeed(network, self._adam, _config(recipe, elements))
        self._zero = self._deepspeed.optimizer
        self._on_host = self._scatterer = None
        if recipe.compute.offload:  # DeepSpeed's staging buffer serves only the sums that ours replace
            self._on_host = HostSums(self.masters, self._zero.temp_grad_buffer_for_gpu_offload)
        if recipe.compute.reduction == "scatter":
            self._scatterer = Scatterer(
                self._zero.bit16_groups, self.masters, ranks, recipe.compute.bucket_elements, self._on_host
            )
            self._zero.reduce_ready_partitions_and_remove_grads = self._scatterer.add
        elif self._on_host:
            self._zero.copy_grads_in_partition = self._accumulate_on_host

    @property
    def masters(self) -> list[torch.Tensor]:
        return list(self._zero.single_partition_of_fp32_groups)

    def shards(self, names: Mapping[nn.Parameter, str]) -> list[ParameterShard]:
        shards = []
        for parameters, master in zip(self._zero.bit16_groups, self.masters, strict=True):
            tensors = self._master_and_moments(master)
            offset = -self._ranks.rank * len(master)  # where the parameter starts, relative to this rank's shard
            for parameter in parameters:
                first, end = max(offset, 0), min(offset + parameter.numel(), len(master))
                if first < end:
                    shards.append(
                        ParameterShard(names[parameter], first - offset, tuple(each[first:end] for each in tensors))
                    )
                offset += parameter.numel()
        return shards

    def _copy_masters(self) -> None:
        self._zero.update_lp_params()

    def _add_gradients(self, loss: torch.Tensor) -> None:
        if self._scatterer:
            loss.backward()
            self._scatterer.finish_pass()
        else:
            self._deepspeed.backward(loss * self._ranks.count)  # ZeRO averages over ranks, and we want the sum
        self._passes += 1

    def _accumulate_on_host(self, parameter: Any) -> None:
        """Adds this rank's shard of a reduced gradient to the accumulated gradient in host memory.

        It replaces DeepSpeed 0.16.2's version, which keeps only the first and last micro-batches' gradients.
        """
        group, source, target, count = self._zero.grad_position[self._zero.get_param_id(parameter)]
        shard = parameter.grad.view(-1).narrow(0, source, count)
        assert self._on_host is not None
        self._on_host.add(group, slice(target, target + count), shard, is_first=not self._passes)
        parameter.grad = None

    def _finish_gradients(self) -> list[list[torch.Tensor]]:
        self._passes = 0
        if self._on_host:
            self._on_host.wait()
        if self._scatterer:
            self._zero.averaged_gradients = {index: [each] for index, each in enumerate(self._scatterer.take_sums())}
        if self._on_host:
            return [[self._on_host.of(index)] for index in range(len(self.masters))]
        return [self._zero.averaged_gradients[index] for index in range(len(self.masters))]

    def _apply(self, norm: torch.Tensor) -> None:
        self._zero.scaled_global_norm = lambda: norm  # spares ZeRO a second pass over the gradients
        self._deepspeed.step()


@contextmanager
def _sparing_untrained(network: nn.Module, device: torch.device) -> Iterator[None]:
    """Undoes what DeepSpeed does to the tensors that are not trained, as it casts and moves the whole network.

    RoPE's frequencies are not exported, so rounding them to bf16 would make the scores in training differ from the
    exported model's. Parked weights go back to host memory.
    """
    buffers = [(module, dict(module.named_buffers(recurse=False))) for module in network.modules()]
    parked = {
        each: each.data for each in network.parameters() if not each.requires_grad and each.device.type != device.type
    }
    yield
    for module, originals in buffers:
        for name, original in originals.items():
            setattr(module, name, original.to(device))
    for parameter, data in parked.items():
        parameter.data = data


def _config(recipe: Recipe, elements: int) -> dict[str, Any]:
    bucket = min(recipe.compute.bucket_elements, 2 * elements)  # every backward pass allocates the full bucket
    buckets = {"reduce_bucket_size": bucket, "allgather_bucket_size": bucket}
    return deepspeed_config(recipe, {"stage": 2, "contiguous_gradients": True, **buckets})
