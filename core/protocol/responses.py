"""A policy's responses to one prompt."""

from typing import Literal

from pydantic import BaseModel

FinishReason = Literal["stop", "length"]
"""`length` means that the response was cut off before the policy ended its turn."""
RESPONSES_AT_ONCE = 256


def prompts_at_once(responses: int) -> int:
    """Returns how many of its rows a rank answers together, given the responses to each."""
    return max(1, RESPONSES_AT_ONCE // responses)


class Responses(BaseModel):
    """Each list has an entry for each response. They are empty if the prompt could not be answered."""

    texts: list[str] = []
    finish_reasons: list[FinishReason] = []
    tokens: list[int] = []
    reason: str | None = None
    """Why the prompt could not be answered."""
