"""The transformers-4.48 stack, on which a family in trainer/models/families/ computes each model type."""

import importlib
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import transformers
from torch import nn
from transformers.modeling_utils import no_init_weights

from core.architectures.table import ARCHITECTURES, layer_family
from core.protocol.inspection import Computation
from trainer.models.backbone import Backbone
from trainer.models.family import TextLayers, VisionLayers
from trainer.models.layer_backbone import LayerBackbone
from trainer.models.stacks.base import LOCAL_ONLY, Stack


class Transformers4(Stack):
    name = "transformers-4.48"
    dtype_option = "torch_dtype"
    slow_image_option = "use_fast=False"
    has_newer_templates = False

    def vision_family(self, config: Any) -> VisionLayers | None:
        if isinstance(family := _family_of(config), TextLayers):
            return None
        _family_of(config.text_config)
        return family

    def language_model_class(self, config: Any) -> Any:
        family = self.vision_family(config)
        return family.model_class if family else transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]

    def classifier_class(self, config: Any) -> Any:
        return transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING.get(type(config), None)

    def open_tokenizer(self, folder: Path, config: Any) -> Any:
        return transformers.AutoTokenizer.from_pretrained(folder, config=config, **LOCAL_ONLY)

    def open_processor(self, folder: Path) -> Any:
        return transformers.AutoProcessor.from_pretrained(folder, **LOCAL_ONLY)

    def length_limits(self, text_config: Any) -> list[int]:
        """Our layers have no sliding window, so a sequence must fit in it."""
        has_window = ARCHITECTURES[text_config.model_type].has_sliding_window
        is_windowed = getattr(text_config, "use_sliding_window", has_window) and text_config.sliding_window
        return [text_config.sliding_window] if is_windowed else []

    def without_initialization(self) -> AbstractContextManager[None]:
        context: AbstractContextManager[None] = no_init_weights()
        return context

    def prove(self, config: Any) -> Computation:
        """The tests prove it, since the layer code is ours."""
        return Computation()

    def backbone(self, module: Any, computation: Computation) -> Backbone:
        family = _family_of(module.config)
        if isinstance(family, TextLayers):
            return LayerBackbone(family.decoder(module.base_model), None)
        language = _family_of(module.config.text_config)
        assert isinstance(language, TextLayers)
        return LayerBackbone(language.decoder(family.language_model(module)), family.image_encoder(module))

    def lm_head(self, module: Any) -> nn.Module:
        head: nn.Module = module.get_output_embeddings()
        return head


def _family_of(config: Any) -> TextLayers | VisionLayers:
    """Imports only the family that is needed, because each imports its model's code from transformers."""
    name = layer_family(config.model_type, "the model")
    family: TextLayers | VisionLayers = importlib.import_module(f"trainer.models.families.{name}").FAMILY
    return family
