"""Shards a network's weights over the ranks with DeepSpeed's ZeRO-3, which gathers one layer at a time.

DeepSpeed gathers a module's parameters whenever that module is called, so all ranks must call the same modules in the
same order. A model's own modules are not called like that: an expert may get no token, and a rank no image. So
DeepSpeed is given a model of units in their place. Each has the parameters of one layer, and calls that layer. The
parameters outside the layers are gathered for the whole pass.
"""

import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from statistics import median_low
from typing import Any

import torch
from torch import nn

from core.recipe.schema import Recipe
from trainer.engine.engine import deepspeed_config, initialize_deepspeed
from trainer.engine.holding import OUTER, Holder, Result, units_of, whole_shape
from trainer.runtime.ranks import Ranks

NO_LIMIT = 2**62


class _Unit(nn.Module):
    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        super().__init__()
        for index, parameter in enumerate(parameters):
            self.register_parameter(str(index), parameter)

    def forward(self, states: torch.Tensor, *, call: Callable[[torch.Tensor], Any]) -> Any:
        """Autograd would keep a view of a weight, such as its transpose, and so the memory that ZeRO lets go of."""
        if not torch.is_grad_enabled():
            return call(states)
        owners = {each.untyped_storage(): each for each in self.parameters()}

        def pack(tensor: torch.Tensor) -> Any:
            owner = owners.get(tensor.untyped_storage())
            if owner is None or owner.dtype != tensor.dtype:
                return tensor.detach()
            return owner, tensor.shape, tensor.stride(), tensor.storage_offset()

        def unpack(packed: Any) -> Any:
            return packed if isinstance(packed, torch.Tensor) else packed[0].detach().as_strided(*packed[1:])

        try:
            with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
                return call(states)
        finally:
            owners.clear()


class _Units(nn.ModuleList):
    def forward(self, *, call: Callable[[], None]) -> None:
        """DeepSpeed learns the order of the units from one call of this, and then gathers each one ahead."""
        call()


