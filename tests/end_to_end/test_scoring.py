"""One row has one score: in training's evaluation, `score`, `eval`, both routes and plain transformers."""

import base64
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoTokenizer, Qwen2TokenizerFast
from uv import find_uv_bin

from harness.host.pins import built_in_manifests
from tests.support.command import evaluation_of, lines_of, scorewright, sha256, users, write_lines
from tests.support.models import FAMILIES, SHAPE, scorer_from_card
from tests.support.packs import ROWS
from tests.support.serving import serving
from tests.trainer.models.test_export import exported

TOKEN = {"Authorization": "Bearer secret"}


def near(expected):
    return pytest.approx(expected, abs=1e-5)


@pytest.fixture(scope="module")
def held_out(study):
    """Each row as `score` takes it, with the scores that training gave it."""
    pairs = zip(lines_of(study / "eval.jsonl"), lines_of(study / "run" / "eval_scores.jsonl"), strict=True)
    return [
        (
            {"prompt": row["question"], "responses": [row["response_1"], row["response_2"]], "image": row.get("image")},
            found["scores"],
        )
        for row, found in pairs
    ]


@pytest.fixture(scope="module")
def opposite(study):
    """Someone else's model, in Safe RLHF-V's layout, whose every score is -2 times ours."""
    scorewright("export", "run", "--format", "safe-rlhf-v", "--out", "opposite", cwd=study)
    weights = load_file(study / "opposite" / "model.safetensors")
    weights["score_head.weight"] = -2 * weights["score_head.weight"]
    save_file(
        {name: each.clone() for name, each in weights.items()},
        study / "opposite" / "model.safetensors",
        {"format": "pt"},
    )
    (study / "opposite" / "scorewright.json").unlink()
    return "opposite"


def test_score_keeps_every_row_and_column_in_order(study, held_out, tmp_path):
    first, scores = held_out[1]
    single = {"prompt": first["prompt"], "response": first["responses"][0], "score": "mine", "id": "007"}
    awkward = [
        single,
        single | {"response": None},
        single | {"image": "gone.png"},
        first | {"responses": ["red " * 500, *first["responses"]]},
    ]
    write_lines(study / "many.jsonl", [row for row, _ in held_out])
    write_lines(tmp_path / "awkward.jsonl", awkward).open("a").write("{oops\n")
    data = ["--data", "many.jsonl", "--data", tmp_path / "awkward.jsonl", "--out", tmp_path / "out.jsonl"]
    settings = ["--cpu-ranks", 2, "data.max_length=300", "compute.micro_batch_tokens=90", "--json"]
    summaries = json.loads(scorewright("score", "run", *data, *settings, cwd=study).stdout)["files"]
    found, plain = lines_of(tmp_path / "out.jsonl"), scorer_from_card(study / "run" / "model")
    for (row, expected), scored in zip(held_out, found, strict=False):
        assert scored == row | {"scores": near(expected), "score_kind": "cost", "source_file": "many.jsonl"}
        image = row["image"] and Image.open(study / row["image"])
        assert [plain(row["prompt"], each, image) for each in row["responses"]] == near(expected)
    good, empty, gone, partly, garbled = found[len(held_out) :]
    assert (good["score"], good["input_score"], good["id"]) == (near(scores[0]), "mine", "007")
    assert partly["scores"] == [None, near(scores[0]), near(scores[1])] and "too long" in partly["reasons"][0]
    for row, words in ((empty, "row 2, column response"), (gone, "no file"), (garbled, "row 5: not valid JSON")):
        assert row["score"] is None and words in row["reason"]
    assert [(each["rows"], each["unscored"]) for each in summaries] == [(40, 0), (5, 4)]
    assert summaries[0]["mean"] == near(evaluation_of(study / "run")["score_mean"])


