"""Loads a model's weights as a scorer or a policy, from any layout that Scorewright reads.

A decoder's score head is found by its tensors: among the model's weights, in an adapter or in a file beside them.
"""

import copy
import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, GenerationConfig

from core.architectures.scorer_layouts import (
    ADAPTER_CONFIG,
    ADAPTER_PREFIX,
    HEAD_FILE,
    SEVERAL_LABELS,
    VALUE_HEAD,
    VALUE_HEAD_FILES,
    head_layer,
    head_settings,
    is_classifier,
    is_scalar_model,
    named_as_head,
)
from core.base.documents import read_json_object
from core.base.errors import BadInput, listing
from core.stored.export import METADATA_FILE
from trainer.models.accounting import LM_HEAD
from trainer.models.backbones.encoders import HEAD_LAYER, draw_head
from trainer.models.networks import (
    Classifier,
    Model,
    Policy,
    Scorer,
    as_classifier,
    as_encoder_scorer,
    as_policy,
    as_scorer,
    fresh_head,
    head_width,
)
from trainer.models.pretrained import Pretrained, adapter_weights_file
from trainer.models.stacks.current import STACK
from trainer.models.weights import Weights, load_module, read_file, read_weights, refuse_missing, shapes_of

SCORE = "score.weight"
PRETRAINING_LEFTOVERS = re.compile(r"(lm|mask)_predictions\.|deberta\.embeddings\.\w+\._weight")
"""DeBERTa's published checkpoints have these, which no class of transformers loads."""
STATISTICS = re.compile(r"(\w+\.)?(normalizer\.)?(mean|std|var|count)")
"""The buffers with which safe-rlhf and OpenRLHF normalize scores."""


@dataclass(frozen=True)
class SavedModel:
    """A model's tensors and its adapter's, mapped from their files, with the config to build it from."""

    pretrained: Pretrained
    config: Any
    weights: Weights
    adapter: Weights

    @classmethod
    def read(cls, pretrained: Pretrained) -> "SavedModel":
        config = copy.deepcopy(pretrained.config)
        for key in head_settings(vars(config)):
            delattr(config, key)
        adapter = _read_adapter(pretrained.folder) if pretrained.is_adapted else {}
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


def _read_adapter(folder: Path) -> Weights:
    """Returns an adapter's tensors by their names in the base model, without the copies that peft saves of some."""
    saved = {name.removeprefix(ADAPTER_PREFIX): each for name, each in read_file(adapter_weights_file(folder)).items()}
    copies = {name: re.sub(r"\.modules_to_save(\.default)?\.", ".", name) for name in saved}
    return {plain: saved.get(plain, saved[name]) for name, plain in copies.items()}


def load_policy(pretrained: Pretrained, dtype: torch.dtype, device: torch.device) -> Model[Policy]:
    saved = SavedModel.read(pretrained)
    for weights in (saved.weights, saved.adapter):
        _drop_heads(weights, pretrained.saved_config)
    module, missing = saved.load_base(STACK.language_model_class(saved.config), dtype, device)
    refuse_missing(missing - saved.adapter.keys())
    return as_policy(saved.merge_adapter(module), pretrained.computation)


def load_scorer(
    pretrained: Pretrained, dtype: torch.dtype, device: torch.device, seed: int | None, as_language_model: bool = False
) -> Model[Scorer]:
    """Loads a scorer with its saved head. A missing head is initialized from `seed`, or is an error if that is None.

    With `as_language_model`, a language model is not made a classifier, and so is exported with its head beside it.
    """
    saved = SavedModel.read(pretrained)
    if pretrained.architecture.is_encoder:
        return _load_encoder(saved, dtype, device, seed)
    head = _take_head(pretrained, saved.weights, saved.adapter)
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
            cause="head_shape",
        )
    if model_class:  # the adapter may have LoRA on the head
        module.score.weight.data = weight.to(module.score.weight, copy=True)
    module = saved.merge_adapter(module)
    weight = module.score.weight if model_class else weight
    model = as_scorer(module, pretrained.computation, weight, head.bias if head else 0.0)
    return replace(model, has_new_head=head is None)


