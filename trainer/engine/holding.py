"""How a network's weights are held: whole on every rank, or sharded and gathered for each use."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import torch
from torch import nn

Result = TypeVar("Result")
OUTER = 0
"""The number of the unit that has all that is in no layer, such as the head and a vision encoder."""


class Holder:
    """Holds all the weights on this rank. A subclass may leave each parameter empty, except within these methods."""

    is_whole = True
    """Whether all the weights are here now."""

    def run(self, compute: Callable[[], Result]) -> Result:
        """`compute` runs the backbone once, and perhaps the head. With gradients, every rank must call this."""
        return compute()

    def whole(self) -> AbstractContextManager[None]:
        """Holds all the weights, to be read. Every rank must enter it, and leaving needs no other rank."""
        return nullcontext()

    def holding(self, unit: int) -> AbstractContextManager[None]:
        """Holds one of `units_of`, to be read. One rank may enter it alone."""
        return nullcontext()

    def free(self) -> None:
        """Call it once no rank will use the network again."""


def units_of(modules: Sequence[nn.Module], layers: Sequence[nn.Module]) -> list[list[nn.Parameter]]:
    """Returns the parameters that are gathered together: the outer ones, and then each layer's own."""
    uses = Counter(parameter for layer in layers for parameter in layer.parameters())
    everything = dict.fromkeys(parameter for module in modules for parameter in module.parameters())
    by_layer = [[each for each in layer.parameters() if uses[each] == 1] for layer in layers]
    return [[each for each in everything if uses[each] != 1], *by_layer]


def whole_shape(parameter: torch.Tensor) -> torch.Size:
    """Returns its shape, even while it is sharded."""
    shape: torch.Size = getattr(parameter, "ds_shape", parameter.shape)
    return shape
