"""Finds a decoder's score head by its tensors: among the model's weights, in an adapter or in a file beside them."""

import math
import re
from dataclasses import dataclass
from typing import Any

import torch

from core.architectures.scorer_layouts import (
    HEAD_FILE,
    VALUE_HEAD,
    VALUE_HEAD_FILES,
    head_layer,
    is_scalar_model,
    named_as_head,
)
from core.base.errors import BadInput, listing
from core.stored.export import METADATA_FILE
from trainer.models.pretrained import Pretrained
from trainer.models.weights import Weights, read_file, shapes_of

STATISTICS = re.compile(r"(\w+\.)?(normalizer\.)?(mean|std|var|count)")
"""The buffers with which safe-rlhf and OpenRLHF normalize scores."""


@dataclass(frozen=True)
class Head:
    weight: torch.Tensor
    bias: float
    origin: str
    """Its layer's name, or its file's."""

    def has_weight_of(self, other: "Head") -> bool:
        """One may have been saved in a lower precision."""
        ours, theirs = self.weight, other.weight
        return ours.to(theirs.dtype).equal(theirs) or theirs.to(ours.dtype).equal(ours)


def take_head(pretrained: Pretrained, weights: Weights, adapter: Weights) -> Head | None:
    """Returns the head that scores, and removes every head's tensors from the base's and the adapter's.

    An adapter's head replaces its base's. Any other two must be the same one, as in a classifier that we exported,
    which has no place for the bias.
    """
    statistics = {name: weights.pop(name) for name in list(weights) if STATISTICS.fullmatch(name)}
    of_base, of_adapter = (_take(each, pretrained) for each in (weights, adapter))
    beside = _heads_beside(pretrained)
    if not (heads := list(filter(None, [of_adapter, *beside, of_base]))):
        weights |= statistics  # with no head, nothing explains them
        return None
    head, *others = heads
    for other in others:
        if head.has_weight_of(other) and not (head.bias and other.bias and head.bias != other.bias):
            head = Head(head.weight, head.bias or other.bias, head.origin)
        elif not pretrained.is_adapted:
            raise BadInput(
                f"the model has two different score heads, {head.origin} and {other.origin}.",
                "Remove the one that is out of date. model.value_head=false ignores a value head.",
            )
    if beside or (pretrained.folder / METADATA_FILE).exists():
        return head
    shift, scale = _normalization(pretrained.saved_config, statistics)
    return Head(head.weight if scale == 1 else head.weight.float() / scale, (head.bias - shift) / scale, head.origin)


def drop_heads(weights: Weights, config: dict[str, Any]) -> None:
    """For a policy. The harness has refused or warned of any but PPO's value head."""
    if heads := named_as_head(shapes_of(weights), config):
        for name in [*heads, *filter(STATISTICS.fullmatch, weights)]:
            del weights[name]


def _take(weights: Weights, pretrained: Pretrained) -> Head | None:
    if not pretrained.settings.value_head:
        for name in list(filter(VALUE_HEAD.match, weights)):
            del weights[name]
    if (layer := head_layer(shapes_of(weights), pretrained.saved_config)) is None:
        return None
    return Head(weights.pop(f"{layer}.weight"), weights.pop(f"{layer}.bias", torch.zeros(1)).item(), layer)


def _heads_beside(pretrained: Pretrained) -> list[Head]:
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
            )
        heads.append(Head(weight, 0.0 if bias is None else bias.item(), file))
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
            )
        return number

    if is_scalar_model(config):
        return saved("bias", 0), 1
    if config.get("normalize_reward"):
        return saved("mean", 0), saved("std", 1)
    if config.get("do_normalize") and (kind := config.get("score_type", "reward")) != "critic":
        return saved("mean", 0) if kind == "reward" else 0, math.sqrt(saved("var", 1)) + 1e-8
    return 0, 1
