"""Stand-ins for what the meta device lacks: other ranks, an accelerator for DeepSpeed, and fused attention."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed
from torch.nn.functional import scaled_dot_product_attention
from torch.testing._internal.distributed.fake_pg import FakeStore

from core.recipe.schema import Recipe
from trainer.attention.varlen import sequences_of
from trainer.models.backbones import elementwise
from trainer.rehearsal.kernels import KERNELS
from trainer.rehearsal.memory import DEVICE, aten
from trainer.runtime.ranks import Item, Ranks


@dataclass
class Ring:
    """Counts the bytes that one rank sends if every collective runs as a ring."""

    rank: int
    ranks: int
    sent: int = 0
    sums_read: int = 0
    """How many sums the host has waited for."""
    on_gather: Callable[[torch.Tensor], None] = lambda _: None

    def reduce(self, tensor: torch.Tensor, owner: int, **_: Any) -> Any:
        self.sent += tensor.nbytes * (owner != self.rank)
        return SimpleNamespace(wait=lambda: None)

    def all_reduce(self, tensor: torch.Tensor, *_: Any, **__: Any) -> None:
        self.sent += 2 * tensor.nbytes * (self.ranks - 1) // self.ranks

    def all_gather_into_tensor(self, output_tensor: torch.Tensor, *_: Any, **__: Any) -> Any:
        self.on_gather(output_tensor)
        self.sent += output_tensor.nbytes * (self.ranks - 1) // self.ranks
        return SimpleNamespace(wait=lambda: None)

    def reduce_scatter_tensor(self, output: torch.Tensor, input: torch.Tensor, *_: Any, **__: Any) -> None:
        self.sent += input.nbytes * (self.ranks - 1) // self.ranks

    def broadcast(self, tensor: torch.Tensor, *_: Any, **__: Any) -> None:
        self.sent += tensor.nbytes * (self.ranks > 1)


@dataclass(frozen=True)
class FakeRanks(Ranks):
    ring: Ring = field(kw_only=True)

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        self.ring.all_reduce(tensor)
        self.ring.sums_read += 1
        return torch.ones(tensor.shape, dtype=tensor.dtype)

    def gather(self, item: Item) -> list[Item]:
        return [item] * self.count

    def _exchange(self, task: int) -> list[int]:
        self.ring.sums_read += 1
        return [task] * self.count


@contextmanager
def as_rank(rank: int, count: int, recipe: Recipe) -> Iterator[FakeRanks]:
    """Patches torch and DeepSpeed so that this process acts as one of `count` ranks, on the meta device."""
    import deepspeed  # only after disable_deepspeed_ops

    ring = Ring(rank, count)
    with ExitStack() as stack:
        enter = stack.enter_context
        enter(patch.dict("os.environ", RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(count)))
        torch.distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=count)
        stack.callback(torch.distributed.destroy_process_group)
        for name in ("reduce", "all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor", "broadcast"):
            enter(patch.object(torch.distributed, name, getattr(ring, name)))
        enter(patch.object(torch.distributed, "barrier", lambda *_, **__: None))
        enter(patch.object(deepspeed.comm.comm, "cdb", None))  # or it would reuse the previous rehearsal's backend
        enter(patch.object(deepspeed.runtime.zero.utils, "get_lst_from_rank0", list))
        accelerator = deepspeed.get_accelerator()
        for name in ("device_name", "current_device_name"):
            enter(patch.object(accelerator, name, lambda *_: str(DEVICE)))
        if recipe.compute.gpus:
            enter(patch.object(accelerator, "pin_memory", _pinned))
        enter(device_kernels(recipe))
        yield FakeRanks(rank, count, DEVICE, ring=ring)


@contextmanager
def device_kernels(recipe: Recipe) -> Iterator[None]:
    """Makes operations on the meta device keep the tensors that the real device's kernels would keep."""
    sequences_of.cache_clear()  # or what is counted would depend on what was rehearsed before
    attention, functional = partial(_attention, bool(recipe.compute.gpus)), torch.nn.functional
    with (
        patch.dict(elementwise.in_use, meta=KERNELS[recipe.elementwise_kernel]),
        patch.object(torch, "autocast", lambda *_, **__: nullcontext()),  # RoPE uses it only to disable autocast
        patch("torch.nn.attention.bias.causal_lower_right", lambda *sizes: sizes),
        patch("trainer.attention.plain.scaled_dot_product_attention", attention),
        patch.object(functional, "scaled_dot_product_attention", attention),
        # Like the real one, this keeps its inputs, and gives every expert's weights a gradient.
        patch.object(functional, "grouped_mm", lambda tokens, weights, offs: tokens @ weights[0], create=True),
    ):
        yield


def _pinned(tensor: torch.Tensor) -> torch.Tensor:
    """Stands in for `pin_memory`, which rounds each allocation up to a power of two."""
    block = torch.empty(1 << (tensor.numel() - 1).bit_length(), dtype=tensor.dtype, device="cpu")
    return block[: tensor.numel()]


def _attention(
    has_gpu: bool,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | tuple[int, int] | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Calls the fused kernel that the real device would use. On meta, torch would build the full attention matrix.

    A pair of sizes stands for the lower-right causal bias.
    """
    mask = query.new_empty(attn_mask.shape) if isinstance(attn_mask, torch.Tensor) else None
    if not has_gpu:
        mask = query.new_empty(attn_mask) if isinstance(attn_mask, tuple) else mask
        if dropout_p or key.shape[-1] != value.shape[-1]:  # the CPU has no fused kernel for these
            return scaled_dot_product_attention(query, key, value, mask, dropout_p, is_causal, enable_gqa=enable_gqa)
        return aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, 0.0, is_causal, attn_mask=mask)[0]
    if enable_gqa:  # as trainer/attention/plain.py does on CUDA
        key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for each in (key, value))
    if query.dtype == torch.float32 or mask is not None or key.shape[-1] != value.shape[-1]:
        bias = None if mask is None else mask.expand(*query.shape[:3], key.shape[2])
        return aten._scaled_dot_product_efficient_attention(query, key, value, bias, True, dropout_p, is_causal)[0]
    return aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal)[0]
