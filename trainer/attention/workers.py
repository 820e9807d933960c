"""Runs independent pieces of work side by side, one on each of the threads that torch would use."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from threading import Barrier
from typing import TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")


def side_by_side(work: Callable[[Item], Result], items: Sequence[Item], device: torch.device) -> list[Result]:
    """Returns the results in the items' order. The work records no gradients."""
    threads = torch.get_num_threads() if device.type == "cpu" and len(items) > 1 else 1
    return list((_pool(threads).map if threads > 1 else map)(work, items))


@cache
def _pool(threads: int) -> ThreadPoolExecutor:
    pool, all_started = ThreadPoolExecutor(threads), Barrier(threads)

    def start(_: int) -> None:
        torch.get_num_threads()  # a thread's first use of torch resets its count
        torch.set_num_threads(1)
        torch.set_grad_enabled(False)
        all_started.wait()

    list(pool.map(start, range(threads)))
    torch.set_num_threads(threads)  # the count is each thread's own, but the last one set is what new threads get
    return pool
