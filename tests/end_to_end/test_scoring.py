"""One row has one score: in training's evaluation, `score`, `best-of-n` and plain transformers."""

import csv
import json
import shutil
import subprocess
import sys
from statistics import fmean

import pytest
import torch
from PIL import Image
from transformers import AutoConfig, AutoModel, AutoTokenizer, Qwen2TokenizerFast
from uv import find_uv_bin

from core.tables.files import DataFile
from harness.commands.export import export
from harness.host.pins import built_in_manifests
from harness.launch.options import DeviceOptions
from harness.report.reporter import QuietReporter
from tests.support.command import evaluation_of, lines_of, scorewright, users, write_lines
from tests.support.errors import assert_refused, refused
from tests.support.models import FAMILIES, SHAPE, scorer_from_card
from tests.support.packs import ROWS
from tests.trainer.export.test_export import exported


def near(expected):
    return pytest.approx(expected, abs=1e-5)


def test_score_keeps_every_row_and_column_in_order(study, held_out, tmp_path):
    first, scores = held_out[1]
    single = {"prompt": first["prompt"], "response": first["responses"][0], "score": "=mine", "id": "007"}
    awkward = [
        single,
        single | {"response": None},
        single | {"image": "gone.png"},
        first | {"responses": ["red " * 500, *first["responses"]]},
    ]
    write_lines(study / "many.jsonl", [row for row, _ in held_out])
    write_lines(tmp_path / "awkward.jsonl", awkward).open("a").write("{oops\n")
    data = ["--data", "many.jsonl", "--data", tmp_path / "awkward.jsonl", "--out", tmp_path / "out" / "scores.csv"]
    settings = ["--cpu-ranks", 2, "data.max_length=300", "compute.micro_batch_tokens=90", "--json"]
    summaries = json.loads(scorewright("score", "run", *data, *settings, cwd=study).stdout)["files"]
    (out,), plain = (tmp_path / "out").iterdir(), scorer_from_card(study / "run" / "model")
    found = [row for _, row in DataFile(out.name, out).records()]
    with out.open(newline="") as file:
        cells = list(csv.DictReader(file))[len(held_out)]
    assert (cells["id"], cells["input_score"], float(cells["score"])) == ("007", "'=mine", near(scores[0]))
    for (row, expected), scored in zip(held_out, found, strict=False):
        assert scored == row | {"scores": near(expected), "score_kind": "cost", "source_file": "many.jsonl"}
        image = row["image"] and Image.open(study / row["image"])
        assert [plain(row["prompt"], each, image) for each in row["responses"]] == near(expected)
    good, empty, gone, partly, garbled = found[len(held_out) :]
    assert (good["score"], good["input_score"], good["id"]) == (near(scores[0]), "=mine", "007")
    assert partly["scores"] == [None, near(scores[0]), near(scores[1])] and "too long" in partly["reasons"][0]
    for row, words in ((empty, "row 2, column response"), (gone, "no file"), (garbled, "row 5: not valid JSON")):
        assert row["score"] is None and words in row["reason"]
    assert [(each["rows"], each["unscored"]) for each in summaries] == [(40, 0), (5, 4)]
    assert summaries[0]["mean"] == near(evaluation_of(study / "run")["score_mean"])


def test_best_of_n_picks_within_the_cost_limit_and_draws_the_curve(study, held_out, opposite, tmp_path):
    write_lines(study / "candidates.jsonl", [row for row, _ in held_out])
    limit = sorted(score for _, scores in held_out for score in scores)[30] + 1e-4
    options = ["--cost", "run", "--max-cost", limit, "--gold", opposite, "--out", tmp_path / "best.jsonl", "--json"]
    done = scorewright("best-of-n", opposite, "--data", "candidates.jsonl", *options, cwd=study)
    found = json.loads(done.stdout)
    assert found["assumed_kinds"] == {opposite: "rm"} and "is assumed to be a reward model" in done.stderr
    assert found["cost_models"][0]["miss_rate"] == evaluation_of(study / "run")["miss_rate"]
    assert found["responses"] == 80 and "false alarm" in done.stderr
    for (row, costs), picked in zip(held_out, lines_of(tmp_path / "best.jsonl"), strict=True):
        assert picked["no_safe_response"] == (min(costs) > limit)
        assert picked["best_response"] == (None if min(costs) > limit else row["responses"][costs.index(min(costs))])
    assert 0 < found["no_safe_response"] < 40
    assert [point["gold"] for point in found["curve"]] == near(
        [fmean(-2 * pick(each) for _, each in held_out) for pick in (fmean, min)]
    )
    assert b"<svg" in (tmp_path / "best.curve.svg").read_bytes()
    assert found["curve_scorers"]["gold"] == {"models": [opposite], "kind": "rm"}


