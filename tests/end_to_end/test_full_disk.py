"""A real disk that fills at each moment of a run."""

import shutil
import subprocess
import threading
from contextlib import contextmanager, suppress

import pytest

from tests.support.command import finish, losses_of, record_of, scorewright, start, wait_until, weights_of
from tests.support.errors import assert_refused
from tests.support.faults import freeze_while, is_saving, ranks_of, supervisor_of, wait_for_step, wait_until_dead

pytestmark = pytest.mark.xdist_group("command")
SHORT = ["train.max_steps=30", "checkpoint.every_steps=4", "checkpoint.keep_best=false", "--cpu-ranks", 1]


@pytest.fixture
def disk(tmp_path):
    (folder := tmp_path / "disk").mkdir()
    if not shutil.which("mount") or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=24m", "x", folder]).returncode:
        pytest.skip("needs the right to mount a small file system")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture(scope="module")
def expected(command, tmp_path_factory):
    run = tmp_path_factory.mktemp("expected") / "run"
    scorewright(*command, *SHORT, "--out", run)
    return run


@contextmanager
def filled(disk, keeps_filling=False):
    """With `keeps_filling`, another program takes whatever is freed."""
    has_ended = threading.Event()
    with (disk / "filler").open("wb", buffering=0) as filler:

        def fill():
            with suppress(OSError):
                while filler.write(bytes(1 << 20)):
                    pass

        def keep_filling():
            while keeps_filling and not has_ended.wait(0.0005):
                fill()

        fill()
        (thread := threading.Thread(target=keep_filling)).start()
        try:
            yield
        finally:
            has_ended.set()
            thread.join()
    (disk / "filler").unlink()


def in_a_line_of(name):
    """Freezes the rank, leaves this file room for a part of a line, and the others plenty."""

    def freeze(run, process):
        freeze_while(run, lambda: not any(run.glob("checkpoints/.step-*")), process)
        for path in (run / "metrics.jsonl", run / "train.log", *run.glob(".work/*/events.jsonl")):
            if path.name == name:
                with path.open("ab") as file:
                    file.write(b" " * ((-path.stat().st_size - 20) % 4096))
            else:
                subprocess.run(["fallocate", "--keep-size", "--length", "1M", path], check=True)
        return ranks_of(run)[0]

    return freeze


def in_a_checkpoint(run, process):
    freeze_while(run, lambda: is_saving(run), process)
    return ranks_of(run)[0]


def in_the_export(run, process):
    freeze_while(run, lambda: any(run.glob(".work/*/model")), process)
    return ranks_of(run)[0]


def before_the_receipt(run, process):
    (supervisor := supervisor_of(run)).suspend()
    wait_until(lambda: (run / "model").is_dir() and not ranks_of(run), process)
    for folder in run.glob(".work/*/source"):  # deleting it would make room
        shutil.rmtree(folder)
    return supervisor


MOMENTS = {
    "events": in_a_line_of("events.jsonl"),
    "metrics": in_a_line_of("metrics.jsonl"),
    "checkpoint": in_a_checkpoint,
    "export": in_the_export,
    "receipt": before_the_receipt,
}


def fill_at(moment, run, command, keeps_filling=False):
    process = start(*command, *SHORT, "--out", run, "--json")
    wait_for_step(run, 6, process)
    frozen = MOMENTS[moment](run, process)
    saved = max(int(path.name[5:]) for path in run.glob("checkpoints/step-*"))
    with filled(run.parent, keeps_filling):
        frozen.resume()
        done = finish(process, expect=3)
    assert_refused(done, "full_disk", "scorewright resume")
    assert "died" not in done.stderr
    wait_until_dead(run)
    assert (run / "checkpoints" / f"step-{saved}").is_dir()
    return saved


def test_the_cause_is_named_when_an_event_is_cut_short(command, disk):
    fill_at("events", disk / "run", command)
    assert record_of(disk / "run")["legs"][-1]["exit_code"] == 3


@pytest.mark.slow
@pytest.mark.parametrize("keeps_filling", [False, True])
@pytest.mark.parametrize("moment", MOMENTS)
def test_it_resumes_to_the_same_bits_once_there_is_room(command, expected, disk, moment, keeps_filling):
    run = disk / "run"
    saved = fill_at(moment, run, command, keeps_filling)
    with filled(disk, keeps_filling):
        assert_refused(scorewright("resume", run, "--json", expect=3), "full_disk")
    assert "damaged" not in scorewright("resume", run).stderr
    assert record_of(run)["legs"][-1]["start_step"] >= saved
    assert weights_of(run) == weights_of(expected) and losses_of(run) == losses_of(expected)
    scorewright("verify", run)


@pytest.mark.slow
@pytest.mark.parametrize("free_bytes", [0, 20_000])
def test_a_run_that_cannot_begin_leaves_its_folder_free(command, disk, free_bytes):
    (disk / "spare").write_bytes(bytes(free_bytes))
    with filled(disk):
        (disk / "spare").unlink()
        assert "disk" in scorewright(*command, *SHORT, "--ignore-estimates", "--out", disk / "run", expect=3).stderr
    assert not any(disk.iterdir())


@pytest.mark.slow
def test_a_sweep_names_the_cause_too(command, disk):
    process = start(*command, *SHORT, "--seeds", "1,2", "--out", disk / "sweep")
    wait_for_step(disk / "sweep" / "seed-1", 6, process)
    with (disk / "sweep" / ".work" / "events.jsonl").open("ab") as events:
        events.write(b"\n" * (-events.tell() % 4096))
        events.flush()
        with filled(disk, keeps_filling=True):
            assert "the disk is full" in finish(process, expect=3).stderr
    scorewright("resume", disk / "sweep")
    assert all(record_of(disk / "sweep" / f"seed-{seed}")["status"] == "finished" for seed in (1, 2))
