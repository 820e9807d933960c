"""The training state that carries over from one step to the next, and that a checkpoint saves."""

from collections.abc import Mapping
from pathlib import Path

import torch

from core.base.hashing import FileGuard
from core.rows.schedule import Schedule
from core.stored.checkpoint import STATE, CheckpointState
from core.stored.evaluation import Evaluation
from trainer.algorithms.algorithm import Algorithm
from trainer.engine.engine import Update
from trainer.engine.holding import whole_shape
from trainer.engine.shards import ParameterShard, read_shards
from trainer.engine.start import start_engine
from trainer.runtime.ranks import Ranks


class ScheduledOptimizer:
    """Implements `Optimizer`: an engine whose updates each have their step's learning rate."""

    def __init__(self, network: torch.nn.Module, schedule: Schedule, ranks: Ranks) -> None:
        self.engine = start_engine(network, schedule.recipe, ranks)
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


class TrainingState:
    def __init__(self, algorithm: Algorithm, schedule: Schedule) -> None:
        self.algorithm = algorithm
        self.evaluations: list[Evaluation] = []
        # In a checkpoint, the exported model's parameters keep their names. Other models' are prefixed with the role.
        self._names = {
            role: {
                parameter: name if role == algorithm.trained_roles[0] else f"{role}/{name}"
                for parameter, name in algorithm.models[role].trained_parameter_names().items()
            }
            for role in algorithm.trained_roles
        }
        self.parameters = sum(whole_shape(parameter).numel() for names in self._names.values() for parameter in names)
        self.optimizers = {
            role: ScheduledOptimizer(
                algorithm.models[role].network, Schedule(algorithm.recipe_for(role), schedule.rows), algorithm.ranks
            )
            for role in algorithm.trained_roles
        }

    def shards(self) -> list[ParameterShard]:
        """This rank's part of every optimizer's state."""
        return [shard for role, each in self.optimizers.items() for shard in each.engine.shards(self._names[role])]

    def restore(self, checkpoint: Path, hashes: Mapping[str, str]) -> None:
        heartbeat = self.algorithm.ranks.heartbeat
        with FileGuard({checkpoint / STATE: hashes[STATE]}):
            saved = CheckpointState.read(checkpoint / STATE)
        with heartbeat.disk_io():
            read_shards(self.shards(), checkpoint, hashes)
        heartbeat.mark()
        for role, optimizer in self.optimizers.items():
            optimizer.resume_after(saved.updates.get(role, saved.step))
        self.algorithm.load_state_dict(saved.algorithm)
        self.evaluations = saved.evaluations
