import json
import shutil
from types import SimpleNamespace

import pytest
import torch

from core.base.errors import NoResources
from core.base.upgrade import NewerFormat
from core.recipe.schema import Recipe
from core.rows.schedule import Schedule
from core.stored.checkpoint import checkpoint_steps, verify_checkpoint
from core.stored.run_folder import RunFolder
from tests.support.errors import refused
from tests.support.faults import flip_a_byte
from tests.support.jobs import train_job
from trainer.engine.shards import ParameterShard
from trainer.runtime.heartbeat import Heartbeat
from trainer.training.checkpointer import Checkpointer


def checkpoint_problems(folder, run):
    return verify_checkpoint(folder.parent, 3, run).problems


@pytest.fixture
def checkpointer(tmp_path):
    run = RunFolder(tmp_path)
    run.work.mkdir(parents=True)
    run.metrics.touch()
    alone = SimpleNamespace(
        rank=0,
        count=1,
        is_first=True,
        heartbeat=Heartbeat(),
        sum=lambda each: each,
        gather=lambda each: [each],
        any=bool,
    )
    shards = [ParameterShard("weight", 0, tuple(torch.randn(3, 100)))]
    job = train_job("rm", Recipe(), invocation="this run")
    algorithm = SimpleNamespace(state_dict=dict)
    state = SimpleNamespace(shards=lambda: shards, parameters=100, evaluations=[], optimizers={}, algorithm=algorithm)
    return Checkpointer(job, run, alone, Schedule(Recipe(), 100), state, export_bytes=0)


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
    checkpointer.save(3)
    folder = checkpointer.run.checkpoints / "step-3"
    assert checkpoint_problems(folder, "this run") == []
    assert checkpoint_problems(folder, "another") == ["it belongs to another run"]
    harm(folder)
    assert words in checkpoint_problems(folder, "this run")[0]


def test_a_file_that_cannot_be_read_just_now_is_not_taken_for_damage(checkpointer):
    checkpointer.save(3)
    shard = checkpointer.run.checkpoints / "step-3" / "rank-0-00000.safetensors"
    shard.unlink()
    shard.symlink_to("/proc/self/mem")  # reading its start gives an I/O error
    with refused("unreadable", shard.name):
        checkpoint_problems(shard.parent, "this run")


def test_a_newer_format_is_refused_and_not_taken_for_damage(checkpointer):
    checkpointer.save(3)
    manifest = checkpointer.run.checkpoints / "step-3" / "manifest.json"
    manifest.write_text(json.dumps({"format_version": 2}))
    with pytest.raises(NewerFormat):
        checkpoint_problems(manifest.parent, "this run")


def test_old_ones_go_only_once_a_new_one_is_whole(checkpointer):
    for step in (1, 2, 10):
        checkpointer.save(step)
    assert checkpoint_steps(checkpointer.run.checkpoints) == [10, 2]
    checkpointer.export_bytes = shutil.disk_usage(checkpointer.run.root).total
    checkpointer.save(11)
    assert checkpoint_steps(checkpointer.run.checkpoints) == [10, 2]
    assert "no checkpoint was saved at step 11" in checkpointer.run.events.read_text()


def test_a_stop_keeps_no_room_for_the_model_and_says_so_if_it_cannot_save(checkpointer):
    checkpointer.export_bytes = shutil.disk_usage(checkpointer.run.root).total
    checkpointer.save(1, is_stopping=True)
    assert checkpoint_steps(checkpointer.run.checkpoints) == [1]
    checkpointer.state.parameters = checkpointer.export_bytes
    with refused("full_disk", "step 2", kind=NoResources):
        checkpointer.save(2, is_stopping=True)
