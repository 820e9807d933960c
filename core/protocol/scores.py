"""What scorers and policies give for a row: scores, and responses."""

import json
from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel

from core.protocol.job import EnsembleRule, Member
from core.rows.sample import Sample, listed_form

ROWS_NAME = "rows.jsonl"
CHUNK_ROWS = 32
"""Rows are assigned to the ranks round-robin, in chunks of this size."""
RESPONSES_AT_ONCE = 256

FinishReason = Literal["stop", "length"]
"""`length` means that the response was cut off before the policy ended its turn."""


class Scored(BaseModel):
    """One row's results. Each list has an entry per response, in the sample's order."""

    scores: list[float | None]
    reasons: list[str | None]
    """Why a score is missing."""
    tokens: list[int]


def combine(sample: Sample, by_member: Sequence[Scored], members: Sequence[Member], ensemble: EnsembleRule) -> Scored:
    """Normalizes and combines the members' scores. A response gets no score if any member could not score it."""
    prompt = json.dumps(listed_form(sample.prompt or sample.responses[0]))
    combined = Scored(scores=[], reasons=[], tokens=by_member[0].tokens)
    for index in range(len(sample.responses)):
        scores = [
            (score - member.shift) / member.scale
            for member, scored in zip(members, by_member, strict=True)
            if (score := scored.scores[index]) is not None
        ]
        combined.scores.append(ensemble.combine(scores, prompt) if len(scores) == len(by_member) else None)
        combined.reasons.append(next(filter(None, (scored.reasons[index] for scored in by_member)), None))
    return combined


def prompts_at_once(responses: int) -> int:
    """Returns how many of its rows a rank answers together, given the responses to each."""
    return max(1, RESPONSES_AT_ONCE // responses)


class Responses(BaseModel):
    """A policy's responses to one prompt. The lists have an entry for each, and are empty if it was not answered."""

    texts: list[str] = []
    finish_reasons: list[FinishReason] = []
    tokens: list[int] = []
    reason: str | None = None
    """Why the prompt could not be answered."""
