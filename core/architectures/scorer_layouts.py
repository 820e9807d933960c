"""How scorers lie on disk, ours and other people's. Free of torch, so that the harness can tell them too."""

from typing import Any

from pydantic import BaseModel, Field

from core.base.documents import Document
from core.recipe.schema import Kind

HEAD_FILE = "score_head.safetensors"
FACTS_FILE = "scorewright.json"
SAFE_RLHF_V_HEAD = "score_head.weight"
SAFE_RLHF_V_PREFIX = "model."
# In the order in which transformers looks for them.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


class Probe(BaseModel, serialize_by_alias=True):
    prompt: str
    response: str
    has_image: bool = Field(alias="has_picture")
    tokens_sha256: str
    score: float


class ExportFacts(Document):
    """scorewright.json, in a model/ or adapter/ folder."""

    kind: Kind
    precision: str
    base_model: dict[str, str] = {}
    """The SHA256 of each of the base model's files."""
    score_mean: float | None = None
    score_std: float | None = None
    """Both over the held-out responses."""
    probes: list[Probe] = []


def is_scalar_model(config: dict[str, Any]) -> bool:
    """The TL;DR reward models."""
    return isinstance(config.get("base_config"), dict)


def backbone_config(config: dict[str, Any]) -> dict[str, Any]:
    return dict(config["base_config"]) if is_scalar_model(config) else config


def is_classifier(config: dict[str, Any]) -> bool:
    return any(str(name).endswith("ForSequenceClassification") for name in config.get("architectures") or ())
