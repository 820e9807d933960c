"""A linear layer whose large products on a CPU go to oneDNN's own linear operation.

torch sends fp32 products to MKL, which is slower on AMD, and bf16 ones to oneDNN's slower general product.
"""

from typing import Any, TypeGuard

import torch
from torch import nn

from core.base.errors import BadInput

MIN_MULTIPLICATIONS = 1 << 25
"""Below this, a call to oneDNN costs more than it saves."""
HAS_BF16: bool = torch.ops.mkldnn._is_mkldnn_bf16_supported()


class Linear(nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        is_large = input.numel() * self.out_features >= MIN_MULTIPLICATIONS
        if is_large and input.dtype == self.weight.dtype and suits_onednn(input):
            # Through a view, the weight's gradient comes after the bias's, as in torch's own layer. A rank with few
            # tokens takes that one, and all ranks must finish their gradients in the same order.
            weight = self.weight if self.bias is None else self.weight.view_as(self.weight)
            output: torch.Tensor = _OneDnnLinear.apply(input, weight, self.bias)  # type: ignore[no-untyped-call]
            return output
        return super().forward(input)


def use_our_linear(model: nn.Module) -> None:
    for each in model.modules():
        if is_plain_linear(each):
            each.__class__ = Linear


def is_plain_linear(module: nn.Module) -> TypeGuard[nn.Linear]:
    """False for a subclass that computes something else, such as a quantized layer."""
    return type(module) in (nn.Linear, Linear)


def suits_onednn(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and (tensor.dtype == torch.float32 or (tensor.dtype == torch.bfloat16 and HAS_BF16))


def onednn_linear(weight: torch.Tensor, bias: torch.Tensor | None, states: torch.Tensor) -> torch.Tensor:
    """Has no gradient."""
    bias = None if bias is None else bias.contiguous()  # oneDNN would ignore its stride
    output: torch.Tensor = torch.ops.mkldnn._linear_pointwise.default(states, weight, bias, "none", [], "")
    return output


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, states: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        context.save_for_backward(states if context.needs_input_grad[1] else None, weight)
        # oneDNN returns a view if it had to flatten the states, and autograd would refuse to change that in place.
        return onednn_linear(weight, bias, states).detach()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        states, weight = context.saved_tensors
        of_states, of_weight, of_bias = context.needs_input_grad
        by_token = gradient.reshape(-1, len(weight))
        return (
            onednn_linear(weight.T, None, gradient) if of_states else None,
            by_token.T @ states.reshape(len(by_token), -1) if of_weight else None,  # oneDNN would copy to transpose
            by_token.sum(0) if of_bias else None,
        )


def quantizable(layers: nn.Module) -> dict[str, nn.Linear]:
    """Returns the layers that quantization applies to, without the slow import of bitsandbytes."""
    found = {name: each for name, each in layers.named_modules() if is_plain_linear(each) and ".lora_" not in name}
    if not found:
        raise BadInput(
            "the model's layers have no torch.nn.Linear to quantize.",
            "Leave out lora.quantize or --bits.",
            cause="nothing_to_quantize",
        )
    return found
