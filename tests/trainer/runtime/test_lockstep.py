"""Threads stand for ranks."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from core.base.errors import RunFailed
from tests.support.errors import refused
from trainer.runtime.lockstep import MEETING, Lockstep

MODELS = 3


def on_ranks(programs):
    """A program lists the models that a rank scores with, and its meetings. Returns each rank's future log."""
    barrier, board = threading.Barrier(len(programs), timeout=60), [None] * len(programs)

    def run(rank):
        def exchange(task):
            board[rank] = task
            barrier.wait()
            seen = list(board)
            barrier.wait()
            return seen

        lockstep, log = Lockstep(), []
        tasks = {"meet": MEETING, "train": lockstep.add("training")}
        tasks |= {at: lockstep.add("scoring", lambda at=at: log.append((at, False))) for at in range(MODELS)}
        for step in programs[rank]:
            lockstep.reach(tasks[step], exchange)
            log.append((step, True))
        return log

    with ThreadPoolExecutor(len(programs)) as pool:
        return [pool.submit(run, rank) for rank in range(len(programs))]


@pytest.mark.parametrize("seed", range(20))
def test_all_ranks_make_the_same_calls_whatever_each_wants_between_meetings(seed):
    chance = random.Random(seed)
    meetings = [*chance.choices(["meet", "train"], k=3), "meet"]
    programs = [
        [step for each in meetings for step in (*chance.choices(range(MODELS), k=chance.randrange(6)), each)]
        for _ in range(chance.randint(1, 4))
    ]
    logs = [each.result() for each in on_ranks(programs)]
    assert len({tuple(step for step, _ in log) for log in logs}) == 1
    assert [[step for step, is_own in log if is_own] for log in logs] == programs


def test_a_rank_that_is_ahead_waits_so_that_the_next_models_passes_are_shared():
    first, _ = on_ranks([[2, 0, 0, "meet"], [2, 2, 2, 0, 0, "meet"]])
    assert [step for step, _ in first.result()] == [2, 2, 2, 0, 0, "meet"]


def test_a_rank_with_a_training_pass_too_many_stops_every_rank_at_once():
    for rank in on_ranks([["train", "train", "meet"], ["train", 1, "meet"]]):
        with refused("out_of_step", "rank 0 is training", "rank 1 is exchanging", kind=RunFailed):
            rank.result()
