"""Builds the next batch in a thread while the device works on this one."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Made = TypeVar("Made")


def prefetch(make: Callable[[Item], Made], items: Iterable[Item]) -> Iterator[tuple[Item, Made]]:
    """Yields `(item, make(item))` for each item, one item ahead of the caller."""
    with ThreadPoolExecutor(1) as pool:
        waiting: tuple[Item, Future[Made]] | None = None
        for item in items:
            ready, waiting = waiting, (item, pool.submit(make, item))
            if ready:
                yield ready[0], ready[1].result()
        if waiting:
            yield waiting[0], waiting[1].result()
