"""eval.json: the last evaluation, with the earlier ones as its history."""

from typing import Any

from pydantic import BaseModel

from core.base.documents import Document, OmittedIfNone


class Evaluation(BaseModel):
    step: int
    epoch: float
    pairs: int
    """The number of comparisons that are not ties. It is 0 for SFT."""
    rows: OmittedIfNone[int] = None
    accuracy: OmittedIfNone[float] = None
    sign_accuracy: OmittedIfNone[float] = None
    loss: float
    score_mean: OmittedIfNone[float] = None
    score_std: OmittedIfNone[float] = None
    perplexity: OmittedIfNone[float] = None
    reward_chosen: OmittedIfNone[float] = None
    reward_rejected: OmittedIfNone[float] = None
    reward_margin: OmittedIfNone[float] = None


class EvaluationReport(Evaluation, Document):
    history: list[Evaluation]

    def figures(self) -> dict[str, Any]:
        return self.model_dump(exclude={"history", "format_version"})
