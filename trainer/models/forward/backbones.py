"""The two ways to run a decoder's own `forward`: once over the whole pack, or on whole sequences."""

from typing import Any

import torch
from torch import nn

from core.base.errors import BadInput
from core.protocol.findings import Computation
from trainer.attention.attend import PackedRows
from trainer.attention.kv_cache import KvCache
from trainer.batching.packing import Pack
from trainer.batching.sequences import PaddedGroup, WholeSequences
from trainer.models.backbone import Backbone
from trainer.models.forward import attention
from trainer.models.forward.family import vision_family
from trainer.models.forward.layers import anchor, use_memory_efficient, wrap_layers
from trainer.models.submodules import base_model_of, layers_of


class ForwardBackbone(Backbone):
    def __init__(self, module: Any, memory_efficient: bool) -> None:
        super().__init__()
        self.model = base_model_of(module)
        self.vision = vision_family(module.config)
        if self.language_model is not self.model:
            trained = {*self.language_model.parameters(), *self._projector()}
            for parameter in self.model.parameters():
                parameter.requires_grad_(parameter in trained)
        if memory_efficient:
            use_memory_efficient(self.language_model)
        wrap_layers(self.layers, lambda: self.recompute_layers)

    @property
    def language_model(self) -> Any:
        has_other_parts = self.model.config.get_text_config() is not self.model.config
        return self.model.get_decoder() if has_other_parts else self.model

    @property
    def layers(self) -> nn.ModuleList:
        return layers_of(self.language_model)

    def _projector(self) -> list[nn.Parameter]:
        names = self.vision.projector if self.vision else ()
        return [each for name, each in self.model.named_parameters() if name.startswith(names)] if names else []

    def train(self, mode: bool = True) -> "ForwardBackbone":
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


class SharedBackbone(ForwardBackbone):
    takes_kv_cache = True

    def __init__(self, module: Any, memory_efficient: bool) -> None:
        super().__init__(module, memory_efficient)
        self.language_model.set_attn_implementation(attention.NAME)
        if self.language_model.config._attn_implementation != attention.NAME:
            raise NotImplementedError("its attention cannot be replaced")

    def with_kv_cache(self, pack: Pack, cache: KvCache) -> torch.Tensor:
        return self.states(pack, True, cache)

    def states(self, pack: Pack, only_last: bool, cache: KvCache | None = None) -> torch.Tensor:
        vision, images = self.vision, [image for row in pack.images for image in row]
        states: torch.Tensor = self.model(
            input_ids=pack.token_ids[None],
            position_ids=self.positions(pack),
            use_cache=False,
            packed_rows=PackedRows(pack.rows, self.kernel, cache, bool(vision and vision.attends_within_images)),
            **(vision.arguments(images) if vision and images else {}),
        ).last_hidden_state
        return states.squeeze(0).index_select(0, pack.last_tokens if only_last else pack.predictors)


class UnsharedBackbone(ForwardBackbone):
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


def backbone_of(module: Any, computation: Computation) -> ForwardBackbone:
    return (SharedBackbone if computation.shares_prefix else UnsharedBackbone)(module, computation.memory_efficient)


def own_attention(config: Any) -> str | None:
    """Returns the attention to load a model with, or None for transformers' choice. SDPA cannot cap its logits."""
    return "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None