class Sharding(Holder):
    def __init__(
        self,
        modules: Sequence[nn.Module],
        layers: Sequence[nn.Module],
        recipe: Recipe,
        ranks: Ranks,
        load: Callable[[nn.Parameter], None],
        idle: Callable[[], object],
    ) -> None:
        """Every rank must call it. It takes the first rank's values, one unit at a time.

        A pass must call each of `layers` once. `load` puts a parameter on the device, and `idle` is a pass on no data.
        """
        import deepspeed  # only after disable_deepspeed_ops

        # On a CPU, DeepSpeed would otherwise run numactl for each bucket of gradients.
        os.environ["LOCAL_SIZE"] = os.environ.get("LOCAL_WORLD_SIZE", "1")
        self._recipe, self._ranks, self._idle = recipe, ranks, idle
        self.units = _Units(map(_Unit, units_of(modules, layers)))
        for unit in self.units:
            for parameter in unit.parameters():
                load(parameter)
            with ranks.heartbeat.waiting():
                deepspeed.zero.Init(module=unit, dtype=next(self.units.parameters()).dtype)
        for parameter in self.units.parameters():  # DeepSpeed leaves the padding as it was allocated
            shard, _, length = self.shard_of(parameter)
            shard[length:].zero_()
        for layer, unit in zip(layers, self.units[1:], strict=True):
            layer.forward = partial(self._run_layer, unit, layer.forward)

        tasks, self._zero = ranks.lockstep, None
        self._training, self._gathering = tasks.add("starting a training pass"), tasks.add("gathering a whole model")
        self._inferring = tasks.add("starting a forward pass", self._stand_in)
        self._reading = [tasks.add("reading a layer", partial(self._lend, at)) for at in range(len(self.units))]
        self._outer: ExitStack | None = None
        self._units_left: list[nn.Module] | None = None
        """Those that the running pass has yet to call."""
        self.is_whole = False
        if not any(each.requires_grad for each in self.units.parameters()):  # otherwise its engine starts it
            self.start()

    def shard_of(self, parameter: Any) -> tuple[torch.Tensor, int, int]:
        """Returns this rank's shard, where it starts in the flattened parameter, and its length without padding."""
        shard = parameter.ds_tensor
        start = self._ranks.rank * len(shard)
        return shard, start, max(0, min(len(shard), parameter.ds_numel - start))

    def start(self, optimizer: torch.optim.Optimizer | None = None) -> Any:
        """Returns DeepSpeed's engine. No pass can run before this, except on whole weights."""
        compute = self._recipe.compute
        sizes = [sum(whole_shape(each).numel() for each in unit.parameters()) for unit in self.units[1:]]
        layer = median_low(sizes or [0])
        trained = sum(whole_shape(each).numel() for each in self.units.parameters() if each.requires_grad)
        settings = {
            "stage": 3,
            "reduce_scatter": compute.reduction == "scatter",
            "contiguous_gradients": compute.reduction != "scatter",
            "reduce_bucket_size": min(compute.bucket_elements, trained),
            "sub_group_size": NO_LIMIT,  # the groups are small enough already
            # A rank holds the layer that runs, and the next one as it arrives.
            "stage3_prefetch_bucket_size": layer,
            "stage3_max_live_parameters": 2 * layer,
            "stage3_max_reuse_distance": 0,
            "stage3_param_persistence_threshold": 0,
        }
        config = deepspeed_config(self._recipe, settings, may_offload=optimizer is not None)
        with self._ranks.heartbeat.waiting():
            engine = initialize_deepspeed(self.units, optimizer, config)
        self._zero = engine.optimizer
        return engine

    def run(self, compute: Callable[[], Result]) -> Result:
        if self._units_left is not None or self.is_whole:
            return compute()
        self._ranks.reach(self._training if torch.is_grad_enabled() else self._inferring)
        return self._pass(compute)

    @contextmanager
    def whole(self) -> Iterator[None]:
        self._ranks.reach(self._gathering)
        self.release()
        with ExitStack() as held:
            for unit in range(len(self.units)):
                held.enter_context(self._gathered(unit))
            self.is_whole = True
            held.callback(setattr, self, "is_whole", False)
            yield

    def holding(self, unit: int) -> AbstractContextManager[None]:
        if self.is_whole:
            return nullcontext()
        self._ranks.reach(self._reading[unit])
        return self._gathered(unit)

    def release(self) -> None:
        """Lets go of all that passes have gathered."""
        if self._zero:
            self._zero.empty_partition_cache()
        if self._outer:
            self._outer.close()
            self._outer = None

    def free(self) -> None:
        """DeepSpeed keeps every model that it has been given, so the shards are emptied instead."""
        for parameter in self.units.parameters():
            shard = self.shard_of(parameter)[0]
            shard.data = shard.new_empty(0)

    def _pass(self, compute: Callable[[], Result]) -> Result:
        """With gradients, the outer weights stay until the update.

        If `compute` fails, as when it runs out of memory, this rank still gathers the rest with the others.
        """
        lockstep = self._ranks.lockstep
        if not self._outer:
            self._outer = ExitStack()
            self._outer.enter_context(self._gathered(OUTER))
        self._units_left, outcome = list(self.units)[1:], Future[Result]()

        def run_all() -> None:
            _settle(outcome, compute)
            lockstep.check()
            for unit in self._units_left or ():
                unit(torch.empty(0), call=lambda states: states)

        try:
            with self._ranks.heartbeat.waiting(), lockstep.communicating():
                self.units(call=run_all)
        finally:
            self._units_left = None
        if not torch.is_grad_enabled():
            self.release()
        return outcome.result()

    @torch.no_grad()
    def _stand_in(self) -> None:
        self._pass(self._idle)

    def _lend(self, unit: int) -> None:
        with self._gathered(unit):
            pass

    @contextmanager
    def _gathered(self, unit: int) -> Iterator[None]:
        import deepspeed

        with ExitStack() as held:
            with self._ranks.heartbeat.waiting(), self._ranks.lockstep.communicating():
                held.enter_context(deepspeed.zero.GatheredParameters(self.units[unit].parameters()))
                # DeepSpeed waits only for the last parameter. NCCL finishes them in order, and gloo does not.
                if self._ranks.backend == "gloo":
                    torch.distributed.barrier()
            yield

    def _run_layer(self, unit: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """DeepSpeed lets go of a layer in the backward pass once its positional input has a gradient."""
        if self.is_whole:
            return forward(*args, **kwargs)
        assert self._units_left and self._units_left[0] is unit, "a pass must call each layer once, in order"
        del self._units_left[0]
        (states, *others), outcome = args or [kwargs.pop("hidden_states")], Future[Any]()
        with self._ranks.lockstep.communicating():
            output = unit(states, call=lambda own: _settle(outcome, partial(forward, own, *others, **kwargs)))
        outcome.result()
        return output


def _settle(outcome: Future[Result], compute: Callable[[], Result]) -> Result | None:
    """Keeps an error for later, so that DeepSpeed's hooks run as they do on the other ranks."""
    try:
        outcome.set_result(compute())
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # they hold the activations
        outcome.set_exception(error)
        return None
    return outcome.result()
