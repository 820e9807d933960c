"""Rounds merged weights to bf16 without losing a small update.

bf16 has 8 significant bits. An update under half of a weight's last bit is gone once the sum is rounded to the nearest
value, and a short LoRA run's update is that small in most weights.

Reference: files > Exported models > LoRA in bf16

A LoRA update is often smaller than the last bit of a bf16 weight, and merging would round it away. So if bf16 would
hold under 98% of the update, `model/` is saved in fp32, at twice the size. The run and the card say so.

With transformers, load it in fp32 as the card does, and do not cast it to bf16. The card says if `adapter/` on a bf16
base is the same model. Scorewright runs it in bf16, as fast as any other. It rounds each weight up or down in
proportion to how near each value is, which keeps the update in the layer's outputs.
"""

import torch

KEPT_ENOUGH = 0.98
DITHER_PERIOD = 1_000_003
"""A prime, so that the pattern lines up with no matrix's rows."""


def rounded_without_bias(weight: torch.Tensor) -> torch.Tensor:
    """Rounds fp32 up or down, in proportion to how near each is, so that an update survives in the layer's outputs.

    The noise is that of bf16 itself. The result is the same on every device.
    """
    bits = weight.detach().flatten().view(torch.int32)
    generator = torch.Generator().manual_seed(0)
    dither = torch.randint(2**16, (min(len(bits), DITHER_PERIOD),), generator=generator, dtype=torch.int32)
    summed = dither.to(bits.device).repeat(-(-len(bits) // len(dither)))[: len(bits)].add_(bits)
    rounded = summed.bitwise_and_(-(2**16)).view(torch.float32).view(weight.shape)
    return torch.where(weight.isfinite(), rounded, weight.detach()).bfloat16()


def merged_in_bf16(base: torch.Tensor, merged: torch.Tensor) -> torch.Tensor:
    """Returns the nearest bf16 weights to the fp32 `merged`, unless those would lose part of its change from `base`."""
    kept, whole = update_kept(base, merged)
    return merged.bfloat16() if kept >= KEPT_ENOUGH * whole else rounded_without_bias(merged)


def update_kept(base: torch.Tensor, merged: torch.Tensor) -> tuple[float, float]:
    """Returns how much of the update the nearest bf16 weights hold, and how much there is, as squared norms."""
    update = merged - base.float()
    return ((merged.bfloat16().float() - base.bfloat16().float()) * update).sum().item(), update.square().sum().item()
