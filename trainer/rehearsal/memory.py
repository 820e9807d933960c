"""Counts the memory that tensors on the meta device would use on a real one."""

import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from core.protocol.rehearsal import Launches, Use
from trainer.rehearsal.traffic import elementwise_bytes

DEVICE = torch.device("meta", 0)
"""Meta tensors drop the index, so `.to(DEVICE)` is never a no-op, and the tracker sees every copy from the host."""
aten = torch.ops.aten
BUFFER_FACTORIES = (aten.empty.memory_format, aten.zeros.default)


@dataclass
class Allocation:
    size: int
    use: Use | None
    """None for a tensor that a GPU rank keeps in host memory."""


class MemoryTracker(TorchDispatchMode):
    """Tracks every tensor storage from the operation that allocates it until it is freed.

    Tensors that the engine keeps in host memory are also put on the meta device, and are counted separately.
    """

    def __init__(self, has_gpu: bool) -> None:
        super().__init__()
        self.use: Use = "weights"
        """The category that new tensors are counted under."""
        self.buffer_use: Use | None = None
        """The category for new flat buffers, if it differs from `use`."""
        self.host_has_values = False
        """Whether new tensors on the host are real, as an algorithm needs. One read from the device is all zeros."""
        self.at_peak: dict[Use, int] = {}
        self.host_peak = 0
        self.by_phase: dict[str, int] = {}
        """The peak on the device in each part of a step."""
        self.launches = Launches()
        self.elementwise_bytes = 0
        """What all operations on the device have read and written so far, but for products and attention."""
        self._has_gpu = has_gpu
        self._allocations: dict[int, Allocation] = {}
        self._live: Counter[Use | None] = Counter()
        self._peak = self._phase_peak = 0

    def begin_step(self) -> None:
        self.use, self.host_has_values, self.launches, self._phase_peak = "activations", True, Launches(), 0

    def end_phase(self, name: str) -> None:
        """Counts all that has happened since the last phase ended under this name."""
        self.by_phase[name], self._phase_peak = max(self.by_phase.get(name, 0), self._phase_peak), 0

    def assign(self, tensors: Iterable[torch.Tensor], use: Use | None) -> None:
        for tensor in tensors:
            allocation = self._enter(tensor, use)
            self._live[allocation.use] -= allocation.size
            self._live[use] += allocation.size
            allocation.use = use

    def live_bytes(self, use: Use) -> int:
        return self._live[use]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func.namespace == "c10d":
            raise NotImplementedError(f"the rehearsal does not count what {func} sends")
        if func is aten._local_scalar_dense.default and args[0].is_meta:
            self.launches.syncs += not self._is_on_host(args[0])
            # `.item()` of a check, or of a norm or a count, which only needs to be positive and finite.
            return True if args[0].dtype == torch.bool else 1
        inputs = [each for each in _tensors((args, tuple(kwargs.values()))) if each.is_meta]
        target = kwargs.get("device")
        is_for_host = target is not None and target.type == "cpu"
        if is_for_host and self.host_has_values and inputs:
            self.launches.syncs += 1
            read = func(*args, **kwargs | {"device": DEVICE})
            return torch.zeros(read.shape, dtype=read.dtype)
        if is_for_host and not self.host_has_values and (inputs or func in BUFFER_FACTORIES):
            kwargs["device"], on_host = DEVICE, self._has_gpu
        else:
            on_host = target != DEVICE and bool(inputs) and all(map(self._is_on_host, inputs))
        is_move = func is aten._to_copy.default and inputs and target is not None
        if is_move and on_host == self._is_on_host(args[0]) and kwargs.get("dtype") in (None, args[0].dtype):
            return aten.alias(args[0])
        result = func(*args, **kwargs)
        if not (func.is_view or func is aten._unsafe_view.default or "empty" in func.__name__):
            self._count_launch(func, inputs, is_move=bool(is_move) or func is aten.copy_.default, on_host=on_host)
            if not on_host:
                self.elementwise_bytes += elementwise_bytes(
                    func, inputs, [out for out in _tensors(result) if out.is_meta]
                )
        # DeepSpeed keeps placeholders of the parameters, which are on the meta device in a real run too.
        is_placeholder = func is aten.zeros_like.default and target == torch.device("meta")
        is_buffer = func is aten.empty.memory_format and len(args[0]) == 1
        use = None if on_host else (is_buffer and self.buffer_use) or self.use
        if (
            func is aten.cat.default and inputs and self._use_of(inputs[0]) == "gathered"
        ):  # a parameter, from its shards
            use = "gathered"
        for tensor in _tensors(result):
            if tensor.is_meta:
                self._enter(tensor, use, is_placeholder)
        return result

    def _count_launch(self, func: Any, inputs: list[torch.Tensor], is_move: bool, on_host: bool) -> None:
        if not all(map(self._is_on_host, inputs)):
            self.launches.operations += 1
            self.launches.attention += "attention" in func.__name__
            self.launches.syncs += is_move and (on_host or self._is_on_host(inputs[0]))

    def _is_on_host(self, tensor: torch.Tensor) -> bool:
        return self._use_of(tensor) is None

    def _use_of(self, tensor: torch.Tensor) -> Use | None:
        allocation = self._allocations.get(id(tensor.untyped_storage()))
        return allocation.use if allocation else self.use

    def _enter(self, tensor: torch.Tensor, use: Use | None, is_placeholder: bool = False) -> Allocation:
        storage = tensor.untyped_storage()
        if (allocation := self._allocations.get(id(storage))) is None:
            allocation = self._allocations[id(storage)] = Allocation(0 if is_placeholder else storage.nbytes(), use)
            weakref.finalize(storage, self._free, id(storage))
            self._live[use] += allocation.size
            self.host_peak = max(self.host_peak, self._live[None])
            on_device = self._live.total() - self._live[None]
            self._phase_peak = max(self._phase_peak, on_device)
            if on_device > self._peak:
                self._peak, self.at_peak = on_device, {use: size for use, size in self._live.items() if use}
        return allocation

    def _free(self, key: int) -> None:
        allocation = self._allocations.pop(key)
        self._live[allocation.use] -= allocation.size


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _tensors(each)
