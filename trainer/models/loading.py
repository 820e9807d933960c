"""Loads a model's weights as a scorer or a policy, from any layout that Scorewright reads."""

import copy
import re
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, GenerationConfig

from core.architectures.scorer_layouts import ADAPTER_CONFIG, head_settings, is_classifier, named_as_head
from core.base.documents import read_json_object
from core.base.errors import BadInput
from trainer.models.accounting import LM_HEAD
from trainer.models.adapter_files import read_adapter
from trainer.models.forward.encoders import HEAD_LAYER, draw_head
from trainer.models.heads import drop_heads, take_head
from trainer.models.networks import (
    Model,
    Policy,
    Scorer,
    as_encoder_scorer,
    as_policy,
    as_scorer,
    fresh_head,
    head_width,
)
from trainer.models.pretrained import Pretrained
from trainer.models.stacks.current import STACK
from trainer.models.weights import Weights, load_module, read_weights, refuse_missing, shapes_of

SCORE = "score.weight"
PRETRAINING_LEFTOVERS = re.compile(r"(lm|mask)_predictions\.|deberta\.embeddings\.\w+\._weight")
"""DeBERTa's published checkpoints have these, which no class of transformers loads."""


@dataclass(frozen=True)
class Checkpoint:
    """A model's tensors and its adapter's, mapped from their files, with the config to build it from."""

    pretrained: Pretrained
    config: Any
    weights: Weights
    adapter: Weights

    @classmethod
    def read(cls, pretrained: Pretrained) -> "Checkpoint":
        config = copy.deepcopy(pretrained.config)
        for key in head_settings(vars(config)):
            delattr(config, key)
        adapter = read_adapter(pretrained.folder) if pretrained.is_adapted else {}
        return cls(pretrained, config, read_weights(pretrained.folder), adapter)

    def load_base(self, model_class: Any, dtype: torch.dtype, device: torch.device) -> tuple[Any, set[str]]:
        """Returns the model without its adapter, and the names of the weights that its files lack."""
        folder, is_merged = self.pretrained.folder, self.pretrained.is_merged_in_fp32
        module, missing = load_module(model_class, self.weights, self.config, dtype, device, is_merged)
        if module.can_generate() and (folder / "generation_config.json").exists():
            module.generation_config = GenerationConfig.from_pretrained(folder, local_files_only=True)
        return module, missing

    def merge_adapter(self, module: Any) -> Any:
        if not self.pretrained.is_adapted:
            return module
        from trainer.models.peft_adapter import merge_adapter  # peft takes a second to import

        settings = read_json_object(self.pretrained.folder / ADAPTER_CONFIG)
        return merge_adapter(module, settings, self.adapter, self.pretrained.chat.embedding_rows)


def load_policy(pretrained: Pretrained, dtype: torch.dtype, device: torch.device) -> Model[Policy]:
    saved = Checkpoint.read(pretrained)
    for weights in (saved.weights, saved.adapter):
        drop_heads(weights, pretrained.saved_config)
    module, missing = saved.load_base(STACK.language_model_class(saved.config), dtype, device)
    refuse_missing(missing - saved.adapter.keys())
    return as_policy(saved.merge_adapter(module), pretrained.computation)


def load_scorer(
    pretrained: Pretrained, dtype: torch.dtype, device: torch.device, seed: int | None, as_language_model: bool = False
) -> Model[Scorer]:
    """Loads a scorer with its saved head. A missing head is initialized from `seed`, or is an error if that is None.

    With `as_language_model`, a language model is not made a classifier, and so is exported with its head beside it.
    """
    saved = Checkpoint.read(pretrained)
    if pretrained.architecture.is_encoder:
        return _load_encoder(saved, dtype, device, seed)
    head = take_head(pretrained, saved.weights, saved.adapter)
    if head is None:
        _seed_for_head(seed)
        if is_classifier(pretrained.saved_config) or any(name.startswith("score.") for name in saved.adapter):
            refuse_missing({SCORE})

    model_class = None
    if not pretrained.is_multimodal or (head and head.origin == "score"):
        saved.config.num_labels = 1
        model_class = None if as_language_model else STACK.classifier_class(saved.config)
    module, missing = saved.load_base(model_class or STACK.language_model_class(saved.config), dtype, device)
    unused = set(filter(LM_HEAD.search, missing))  # most trainers save a scorer without it
    refuse_missing(missing - unused - {SCORE} - saved.adapter.keys())
    for name in unused:
        module.get_parameter(name).data.zero_()

    width = head_width(module)
    weight = head.weight if head else fresh_head(width, _seed_for_head(seed))
    if weight.shape != (1, width):
        raise BadInput(
            f"the model's score head has the shape {tuple(weight.shape)}, and must have {(1, width)}.",
            "Use the head that was trained with these weights.",
        )
    if model_class:  # the adapter may have LoRA on the head
        module.score.weight.data = weight.to(module.score.weight, copy=True)
    module = saved.merge_adapter(module)
    weight = module.score.weight if model_class else weight
    model = as_scorer(module, pretrained.computation, weight, head.bias if head else 0.0)
    return replace(model, has_new_head=head is None)


def has_biased_head_beside(pretrained: Pretrained) -> bool:
    """Whether the model is a decoder whose head has a bias, for which a classifier has no place."""
    if pretrained.architecture.is_encoder:
        return False
    saved = Checkpoint.read(pretrained)
    head = take_head(pretrained, saved.weights, saved.adapter)
    return bool(head and head.bias)


def _seed_for_head(seed: int | None) -> int:
    if seed is None:
        raise BadInput("the model has no score head, so it cannot score.", "`scorewright train rm` trains one.")
    return seed


def _is_left_over(name: str, config: Any) -> bool:
    """The published DeBERTas and ELECTRAs also have a layer that their own config switches off."""
    if name.endswith("embeddings.position_embeddings.weight"):
        return not getattr(config, "position_biased_input", True)
    if name.startswith("electra.embeddings_project."):
        return bool(config.embedding_size == config.hidden_size)
    return bool(PRETRAINING_LEFTOVERS.match(name))


def _load_encoder(saved: Checkpoint, dtype: torch.dtype, device: torch.device, seed: int | None) -> Model[Scorer]:
    for name in [name for name in saved.weights if _is_left_over(name, saved.config)]:
        del saved.weights[name]
    pretrained, shapes = saved.pretrained, {**shapes_of(saved.weights), **shapes_of(saved.adapter)}
    if any(str(name).endswith("ForTokenClassification") for name in saved.config.architectures or ()):
        raise BadInput(
            "the model is an encoder that classifies each token, so it has no score for a whole response.",
            "Use a sequence classifier, or the pretrained encoder.",
        )
    head = named_as_head(shapes, {})
    if outputs := [(name, shapes[name]) for name in head if name.endswith(("classifier.weight", "out_proj.weight"))]:
        name, shape = outputs[0]
        if shape[0] > 1:
            raise BadInput(
                f"the model is a classifier with {shape[0]} labels. Its head has {name} {shape}.",
                "Use a pretrained model with no classifier, or a scorer with one label.",
            )
    saved.config.num_labels = 1
    module, missing = saved.load_base(MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(saved.config)], dtype, device)
    missing -= saved.adapter.keys()
    is_whole = head or is_classifier(pretrained.saved_config)  # a saved head is of no use on a new pooler
    refuse_missing({name for name in missing if is_whole or not HEAD_LAYER.match(name)})
    module = saved.merge_adapter(module)
    if missing:
        draw_head(module, missing, _seed_for_head(seed))
    return replace(as_encoder_scorer(module, pretrained.chat.segment_separator), has_new_head=bool(missing))
