"""Starts the engine for a recipe. Nothing outside this package names a subclass of `Engine` or of `Holder`."""

from collections.abc import Callable, Sequence

from torch import nn

from core.recipe.schema import Recipe
from trainer.engine.engine import Engine
from trainer.engine.holding import Holder
from trainer.engine.sharding import Sharding
from trainer.engine.zero2 import Zero2
from trainer.engine.zero3 import Zero3
from trainer.runtime.ranks import Ranks


def shard_weights(
    modules: Sequence[nn.Module],
    layers: Sequence[nn.Module],
    recipe: Recipe,
    ranks: Ranks,
    load: Callable[[nn.Parameter], None],
    idle: Callable[[], object],
) -> Holder:
    """A frozen network can then run. One that is trained waits for its engine."""
    sharding = Sharding(modules, layers, recipe, ranks, load, idle)
    if not any(each.requires_grad for each in sharding.units.parameters()):
        sharding.start()
    return sharding


def start_engine(network: nn.Module, recipe: Recipe, ranks: Ranks) -> Engine:
    """The engine then owns the network's weights. Parked ones stay in host memory."""
    if isinstance(holder := getattr(network, "holder", None), Sharding):
        return Zero3(network, holder, recipe, ranks)
    return Zero2(network, recipe, ranks)