def load_classifier(pretrained: Pretrained, dtype: torch.dtype, device: torch.device) -> Classifier:
    """Loads a sequence classifier with all its labels."""
    saved = SavedModel.read(pretrained)
    if pretrained.architecture.is_encoder:
        _drop_leftovers(saved)
        model_class = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(saved.config)]
    elif (model_class := STACK.classifier_class(saved.config)) is None:
        raise BadInput(
            f"transformers has no sequence classifier of the type {saved.config.model_type}.", cause="no_classifier"
        )
    module, missing = saved.load_base(model_class, dtype, device)
    refuse_missing(missing - saved.adapter.keys())
    return as_classifier(saved.merge_adapter(module), pretrained.computation, pretrained.chat.segment_separator)


def has_biased_head_beside(pretrained: Pretrained) -> bool:
    """Whether the model is a decoder whose head has a bias, for which a classifier has no place."""
    if pretrained.architecture.is_encoder:
        return False
    saved = SavedModel.read(pretrained)
    head = _take_head(pretrained, saved.weights, saved.adapter)
    return bool(head and head.bias)


def _seed_for_head(seed: int | None) -> int:
    if seed is None:
        raise BadInput(
            "the model has no score head, so it cannot score.", "`scorewright train rm` trains one.", cause="no_head"
        )
    return seed


def _is_left_over(name: str, config: Any) -> bool:
    """The published DeBERTas and ELECTRAs also have a layer that their own config switches off."""
    if name.endswith("embeddings.position_embeddings.weight"):
        return not getattr(config, "position_biased_input", True)
    if name.startswith("electra.embeddings_project."):
        return bool(config.embedding_size == config.hidden_size)
    return bool(PRETRAINING_LEFTOVERS.match(name))


def _drop_leftovers(saved: SavedModel) -> None:
    for name in [name for name in saved.weights if _is_left_over(name, saved.config)]:
        del saved.weights[name]


