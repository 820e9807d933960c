"""Telling a rank that hangs from one that waits for it."""

import json

import pytest

from core.stored.run_folder import RunFolder
from trainer.runtime.launcher import Watchdog


@pytest.mark.parametrize(
    ("beat_of", "hung"),
    [
        (lambda rank, second: {"count": second, "marks": 5, "work": second if rank else 0}, []),
        (lambda rank, second: {"count": second, "marks": 5 + rank, "on_disk": rank == 0}, []),
        (lambda rank, second: {"count": second, "marks": 6 - (rank == 1)}, [1]),
        (
            lambda rank, second: {"count": min(second, 2) if rank == 2 else second, "marks": 5, "on_disk": rank == 2},
            [2],
        ),
    ],
    ids=["working", "a slow save", "behind", "frozen in a save"],
)
def test_the_watchdog_names_the_rank_that_is_waited_for(tmp_path, beat_of, hung):
    run = RunFolder(tmp_path)
    run.work.mkdir(parents=True)
    watchdog = Watchdog(run, nodes=1, ranks_per_node=3, patience_seconds=10, now=0)
    for second in range(1, 30):
        for rank in range(3):
            run.beat_of(rank).write_text(json.dumps(beat_of(rank, second)))
        found = watchdog.hung_ranks(second)
    assert found == hung
