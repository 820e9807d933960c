"""Each step's rows and learning rate. Nothing here depends on the number of ranks."""

import math
from dataclasses import dataclass
from functools import lru_cache

from core.recipe.schema import Recipe
from core.rows.shuffling import shuffled


@dataclass(frozen=True)
class Schedule:
    """Steps and epochs count from 1."""

    recipe: Recipe
    rows: int

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.rows / self.recipe.train.batch_rows)

    @property
    def steps(self) -> int:
        return self.recipe.train.max_steps or self.recipe.train.epochs * self.steps_per_epoch

    def epoch_of(self, step: int) -> int:
        return math.ceil(step / self.steps_per_epoch)

    def ends_epoch(self, step: int) -> bool:
        return step % self.steps_per_epoch == 0

    def evaluates_after(self, step: int) -> bool:
        every = self.recipe.eval.every_steps
        return step == self.steps or self.ends_epoch(step) or (every is not None and step % every == 0)

    def first_row_of(self, step: int) -> int:
        """Returns the position of the step's first row in the epoch's shuffled order."""
        return (step - 1) % self.steps_per_epoch * self.recipe.train.batch_rows

    def rows_of(self, step: int) -> list[int]:
        order = _epoch_order(self.rows, self.recipe.train.seed, self.epoch_of(step))
        start = self.first_row_of(step)
        return order[start : start + self.recipe.train.batch_rows]

    def learning_rate(self, step: int) -> float:
        """Matches the transformers schedulers that Safe RLHF-V uses, in which warm-up starts from a rate of zero."""
        settings = self.recipe.optimizer
        done = step - 1
        warmup = math.floor(settings.warmup_ratio * self.steps)
        if done < warmup:
            return settings.lr * done / warmup
        progress = (done - warmup) / (self.steps - warmup)
        if settings.schedule == "cosine":
            return settings.lr * 0.5 * (1 + math.cos(math.pi * progress))
        return settings.lr * (1 - progress) if settings.schedule == "linear" else settings.lr


@lru_cache(maxsize=2)
def _epoch_order(rows: int, seed: int, epoch: int) -> list[int]:
    return shuffled(rows, f"order {seed} {epoch}")
