"""What every engine does to train a network, however it divides the weights among the ranks."""

import math
import zlib
from abc import ABC, abstractmethod
from array import array
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from core.base.errors import RunFailed
from core.recipe.schema import Recipe
from trainer.engine.fingerprints import measure_gradients
from trainer.engine.holding import whole_shape
from trainer.engine.shards import ParameterShard
from trainer.runtime.ranks import Ranks

LOW_32_BITS = 2**32 - 1


@dataclass(frozen=True)
class Update:
    loss: float
    grad_norm: float
    grad_checksum: str


class Engine(ABC):
    """Trains one network. Every rank must make the same calls in the same order.

    A subclass shards the state. This class adds what DeepSpeed lacks: it fingerprints the gradients, stops before an
    update that is not finite or whose sums are mixed up, and checks that the first updates move the weights.
    """

    def __init__(self, network: nn.Module, recipe: Recipe, ranks: Ranks) -> None:
        settings = recipe.optimizer
        groups = parameter_groups(network, settings.weight_decay, recipe.compute.group_size(ranks.count))
        self._adam = torch.optim.AdamW(groups, lr=settings.lr, betas=settings.betas, eps=settings.eps, fused=True)
        self._ranks = ranks
        self._loss = torch.zeros((), dtype=torch.float64, device=ranks.device)
        self._unverified_groups = set(range(len(groups)))
        self._order = array("i")
        """The number of each parameter, as its gradient arrived."""
        trained = (parameter for group in groups for parameter in group["params"])
        for number, parameter in enumerate(trained if ranks.count > 1 else ()):
            parameter.register_post_accumulate_grad_hook(lambda _, number=number: self._order.append(number))

    def backward(self, loss: torch.Tensor) -> None:
        """Accumulates gradients until `update`. `loss` is this micro-batch's part of the global batch's loss."""
        self._loss += loss.detach()
        self._ranks.heartbeat.mark()
        self._add_gradients(loss)

    def update(self, step: int, learning_rate: float) -> Update:
        loss, squared_norms, checksum = self._measure()
        self._check_order(step)
        norm = torch.tensor(math.fsum(squared_norms), dtype=torch.float32).sqrt()
        # DeepSpeed does not check for NaN in bf16 or fp32, and one NaN on one rank would corrupt every weight.
        if not (math.isfinite(loss) and norm.isfinite()):
            raise RunFailed(
                f"step {step} has a loss of {loss:.4g} and a gradient norm of {norm:.4g}, "
                "so all ranks stopped before the update.",
                "Lower optimizer.lr. If this is step 1, look for NaN in the base weights.",
                cause="not_finite",
            )
        watched = {
            index: _sample(self.masters[index]).clone()
            for index in sorted(self._unverified_groups)
            if learning_rate > 0 and squared_norms[index] > 0
        }
        for group in self._adam.param_groups:
            group["lr"] = learning_rate
        self._apply(norm)
        if watched:
            self._check_moved(watched, step, learning_rate)
        return Update(loss, norm.item(), checksum)

    def resume_after(self, updates: int) -> None:
        """Resumes after this many updates. Call it once the shards have been filled from a checkpoint."""
        for master in self.masters:
            self._adam_state(master)["step"].fill_(updates)
        self._copy_masters()

    @abstractmethod
    def shards(self, names: Mapping[nn.Parameter, str]) -> list[ParameterShard]:
        """Returns views of this rank's fp32 weights and Adam moments, split by parameter and without padding."""

    @property
    @abstractmethod
    def masters(self) -> list[torch.Tensor]:
        """This rank's shard of each parameter group's fp32 weights."""

    @abstractmethod
    def _add_gradients(self, loss: torch.Tensor) -> None: ...

    @abstractmethod
    def _finish_gradients(self) -> list[list[torch.Tensor]]:
        """Returns this rank's shard of each group's gradients, summed over all ranks and the update's passes."""

    @abstractmethod
    def _apply(self, norm: torch.Tensor) -> None:
        """Clips the gradients, whose norm is given, takes Adam's step, and forgets them."""

    @abstractmethod
    def _copy_masters(self) -> None:
        """Gives the network the fp32 weights, rounded to its precision."""

    def _master_and_moments(self, master: torch.Tensor) -> tuple[torch.Tensor, ...]:
        state = self._adam_state(master)
        return master.detach(), state["exp_avg"], state["exp_avg_sq"]

    def _adam_state(self, master: torch.Tensor) -> dict[str, torch.Tensor]:
        state: dict[str, torch.Tensor] = self._adam.state[master]
        if not state:  # Adam creates its state lazily, in its first step
            state.update(
                step=master.new_zeros(()), exp_avg=torch.zeros_like(master), exp_avg_sq=torch.zeros_like(master)
            )
        return state

    def _measure(self) -> tuple[float, list[float], str]:
        """Returns the update's loss, each group's squared gradient norm, and the gradients' checksum."""
        norms, checksum = measure_gradients(self._finish_gradients())
        # Each 32-bit half of the checksum is exact in float64, so one all-reduce carries it with the loss and norms.
        checksum = checksum * (2 * self._ranks.rank + 1)
        halves = torch.stack([checksum >> 32 & LOW_32_BITS, checksum & LOW_32_BITS]).double()
        own = torch.cat([halves, norms]).to(self._ranks.device)
        loss, high, low, *squared_norms = self._ranks.sum(torch.cat([self._loss[None], own])).tolist()
        self._loss.zero_()
        return loss, squared_norms, f"{int(high) & LOW_32_BITS:08x}{int(low) & LOW_32_BITS:08x}"

    def _check_order(self, step: int) -> None:
        """Gradients are summed in the order in which they arrive, so another order on one rank would mix them up."""
        digest = zlib.crc32(self._order)
        del self._order[:]
        if self._ranks.count > 1 and len(set(self._ranks.gather(digest))) > 1:
            raise RunFailed(
                f"in step {step} the ranks finished their gradients in different orders, so none took the update.",
                "This is a fault in Scorewright: please report it, with the model. One rank can still train it.",
                cause="out_of_step",
            )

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
                    cause="weights_did_not_move",
                )


