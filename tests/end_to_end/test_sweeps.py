"""`train --vary` and `--seeds`, and what follows: `resume`, `stop`, `logs` and `compare`."""

import json
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.calling import call, call_json, launch_json
from tests.support.command import (
    COMMAND,
    evaluation_of,
    finish,
    processes_of,
    record_of,
    scorewright,
    start,
    wait_until,
    weights_of,
)
from tests.support.data import STUDY
from tests.support.errors import assert_refused
from tests.support.faults import kill_everything, wait_for_step

SETTINGS = [each for each in STUDY if not each.startswith("optimizer.lr")]
GRID = ["train", "cm", *SETTINGS, "train.max_steps=60", "--vary", "optimizer.lr=1e-3,1e-2", "--seeds", "1,2"]
NAMES = [f"lr-{lr}/seed-{seed}" for lr in ("1e-3", "1e-2") for seed in (1, 2)]


def statuses(folder):
    return [each["status"] for each in call_json("runs", folder, "--sort", "name")]


def test_a_detached_sweep_is_followed_and_its_run_is_the_one_that_train_gives(copy):
    started = launch_json("train", "cm", *SETTINGS, "--vary", "optimizer.lr=1e-3", "--out", "sweep", "--detach")
    assert started == {"run": str(copy / "sweep"), "status": "running", "runs": [str(copy / "sweep/lr-1e-3")]}
    assert_refused(call("eval", "sweep/lr-1e-3", "--data", "eval.jsonl", "--json", expect=[2]), "run_is_live")
    followed = call("logs", "sweep", "--follow", expect=[0]).stdout
    assert "lr-1e-3: step 6/6  loss" in followed and "sweep/lr-1e-3  finished" in followed
    assert weights_of(copy / "sweep/lr-1e-3") == weights_of(copy / "run")
    own = call("logs", "sweep/lr-1e-3", expect=[0]).stdout
    assert "step 6/6  loss" in own and "\nAccuracy  " in own and "[INFO]" not in own and "\n}" not in own
    assert "[INFO]" in call("logs", "sweep/lr-1e-3", "--all", expect=[0]).stdout
    assert call("logs", "sweep/lr-1e-3", "-n", 1, expect=[0]).stdout.startswith("Next ")
    assert "nothing was changed" in call("resume", "sweep", expect=[0]).stdout


@pytest.mark.slow
def test_a_grid_killed_in_its_second_run_resumes_to_the_unbroken_weights_and_compare_agrees_with_eval(copy, browser):
    whole = scorewright(*GRID, "--out", "whole", env={"SCOREWRIGHT_CACHE": copy / "cache"})
    assert whole.stderr.count("Tokenizing") == 1 and whole.stderr.count("come from the cache") == 3
    process = start(*GRID, "--out", "broken")
    wait_for_step(copy / "broken" / NAMES[1], 10, process)
    for supervisor in processes_of(copy / "broken", "harness.supervisor"):
        supervisor.kill()
    kill_everything(copy / "broken" / NAMES[1], process)
    assert statuses("broken") == ["planned", "planned", "finished", "died"]
    (copy / "broken").rename(copy / "moved")
    assert launch_json("resume", "moved")["status"] == "finished"
    for name in NAMES:
        assert weights_of(copy / "moved" / name) == weights_of(copy / "whole" / name)
        scorewright("verify", copy / "moved" / name)
    assert [len(record_of(copy / "moved" / name)["legs"]) for name in NAMES] == [1, 2, 1, 1]

    compared = call_json("compare", "moved")
    assert all(list(each["differs"]) == ["optimizer.lr", "train.seed"] for each in compared["runs"])
    assert "Best: optimizer.lr=" in call("compare", "moved", "--report", "page.html").stdout
    assert "lr-1e-2/seed-2" in browser.check_page(copy / "page.html", ".answer", images=4)
    entries = sorted(compared["runs"], key=lambda each: each["difference"] is not None)
    evaluated = launch_json("eval", *(each["run"] for each in entries), "--data", "eval.jsonl")
    for entry, model in zip(entries, evaluated["models"], strict=True):
        for key in ("accuracy", "interval", "sign_accuracy", "score_mean"):
            assert entry["metrics"][key] == pytest.approx(model[key], abs=1e-5)
        assert entry["metrics"]["intervals"]["sign_accuracy"] == pytest.approx(model["sign_interval"])
    for entry, comparison in zip(entries[1:], evaluated["comparisons"], strict=True):
        assert entry["difference"]["interval"] == pytest.approx(comparison["interval"])


