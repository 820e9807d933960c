import os
import pty
import select
import shlex
import shutil
import subprocess

import pytest

from tests.support.calling import call
from tests.support.command import COMMAND, wait_until


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("sc", "words score"),
        ("archive p", "words pack"),
        ("train ", "words cm dpo grpo ppo rm sft"),
        ("train --gpus 2 --wait s", "words sft"),
        ("train rm --reci", "words --recipe"),
        ("train rm --recipe smol", "paths smollm2-135m smolvlm-256m"),
        ("train rm --runtime=v", "words --runtime=venv"),
        ("train rm optimizer.l", "words optimizer.lr="),
        ("train rm optimizer.schedule=c", "words optimizer.schedule=constant optimizer.schedule=cosine"),
        ("train rm data.train=", "paths"),
        ("resume run optimizer.", "words"),
        ("score ", "paths"),
        ("score run data.w", "paths data.where="),
        ("score run --out ", "paths"),
        ("generate run generation.t", "paths generation.temperature= generation.top_p="),
    ],
)
def test_the_words_that_fit_are_offered(line, expected):
    assert (
        call("completion", "bash", "--complete", "--", *line.split(" "), expect=[0]).stdout.split() == expected.split()
    )


SHELLS = {
    "bash": (["--norc", "-i"], 'eval "$(scorewright completion bash)"'),
    "zsh": (["-f", "-i"], 'autoload -U compinit; compinit -u -D; eval "$(scorewright completion zsh)"'),
    "fish": (["--no-config", "-i"], "scorewright completion fish | source"),
}
TYPED = {
    "tra\tgr\t--reci\tsmoll\t": "train grpo --recipe smollm2-135m",
    "train rm optimizer.sch\tli\tdata.tra\tfol\tpa\t": "train rm optimizer.schedule=linear data.train=folder/pairs.csv",
    "train rm lora.quantize=\t--recipe my\t": "train rm lora.quantize=nf4 --recipe my recipe.yaml",
    "score fol\t data.wh\tx --data=fol\tpa\t--out fol\tpa\t": (
        "score folder data.where=x --data=folder/pairs.csv --out folder/pairs.csv"
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes_in_a_real_shell(tmp_path, shell):
    if not shutil.which(shell):
        pytest.skip(f"needs {shell}")
    for name in ("bin/scorewright", "folder/pairs.csv", "my recipe.yaml", "entered"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch(0o755)
    # Only `completion` runs. Any other line is recorded as the shell passed it.
    real = f'[ "$1" = completion ] && exec {shlex.join(COMMAND)} "$@"'
    (tmp_path / "bin/scorewright").write_text(f'#!/bin/sh\n{real}\necho "$*" >> entered\n')
    (options, setup), (terminal, theirs) = SHELLS[shell], pty.openpty()
    env = os.environ | {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "HOME": str(tmp_path), "TERM": "dumb"}
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    process = subprocess.Popen(["setsid", "--ctty", shell, *options], cwd=tmp_path, env=env, **streams)

    def entered():
        while select.select([terminal], [], [], 0)[0]:
            os.read(terminal, 1 << 16)
        return (tmp_path / "entered").read_text().replace("folder/ ", "folder ").splitlines()

    try:
        os.write(terminal, f"{setup}; scorewright ready\n".encode())
        wait_until(entered, seconds=60)
        for count, (typed, expected) in enumerate(TYPED.items(), start=2):
            os.write(terminal, f"scorewright {typed}\n".encode())
            wait_until(lambda count=count: len(entered()) == count, seconds=60)
            assert entered()[-1] == expected
    finally:
        process.kill()
        process.wait()
        os.close(terminal)
        os.close(theirs)
