"""eval.json: the last evaluation, with the earlier ones as its history."""

from pydantic import BaseModel, Field

from trainer.documents import Document


class Evaluation(BaseModel):
    step: int
    epoch: float
    pairs: int
    accuracy: float
    sign_accuracy: float | None = Field(default=None, exclude_if=lambda value: value is None)
    loss: float


class EvaluationReport(Evaluation, Document):
    history: list[Evaluation]
