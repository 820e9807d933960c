"""The two ways to run a decoder's own `forward`: once over the whole pack, or on whole sequences."""

from typing import Any

import torch
from torch import nn

from core.base.errors import BadInput
from core.protocol.findings import Computation
from trainer.attention.kv_cache import KvCache
from trainer.batching.packing import Pack
from trainer.batching.sequences import PaddedGroup, WholeSequences
from trainer.models.backbones.attention import LayerRows, use_our_attention
from trainer.models.backbones.base import Backbone
from trainer.models.backbones.fused import use_fused_rotation, use_memory_efficient
from trainer.models.backbones.image_encoder import ImageEncoder
from trainer.models.backbones.layers import anchor, shorten_last_layer, turn_off_layer_drop, wrap_layers
from trainer.models.backbones.submodules import layers_of
from trainer.models.backbones.vision_attention import use_varlen_attention
from trainer.models.stacks.current import STACK


class DecoderBackbone(Backbone):
    def __init__(self, module: Any, computation: Computation) -> None:
        super().__init__()
        self.model = STACK.base_model(module)
        self.vision = STACK.vision_family(module.config)
        if self.language_model is not self.model:
            trained = {*self.language_model.parameters(), *self._projector()}
            for parameter in self.model.parameters():
                parameter.requires_grad_(parameter in trained)
        if computation.memory_efficient:
            use_memory_efficient(self.model)
        if self.vision and self.vision.packed_tower:
            use_varlen_attention(self.model.get_submodule(self.vision.packed_tower), lambda: self.kernel)
        if computation.short_last_layer:
            shorten_last_layer(self.layers)
        turn_off_layer_drop(self.model)
        wrap_layers(self.layers, lambda: self.recompute_layers)

    @property
    def language_model(self) -> Any:
        if hasattr(self.model, "language_model"):
            return self.model.language_model
        has_other_parts = self.model.config.get_text_config() is not self.model.config
        return self.model.get_decoder() if has_other_parts else self.model

    @property
    def layers(self) -> nn.ModuleList:
        return layers_of(self.language_model)

    def _projector(self) -> list[nn.Parameter]:
        names = self.vision.projector if self.vision else ()
        return [each for name, each in self.model.named_parameters() if name.startswith(names)] if names else []

    def train(self, mode: bool = True) -> "DecoderBackbone":
        """A frozen vision encoder never has dropout."""
        super().train(False)
        self.training = self.language_model.train(mode).training
        return self

    def forward(self, pack: Pack, only_last: bool) -> torch.Tensor:
        zero = anchor(self._projector())  # this rank's rows may have no image
        states = self.states(pack, only_last)
        return states if zero is None else states + zero

    def states(self, pack: Pack, only_last: bool) -> torch.Tensor:
        raise NotImplementedError

    def positions(self, pack: Pack) -> torch.Tensor:
        return self.vision.positions(self.model, pack) if self.vision else pack.positions[None]

    def last_positions(self, pack: Pack) -> torch.Tensor:
        return self.positions(pack).flatten(0, -2)[0, pack.last_tokens]  # a text token's are all the same


class SharedBackbone(DecoderBackbone):
    """Gives the model a whole pack as one sequence, which our attention takes apart."""

    takes_kv_cache = True

    def __init__(self, module: Any, computation: Computation) -> None:
        super().__init__(module, computation)
        self._has_short_last_layer, self._runs_layers_once = computation.short_last_layer, computation.runs_layers_once
        use_our_attention(self.language_model)
        if computation.memory_efficient:
            use_fused_rotation(self.language_model)
        if self.vision and (tower_name := self.vision.tower_name(module.config)):
            self.image_encoder = ImageEncoder(self.model, self.vision, tower_name)

    @property
    def layers_run_once(self) -> list[nn.Module]:
        """A model that takes its images itself may also embed other tokens for them."""
        if not self._runs_layers_once:
            return []
        is_embedded_once = not self.vision or self.image_encoder
        return [*([self.language_model.get_input_embeddings()] if is_embedded_once else []), *self.layers]

    def with_kv_cache(self, pack: Pack, cache: KvCache) -> torch.Tensor:
        return self.states(pack, True, cache)

    def states(self, pack: Pack, only_last: bool, cache: KvCache | None = None) -> torch.Tensor:
        wanted = pack.last_tokens if only_last else pack.predictors
        is_short = self._has_short_last_layer and not (cache and cache.is_decoding)
        within_images = bool(self.vision and self.vision.attends_within_images)
        rows = LayerRows(pack.rows, self.kernel, cache, within_images, wanted if is_short else None, only_last)
        model, inputs = self._model_and_inputs(pack)
        output = model(
            **inputs, position_ids=self.positions(pack), use_cache=False, **STACK.arguments_for_attention(rows)
        )
        states: torch.Tensor = output.last_hidden_state.squeeze(0)
        return states if is_short else states.index_select(0, wanted)

    def _model_and_inputs(self, pack: Pack) -> tuple[Any, dict[str, Any]]:
        """With an image encoder, the images are embedded here, and only the language model is left to run."""
        images = [image for row in pack.images for image in row]
        if not self.image_encoder:
            pixels = self.vision.pack_arguments(self.model, images) if self.vision and images else {}
            return self.model, {"input_ids": pack.token_ids[None], **pixels}
        embeddings = self.language_model.get_input_embeddings()(pack.token_ids)
        if images:
            embeddings = embeddings.index_copy(0, pack.image_slots, self.image_encoder(images))
        return self.language_model, {"inputs_embeds": embeddings[None]}


class UnsharedBackbone(DecoderBackbone):
    """Gives the model ordinary batches, so it needs to know nothing about how tokens interact."""

    def states(self, pack: Pack, only_last: bool) -> torch.Tensor:
        sequences, states = WholeSequences(pack), {}
        for group in sequences.groups():
            output = self.model(use_cache=False, **self._arguments(group)).last_hidden_state
            for index, own in zip(group.indices, output, strict=True):
                states[index] = own.index_select(0, sequences.wanted_positions(index, only_last))
        return torch.cat([states[index] for index in sorted(states)])

    def with_own_cache(self, pack: Pack, cache: Any) -> tuple[torch.Tensor, Any]:
        if cache is None:
            arguments = self._arguments(next(WholeSequences(pack).groups()))
        else:
            arguments = {"input_ids": pack.token_ids[:, None], "cache": cache}
            if self.vision:  # or it would continue from the positions of the last image that it saw
                arguments["position_ids"] = self.positions(pack).mT
        output = self.model(use_cache=True, **arguments)
        if not hasattr(output.get("cache"), "reorder_cache"):
            raise BadInput(
                f"{self.model.config.model_type} keeps no cache that Scorewright can generate with.", cause="no_cache"
            )
        return output.last_hidden_state[:, -1], output.cache

    def _arguments(self, group: PaddedGroup) -> dict[str, Any]:
        arguments = {"input_ids": group.token_ids, "attention_mask": group.attention_mask}
        if self.vision and group.images:
            arguments |= self.vision.arguments(group.images)
            if self.vision.token_types_option:
                arguments[self.vision.token_types_option] = group.is_image
        return arguments


def backbone_of(module: Any, computation: Computation) -> DecoderBackbone:
    """Returns the backbone of a decoder, whichever head `module` has. It freezes any vision encoder."""
    computation = STACK.tested_computation or computation
    return (SharedBackbone if computation.shares_prefix else UnsharedBackbone)(module, computation)
