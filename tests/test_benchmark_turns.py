"""Real processes take turns."""

import signal
import subprocess
import sys
from itertools import groupby

import psutil
import pytest

from benchmarks.measuring import running
from benchmarks.turns import Run, take_turns

# The work is done by a grandchild in a session of its own, as a rank's is.
PARENT = "import subprocess, sys; subprocess.run([sys.executable, *sys.argv[1:]], start_new_session=True)"
WORKER = """
import pathlib, sys, time
folder, name, updates = pathlib.Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
for update in range(updates):
    for _ in range(100):
        time.sleep(0.005)
        with (folder / "ticks").open("a") as ticks:
            ticks.write(f"{name}{update} ")
    with (folder / name).open("a") as progress:
        progress.write("\\n")
"""


def run(folder, name, updates, processes):
    def start(on_start):
        with subprocess.Popen([sys.executable, "-c", PARENT, "-c", WORKER, folder, name, str(updates)]) as process:
            processes.append(psutil.Process(process.pid))
            on_start(process.pid)
        return {"name": name, "seconds": "its own"}

    return Run(start, folder / name)


def test_one_run_works_at_a_time_and_they_alternate_within_an_update(tmp_path):
    found = take_turns([run(tmp_path, name, 3, []) for name in "ab"], 3)
    ticks = (tmp_path / "ticks").read_text().split()
    turns = [tick for tick, _ in groupby(ticks)]
    assert len(ticks) == 600 and len(turns) < 100 and turns.count("a2") > 1 < turns.count("b2")
    assert [(each["name"], len(each["seconds"])) for each in found] == [("a", 3), ("b", 3)]


def test_a_run_that_ends_early_leaves_no_other_asleep(tmp_path):
    processes = []
    with pytest.raises(SystemExit, match="after only 1 updates"):
        take_turns([run(tmp_path, "a", 3, processes), run(tmp_path, "b", 1, processes)], 3)
    assert "a2" not in (tmp_path / "ticks").read_text()
    assert [each.is_running() for each in processes] == [False, False]


def test_an_interrupted_benchmark_ends_the_side_that_is_running(tmp_path):
    sleeper = [sys.executable, "-c", "import time; time.sleep(20)"]
    with pytest.raises(KeyboardInterrupt), running(sleeper, tmp_path, None) as process:
        raise KeyboardInterrupt
    assert process.wait() == -signal.SIGTERM
