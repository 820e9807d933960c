"""However a run is stopped or disturbed, no finished update is lost, and the terminal says what was saved."""

import json
import os
import signal

import pytest

from tests.support.command import (
    evaluation_of,
    finish,
    processes_of,
    record_of,
    scorewright,
    start,
    steps_done,
    wait_until,
    weights_of,
    write_lines,
)
from tests.support.data import graded_rows, text_data
from tests.support.faults import (
    STEPS,
    STEPS_PER_EPOCH,
    newest_checkpoint,
    ranks_of,
    rename_while_it_trains,
    supervisor_of,
    wait_for_step,
    wait_until_dead,
)


@pytest.mark.parametrize(
    ("how", "code"),
    [("stop", 4), *(pytest.param(*each, marks=pytest.mark.slow) for each in [("ctrl-c", 130), ("sigterm", 4)])],
)
def test_each_way_to_stop_saves_a_checkpoint_first(moved, how, code):
    process = start("resume", moved, "checkpoint.every_steps=null", "--json", start_new_session=True)
    wait_for_step(moved, 1, process)
    if how == "ctrl-c":
        process.send_signal(signal.SIGINT)
    elif how == "sigterm":  # to every process, as Slurm sends it
        for each in (process, supervisor_of(moved), *processes_of(moved, "trainer")):
            each.send_signal(signal.SIGTERM)
    else:
        ranks = ranks_of(moved)
        ranks[0].suspend()  # or this short run would end while the command starts
        stopping = start("stop", moved)
        wait_until(lambda: any(moved.glob(".work/*/stop")), stopping)
        ranks[0].resume()
        assert "scorewright resume" in finish(stopping).stdout
    assert json.loads(finish(process, expect=code).stdout)["status"] == record_of(moved)["status"] == "stopped"
    assert newest_checkpoint(moved).name == f"step-{steps_done(moved)}" and steps_done(moved) < STEPS
    assert not processes_of(moved, "trainer")


@pytest.mark.slow
def test_a_second_ctrl_c_stops_at_once(moved):
    process = start("resume", moved)
    wait_for_step(moved, 1, process)
    ranks_of(moved)[0].suspend()  # so that the first can never be carried out
    process.send_signal(signal.SIGINT)
    wait_until(lambda: any(moved.glob(".work/*/stop")), process)
    process.send_signal(signal.SIGINT)
    finish(process, expect=130)
    assert record_of(moved)["status"] == "interrupted" and not processes_of(moved, "trainer")


def test_a_checkpoint_that_is_due_comes_before_the_evaluation(unbroken):
    state = json.loads((unbroken / "checkpoints" / f"step-{STEPS}" / "state.json").read_text())
    assert [each["step"] for each in state["evaluations"]] == list(range(0, STEPS, STEPS_PER_EPOCH))
    assert evaluation_of(unbroken)["step"] == STEPS


@pytest.mark.slow
def test_a_stop_does_not_wait_for_an_evaluation_and_the_resume_makes_it(command, tmp_path):
    run, held_out = tmp_path / "run", write_lines(tmp_path / "many.jsonl", graded_rows(3000, seed=2))
    command = [*command, f"data.eval={held_out}", "eval.every_steps=5", "train.max_steps=6"]
    process = start(*command, "--out", run)
    wait_for_step(run, 5, process)
    process.send_signal(signal.SIGTERM)
    assert "the newest checkpoint is of step 5." in finish(process, expect=4).stdout
    assert evaluation_of(run)["step"] == 0
    scorewright("resume", run)
    scorewright(*command, "--out", tmp_path / "unbroken")
    assert [each["step"] for each in evaluation_of(run)["history"]] == [0, 5, 6]
    assert evaluation_of(run) == evaluation_of(tmp_path / "unbroken")


@pytest.mark.slow
def test_a_stop_during_the_held_out_rows_keeps_dpos_reference(models, tmp_path):
    run, data = tmp_path / "run", text_data(tmp_path, train=16, held_out=1500)
    settings = ["train.max_steps=2", "compute.threads=1", "--cpu-ranks", 1]
    process = start("train", "dpo", f"model.source={models('llama')}", *data, *settings, "--out", run)
    wait_until(
        lambda: any("the held-out rows" in path.read_text() for path in run.glob(".work/*/events.jsonl")), process
    )
    process.send_signal(signal.SIGTERM)
    assert "Computing the reference" in finish(process, expect=4).stderr
    assert "Computing the reference" not in scorewright("resume", run).stderr


@pytest.mark.slow
def test_a_renamed_run_saves_there_when_its_supervisors_group_is_hung_up_on(moved):
    process = start("resume", moved, "checkpoint.every_steps=null")
    supervisor = wait_until(lambda: processes_of(moved, "harness.supervisor"), process)[0]
    run = rename_while_it_trains(moved, process)
    wait_for_step(run, steps_done(run) + 2, process)
    os.killpg(supervisor.pid, signal.SIGHUP)
    said = finish(process, expect=4).stdout
    assert f"the newest checkpoint is of step {steps_done(run)}. To resume: scorewright resume {run}" in said
    assert record_of(run)["status"] == "stopped" and steps_done(run) < STEPS and not moved.exists()


@pytest.mark.slow
def test_a_renamed_run_goes_on_to_the_same_bits(moved, unbroken):
    process = start("resume", moved, "--json")
    run = rename_while_it_trains(moved, process)
    done = finish(process)
    assert json.loads(done.stdout)["run"] == str(run) and f"{run}/model" in done.stderr
    assert weights_of(run) == weights_of(unbroken) and not moved.exists() and not (run / ".work").exists()
    scorewright("verify", run)
    assert str(run) in [each["run"] for each in json.loads(scorewright("runs", "--json").stdout)]


@pytest.mark.slow
def test_the_terminal_promises_no_checkpoint_when_the_trainer_died_too(moved):
    process = start("resume", moved, "checkpoint.every_steps=null")
    wait_for_step(moved, steps_done(moved) + 1, process)
    os.killpg(supervisor_of(moved).pid, signal.SIGKILL)
    said = finish(process, expect=1).stderr
    wait_until_dead(moved)
    assert "saves a checkpoint" not in said
    assert f"the newest checkpoint is of step {newest_checkpoint(moved).name[5:]}." in said