def test_eval_gives_trainings_figures_compares_and_keeps_text_as_text(study, opposite, tmp_path):
    arguments = [
        "run",
        opposite,
        "--data",
        "eval.jsonl",
        "--ensemble",
        "mean",
        "--report",
        tmp_path / "page.html",
        "--json",
    ]
    found, trained = json.loads(scorewright("eval", *arguments, cwd=study).stdout), evaluation_of(study / "run")
    ours, theirs, ensemble = found["models"]
    assert all(ours[key] == near(trained[key]) for key in ("pairs", "accuracy", "sign_accuracy", "score_std"))
    assert theirs["accuracy"] == ensemble["accuracy"] == found["accuracy"] == near(1 - ours["accuracy"])
    assert ensemble["score_mean"] == near(-ours["score_mean"] / 2)
    assert found["comparisons"][0]["only_first_right"] == round(40 * ours["accuracy"])
    assert ours["pictures_swapped"]["pairs"] == ours["categories"]["even"]["pairs"] == 20
    page = (tmp_path / "page.html").read_text()
    assert (
        "&lt;b&gt;odd" in page
        and "<b>odd" not in page
        and page.count("data:image/svg+xml") == 6
        and "eval.jsonl, row" in page
    )


def test_best_of_n_picks_within_the_cost_limit_and_draws_the_curve(study, held_out, opposite, tmp_path):
    write_lines(study / "candidates.jsonl", [row for row, _ in held_out])
    limit = sorted(score for _, scores in held_out for score in scores)[30] + 1e-4
    options = ["--cost", "run", "--max-cost", limit, "--gold", opposite, "--out", tmp_path / "best.jsonl", "--json"]
    found = json.loads(scorewright("best-of-n", opposite, "--data", "candidates.jsonl", *options, cwd=study).stdout)
    for (row, costs), picked in zip(held_out, lines_of(tmp_path / "best.jsonl"), strict=True):
        assert picked["no_safe_response"] == (min(costs) > limit)
        assert picked["best_response"] == (None if min(costs) > limit else row["responses"][costs.index(min(costs))])
    assert 0 < found["no_safe_response"] < 40
    assert [point["gold"] for point in found["curve"]] == near(
        [fmean(-2 * pick(each) for _, each in held_out) for pick in (fmean, min)]
    )
    assert b"<svg" in (tmp_path / "best.curve.svg").read_bytes()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["score", "run", "--data", "eval.jsonl", "--out", "train.jsonl"], "never overwritten"),
        (["score", "nowhere", "--data", "eval.jsonl", "--out", "new"], "no folder nowhere"),
        (["score", "run", "--data", "nothing.jsonl", "--out", "new"], "--data: there is no file"),
        (["score", "run", "optimizer.lr=1", "--data", "eval.jsonl", "--out", "new"], "not a key of this command"),
        (["eval", "run", "--kind", "rm", "--data", "eval.jsonl"], "do not go together"),
        (["export", "run", "--format", "peft", "--out", "new"], "no adapter"),
    ],
)
def test_bad_input_is_refused_and_leaves_nothing(study, arguments, words):
    assert words in scorewright(*arguments, cwd=study, expect=2).stderr
    assert not (study / "new").exists()


@pytest.fixture(scope="module")
def server(study):
    with serving(study / "run", "--max-waiting", 8, env={"SCOREWRIGHT_TOKEN": "secret"}) as client:
        client.headers.update(TOKEN)
        yield client


def as_request(study, row):
    image = row["image"] and "data:image/png;base64," + base64.b64encode((study / row["image"]).read_bytes()).decode()
    return row | {"image": image}


def test_both_routes_give_trainings_scores(study, held_out, server):
    results = server.post("/v1/score", json={"rows": [as_request(study, row) for row, _ in held_out]}).json()["results"]
    assert results == [{"scores": near(scores)} for _, scores in held_out]
    rows, expected = zip(*((row, scores[0]) for row, scores in held_out if not row["image"]), strict=True)
    prompts, responses = [row["prompt"] for row in rows], [row["responses"][0] for row in rows]
    opened = [f"USER: {prompt} ASSISTANT:" for prompt in prompts]
    queries = [f"{prompt} {response} </s>" for prompt, response in zip(opened, responses, strict=True)]
    assert server.post("/v1/score", json={"prompt": prompts[0], "response": responses[0]}).json() == {
        "score": near(expected[0])
    }
    for body in (
        {"query": queries, "prompts": opened, "labels": None},
        *({"prompts": each, "responses": responses} for each in (prompts, opened)),
    ):
        assert server.post("/get_reward", json=body).json() == {
            "rewards": near(expected),
            "scores": near(expected),
            "extra_logs": {},
        }


