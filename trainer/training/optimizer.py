"""The optimizer that an algorithm is given: an engine that follows the learning rate schedule."""

import torch

from core.data.schedule import Schedule
from trainer.engine.zero import Engine, Update
from trainer.runtime.ranks import Ranks


class ScheduledOptimizer:
    """Implements `Optimizer`. All the updates of one step have that step's learning rate."""

    def __init__(self, network: torch.nn.Module, schedule: Schedule, ranks: Ranks) -> None:
        self.engine = Engine(network, schedule.recipe, ranks)
        self.update_count = 0
        self.updates_of_step: list[Update] = []
        self._schedule, self._step = schedule, 0

    def begin_step(self, step: int) -> None:
        self._step, self.updates_of_step = step, []

    def backward(self, loss: torch.Tensor) -> None:
        self.engine.backward(loss)

    def update(self) -> None:
        self.updates_of_step.append(self.engine.update(self._step, self._schedule.learning_rate(self._step)))
        self.update_count += 1

    def resume_after(self, update_count: int) -> None:
        self.engine.resume_after(update_count)
        self.update_count = update_count
