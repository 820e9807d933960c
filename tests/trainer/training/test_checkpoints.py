import json
import shutil
import tempfile
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from core.base.documents import NewerFormat
from core.base.errors import BadInput, NoResources
from core.data.schedule import Schedule
from core.protocol.checkpoint import damage_in, steps_in
from core.protocol.job import Job
from core.protocol.run_folder import RunFolder
from core.recipe.schema import Recipe
from tests.support.command import sha256
from tests.support.faults import flip_a_byte
from trainer.engine.shards import ParameterShard, read_shards, write_shards
from trainer.runtime.heartbeat import Heartbeat, Watchdog
from trainer.training.checkpointer import Checkpointer


def split_among(state, ranks):
    """Each rank's shares: every parameter is cut at different places for each number of ranks."""
    cuts = {
        name: list(pairwise(len(each[0]) * rank // ranks for rank in range(ranks + 1))) for name, each in state.items()
    }
    return [
        [
            ParameterShard(name, cuts[name][rank][0], tuple(each[:, slice(*cuts[name][rank])]))
            for name, each in state.items()
        ]
        for rank in range(ranks)
    ]


@given(
    st.lists(st.integers(1, 400), min_size=1, max_size=4), st.integers(1, 4), st.integers(1, 4), st.integers(1024, 4000)
)
def test_any_number_of_ranks_reads_what_any_other_wrote(sizes, writers, readers, max_bytes):
    state = {f"layers.{index}.weight": torch.randn(3, size) for index, size in enumerate(sizes)}
    restored = {name: torch.zeros_like(each) for name, each in state.items()}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for rank, shares in enumerate(split_among(state, writers)):
            for name, digest in write_shards(shares, folder, rank, max_bytes).items():
                assert sha256(folder / name) == digest and (folder / name).stat().st_size <= max_bytes
        for shares in split_among(restored, readers):
            read_shards(shares, folder)
    torch.testing.assert_close(restored, state, atol=0, rtol=0)


@pytest.fixture
def checkpointer(tmp_path):
    run = RunFolder(tmp_path)
    run.work.mkdir(parents=True)
    run.metrics.touch()
    alone = SimpleNamespace(
        rank=0, count=1, is_first=True, heartbeat=Heartbeat(), sum=lambda each: each, gather=lambda each: [each]
    )
    shares = [ParameterShard("weight", 0, tuple(torch.randn(3, 100)))]
    job = Job(kind="rm", recipe=Recipe(), invocation="this run")
    return Checkpointer(job, run, alone, Schedule(Recipe(), 100), lambda: shares, parameters=100, export_bytes=0)


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (lambda folder: flip_a_byte(folder / "rank-0-00000.safetensors"), "does not match"),
        (lambda folder: (folder / "rank-0-00000.safetensors").unlink(), "is missing"),
        (
            lambda folder: shutil.copy(folder / "rank-0-00000.safetensors", folder / "rank-9-0.safetensors"),
            "not in the manifest",
        ),
        (lambda folder: flip_a_byte(folder / "state.json"), "state.json does not match"),
        (lambda folder: (folder / "manifest.json").write_text("{"), "not valid JSON"),
        (lambda folder: (folder / "manifest.json").unlink(), "cannot be read"),
    ],
)
def test_damage_is_found(checkpointer, harm, words):
    checkpointer.save(3, [])
    folder = checkpointer.run.checkpoints / "step-3"
    assert damage_in(folder, "this run") == []
    assert damage_in(folder, "another") == ["it belongs to another run"]
    harm(folder)
    assert words in damage_in(folder, "this run")[0]


def test_a_file_that_cannot_be_read_just_now_is_not_taken_for_damage(checkpointer):
    checkpointer.save(3, [])
    shard = checkpointer.run.checkpoints / "step-3" / "rank-0-00000.safetensors"
    shard.unlink()
    shard.symlink_to("/proc/self/mem")  # reading its start gives an I/O error
    with pytest.raises(BadInput, match="Input/output error"):
        damage_in(shard.parent, "this run")


def test_a_newer_format_is_refused_and_not_taken_for_damage(checkpointer):
    checkpointer.save(3, [])
    manifest = checkpointer.run.checkpoints / "step-3" / "manifest.json"
    manifest.write_text(json.dumps({"format_version": 2}))
    with pytest.raises(NewerFormat):
        damage_in(manifest.parent, "this run")


def test_old_ones_go_only_once_a_new_one_is_whole(checkpointer):
    for step in (1, 2, 10):
        checkpointer.save(step, [])
    assert steps_in(checkpointer.run.checkpoints) == [10, 2]
    checkpointer.export_bytes = shutil.disk_usage(checkpointer.run.root).total
    checkpointer.save(11, [])
    assert steps_in(checkpointer.run.checkpoints) == [10, 2]
    assert "no checkpoint was saved at step 11" in checkpointer.run.events.read_text()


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


def test_a_stop_keeps_no_room_for_the_model_and_says_so_if_it_cannot_save(checkpointer):
    checkpointer.export_bytes = shutil.disk_usage(checkpointer.run.root).total
    checkpointer.save(1, [], is_stopping=True)
    assert steps_in(checkpointer.run.checkpoints) == [1]
    checkpointer.parameters = checkpointer.export_bytes
    with pytest.raises(NoResources, match="no checkpoint was saved at step 2"):
        checkpointer.save(2, [], is_stopping=True)
