"""Times the steps of a transformers Trainer."""

import time
from itertools import pairwise

from transformers import TrainerCallback

from benchmarks.sides.task import end_update, wait_for_device


class Clock(TrainerCallback):  # type: ignore[misc]
    def __init__(self) -> None:
        self._ends: list[float] = []

    def on_train_begin(self, *arguments: object, **options: object) -> None:
        wait_for_device()
        self._ends.append(time.perf_counter())

    def on_step_end(self, *arguments: object, **options: object) -> None:
        end_update()
        self._ends.append(time.perf_counter())

    def seconds(self) -> list[float]:
        return [end - start for start, end in pairwise(self._ends)]
