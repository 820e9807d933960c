"""The interface between the training loop and each kind of training."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Protocol

import torch
from pydantic import JsonValue

from core.kinds import Kind
from core.protocol.findings import DecodingKernel
from core.protocol.job import TrainJob
from core.recipe.schema import Recipe
from core.rows.schedule import Schedule
from core.stored.faults import Faults
from trainer.batching.batches import Batch, Batches
from trainer.models.factory import ModelFactory
from trainer.models.networks import Model, Network
from trainer.runtime.context import RankContext
from trainer.runtime.ranks import Ranks


class Optimizer(Protocol):
    """Trains one model. Every rank must make the same calls in the same order."""

    def backward(self, loss: torch.Tensor) -> None:
        """Adds the gradients of this micro-batch's part of the global loss."""

    def update(self) -> None:
        """Applies the gradients that were added since the last update."""


@dataclass(frozen=True)
class HeldOutResult:
    metrics: dict[str, float]
    """By the keys of core/metrics.py."""
    scores: dict[int, tuple[float, ...]]
    """For eval_scores.jsonl: by row, a score for each response."""
    metrics_of: Callable[[Sequence[int]], dict[str, float]]
    """Returns the metrics of some of the rows. It does not involve the other ranks."""
    columns: dict[int, dict[str, JsonValue]] = field(default_factory=dict)
    """For eval_scores.jsonl, in place of `scores`, where the responses were generated: by row, all its columns."""


class NotFinite(ArithmeticError):
    """Raised by `evaluate` if a model gives NaN or infinity. The loop explains it to the user."""


class Algorithm(ABC):
    """What one kind of training does in a step. The loop decides when to step, evaluate, save and stop."""

    trained_roles: tuple[str, ...]
    """The models that get an optimizer. The first is the one that is exported."""
    models: Mapping[str, Model[Network]]
    """All its models by role, such as scorer or policy. The constructor builds them from the factory."""
    rollout_digest: str | None = None
    """If it generates: the fingerprint of the last step's responses."""

    def __init__(self, recipe: Recipe, factory: ModelFactory, ranks: Ranks) -> None:
        self.recipe, self.ranks = recipe, ranks

    @property
    def evaluates_before_training(self) -> bool:
        return True

    @property
    def decoding(self) -> DecodingKernel | None:
        """If it generates: how."""
        return None

    @property
    def faults(self) -> Faults:
        """If it generates: what is wrong with the responses of its latest steps."""
        return {}

    def recipe_for(self, role: str) -> Recipe:
        """Returns the recipe whose optimizer settings train this model."""
        return self.recipe

    def loss_key(self, role: str) -> str:
        """Returns the metric of the loss of a model other than the exported one."""
        return f"{role}_loss"

    def prepare(self, context: RankContext[TrainJob], schedule: Schedule, batches: Batches) -> bool:
        """Does any work that needs the base weights, before a checkpoint is restored. Returns False if stopped."""
        return True

    @abstractmethod
    def step(self, batch: Batch, optimizers: Mapping[str, Optimizer]) -> dict[str, float]:
        """Runs one or more updates, and returns the step's metrics. The loop adds the loss and the gradient norm."""

    @abstractmethod
    def evaluate(self, batch: Batch, should_stop: Callable[[], bool]) -> HeldOutResult | None:
        """Evaluates the held-out batch. Returns None on every rank if `should_stop` interrupted any rank."""

    def state_dict(self) -> dict[str, JsonValue]:
        """Returns the state to checkpoint, besides weights and optimizer state. It must be the same on every rank."""
        return {}

    def load_state_dict(self, state: Mapping[str, JsonValue]) -> None:
        assert not state, "an algorithm that saves state must also load it"


def algorithm_of(kind: Kind) -> type[Algorithm]:
    algorithm: type[Algorithm] = resolve_name(kind.algorithm)
    return algorithm
