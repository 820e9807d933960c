"""Loads a model's weights as a scorer or a policy, from any layout that Scorewright reads."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import MODEL_MAPPING, AutoModelForCausalLM, AutoModelForSequenceClassification

from core.architectures.scorer_layouts import (
    HEAD_FILE,
    SAFE_RLHF_V_HEAD,
    SAFE_RLHF_V_PREFIX,
    is_classifier,
    is_scalar_model,
)
from core.base.errors import BadInput
from trainer.models.family import VisionFamily
from trainer.models.model import Model, as_policy, as_scorer
from trainer.models.networks import Policy, Scorer, fresh_head
from trainer.models.pretrained import Pretrained
from trainer.models.weights import Weights, load_module, read_weights, weight_names


def load_policy(pretrained: Pretrained, dtype: torch.dtype, device: torch.device) -> Model[Policy]:
    family = pretrained.family
    model_class = family.model_class if isinstance(family, VisionFamily) else AutoModelForCausalLM
    module, _ = load_module(model_class, pretrained.folder, pretrained.config, dtype, device)
    return as_policy(module)


def load_scorer(pretrained: Pretrained, dtype: torch.dtype, device: torch.device, seed: int | None) -> Model[Scorer]:
    """Loads a scorer with its saved head. A missing head is initialized from `seed`, or is an error if that is None."""
    if isinstance(pretrained.family, VisionFamily):
        return _load_vision_scorer(pretrained, pretrained.family, dtype, device, seed)
    pretrained.config.num_labels = 1
    if is_scalar_model(pretrained.saved_config):
        return _load_scalar_model(pretrained, dtype, device)
    optional_weight = "" if is_classifier(pretrained.saved_config) else "score.weight"
    module, has_head = load_module(
        AutoModelForSequenceClassification, pretrained.folder, pretrained.config, dtype, device, optional_weight
    )
    model = as_scorer(module, module.score.weight if has_head else _new_head(pretrained, seed))
    module.score = model.network.head
    return model


def _load_scalar_model(pretrained: Pretrained, dtype: torch.dtype, device: torch.device) -> Model[Scorer]:
    weights = read_weights(pretrained.folder)
    if not {"scalar_head.weight", "scalar_head.bias"} <= weights.keys():
        raise BadInput("the model's files lack scalar_head.weight or scalar_head.bias.", "Fetch them again.")
    offset = weights["scalar_head.bias"].item() - float(pretrained.saved_config.get("bias") or 0)
    backbone = {name.removeprefix("lm_backbone."): each for name, each in weights.items() if "lm_backbone." in name}
    module, _ = load_module(MODEL_MAPPING[type(pretrained.config)], backbone, pretrained.config, dtype, device)
    return as_scorer(module, weights["scalar_head.weight"], offset)


def _load_vision_scorer(
    pretrained: Pretrained, family: VisionFamily, dtype: torch.dtype, device: torch.device, seed: int | None
) -> Model[Scorer]:
    folder, offset = pretrained.folder, 0.0
    source: Path | Weights = folder
    if (folder / HEAD_FILE).exists():
        head = load_file(folder / HEAD_FILE)["weight"]
    elif SAFE_RLHF_V_HEAD in weight_names(folder):
        weights = read_weights(folder)
        head, offset = weights.pop(SAFE_RLHF_V_HEAD), weights.pop("score_head.bias", torch.zeros(1)).item()
        source = {name.removeprefix(SAFE_RLHF_V_PREFIX): weights.pop(name) for name in list(weights)}
    else:
        head = _new_head(pretrained, seed)
    if offset and seed is not None:
        raise BadInput(
            "the model's score head has a bias, and Scorewright trains heads without one.",
            "You can score with this model, but you cannot train it further.",
        )
    module, _ = load_module(family.model_class, source, pretrained.config, dtype, device)
    return as_scorer(module, head, offset)


def _new_head(pretrained: Pretrained, seed: int | None) -> torch.Tensor:
    if seed is None:
        raise BadInput("the model has no score head, so it cannot score.", "`scorewright train rm` trains one.")
    return fresh_head(pretrained.config.get_text_config().hidden_size, seed)
