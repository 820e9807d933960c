"""What the loop asks of a kind of training."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from core.data.rows import Labels
from core.recipe.schema import Kind, LossSection


@dataclass(frozen=True)
class Objective(ABC):
    """`outputs` holds the network's number for each sequence, row after row, in the order of the labels."""

    kind: Kind
    settings: LossSection

    @property
    def has_dropout(self) -> bool:
        return True

    @property
    def needs_reference(self) -> bool:
        return False

    def count(self, labels: Sequence[Labels]) -> int:
        """What the loss is averaged over. It is known before any forward pass."""
        return len(labels)

    @abstractmethod
    def loss_sum(self, outputs: torch.Tensor, labels: Sequence[Labels]) -> torch.Tensor: ...

    @abstractmethod
    def metrics(self, outputs: torch.Tensor, labels: Sequence[Labels]) -> dict[str, float]:
        """All but the loss."""

    def scores(self, outputs: torch.Tensor, labels: Sequence[Labels]) -> torch.Tensor:
        """What eval_scores.jsonl holds for each sequence."""
        return outputs


def numbers_like(outputs: torch.Tensor, values: Sequence[float], dtype: torch.dtype | None = None) -> torch.Tensor:
    """Sent without waiting for the forward pass to end."""
    return torch.tensor(values, dtype=dtype or outputs.dtype).to(outputs.device, non_blocking=True)