@pytest.mark.slow
def test_a_stopped_sweep_starts_nothing_more_and_resumes_into_the_same_wandb_project_and_group(copy):
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": copy}
    command = ["train", "cm", *STUDY, "train.max_steps=150", "--seeds", "1,2", "--wandb", "my-project"]
    process = start(*command, "--out", "my-sweep", "--json", env=offline)
    wait_for_step(copy / "my-sweep/seed-1", 2, process)
    (running, queued) = call_json("runs", "my-sweep")
    assert running["seconds_left"] > 0 and queued["status"] == "queued"
    assert_refused(scorewright("resume", "my-sweep", "--json", expect=2), "run_is_live")
    assert "scorewright resume my-sweep" in scorewright("stop", "my-sweep").stdout
    assert json.loads(finish(process, expect=4).stdout)["status"] == "stopped"
    assert statuses("my-sweep") == ["stopped", "planned"]
    scorewright("resume", "my-sweep/seed-1", env=offline)
    assert_refused(
        scorewright("eval", "my-sweep", "--data", "eval.jsonl", "--json", expect=2), "run_unfinished", "1 of the 2 runs"
    )
    rows = (copy / "train.jsonl").read_text()
    (copy / "train.jsonl").write_text(rows.replace("zebra", "horse"))
    assert_refused(scorewright("resume", "my-sweep", "--json", env=offline, expect=2), "changed_in_sweep")
    (copy / "train.jsonl").write_text(rows)
    scorewright("resume", "my-sweep", env=offline)
    sent = {path: path.read_bytes() for path in copy.glob("my-sweep/seed-*/wandb/offline-run-*/*.wandb")}
    assert len(sent) == 3
    for path, content in sent.items():
        assert all(word.encode() in content for word in ("my-project", "my-sweep", path.parents[2].name))


@pytest.mark.slow
def test_a_diverged_run_fails_alone_and_a_refused_sweep_leaves_nothing(copy):
    done = scorewright("train", "cm", *SETTINGS, "--vary", "optimizer.lr=1e30,1e-3", "--out", "sweep", expect=1)
    assert "error: lr-1e30: " in done.stderr and statuses("sweep") == ["finished", "failed"]
    assert evaluation_of(copy / "sweep/lr-1e-3") == evaluation_of(copy / "run")
    (copy / "train.jsonl").write_text((copy / "train.jsonl").read_text() + "{broken\n")
    refused = json.loads(scorewright(*GRID, "--out", "new/sweep", "--json", expect=2).stdout)
    assert (refused["run"], refused["status"]) == (None, "refused") and not (copy / "new").exists()


@pytest.mark.slow
def test_runs_go_side_by_side_on_the_idle_gpus_and_the_rest_queue(copy, nvml):
    """No rank can train on a stand-in GPU, so each run is frozen as it starts, and fails once it is let go."""
    env = nvml.has({}, {"pid": 1, "used": 50000}, {})
    process, frozen = start(*GRID, "--gpus", 1, "--runtime", "venv", "--out", "sweep", env=env), []
    try:
        for name in NAMES[:2]:
            wait_until(lambda name=name: (copy / "sweep" / name).exists(), process)
            frozen += wait_until(
                lambda name=name: [
                    each for each in processes_of(copy / "sweep" / name, "train") if "trainer" in each.cmdline()
                ],
                process,
            )
            frozen[-1].send_signal(signal.SIGSTOP)
        with pytest.raises(AssertionError, match="never happened"):
            wait_until(lambda: (copy / "sweep" / NAMES[2]).exists(), process, seconds=6)
    finally:
        for each in frozen:
            with suppress(psutil.NoSuchProcess):
                each.resume()
    process.communicate(timeout=600)
    gpus = [record_of(copy / "sweep" / name)["legs"][0]["nodes"][0]["declared"]["gpus"][0]["index"] for name in NAMES]
    assert {*gpus[:2]} == {*gpus} == {0, 2}


@pytest.mark.slow
@pytest.mark.parametrize("streams", ["", "2>&1"])
def test_a_closed_pipe_does_not_make_a_finished_run_look_failed(copy, streams):
    script = f'"$@" {streams} | true; exit ${{PIPESTATUS[0]}}'
    command = ["bash", "-c", script, "-", *COMMAND]
    assert subprocess.run([*command, "train", "cm", *STUDY, "--out", "piped"], check=False).returncode == 0
    assert record_of(copy / "piped")["status"] == "finished"
    assert subprocess.run([*command, "verify", "piped"], check=False).returncode == 141


@pytest.mark.slow
def test_detached_seeds_have_all_begun_when_the_command_returns(copy):
    started = launch_json("train", "cm", *STUDY, "--seeds", "1,2", "--out", "both", "--detach")
    assert all(record_of(Path(run))["steps_planned"] == 6 for run in started["runs"])
    scorewright("logs", "both", "--follow")
    assert statuses("both") == ["finished"] * 2
