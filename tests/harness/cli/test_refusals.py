import json
import shutil
import subprocess
import sys

import pytest

from tests.support.command import STORED, receipt_of, scorewright, write_lines


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["train.epoch=1"], 2, "closest key is train.epochs"),
        (["data.train=missing.jsonl"], 2, "there is no file"),
        (["data.train=odd.jsonl"], 2, "The columns are: \\x1b[2Jwipe"),
        (["data.train=good.jsonl", "data.eval=good.jsonl"], 2, "both hold"),
        (["model.source=t5", "--cpu-ranks", "1"], 2, "architecture t5"),
        (["data.train=good.jsonl", "data.revision=abc"], 2, "the data is on disk"),
        (["data.eval=null", "data.eval_fraction=0", "checkpoint.keep_best=true"], 2, "no evaluation"),
        (["--out", "t5"], 2, "already exists"),
        (["--recipe", "nope"], 2, "smollm2-135m"),
        (["--runtime", "docker"], 3, "no Docker engine"),
        (["--nodes", "2"], 2, "go together"),
    ],
)
def test_bad_input_is_explained_and_leaves_nothing(tmp_path, arguments, code, words):
    (tmp_path / "t5").mkdir()
    (tmp_path / "t5" / "config.json").write_text('{"model_type": "t5"}')
    write_lines(tmp_path / "odd.jsonl", [{"\x1b[2Jwipe": 1}])
    write_lines(tmp_path / "good.jsonl", [{"prompt": "Q", "chosen": "a", "rejected": "b"}])
    before = sorted(tmp_path.rglob("*"))
    done = scorewright("train", "rm", *arguments, "--json", cwd=tmp_path, expect=code)
    assert words in done.stderr and "\x1b" not in done.stderr
    assert json.loads(done.stdout).items() >= {"run": None, "status": "refused"}.items()
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("tokenizer.json", None, "has no tokenizer"),
        ("model.safetensors", None, "has no weights"),
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("config.json", '{"model_type": "llama", "num_attention_heads": 0}', "num_attention_heads: 0"),
    ],
)
def test_a_broken_model_folder_is_refused_before_any_runtime_is_built(tmp_path, name, content, words):
    folder = shutil.copytree(STORED, tmp_path / "stored")
    (folder / "base" / name).write_text(content) if content else (folder / "base" / name).unlink()
    done = scorewright(
        "train", "rm", "model.source=base", "data.train=train.jsonl", "--cpu-ranks", 1, cwd=folder, expect=2
    )
    assert words in done.stderr and "runtime" not in done.stderr


def test_one_broken_receipt_hides_no_other_run(tmp_path):
    good, bad = (shutil.copytree(STORED / "run", tmp_path / name) for name in ("good", "bad"))
    (good / "eval.json").write_text("{}")
    receipt = receipt_of(bad)
    receipt["predicate"]["scorewright_run"]["legs"] = []
    (bad / "receipt.json").write_text(json.dumps(receipt))
    done = scorewright("runs", tmp_path, "--json")
    assert [each["status"] for each in json.loads(done.stdout)] == ["unreadable", "stopped"]
    assert "not a complete Scorewright receipt" in done.stderr
    scorewright("resume", bad, expect=2)


def test_help_imports_nothing_heavy():
    imported = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "harness", "--help"], capture_output=True, text=True
    )
    names = {line.split("|")[-1].strip() for line in imported.stderr.splitlines()}
    assert "typer" in names and not names & {"pydantic", "docker", "pyarrow", "huggingface_hub", "PIL"}
