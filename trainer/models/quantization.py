"""Quantizes the language model's linear layers to 8 or 4 bits, with bitsandbytes.

transformers' own `load_in_4bit` fails on a CPU in 4.48.3, so the layers are swapped here, one at a time.
"""

import logging
from typing import Any

import torch
from bitsandbytes.functional import dequantize_4bit
from bitsandbytes.nn.modules import Int8Params, Linear4bit, Linear8bitLt, Params4bit
from torch import nn

from trainer.attention.linear import quantizable

OUTLIER_THRESHOLD = 6.0
logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # it warns about a cast in every 8-bit matmul


def quantize(layers: nn.Module, bits: int, device: torch.device) -> None:
    for name in list(quantizable(layers)):
        layers.set_submodule(name, _quantized(layers.get_submodule(name), bits).to(device))


def _quantized(linear: Any, bits: int) -> Any:
    """Returns a bitsandbytes copy of a linear layer. Its weights are quantized when it is moved to a device."""
    shape = linear.in_features, linear.out_features, linear.bias is not None
    layer: Any
    if bits == 8:
        layer = Linear8bitLt(*shape, has_fp16_weights=False, threshold=OUTLIER_THRESHOLD, device="meta")
        layer.weight = Int8Params(linear.weight.data, requires_grad=False, has_fp16_weights=False)
    else:
        layer = Linear4bit(*shape, compute_dtype=linear.weight.dtype, quant_type="nf4", device="meta")
        layer.weight = Params4bit(linear.weight.data, requires_grad=False, quant_type="nf4", module=layer)
        # On a CPU with AVX512-BF16, the first evaluation would repack the weights into a form with no backward pass.
        layer.support_avx512bf16_for_cpu = False
    layer.bias = linear.bias
    return layer


def dequantized_weight(linear: Any) -> torch.Tensor:
    """Returns the weight that the layer computes with, dequantized if it is stored in 4 bits."""
    weight = linear.weight
    plain: torch.Tensor = dequantize_4bit(weight.data, weight.quant_state) if isinstance(weight, Params4bit) else weight
    return plain.detach()
