"""Starts the engine for a recipe. Nothing outside this package names a subclass of `Engine`."""

from torch import nn

from core.recipe.schema import Recipe
from trainer.engine.engine import Engine
from trainer.engine.sharding import Sharding
from trainer.engine.zero2 import Zero2
from trainer.engine.zero3 import Zero3
from trainer.runtime.ranks import Ranks


def start_engine(network: nn.Module, recipe: Recipe, ranks: Ranks) -> Engine:
    """The engine then owns the network's weights. Parked ones stay in host memory."""
    if isinstance(holder := getattr(network, "holder", None), Sharding):
        return Zero3(network, holder, recipe, ranks)
    return Zero2(network, recipe, ranks)
