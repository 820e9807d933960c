"""A small experiment with dropout, and ways to break a run of it."""

import signal
from contextlib import suppress

import psutil

from core.base.file_locks import is_locked
from tests.support.command import arguments_of, processes_of, steps_done, wait_until
from tests.support.data import text_data
from tests.support.models import build_text_model

STEPS_PER_EPOCH, STEPS = 60, 180
SHARDED = "compute.zero_stage=3"


def experiment(folder):
    """The arguments of `train`: bf16, dropout on, and shards of a few KB."""
    build_text_model("gpt_neox", folder / "base", hidden_dropout=0.1, attention_dropout=0.1)
    return [
        *(
            "train",
            "cm",
            f"model.source={folder / 'base'}",
            *text_data(folder, train=6 * STEPS_PER_EPOCH - 1, held_out=20),
        ),
        *("train.batch_rows=6", "optimizer.lr=1e-3", "compute.micro_batch_tokens=120", "compute.bucket_elements=20000"),
        *("checkpoint.every_steps=20", "checkpoint.shard_bytes=8192", "checkpoint.keep_best=true"),
        *("compute.gpus=0", "compute.threads=1"),
    ]


def ranks_of(run):
    return sorted(processes_of(run, "rank"), key=lambda process: int(process.environ()["RANK"]))


def supervisor_of(run):
    (supervisor,) = processes_of(run, "harness.supervisor")
    return supervisor


def wait_for_step(run, step, command=None):
    """Until this launch has got so far. Rows from before a resume do not count."""

    def has_reached():
        for events in run.glob(".work/*/events.jsonl"):
            with suppress(OSError):
                is_live = is_locked(events.with_name("trainer.lock"))
                if is_live and b'"event": "step"' in events.read_bytes().rpartition(b'"launched"')[2]:
                    return steps_done(run) >= step
        return False

    wait_until(has_reached, command)


def rename_while_it_trains(run, process):
    wait_for_step(run, steps_done(run) + 1, process)
    return run.rename(run.with_name("renamed"))


def freeze_while(run, is_in_the_act, command):
    """Stops rank 0 at a moment when this holds."""
    first = ranks_of(run)[0]

    def caught():
        if not is_in_the_act():
            return False
        first.suspend()
        wait_until(lambda: first.status() == psutil.STATUS_STOPPED)
        return is_in_the_act() or first.resume()

    wait_until(caught, command, pause=0.001)


def is_saving(run):
    with suppress(OSError):
        newest = max((int(path.name[5:]) for path in run.glob("checkpoints/step-*")), default=0)
        return any(int(path.parent.name[6:-8]) > newest for path in run.glob("checkpoints/.step-*.partial/rank-0-*"))
    return False


def kill_everything(run, command, node=0):
    """All of one node's processes, in a container or not."""
    everywhere = [*processes_of(run, "harness.supervisor"), *processes_of(run, "trainer")]
    victims = [psutil.Process(command.pid), *(each for each in everywhere if arguments_of(each)[1] == str(node))]
    for victim in victims:
        with suppress(psutil.NoSuchProcess):
            victim.send_signal(signal.SIGKILL)
    command.communicate()
    if node == 0:
        wait_until_dead(run)


def wait_until_dead(run):
    wait_until(lambda: not processes_of(run, "trainer") and not is_locked(run / "train.log"))
    wait_until(lambda: not any(map(is_locked, run.glob(".work/*/trainer.lock"))))


def flip_a_byte(path, position=0.5):
    content = bytearray(path.read_bytes())
    content[int(len(content) * position)] ^= 1
    path.write_bytes(content)


def newest_checkpoint(run):
    return max(run.glob("checkpoints/step-*"), key=lambda path: int(path.name[5:]), default=None)