def _sample(master: torch.Tensor) -> torch.Tensor:
    """Returns a strided sample that is small enough to copy, yet includes part of every row of an embedding."""
    return master.detach()[:: min(64, 1 + master.numel() // 2**20)]


def parameter_groups(model: nn.Module, weight_decay: float, max_elements: int) -> list[dict[str, Any]]:
    """Returns Adam's groups, each of at most `max_elements` unless it is one parameter. Only matrices decay."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    matrices = [parameter for parameter in trained if len(whole_shape(parameter)) > 1]
    biases_and_norms = [parameter for parameter in trained if len(whole_shape(parameter)) <= 1]
    groups: list[dict[str, Any]] = []
    for parameters, decay in ((matrices, weight_decay), (biases_and_norms, 0.0)):
        room = 0
        for parameter in parameters:
            if (size := whole_shape(parameter).numel()) > room:
                groups.append({"params": [], "weight_decay": decay})
                room = max_elements
            groups[-1]["params"].append(parameter)
            room -= size
    return groups


def deepspeed_config(recipe: Recipe, zero: dict[str, Any], may_offload: bool = True) -> dict[str, Any]:
    """`zero` has the settings of one stage."""
    offloading = {"device": "cpu" if recipe.compute.offload and may_offload else "none"}
    return {
        # The loop does its own batching, and calls step() once for each update.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": recipe.optimizer.clip,
        "bf16": {"enabled": recipe.train.precision == "bf16"},
        "zero_optimization": {"overlap_comm": False, "offload_optimizer": offloading, **zero},
        "zero_force_ds_cpu_optimizer": False,  # DeepSpeed's CPU Adam needs a compiler
        "timers": {"throughput": {"enabled": False}},  # it would synchronise the device twice in each step
    }


def initialize_deepspeed(model: nn.Module, optimizer: torch.optim.Optimizer | None, config: dict[str, Any]) -> Any:
    import deepspeed  # only after disable_deepspeed_ops

    # By default DeepSpeed clones the group with NCCL's 10-minute timeout, which a slow save can exceed.
    deepspeed.utils.groups._WORLD_GROUP = torch.distributed.group.WORLD
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
