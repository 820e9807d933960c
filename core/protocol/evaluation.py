"""eval.json: the last evaluation, with the earlier ones as its history."""

from typing import Annotated

from pydantic import BaseModel, Field

from core.base.documents import Document

OfSomeKinds = Annotated[float | None, Field(exclude_if=lambda value: value is None)]


class Evaluation(BaseModel):
    step: int
    epoch: float
    pairs: int
    """Comparisons that are no tie. SFT has none."""
    rows: Annotated[int | None, Field(exclude_if=lambda value: value is None)] = None
    accuracy: OfSomeKinds = None
    sign_accuracy: OfSomeKinds = None
    loss: float
    score_mean: OfSomeKinds = None
    score_std: OfSomeKinds = None
    perplexity: OfSomeKinds = None
    reward_chosen: OfSomeKinds = None
    reward_rejected: OfSomeKinds = None
    reward_margin: OfSomeKinds = None


class EvaluationReport(Evaluation, Document):
    history: list[Evaluation]