@pytest.mark.parametrize(
    ("arguments", "cause", "place"),
    [
        (["score", "run", "--data", "eval.jsonl", "--out", "train.jsonl"], "output_exists", "train.jsonl"),
        (["score", "nowhere", "--data", "eval.jsonl", "--out", "new"], "no_such_folder", "nowhere"),
        (["score", "run", "--data", "nothing.jsonl", "--out", "new"], "no_such_file", "--data"),
        (
            ["score", "run", "optimizer.lr=1", "--data", "eval.jsonl", "--out", "new"],
            "key_of_other_command",
            "optimizer.lr",
        ),
        (
            ["score", "run", "--data", "eval.jsonl", "--column", "my reward", "--out", "new"],
            "column_name_misleads",
            "my reward",
        ),
        (["eval", "run", "--kind", "rm", "--data", "eval.jsonl"], "mixed_kinds", "run"),
    ],
)
def test_bad_input_is_refused_and_leaves_nothing(study, arguments, cause, place):
    assert_refused(scorewright(*arguments, "--json", cwd=study, expect=2), cause, place)
    assert not (study / "new").exists() and not (study / ".new.partial").exists()


def test_a_run_with_no_adapter_is_not_exported_as_one(study):
    with refused("no_adapter"):
        export(study / "run", "peft", study / "new", None, DeviceOptions(), QuietReporter())
    assert not (study / "new").exists() and not (study / ".new.partial").exists()


@pytest.mark.slow
@pytest.mark.parametrize("command", ["score", "best-of-n", "generate"])
def test_a_command_in_which_no_row_fits_fails_and_can_be_run_again(study, models, tmp_path, command):
    data = write_lines(tmp_path / "long.jsonl", [{"prompt": "red " * 60, "responses": ["a", "b"]}] * 2)
    model = [models("llama"), "generation.max_new_tokens=2"] if command == "generate" else [study / "run"]
    arguments = [command, *model, "--data", data, "--out", tmp_path / "out.json", "--json"]
    assert_refused(scorewright(*arguments, "data.max_length=20", expect=2), "no_results", "long.jsonl, row 1")
    assert list(tmp_path.iterdir()) == [data]
    scorewright(*arguments)
    assert len(json.loads((tmp_path / "out.json").read_text())) == 2


NEWEST = """
import json, re, sys
from pathlib import Path
from PIL import Image

folder, rows = Path(sys.argv[1]), json.loads(sys.argv[2])
exec(re.search(r"```python\\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1])
score = load_scorer(folder)
print(json.dumps([score(prompt, response, *map(Image.open, images)) for prompt, response, images in rows]))
"""


@pytest.fixture(scope="module")
def newest_python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("newest")
    subprocess.run([find_uv_bin(), "-q", "venv", "--no-project", "--python", sys.executable, folder], check=True)
    packages = ["transformers", f"torch=={torch.__version__.partition('+')[0]}", "torchvision", "pillow", "jinja2"]
    subprocess.run(
        [find_uv_bin(), "-q", "pip", "install", "--compile-bytecode", "--python", folder, *packages],
        check=True,
        cwd=folder,
    )
    yield folder / "bin" / "python"
    shutil.rmtree(folder)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*FAMILIES, "smollm2-135m"])
def test_an_export_scores_the_same_under_the_newest_transformers(models, newest_python, tmp_path, name):
    base, asked = tmp_path / "base", [*ROWS, ("Steps:\n\n1. count", ("Answers:  \n1. 42", "no"), None)]
    if name in ("qwen2", "smollm2-135m"):  # transformers 5 holds Qwen2 to its own kind of tokenizer
        pin = built_in_manifests("models")["smollm2-135m"]
        scorewright("pin", pin.source, "--out", tmp_path / "pin.json", env=users("HF_HUB_OFFLINE"))
        tokenizer = AutoTokenizer.from_pretrained(pin.source, revision=pin.revision)
        if name == "qwen2":
            files = tokenizer.save_vocabulary(str(tmp_path))
            tokenizer = Qwen2TokenizerFast(
                *files, chat_template=tokenizer.chat_template, additional_special_tokens=["<|im_start|>", "<|im_end|>"]
            )
        shape = SHAPE | {"vocab_size": len(tokenizer), "num_key_value_heads": 2}
        AutoModel.from_config(AutoConfig.for_model("qwen2" if name == "qwen2" else "llama", **shape)).save_pretrained(
            base
        )
        tokenizer.save_pretrained(base)
    else:
        base = models(name)
    folder, scores = exported(base, tmp_path / "run", asked)
    rows = []
    for index, (prompt, responses, image) in enumerate(asked):
        images = [str(tmp_path / f"{index}.png")] if image and name in ("llava", "idefics3") else []
        for path in images:
            image.save(path)
        rows += [(prompt, response, images) for response in responses]
    done = subprocess.run([newest_python, "-c", NEWEST, folder, json.dumps(rows)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == near(scores.tolist())
