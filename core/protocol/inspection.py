"""What the inspect stage finds out from a model's config alone, before a GPU is taken."""

from typing import Any

from pydantic import BaseModel

from core.architectures.shape import Shape
from core.base.documents import Document


class Computation(BaseModel, frozen=True):
    """The savings that were proved to leave this architecture's results unchanged."""

    shares_prefix: bool = True
    memory_efficient: bool = False
    """Whether our norm and gated activation may replace the model's own, where its own `forward` runs."""
    why_unshared: str = ""
    is_causal: bool = True
    """False if a token's output depends on later tokens, so that the model cannot be a policy."""


class Inspection(BaseModel):
    config: dict[str, Any]


class ModelFacts(Document):
    shape: Shape
    computation: Computation = Computation()
    has_experts: bool = False
