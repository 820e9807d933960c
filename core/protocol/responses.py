"""A policy's responses to one prompt."""

from typing import Literal

from pydantic import BaseModel

FinishReason = Literal["stop", "length"]
"""`length` means that the response was cut off before the policy ended its turn."""


class Responses(BaseModel):
    """Each list has an entry for each response. They are empty if the prompt could not be answered."""

    texts: list[str] = []
    finish_reasons: list[FinishReason] = []
    tokens: list[int] = []
    reason: str | None = None
    """Why the prompt could not be answered."""
