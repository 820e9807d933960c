"""Which layers quantization applies to. It is apart from quantization.py, whose import of bitsandbytes is slow."""

from torch import nn

from core.base.errors import BadInput
from trainer.attention.linear import is_plain_linear


def quantizable(layers: nn.Module) -> dict[str, nn.Linear]:
    found = {name: each for name, each in layers.named_modules() if is_plain_linear(each) and ".lora_" not in name}
    if not found:
        raise BadInput("the model's layers have no torch.nn.Linear to quantize.", "Leave out lora.quantize or --bits.")
    return found
