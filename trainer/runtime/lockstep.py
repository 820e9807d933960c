"""Keeps ranks in step when a forward pass needs them all, as each holds a shard of the weights.

Before anything that communicates, each rank says which task it has reached. A rank that wants one of a few tasks, such
as a pass with no gradient, is joined by the others, which stand in with no data of their own. So the ranks may score
different numbers of rows, with different models. Any other task waits until all ranks have reached it. If they wait at
different ones, that is a fault in the caller, and all stop at once.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from core.base.errors import RunFailed

MEETING = 0
"""The task of exchanging results, which every `Lockstep` has."""


@dataclass(frozen=True)
class Task:
    name: str
    stand_in: Callable[[], object] | None = None
    """Makes the same collective calls as the task."""


class Lockstep:
    def __init__(self) -> None:
        self._tasks, self._last = [Task("exchanging results")], MEETING
        self._failure: Exception | None = None

    @property
    def is_needed(self) -> bool:
        return len(self._tasks) > 1

    def add(self, name: str, stand_in: Callable[[], object] | None = None) -> int:
        """Returns the task's number. Every rank must add the same tasks in the same order."""
        self._tasks.append(Task(name, stand_in))
        return len(self._tasks) - 1

    @contextmanager
    def communicating(self) -> Iterator[None]:
        """After an error in here, nobody knows which collective calls were made. So no more may follow."""
        self.check()
        try:
            yield
        except Exception as error:
            self._failure = error
            raise

    def check(self) -> None:
        """Raises the error that has put this rank out of step for good, if there was one."""
        if self._failure:
            raise self._failure

    def reach(self, task: int, exchange: Callable[[int], list[int]]) -> None:
        """Returns when it is this task's turn. `exchange` takes this rank's task, and returns every rank's."""
        self.check()
        while True:
            reached = exchange(task)
            joined = {each for each in reached if self._tasks[each].stand_in}
            if not joined and len(set(reached)) > 1:
                places = "; ".join(f"rank {rank} is {self._tasks[each].name}" for rank, each in enumerate(reached))
                raise RunFailed(
                    f"the ranks are out of step: {places}.",
                    "This is a fault in Scorewright: please report it, with train.log.",
                    cause="out_of_step",
                )
            # Staying with the last task lets ranks that are behind catch up, and then share the next task's passes.
            self._last = self._last if self._last in joined else min(joined, default=task)
            if self._last == task:
                return
            stand_in = self._tasks[self._last].stand_in
            assert stand_in
            stand_in()
