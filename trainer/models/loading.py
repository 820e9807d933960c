"""Loads a model's weights as a scorer or a policy, from any layout that Scorewright reads."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, MODEL_MAPPING

from core.architectures.scorer_layouts import (
    ADAPTER_CONFIG,
    HEAD_FILE,
    SAFE_RLHF_V_HEAD,
    SAFE_RLHF_V_PREFIX,
    VALUE_HEAD_FILES,
    is_classifier,
    is_scalar_model,
)
from core.base.documents import read_json_object
from core.base.errors import BadInput
from trainer.models.forward.encoders import HEAD_LAYER, draw_head
from trainer.models.model import Model, as_encoder_scorer, as_policy, as_scorer, head_width
from trainer.models.networks import Policy, Scorer, fresh_head
from trainer.models.pretrained import Pretrained
from trainer.models.stacks.current import STACK
from trainer.models.weights import Weights, load_module, read_file, read_weights, weight_names

SCORE = re.compile(r"score\.weight$")
Head = tuple[torch.Tensor, float]
"""A head's weight and bias."""


def load_policy(pretrained: Pretrained, dtype: torch.dtype, device: torch.device) -> Model[Policy]:
    module, _ = _load(pretrained, STACK.language_model_class(pretrained.config), pretrained.folder, dtype, device)
    return as_policy(module, pretrained.computation)


def load_scorer(
    pretrained: Pretrained, dtype: torch.dtype, device: torch.device, seed: int | None, as_language_model: bool = False
) -> Model[Scorer]:
    """Loads a scorer with its saved head. A missing head is initialized from `seed`, or is an error if that is None.

    With `as_language_model`, a language model is not made a classifier, and so is exported with its head beside it.
    """
    folder, config = pretrained.folder, pretrained.config
    has_classifier = is_classifier(pretrained.saved_config)
    if not pretrained.is_multimodal or has_classifier or _is_classifier_adapter(folder):
        config.num_labels = 1
        if is_scalar_model(pretrained.saved_config):
            return _load_scalar_model(pretrained, dtype, device)
        if pretrained.architecture.is_encoder:
            return _load_encoder(pretrained, dtype, device, seed)
        if not as_language_model and (model_class := STACK.classifier_class(config)):
            module, missing = _load(pretrained, model_class, folder, dtype, device, None if has_classifier else SCORE)
            head = _head_beside(folder) if missing and pretrained.settings.value_head else None
            head = head if missing else (module.score.weight, _bias_beside(folder, module.score.weight))
            return _with_head(pretrained, module, head, seed)

    source: Path | Weights = folder
    head = _head_beside(folder)
    if head is None and SAFE_RLHF_V_HEAD in weight_names(folder):
        weights = read_weights(folder)
        head = weights.pop(SAFE_RLHF_V_HEAD), weights.pop("score_head.bias", torch.zeros(1)).item()
        source = {name.removeprefix(SAFE_RLHF_V_PREFIX): weights.pop(name) for name in list(weights)}
    elif head is None and has_classifier:
        raise BadInput(
            f"the model is a classifier, and transformers has no classifier for {config.model_type} that we can read.",
            f"Save it as a language model, with its head in {HEAD_FILE} under the key `weight`.",
        )
    module, _ = _load(pretrained, STACK.language_model_class(config), source, dtype, device)
    return _with_head(pretrained, module, head, seed)


def _load(
    pretrained: Pretrained,
    model_class: Any,
    source: Path | Weights,
    dtype: torch.dtype,
    device: torch.device,
    optional: re.Pattern[str] | None = None,
) -> tuple[Any, set[str]]:
    """Returns the model with any adapter merged in, and the optional weights that neither of them has."""
    module, missing = load_module(model_class, source, pretrained.config, dtype, device, optional)
    if pretrained.is_adapted:
        from trainer.models.peft_adapter import merge_adapter  # peft takes a second to import

        module, replaced = merge_adapter(module, pretrained.folder)
        missing -= replaced
    return module, missing


def _is_classifier_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).exists() and read_json_object(folder / ADAPTER_CONFIG).get(
        "task_type"
    ) == "SEQ_CLS"


def _head_beside(folder: Path) -> Head | None:
    if (folder / HEAD_FILE).exists():
        weights = read_file(folder / HEAD_FILE)
        return weights["weight"], weights.get("bias", torch.zeros(1)).item()
    path = next((folder / name for name in VALUE_HEAD_FILES if (folder / name).exists()), None)
    if path is None:
        return None
    if "v_head.summary.weight" not in (weights := read_file(path)):
        raise BadInput(f"the model's {path.name} has no v_head.summary.weight.", "model.value_head=false ignores it.")
    return weights["v_head.summary.weight"], weights.get("v_head.summary.bias", torch.zeros(1)).item()


def _bias_beside(folder: Path, weight: torch.Tensor) -> float:
    """A classifier has no place for its head's bias, so an export has the whole head beside it too."""
    head = _head_beside(folder) if (folder / HEAD_FILE).exists() else None
    return head[1] if head and head[0].to(weight).equal(weight) else 0.0


def has_biased_head_beside(pretrained: Pretrained) -> bool:
    """Whether the model is a language model whose head, in a file of its own, has a bias."""
    if is_classifier(pretrained.saved_config) or _is_classifier_adapter(pretrained.folder):
        return False
    head = _head_beside(pretrained.folder) if pretrained.settings.value_head else None
    return bool(head and head[1])


def _with_head(pretrained: Pretrained, module: Any, head: Head | None, seed: int | None) -> Model[Scorer]:
    width = head_width(module)
    weight, bias = head or (fresh_head(width, _seed_for_head(seed)), 0.0)
    if weight.shape != (1, width):
        raise BadInput(
            f"the model's score head has the shape {tuple(weight.shape)}, and must have {(1, width)}.",
            "Use the head that was trained with these weights.",
        )
    return replace(as_scorer(module, pretrained.computation, weight, bias), has_new_head=head is None)


def _seed_for_head(seed: int | None) -> int:
    if seed is None:
        raise BadInput("the model has no score head, so it cannot score.", "`scorewright train rm` trains one.")
    return seed


def _load_encoder(pretrained: Pretrained, dtype: torch.dtype, device: torch.device, seed: int | None) -> Model[Scorer]:
    model_class = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(pretrained.config)]
    optional = None if is_classifier(pretrained.saved_config) else HEAD_LAYER
    module, missing = _load(pretrained, model_class, pretrained.folder, dtype, device, optional)
    if missing:
        draw_head(module, missing, _seed_for_head(seed))
    return replace(as_encoder_scorer(module, pretrained.chat.segment_separator), has_new_head=bool(missing))


def _load_scalar_model(pretrained: Pretrained, dtype: torch.dtype, device: torch.device) -> Model[Scorer]:
    weights = read_weights(pretrained.folder)
    if not {"scalar_head.weight", "scalar_head.bias"} <= weights.keys():
        raise BadInput("the model's files lack scalar_head.weight or scalar_head.bias.", "Fetch them again.")
    offset = weights["scalar_head.bias"].item() - float(pretrained.saved_config.get("bias") or 0)
    backbone = {name.removeprefix("lm_backbone."): each for name, each in weights.items() if "lm_backbone." in name}
    module, _ = load_module(MODEL_MAPPING[type(pretrained.config)], backbone, pretrained.config, dtype, device)
    return as_scorer(module, pretrained.computation, weights["scalar_head.weight"], offset)
