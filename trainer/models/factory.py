"""Builds models as a recipe or a scoring job asks for them: precision, quantization, adapters and recomputation."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import torch

from core.kinds import RM, Kind
from core.recipe.schema import Recipe
from trainer.attention.selection import choose_kernel
from trainer.batching.packing import idle_pack
from trainer.engine.sharding import Sharding
from trainer.models.loading import has_biased_head_beside, load_classifier, load_policy, load_scorer
from trainer.models.networks import AnyNetwork, Classifier, Model, Network, Own, Policy, Scorer
from trainer.models.pretrained import Pretrained
from trainer.models.weights import IN_FILES, copy_out_of_files, take_values
from trainer.runtime.ranks import Ranks

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
CPU = torch.device("cpu")


class ModelFactory(Protocol):
    """Builds the models that an algorithm trains. Each call builds a new one from the run's base model."""

    def scorer(self) -> Model[Scorer]: ...

    def policy(self) -> Model[Policy]: ...


@dataclass(frozen=True)
class FromPretrained:
    pretrained: Pretrained
    recipe: Recipe
    device: torch.device
    note: Callable[[str], None] = print
    kind: Kind = RM
    sharded_over: Ranks | None = None

    def scorer(self) -> Model[Scorer]:
        saved_as = self.pretrained.recorded_kind
        is_cost = self.kind.higher_is_worse
        is_opposite = saved_as is not None and saved_as.trains_scorer and saved_as.higher_is_worse != is_cost
        # Loaded as a classifier with plain transformers, a cost model would lose its bias, and with it its threshold.
        needs_bias = is_cost and not is_opposite and has_biased_head_beside(self.pretrained)
        model = load_scorer(self.pretrained, *self._placement, self.recipe.train.seed, as_language_model=needs_bias)
        if model.has_new_head:
            return self._set_up(model)
        start = "Training starts from the model's saved score head"
        if is_opposite:
            model.network.negate()
            self.note(f"{start}, negated, since a higher reward is better and a higher cost is worse.")
        elif saved_as:
            self.note(f"{start}.")
        else:
            meaning = "more harmful" if is_cost else "better"
            self.note(f"{start}. It records no kind, so a higher score is assumed to mean {meaning}.")
        return self._set_up(model)

    def policy(self) -> Model[Policy]:
        model = load_policy(self.pretrained, *self._placement)
        if self.recipe.lora.rank and self.recipe.lora.lm_head == "auto" and self._has_untrained_stop(model):
            return replace(self, recipe=self.recipe.changed("lora", lm_head=True))._set_up(model)
        return self._set_up(model)

    def _has_untrained_stop(self, model: Model[Policy]) -> bool:
        from trainer.models.adapters import is_untrained  # peft takes a second to import

        chat = self.pretrained.chat
        token = chat.tokenizer.eos_id if chat.turn_end is None else chat.turn_end
        if token is None or not is_untrained(model.module.get_output_embeddings(), token):
            return False
        name = chat.tokenizer.decode([token])
        self.note(f"The LM head gets an adapter too, since it is untrained for {name}, which closes a turn.")
        return True

    def _set_up(self, model: Model[AnyNetwork]) -> Model[AnyNetwork]:
        if self.recipe.lora.rank and self.pretrained.is_adapted:
            self.note(
                "The run will save model/ and no adapter/, which would be right only on top of the first adapter."
            )
        return set_up_for_training(model, self.recipe, self.device, self.sharded_over)

    @property
    def _placement(self) -> tuple[torch.dtype, torch.device]:
        return loading_place(
            self.pretrained, self.recipe, bool(self.recipe.lora.quantize), self.device, self.sharded_over
        )


def loading_place(
    pretrained: Pretrained, recipe: Recipe, is_quantized: bool, device: torch.device, sharded_over: Ranks | None
) -> tuple[torch.dtype, torch.device]:
    """peft merges someone's adapter into a whole model. If it is to be sharded, only the first rank reads it."""
    is_on_host = is_quantized or (sharded_over and sharded_over.is_first and pretrained.is_adapted)
    return DTYPES[recipe.train.precision], CPU if is_on_host else IN_FILES if sharded_over else device


def set_up_for_training(
    model: Model[AnyNetwork], recipe: Recipe, device: torch.device, sharded_over: Ranks | None = None
) -> Model[AnyNetwork]:
    if recipe.lora.quantize:
        _quantize(model.network, 4, device)
    if recipe.lora.rank:
        from trainer.models.adapters import add_adapters  # peft takes a second to import

        add_adapters(model.module, model.network, recipe.lora, recipe.train.seed)
    model.network.backbone.kernel = choose_kernel(recipe, device)
    model.network.backbone.recompute_layers = recipe.compute.recomputed
    if sharded_over:
        shard(model.network, [model.module], recipe, sharded_over)
    copy_out_of_files(model.module, model.network)
    return model


def frozen_scorer(
    pretrained: Pretrained, recipe: Recipe, bits: int | None, device: torch.device, sharded_over: Ranks | None = None
) -> Scorer:
    model = load_scorer(pretrained, *loading_place(pretrained, recipe, bool(bits), device, sharded_over), seed=None)
    return _frozen(model.network, recipe, bits, device, sharded_over)


def frozen_classifier(
    pretrained: Pretrained, recipe: Recipe, bits: int | None, device: torch.device, sharded_over: Ranks | None = None
) -> Classifier:
    network = load_classifier(pretrained, *loading_place(pretrained, recipe, bool(bits), device, sharded_over))
    return _frozen(network, recipe, bits, device, sharded_over)


def frozen_policy(
    pretrained: Pretrained, recipe: Recipe, bits: int | None, device: torch.device, sharded_over: Ranks | None = None
) -> Policy:
    model = load_policy(pretrained, *loading_place(pretrained, recipe, bool(bits), device, sharded_over))
    return _frozen(model.network, recipe, bits, device, sharded_over)


def _frozen(network: Own, recipe: Recipe, bits: int | None, device: torch.device, sharded_over: Ranks | None) -> Own:
    """Quantized weights are never sharded."""
    network.eval().requires_grad_(False).backbone.kernel = choose_kernel(recipe, device)
    if bits:
        _quantize(network, bits, device)
    elif sharded_over:
        shard(network, [], recipe, sharded_over)
    copy_out_of_files(network)
    return network.eval()


def shard(network: Network, owners: list[torch.nn.Module], recipe: Recipe, ranks: Ranks) -> None:
    """Reads the weights one layer at a time, and leaves this rank its shard of each. `owners` may have more of them."""
    modules, backbone = [*owners, network], network.backbone
    for buffer in {each for module in modules for each in module.buffers()}:
        buffer.data = buffer.to(ranks.device)
    load = partial(take_values, dtype=DTYPES[recipe.train.precision], device=ranks.device, reads=ranks.is_first)
    idle = partial(backbone, idle_pack().to(ranks.device), only_last=True)
    network.holder = Sharding(modules, network.sharded_layers, recipe, ranks, load, idle)


def _quantize(network: Network, bits: int, device: torch.device) -> None:
    """Quantizes a network that is in host memory, so that the device never holds the unquantized weights."""
    from trainer.models.quantization import quantize

    quantize(network.backbone.layers, bits, device)
    network.to(device)
