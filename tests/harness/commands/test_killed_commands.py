"""Commands that write a folder, when they are killed or run twice at once."""

import os
import shutil
import signal
import sys

import pytest

from harness.host.folders import refuse_used, staged
from tests.support.command import STORED, finish, scorewright, start
from tests.support.errors import assert_refused, refused

RUNS = STORED.parent / "0.1.0"
FREEZING = """
import os, signal, sys
event, ending = sys.argv.pop(1), sys.argv.pop(1)
def freeze(name, arguments):
    if name == event and str(arguments[1]).endswith(ending):
        os.kill(os.getpid(), signal.SIGSTOP)
sys.addaudithook(freeze)
from harness.cli.main import main
main()
"""
INPUTS = [f"model.source={RUNS / 'base'}", "--without", "data", "--without", "packages"]
COMMANDS = {
    "export": (["export", RUNS / "lora", "--format", "transformers"], "shutil.copyfile", "model.safetensors"),
    "bundle": (["bundle", RUNS / "lora", *INPUTS], "shutil.copyfile", "model.safetensors"),
    "pack": (["archive", "pack", RUNS / "base"], "os.rename", "archive.json"),
    "restore": (["archive", "restore", RUNS / "archive"], "os.rename", "state.json"),
}


def names_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def frozen(arguments, event, ending):
    process = start(event, ending, *arguments, command=[sys.executable, "-P", "-c", FREEZING])
    assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1]), process.communicate()
    return process


def kill(process):
    process.kill()
    finish(process, expect=-signal.SIGKILL)


@pytest.mark.parametrize(
    ("name", "exists"),
    [
        pytest.param(name, exists, marks=() if (name, exists) == ("export", False) else pytest.mark.slow)
        for name in COMMANDS
        for exists in (False, True)
    ],
)
def test_a_rerun_leaves_a_live_command_alone_and_nothing_of_a_killed_one(tmp_path, name, exists):
    (arguments, *moment), out = COMMANDS[name], tmp_path / "here" / "out"
    (out if exists else out.parent).mkdir(parents=True)
    process = frozen([*arguments, "--out", out], *moment)
    try:
        before = names_in(tmp_path)
        assert "another command is writing" in scorewright(*arguments, "--out", out, expect=2).stderr
        assert names_in(tmp_path) == before
    finally:
        kill(process)
    scorewright(*arguments, "--out", out)
    scorewright(*arguments, "--out", tmp_path / "unbroken" / "out")
    assert names_in(out.parent) == names_in(tmp_path / "unbroken")


@pytest.mark.slow
def test_a_bundle_that_is_killed_while_it_is_moved_into_place_is_completed(tmp_path):
    kill(frozen([*COMMANDS["bundle"][0], "--out", tmp_path], "os.rename", f"{tmp_path}/inputs"))
    assert not (tmp_path / "bundle.json").exists()
    assert_refused(scorewright(*COMMANDS["bundle"][0], "--out", tmp_path, "--json", expect=2), "output_exists")
    scorewright("verify", tmp_path)
    assert not any(tmp_path.glob(".*"))


def test_only_what_a_dead_command_left_is_cleared(tmp_path):
    (tmp_path / ".out.1a2b3c4d").mkdir()
    (tmp_path / ".out.1a2b3c4d" / "notes").write_text("the user's")
    (tmp_path / "used").mkdir()
    (tmp_path / "used" / "notes").write_text("the user's")
    before = names_in(tmp_path)
    with staged(tmp_path / "live") as folder:
        (folder / "weights").write_text("whole")
        for dead in (".other.scorewright-partial", "used/.scorewright-partial"):
            shutil.copytree(folder.parent, tmp_path / dead)
        with refused("output_exists"):
            refuse_used(tmp_path / "used")
    assert names_in(tmp_path) == sorted([*before, "live", "live/weights"])


def test_a_file_that_appears_meanwhile_is_not_overwritten(tmp_path):
    with refused("output_exists"), staged(tmp_path) as folder:
        for place, text in ((folder, "ours"), (tmp_path, "the user's")):
            (place / "README.md").write_text(text)
    assert names_in(tmp_path) == ["README.md"] and (tmp_path / "README.md").read_text() == "the user's"
