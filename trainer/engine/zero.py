"""Wraps DeepSpeed ZeRO-2, and adds the safety checks that it lacks. No other module trains through DeepSpeed."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from core.base.errors import RunFailed
from core.recipe.schema import Recipe
from trainer.engine.fingerprints import measure_gradients
from trainer.engine.scattering import Scatterer
from trainer.engine.shards import ParameterShard
from trainer.runtime.ranks import Ranks

# Turns a recipe into Adam's parameter groups and DeepSpeed's config.


def parameter_groups(model: nn.Module, weight_decay: float, max_elements: int) -> list[dict[str, Any]]:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    matrices = [parameter for parameter in trained if parameter.ndim > 1]
    biases_and_norms = [parameter for parameter in trained if parameter.ndim <= 1]
    groups: list[dict[str, Any]] = []
    for parameters, decay in ((matrices, weight_decay), (biases_and_norms, 0.0)):
        room = 0
        for parameter in parameters:
            if parameter.numel() > room:
                groups.append({"params": [], "weight_decay": decay})
                room = max_elements
            groups[-1]["params"].append(parameter)
            room -= parameter.numel()
    return groups


def zero2_config(recipe: Recipe, elements: int) -> dict[str, Any]:
    bucket = min(recipe.compute.bucket_elements, 2 * elements)  # every backward pass allocates the full bucket
    return {
        # The loop does its own batching, and calls step() once for each update.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": recipe.optimizer.clip,
        "bf16": {"enabled": recipe.train.precision == "bf16"},
        "zero_optimization": {
            "stage": 2,
            "reduce_bucket_size": bucket,
            "allgather_bucket_size": bucket,
            "overlap_comm": False,
            "contiguous_gradients": True,
            "offload_optimizer": {"device": "cpu" if recipe.compute.offload else "none"},
        },
        "zero_force_ds_cpu_optimizer": False,  # DeepSpeed's CPU Adam needs a compiler
        "timers": {"throughput": {"enabled": False}},  # it would synchronise the device twice in each step
    }


LOW_32_BITS = 2**32 - 1


@dataclass(frozen=True)
class Update:
    loss: float
    grad_norm: float
    grad_checksum: str


class Engine:
    def __init__(self, model: nn.Module, recipe: Recipe, ranks: Ranks) -> None:
        import deepspeed  # only after disable_deepspeed_ops

        self._ranks = ranks
        self._is_offloaded = recipe.compute.offload
        settings = recipe.optimizer
        groups = parameter_groups(model, settings.weight_decay, recipe.compute.group_size(ranks.count))
        self._adam = torch.optim.AdamW(groups, lr=settings.lr, betas=settings.betas, eps=settings.eps, fused=True)
        elements = sum(parameter.numel() for group in groups for parameter in group["params"])
        buffers = [(module, dict(module.named_buffers(recurse=False))) for module in model.modules()]
        # By default DeepSpeed clones the group with NCCL's 10-minute timeout, which a slow save can exceed.
        deepspeed.utils.groups._WORLD_GROUP = torch.distributed.group.WORLD
        self._deepspeed, self._zero, _, _ = deepspeed.initialize(
            model=model, optimizer=self._adam, config=zero2_config(recipe, elements)
        )
        # DeepSpeed casts buffers too, so restore them. RoPE's frequencies are not exported, so rounding them to bf16
        # would make the scores in training differ from the exported model's.
        for module, originals in buffers:
            for name, original in originals.items():
                setattr(module, name, original.to(ranks.device))
        self._loss = torch.zeros((), dtype=torch.float64, device=ranks.device)
        self._passes = 0
        self._unverified_groups = set(range(len(groups)))
        self._scatterer = None
        if recipe.compute.reduction == "scatter":
            self._scatterer = Scatterer(
                self._zero.bit16_groups, self.masters, ranks, recipe.compute.bucket_elements, self._is_offloaded
            )
            self._zero.reduce_ready_partitions_and_remove_grads = self._scatterer.add
        elif self._is_offloaded:
            self._zero.copy_grads_in_partition = self._accumulate_on_host

    @property
    def masters(self) -> list[torch.Tensor]:
        """This rank's shard of each group's fp32 weights."""
        return list(self._zero.single_partition_of_fp32_groups)

    def shards(self, names: dict[nn.Parameter, str]) -> list[ParameterShard]:
        """Returns this rank's fp32 weights and Adam moments, split by parameter and without ZeRO's padding."""
        shards = []
        for parameters, master in zip(self._zero.bit16_groups, self.masters, strict=True):
            state = self._adam_state(master)
            tensors = master.detach(), state["exp_avg"], state["exp_avg_sq"]
            offset = -self._ranks.rank * len(master)  # where the parameter starts, relative to this rank's shard
            for parameter in parameters:
                first, end = max(offset, 0), min(offset + parameter.numel(), len(master))
                if first < end:
                    shards.append(
                        ParameterShard(names[parameter], first - offset, tuple(each[first:end] for each in tensors))
                    )
                offset += parameter.numel()
        return shards

    def resume_after(self, updates: int) -> None:
        """Resumes after this many updates. Call it once the shards have been filled from a checkpoint."""
        for master in self.masters:
            self._adam_state(master)["step"].fill_(updates)
        self._zero.update_lp_params()

    def _adam_state(self, master: torch.Tensor) -> dict[str, torch.Tensor]:
        state: dict[str, torch.Tensor] = self._adam.state[master]
        if not state:  # Adam creates its state lazily, in its first step
            state.update(
                step=master.new_zeros(()), exp_avg=torch.zeros_like(master), exp_avg_sq=torch.zeros_like(master)
            )
        return state

    def backward(self, loss: torch.Tensor) -> None:
        """Accumulates gradients until `update`. `loss` is this micro-batch's part of the global batch's loss."""
        self._loss += loss.detach()
        self._ranks.heartbeat.mark()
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
        shard = parameter.grad.view(-1).narrow(0, source, count).cpu()
        total = self._zero.single_partition_of_fp32_groups[group].grad.narrow(0, target, count)
        if self._passes:
            total.add_(shard)
        else:
            total.copy_(shard)
        parameter.grad = None

    def update(self, step: int, learning_rate: float) -> Update:
        if self._scatterer:
            self._zero.averaged_gradients = {index: [each] for index, each in enumerate(self._scatterer.take_sums())}
        norms, checksum = measure_gradients(self._gradients())
        # Each 32-bit half of the checksum is exact in float64, so one all-reduce carries it with the loss and norms.
        checksum = checksum * (2 * self._ranks.rank + 1)
        own = torch.cat([torch.stack([checksum >> 32 & LOW_32_BITS, checksum & LOW_32_BITS]).double(), norms]).to(
            self._ranks.device
        )
        loss, high, low, *squared_norms = self._ranks.sum(torch.cat([self._loss[None], own])).tolist()
        self._loss.zero_()
        self._passes = 0
        norm = torch.tensor(math.fsum(squared_norms), dtype=torch.float32).sqrt()
        # ZeRO-2 does not check for NaN in bf16 or fp32, and one NaN on one rank would corrupt every weight.
        if not (math.isfinite(loss) and norm.isfinite()):
            raise RunFailed(
                f"step {step} has a loss of {loss:.4g} and a gradient norm of {norm:.4g}, "
                "so all ranks stopped before the update.",
                "Lower optimizer.lr. If this is step 1, look for NaN in the base weights.",
            )
        self._zero.scaled_global_norm = lambda: norm  # spares ZeRO a second pass over the gradients
        for group in self._adam.param_groups:
            group["lr"] = learning_rate
        watched = {
            index: _sample(self.masters[index]).clone()
            for index in sorted(self._unverified_groups)
            if learning_rate > 0 and squared_norms[index] > 0
        }
        self._deepspeed.step()
        if watched:
            self._check_moved(watched, step, learning_rate)
        return Update(loss, norm.item(), f"{int(high) & LOW_32_BITS:08x}{int(low) & LOW_32_BITS:08x}")

    def _gradients(self) -> list[list[torch.Tensor]]:
        """Returns this rank's shard of each parameter group's gradients."""
        if self._is_offloaded:
            return [[master.grad] for master in self._zero.single_partition_of_fp32_groups]
        return [self._zero.averaged_gradients[index] for index in range(len(self.masters))]

    def _check_moved(self, before: dict[int, torch.Tensor], step: int, learning_rate: float) -> None:
        """Fails if the optimizer silently skipped a parameter group that had gradients.

        It compares the fp32 master weights, because a warm-up rate such as the 7B's 1.8e-7 changes no bf16 weight.
        """
        evidence = []
        for index, old in before.items():
            # Adam's first steps are about as large as the learning rate, so one below fp32's spacing may not show.
            should_show = (old.abs() * torch.finfo(torch.float32).eps <= learning_rate).float().mean() >= 0.5
            evidence.append(torch.stack([(_sample(self.masters[index]) != old).any(), ~should_show]))
        for index, (moved, too_small) in zip(
            before, self._ranks.sum(torch.stack(evidence).int()).tolist(), strict=True
        ):
            if moved:
                self._unverified_groups.remove(index)
            elif not too_small:
                raise RunFailed(
                    f"step {step} had gradients and a rate of {learning_rate:.3g}, "
                    f"yet the weights of parameter group {index} did not move.",
                    "The optimizer skipped them. Check optimizer.eps and optimizer.clip; if both are normal, "
                    "report this with train.log.",
                )


def _sample(master: torch.Tensor) -> torch.Tensor:
    """Returns a strided sample that is small enough to copy, yet includes part of every row of an embedding."""
    return master.detach()[:: min(64, 1 + master.numel() // 2**20)]
