"""The kernels that this process computes with. Like torch's own such settings, they are set once, as a rank starts."""

from dataclasses import dataclass

from core.recipe.schema import AttentionKernel


@dataclass
class Kernels:
    attention: AttentionKernel = "tiled"


KERNELS = Kernels()
