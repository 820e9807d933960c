"""What every rehearsal is made of: models' weights, engines, images and packs, all on the meta device."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING

from core.architectures.table import ARCHITECTURES, Architecture
from core.protocol.findings import Computation
from core.protocol.job import RehearseJob
from core.protocol.rehearsal import Passes, Rehearsal, RowSize
from core.recipe.schema import Recipe
from trainer.batching.packing import Pack, idle_pack, pack_rows
from trainer.batching.pixels import ImagePixels
from trainer.engine.zero import Engine
from trainer.models.factory import DTYPES, set_up_for_training
from trainer.models.forward.family import ForwardVision
from trainer.models.layer_backbone import LayerBackbone
from trainer.models.networks import (
    AnyNetwork,
    Model,
    Network,
    Policy,
    Scorer,
    as_encoder_scorer,
    as_policy,
    as_scorer,
    head_width,
)
from trainer.models.stacks.current import STACK
from trainer.rehearsal.memory import DEVICE, MemoryTracker
from trainer.runtime.ranks import Ranks


def weights_of(*modules: torch.nn.Module) -> list[torch.Tensor]:
    """Returns the parameters and buffers, and the scales of any that are quantized."""
    tensors = [each for module in modules for each in (*module.parameters(), *module.buffers())]
    return [*tensors, *(each.quant_state.absmax for each in tensors if hasattr(each, "quant_state"))]


def start_engine(model: Model[Network], recipe: Recipe, ranks: Ranks, tracker: MemoryTracker) -> Engine:
    weights = weights_of(model.module, model.network)
    tracker.assign(weights, "weights")
    tracker.use = "optimizer"
    engine = Engine(model.network, recipe, ranks)
    tracker.assign(weights, "weights")  # ZeRO has moved them into flat buffers of its own
    return engine


def decoded_images(rehearsal: Rehearsal, passes: Passes, config: Any) -> torch.Tensor:
    """Allocates all the pixels that a rank holds in host memory, assuming the rehearsed rows are typical."""
    if not (tokens := sum(row.image_tokens for rows in passes for row in rows)):
        return torch.empty(0)
    tokens = max(tokens, tokens * rehearsal.rows_in_memory // sum(map(len, passes)))
    if isinstance(family := STACK.vision_family(config), ForwardVision):
        image, its_tokens = family.sample_image(config, 0)
        return torch.empty(tokens, image.values.numel() // its_tokens, device="cpu")
    side = config.vision_config.image_size
    return torch.empty(tokens // rehearsal.tokens_per_tile, 3, side, side, device="cpu")


def pack_of(rows: list[RowSize], job: RehearseJob, pixels: torch.Tensor, network: Network) -> Pack:
    sequences = [[[0] * row.prefix + [index + 1] * suffix for index, suffix in enumerate(row.suffixes)] for row in rows]
    targets = [
        [(row.prefix + suffix - predicted, row.prefix + suffix)]
        for row in (rows if job.kind.trains_policy else ())
        for suffix, predicted in zip(row.suffixes, row.predicted, strict=True)
    ]
    pack = pack_rows(sequences, targets=targets) if rows else idle_pack()
    # A model's own vision encoder branches on values, so it is left out. It is frozen, and keeps no activations.
    if (image_tokens := sum(row.image_tokens for row in rows)) and _has_our_encoder(network):
        tiles = ImagePixels(pixels[: image_tokens // job.rehearsal.tokens_per_tile])
        pack = replace(pack, image_slots=torch.arange(image_tokens), images=((tiles,),))
    return pack.to(DEVICE)


def _has_our_encoder(network: Network) -> bool:
    return isinstance(network.backbone, LayerBackbone) and network.backbone.image_encoder is not None


# Builds models on the meta device from a config alone.


@dataclass(frozen=True)
class MetaModelFactory:
    """Implements `ModelFactory`."""

    config: Any
    recipe: Recipe
    computation: Computation

    def scorer(self) -> Model[Scorer]:
        config = self.config
        config.num_labels = 1
        if ARCHITECTURES.get(config.model_type, Architecture()).is_encoder:
            classifier = self._module(MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)])
            return self._set_up(as_encoder_scorer(classifier, None))
        model_class = None if STACK.vision_family(config) else STACK.classifier_class(config)
        module = self._module(model_class or STACK.language_model_class(config))
        return self._set_up(as_scorer(module, self.computation, torch.empty(1, head_width(module), device="meta")))

    def policy(self) -> Model[Policy]:
        return self._set_up(as_policy(self._module(STACK.language_model_class(self.config)), self.computation))

    def _module(self, model_class: Any) -> Any:
        return STACK.empty_model(model_class, self.config)

    def _set_up(self, model: Model[AnyNetwork]) -> Model[AnyNetwork]:
        for module in (model.module, model.network):
            module.to(DTYPES[self.recipe.train.precision])
        set_up_for_training(model, self.recipe, DEVICE)
        for parameter in model.network.parameters():
            if hasattr(parameter, "quant_state"):  # bitsandbytes does this itself on any other device
                parameter._quantize(DEVICE)  # type: ignore[attr-defined]
        return model