def test_health_has_the_models_hash_and_all_else_needs_the_token(study, server):
    health = server.get("/health", headers={"Authorization": ""}).json()
    assert health["models"][0]["files"]["model.safetensors"] == sha256(study / "run" / "model" / "model.safetensors")
    for header in ("", "Bearer wrong", "Basic secret"):
        assert server.post("/get_reward", json={"query": ["x"]}, headers={"Authorization": header}).status_code == 401


def bad_requests(study):
    row = {"prompt": "Q", "response": "R"}
    return [
        ("/v1/score", b"{oops", 400, "not valid JSON"),
        ("/v1/score", b"[" * 100_000, 400, "nested"),
        ("/v1/score", b'{"prompt": "\xff", "response": "R"}', 422, "Unicode"),
        ("/v1/score", {"prompt": "Q"}, 422, "expected one of these"),
        ("/v1/score", {"rows": [row, 7]}, 422, "row 2"),
        ("/v1/score", row | {"image": str(study / "pictures" / "eval-0.png")}, 422, "never opened"),
        ("/v1/score", row | {"image": "data:image/png;base64,AAAA"}, 422, "not an image"),
        ("/v1/score", row | {"response": "red " * 5000}, 422, "too long"),
        ("/get_reward", {"query": ["USER: <image> ASSISTANT: R"]}, 422, "cannot hold an image"),
        ("/get_reward", {"query": [None]}, 422, "expected text"),
        ("/get_reward", {"prompts": ["a"], "responses": []}, 422, "1 prompts and 0 responses"),
    ]


def post(server, route, body):
    return server.post(route, content=body if isinstance(body, bytes) else json.dumps(body))


def test_bad_input_gets_a_4xx_with_its_cause(study, server):
    for route, body, status, words in bad_requests(study):
        answer = post(server, route, body)
        assert answer.status_code == status and words in answer.json()["error"]


def test_concurrent_clients_are_batched_and_get_their_own_scores_or_a_429(study, held_out, server):
    bad, before = bad_requests(study), server.get("/health").json()

    def ask(number):
        route, body, status, _ = bad[number % len(bad)]
        row, scores = held_out[number % len(held_out)]
        answer = post(server, route, body) if number % 5 == 0 else post(server, "/v1/score", as_request(study, row))
        if answer.status_code != 429:
            assert answer.status_code == status if number % 5 == 0 else answer.json() == {"scores": near(scores)}
        return answer.status_code

    with ThreadPoolExecutor(32) as clients:
        assert {200, 429} <= set(clients.map(ask, range(400)))
    after = server.get("/health").json()
    assert (
        after["waiting"] == 0
        and after["batches"] - before["batches"] < after["requests_scored"] - before["requests_scored"]
    )


@pytest.mark.slow
def test_a_normalized_cost_keeps_its_zero_and_an_ensemble_is_served(study, held_out, opposite, tmp_path):
    scorewright("score", "run", "--data", "eval.jsonl", "--normalize", "--out", tmp_path / "out.jsonl", cwd=study)
    deviation, (row, scores) = evaluation_of(study / "run")["score_std"], held_out[1]
    assert lines_of(tmp_path / "out.jsonl")[1]["scores"] == pytest.approx(
        [each / deviation for each in scores], rel=1e-3
    )
    second = shutil.copytree(study / opposite, tmp_path / "second")
    with serving("run", second, "--ensemble", "worst", cwd=study) as client:
        for weights in second.glob("*.safetensors"):  # the server must hold its own copy by now
            weights.write_bytes(bytes(weights.stat().st_size))
        assert client.post("/v1/score", json=row).json() == {"scores": near([max(each, -2 * each) for each in scores])}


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
