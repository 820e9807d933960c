"""Seeded faults at random moments. Every trial must end with the unbroken run's weights and losses."""

import os
import random
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from tests.support.command import finish, losses_of, record_of, scorewright, start, wait_until, weights_of
from tests.support.faults import (
    SHARDED,
    STEPS,
    flip_a_byte,
    freeze_while,
    is_saving,
    kill_everything,
    newest_checkpoint,
    ranks_of,
    supervisor_of,
    wait_for_step,
    wait_until_dead,
)

pytestmark = pytest.mark.slow
FIRST_STEP = 105


@pytest.fixture(scope="module", params=[2, 3], ids="ZeRO-{}".format)
def stage(request):
    return request.param


@pytest.fixture(scope="module")
def halfway(command, stage, tmp_path_factory):
    run = tmp_path_factory.mktemp("halfway") / "run"
    process = start(*command, *[SHARDED] * (stage == 3), "--out", run)
    wait_for_step(run, FIRST_STEP, process)
    kill_everything(run, process)
    return run


def going(run, chance, *arguments):
    process = start("resume", run, *arguments)
    wait_for_step(run, chance.randint(FIRST_STEP, STEPS - 45), process)
    return process


def kill_a_rank(run, chance):
    process = going(run, chance, "--restarts", 1)
    chance.choice(ranks_of(run)).kill()
    assert "Restart 1 of 1" in finish(process).stderr


def kill_the_supervisor(run, chance):
    process = going(run, chance)
    supervisor_of(run).kill()
    finish(process, expect=1)


def kill_during_a_save(run, chance):
    process = going(run, chance)
    freeze_while(run, lambda: is_saving(run), process)
    kill_everything(run, process)


def kill_during_the_export(run, chance):
    process = going(run, chance)
    wait_until((run / "checkpoints" / f"step-{STEPS}").exists, process, pause=0.001)
    freeze_while(run, lambda: any(run.glob(".work/*/model")), process)
    kill_everything(run, process)
    assert not (run / "model").exists()


def truncate_a_file(run, chance):
    path = chance.choice(sorted(newest_checkpoint(run).iterdir()))
    os.truncate(path, chance.randrange(path.stat().st_size - 2))


def flip_bytes(run, chance):
    """In the newest checkpoint, or in every one."""
    for folder in chance.choice([[newest_checkpoint(run)], sorted(run.glob("checkpoints/step-*"))]):
        flip_a_byte(chance.choice(sorted(folder.glob("[rs]*"))), chance.random())


def fill_the_disk(run, chance):
    process = going(run, chance)
    with suppress(OSError), (run.parent / "filler").open("wb", buffering=0) as filler:
        while process.poll() is None:
            try:
                filler.write(bytes(1 << 20))
            except OSError:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.01)
    assert "disk is full" in finish(process, expect=3).stderr
    (run.parent / "filler").unlink()


TRIALS = {
    kill_a_rank: 7,
    kill_the_supervisor: 6,
    kill_during_a_save: 7,
    kill_during_the_export: 4,
    truncate_a_file: 10,
    flip_bytes: 12,
    fill_the_disk: 4,
}
SHARDED_TRIALS = 2
"""Of each fault."""


@pytest.mark.parametrize("fault", TRIALS, ids=lambda fault: fault.__name__)
def test_every_trial_ends_with_the_same_bits(halfway, stage, request, tmp_path, fault):
    unbroken = request.getfixturevalue("sharded" if stage == 3 else "unbroken")

    def trial(seed):
        disk = tmp_path / str(seed)
        disk.mkdir()
        if (
            fault is fill_the_disk
            and subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", disk]).returncode
        ):
            pytest.skip("needs the right to mount a small file system")
        try:
            run = shutil.copytree(halfway, disk / "run")
            fault(run, random.Random(f"{fault.__name__} {seed}"))
            wait_until_dead(run)
            said = scorewright("resume", run).stderr
            assert ("is damaged" in said) == (fault in (truncate_a_file, flip_bytes))
            assert record_of(run)["status"] == "finished"
            assert weights_of(run) == weights_of(unbroken) and losses_of(run) == losses_of(unbroken)
        finally:
            if fault is fill_the_disk:
                subprocess.run(["umount", "--lazy", disk], check=True)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(trial, range(TRIALS[fault] if stage == 2 else SHARDED_TRIALS)))