def _load_encoder(saved: SavedModel, dtype: torch.dtype, device: torch.device, seed: int | None) -> Model[Scorer]:
    _drop_leftovers(saved)
    pretrained, shapes = saved.pretrained, {**shapes_of(saved.weights), **shapes_of(saved.adapter)}
    if any(str(name).endswith("ForTokenClassification") for name in saved.config.architectures or ()):
        raise BadInput(
            "the model is an encoder that classifies each token, so it has no score for a whole response.",
            "Use a sequence classifier, or the pretrained encoder.",
            cause="token_classifier",
        )
    head = named_as_head(shapes, {})
    if outputs := [(name, shapes[name]) for name in head if name.endswith(("classifier.weight", "out_proj.weight"))]:
        name, shape = outputs[0]
        if shape[0] > 1:
            raise BadInput(
                f"the model is a classifier with {shape[0]} labels. Its head has {name} {shape}.",
                SEVERAL_LABELS,
                cause="several_labels",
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


@dataclass(frozen=True)
class SavedHead:
    weight: torch.Tensor
    bias: float
    origin: str
    """Its layer's name, or its file's."""

    def has_weight_of(self, other: "SavedHead") -> bool:
        """One may have been saved in a lower precision."""
        ours, theirs = self.weight, other.weight
        return ours.to(theirs.dtype).equal(theirs) or theirs.to(ours.dtype).equal(ours)


def _take_head(pretrained: Pretrained, weights: Weights, adapter: Weights) -> SavedHead | None:
    """Returns the head that scores, and removes every head's tensors from the base's and the adapter's.

    An adapter's head replaces its base's. Any other two must be the same one, as in a classifier that we exported,
    which has no place for the bias.
    """
    statistics = {name: weights.pop(name) for name in list(weights) if STATISTICS.fullmatch(name)}
    of_base, of_adapter = (_head_among(each, pretrained) for each in (weights, adapter))
    beside = _heads_beside(pretrained)
    if not (heads := list(filter(None, [of_adapter, *beside, of_base]))):
        weights |= statistics  # with no head, nothing explains them
        return None
    head, *others = heads
    for other in others:
        if head.has_weight_of(other) and not (head.bias and other.bias and head.bias != other.bias):
            head = SavedHead(head.weight, head.bias or other.bias, head.origin)
        elif not pretrained.is_adapted:
            raise BadInput(
                f"the model has two different score heads, {head.origin} and {other.origin}.",
                "Remove the one that is out of date. model.value_head=false ignores a value head.",
                cause="two_heads",
            )
    if beside or (pretrained.folder / METADATA_FILE).exists():
        return head
    shift, scale = _normalization(pretrained.saved_config, statistics)
    return SavedHead(
        head.weight if scale == 1 else head.weight.float() / scale, (head.bias - shift) / scale, head.origin
    )


def _drop_heads(weights: Weights, config: dict[str, Any]) -> None:
    """For a policy. The harness has refused or warned of any but PPO's value head."""
    if heads := named_as_head(shapes_of(weights), config):
        for name in [*heads, *filter(STATISTICS.fullmatch, weights)]:
            del weights[name]


def _head_among(weights: Weights, pretrained: Pretrained) -> SavedHead | None:
    if not pretrained.settings.value_head:
        for name in list(filter(VALUE_HEAD.match, weights)):
            del weights[name]
    if (layer := head_layer(shapes_of(weights), pretrained.saved_config)) is None:
        return None
    return SavedHead(weights.pop(f"{layer}.weight"), weights.pop(f"{layer}.bias", torch.zeros(1)).item(), layer)


def _heads_beside(pretrained: Pretrained) -> list[SavedHead]:
    folder, heads = pretrained.folder, []
    value_heads = [name for name in VALUE_HEAD_FILES if pretrained.settings.value_head and (folder / name).exists()]
    for file in filter(lambda name: (folder / name).exists(), [HEAD_FILE, *value_heads[:1]]):
        weights = read_file(folder / file)
        layer = "" if file == HEAD_FILE else next(iter(named_as_head(shapes_of(weights), {})), "").rpartition(".")[0]
        weight, bias = (weights.get(f"{layer}.{key}".lstrip(".")) for key in ("weight", "bias"))
        if weight is None or len(weights) > 1 + (bias is not None and bias.numel() == 1):
            raise BadInput(
                f"the model's {file} must have the weight of one linear layer, and perhaps its bias. It has:\n"
                + listing([f"{name} {shape}" for name, shape in shapes_of(weights).items()], 6),
                "Save the head again." if file == HEAD_FILE else "model.value_head=false ignores the file.",
                cause="bad_head_file",
            )
        heads.append(SavedHead(weight, 0.0 if bias is None else bias.item(), file))
    return heads


def _normalization(config: dict[str, Any], statistics: Weights) -> tuple[float, float]:
    """Returns what the model's own trainer takes from a score, and then divides it by."""

    def saved(key: str, default: float) -> float:
        value = next((each for name, each in statistics.items() if name.endswith(key)), config.get(key))
        try:
            number = default if value is None else torch.as_tensor(value).item()
        except (RuntimeError, TypeError, ValueError):
            number = math.nan
        if not math.isfinite(number) or (key in ("std", "var") and number <= 0):
            raise BadInput(
                f"the model normalizes its scores, and its {key} is {value}.",
                "Correct it, or turn do_normalize or normalize_reward off in config.json.",
                cause="bad_normalization",
            )
        return number

    if is_scalar_model(config):
        return saved("bias", 0), 1
    if config.get("normalize_reward"):
        return saved("mean", 0), saved("std", 1)
    if config.get("do_normalize") and (kind := config.get("score_type", "reward")) != "critic":
        return saved("mean", 0) if kind == "reward" else 0, math.sqrt(saved("var", 1)) + 1e-8
    return 0, 1
