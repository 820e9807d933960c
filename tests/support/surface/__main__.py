"""Records the surface of a checkout: python -m tests.support.surface CHECKOUT FILE"""

import json
import os
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from tests.support.command import hermetic_settings, scorewright, write_lines
from tests.support.surface import QUICK, SLOW, collect
from tests.support.surface.calling import ONE_CORE, command_tree
from tests.support.surface.lines import is_refined
from tests.support.surface.samples import pair, write_data


def make_study(folder):
    """Builds what the `study` fixture does, but by commands alone, so that any checkout can."""
    with chdir(folder):
        write_data()
        common = ["data.train=train.jsonl", "train.epochs=1", "train.batch_rows=4", "train.precision=fp32", *ONE_CORE]
        scorewright("train", "sft", *common, "data.eval_fraction=0", "--out", "first")
        ours = shutil.ignore_patterns("receipt.json", "scorewright.json", "README.md")
        shutil.copytree("first/model", "base", ignore=ours)
        write_lines(Path("eval.jsonl"), [pair(8), pair(9)])
        scorewright("keygen", "--out", "key")
        signed = ["--out", "run", "--sign-key", "key"]
        scorewright("train", "cm", "model.source=base", "data.eval=eval.jsonl", *common, *signed)
    return folder


def record(checkout, target):
    sys.path.insert(0, str(checkout))
    surface = {}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(hermetic_settings(Path(scratch)), PYTHONPATH=str(checkout))
        command_tree()
        assert Path(sys.modules["harness.cli.main"].__file__).is_relative_to(checkout), f"{checkout} is no checkout"
        study = make_study(Path(tempfile.mkdtemp(dir=scratch)))
        for name in QUICK | SLOW:
            lines = collect(name, study, tempfile.mkdtemp(dir=scratch))
            surface[name] = sorted(line for line in lines if not is_refined(line, lines))
            print(f"{name}: {len(surface[name])} lines", flush=True)
    target.write_text(json.dumps(surface, indent=1) + "\n")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    record(*(Path(word).resolve() for word in sys.argv[1:]))
