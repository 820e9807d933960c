"""Runs the real `scorewright` command, and reads what it leaves."""

import hashlib
import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests" / "stored" / "format-1"
RELEASED = ROOT / "tests" / "stored" / "0.1.0"
COMMAND = [sys.executable, "-P", "-m", "harness"]
STAGES = ("harness.supervisor", "prepare", "train", "rank")
USERS_ENVIRONMENT = dict(os.environ)


def hermetic_settings(folder):
    return {
        "CUDA_VISIBLE_DEVICES": "",
        "DOCKER_HOST": f"unix://{folder}/no-engine.sock",
        "HF_HUB_OFFLINE": "1",
        "PYTHONPATH": str(ROOT),
        "SCOREWRIGHT_CACHE": str(folder / "cache"),
        "SCOREWRIGHT_LOCK_DIR": str(folder / "locks"),
    }


def users(*names):
    """Gives these variables back the values that they had before the tests began."""
    return {name: USERS_ENVIRONMENT.get(name) for name in names}


def environment(changes):
    return {name: str(value) for name, value in (os.environ | (changes or {})).items() if value is not None}


def start(*arguments, cwd=None, env=None, command=COMMAND, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
    return subprocess.Popen(
        [*command, *map(str, arguments)], cwd=cwd, env=environment(env), text=True, **pipes, **options
    )


def finish(process, expect=0, timeout=900):
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == expect, f"exit {process.returncode}\n{stdout}\n{stderr}"
    assert "Traceback" not in stderr
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def scorewright(*arguments, expect=0, **options):
    return finish(start(*arguments, **options), expect)


def checkout_of(commit, folder):
    exported = subprocess.run(["git", "-C", ROOT, "archive", commit], capture_output=True)
    if exported.returncode:
        pytest.skip(f"needs the git history back to {commit}")
    folder.mkdir(exist_ok=True)
    subprocess.run(["tar", "-x", "-C", folder], input=exported.stdout, check=True)
    return folder


def wait_until(condition, process=None, seconds=180, pause=0.01):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert process is None or process.poll() is None, process.communicate()
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)
    return result


def arguments_of(process):
    """Those of a supervisor or a trainer, from the run folder on. The next is the node."""
    words = process.cmdline()
    return words[next((index for index, word in enumerate(words) if word in STAGES), len(words)) + 1 :]


def processes_of(run, word):
    """The live processes of one run folder whose arguments hold this word, in a container or not."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            arguments = arguments_of(process) if word in process.cmdline() else None
            if arguments and Path(f"/proc/{process.pid}/root{arguments[0]}").samefile(run):
                found.append(process)
    return found


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def steps_done(run):
    path = run / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def weights_of(run):
    weights = {path.name: sha256(path) for path in (run / "model").glob("*.safetensors")}
    assert weights
    return weights


def losses_of(run):
    return [(row["step"], row["loss"], row["grad_norm"]) for row in lines_of(run / "metrics.jsonl")]


def receipt_of(run):
    return json.loads((run / "receipt.json").read_text())


def record_of(run):
    return receipt_of(run)["predicate"]["scorewright_run"]


def evaluation_of(run):
    return json.loads((run / "eval.json").read_text())


def assert_valid_receipts(*runs):
    import jsonschema  # `make test-gpu` may run where there is none

    schema = json.loads((ROOT / "docs" / "reference" / "receipt.schema.json").read_text())
    for run in runs:
        jsonschema.validate(receipt_of(run), schema)


def edit_receipt(run, change):
    """As a forger would: `change` edits it, and every subject then gets the hash that its file has now."""
    receipt = receipt_of(run)
    change(receipt)
    for subject in receipt["subject"]:
        subject["digest"]["sha256"] = sha256(run / subject["name"])
    for folder in (run, run / "model"):
        (folder / "receipt.json").write_text(json.dumps(receipt))
