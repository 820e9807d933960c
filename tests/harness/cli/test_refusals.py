import json
import shutil
import subprocess
import sys

import pytest

from tests.support.command import STORED, receipt_of, scorewright, write_lines
from tests.support.errors import assert_refused


@pytest.mark.parametrize(
    ("arguments", "code", "cause", "places"),
    [
        (["train.epoch=1"], 2, "unknown_key", ["train.epochs"]),
        (["data.train=missing.jsonl"], 2, "no_such_file", ["missing.jsonl"]),
        (["data.train=odd.jsonl"], 2, "no_layout", ["\\x1b[2Jwipe"]),
        (["data.train=good.jsonl", "data.eval=good.jsonl"], 2, "file_in_both_splits", ["good.jsonl"]),
        (["model.source=t5", "--cpu-ranks", "1"], 2, "unknown_architecture", ["t5"]),
        (["data.train=good.jsonl", "data.revision=abc"], 2, "revision_of_folder", ["data.revision"]),
        (
            ["data.eval=null", "data.eval_fraction=0", "checkpoint.keep_best=true"],
            2,
            "needs_eval_data",
            ["checkpoint.keep_best"],
        ),
        (["--out", "t5"], 2, "output_exists", ["t5"]),
        (["--recipe", "nope"], 2, "no_such_recipe", ["nope", "smollm2-135m"]),
        (["--runtime", "docker"], 3, "no_engine", []),
        (["--nodes", "2"], 2, "incomplete_node_flags", ["--node-rank"]),
    ],
)
def test_bad_input_is_explained_and_leaves_nothing(tmp_path, arguments, code, cause, places):
    (tmp_path / "t5").mkdir()
    (tmp_path / "t5" / "config.json").write_text('{"model_type": "t5"}')
    write_lines(tmp_path / "odd.jsonl", [{"\x1b[2Jwipe": 1}])
    write_lines(tmp_path / "good.jsonl", [{"prompt": "Q", "chosen": "a", "rejected": "b"}])
    before = sorted(tmp_path.rglob("*"))
    done = scorewright("train", "rm", *arguments, "--json", cwd=tmp_path, expect=code)
    assert_refused(done, cause, *places)
    assert "\x1b" not in done.stderr
    assert json.loads(done.stdout).items() >= {"run": None, "status": "refused"}.items()
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("name", "content", "cause", "places"),
    [
        ("tokenizer.json", None, "no_tokenizer", []),
        ("model.safetensors", None, "no_weights", []),
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1", "lfs_pointer", ["model.safetensors"]),
        ("config.json", '{"model_type": "llama", "num_attention_heads": 0}', "bad_config", ["num_attention_heads: 0"]),
    ],
)
def test_a_broken_model_folder_is_refused_before_any_runtime_is_built(tmp_path, name, content, cause, places):
    folder = shutil.copytree(STORED, tmp_path / "stored")
    (folder / "base" / name).write_text(content) if content else (folder / "base" / name).unlink()
    done = scorewright(
        "train", "rm", "model.source=base", "data.train=train.jsonl", "--cpu-ranks", 1, "--json", cwd=folder, expect=2
    )
    assert_refused(done, cause, *places)
    assert "runtime" not in done.stderr


def test_one_broken_receipt_hides_no_other_run(tmp_path):
    good, bad = (shutil.copytree(STORED / "run", tmp_path / name) for name in ("good", "bad"))
    (good / "eval.json").write_text("{}")
    receipt = receipt_of(bad)
    receipt["predicate"]["scorewright_run"]["legs"] = []
    (bad / "receipt.json").write_text(json.dumps(receipt))
    done = scorewright("runs", tmp_path, "--json")
    assert [each["status"] for each in json.loads(done.stdout)] == ["unreadable", "stopped"]
    assert "not a complete Scorewright receipt" in done.stderr
    assert_refused(scorewright("resume", bad, "--json", expect=2), "damaged_receipt", "receipt.json")


def test_help_imports_nothing_heavy():
    imported = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "harness", "--help"], capture_output=True, text=True
    )
    names = {line.split("|")[-1].strip() for line in imported.stderr.splitlines()}
    assert "typer" in names and not names & {"pydantic", "docker", "pyarrow", "huggingface_hub", "PIL"}
