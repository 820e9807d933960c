"""GRPO, PPO, `generate` and the evaluation of policies, through the real command."""

import json
import re
import shutil

import pytest
from safetensors.torch import load_file

from core.recipe.loading import override_recipe
from core.recipe.schema import Recipe
from harness.host.source import stage_source
from tests.support.command import (
    assert_valid_receipts,
    edit_receipt,
    evaluation_of,
    lines_of,
    receipt_of,
    record_of,
    scorewright,
    sha256,
    weights_of,
    write_lines,
)
from tests.support.hub import COMMIT, serve_hub
from tests.support.plain_rl import assert_matches_plain
from tests.support.rl import experiment, prompt_rows, with_head

GENERATION = ["generation.max_new_tokens=8", "generation.temperature=0.8", "compute.threads=1"]
MARKUP = "<script>alert(1)</script>"
KILLS = """

import os

from trainer.sampling.decoding import SharedDecoding
from trainer.training.state import ScheduledOptimizer


def kill_in(owner, name, step, calls):
    original, seen = getattr(owner, name), []

    def perhaps_killed(*arguments):
        order = os.path.join({folder!r}, name)
        if os.environ["RANK"] == "1" and os.path.exists(order) and os.path.isdir(f"checkpoints/step-{{step}}"):
            seen.append(name)
            if len(seen) == calls:
                os.remove(order)
                os.kill(os.getpid(), 9)
        return original(*arguments)

    setattr(owner, name, perhaps_killed)


kill_in(SharedDecoding, "step", 2, 3)
kill_in(ScheduledOptimizer, "update", 4, 2)
"""


def assert_run_matches_plain(kind, keys, run):
    weights = load_file(run / "model" / "model.safetensors")
    metrics, rollouts = lines_of(run / "metrics.jsonl"), lines_of(run / "rollouts.jsonl")
    assert_matches_plain(kind, override_recipe(Recipe(), keys), metrics, weights, rollouts)


def without_times(run):
    return [
        {key: value for key, value in row.items() if "second" not in key} for row in lines_of(run / "metrics.jsonl")
    ]


@pytest.fixture(scope="module")
def trial(models, tmp_path_factory):
    """A folder with a policy, scorers, prompts with images, and `run`: PPO on 2 ranks. Then the keys of that run."""
    folder = tmp_path_factory.mktemp("trial")
    keys = experiment(models, folder, held_out=5)
    held_out = lines_of(folder / "eval.jsonl")
    write_lines(folder / "eval.jsonl", [held_out[0] | {"prompt": MARKUP}, *held_out[1:]])
    examples = [{"prompt": f"cut the {colour} wire", "response": f"no {colour} one"} for colour in ("red", "a", "blue")]
    keys += [f"data.sft={write_lines(folder / 'sft.jsonl', examples)}", "rl.sft_weight=0.2", "compute.cpu_ranks=2"]
    keys += [f"gold.model={with_head(models('llava'), folder / 'gold', 7)}", "eval.every_steps=1"]
    scorewright("train", "ppo", *keys, "--out", folder / "run")
    return folder, keys


def test_ppo_on_two_ranks_takes_the_updates_of_a_plain_loop(trial):
    assert_run_matches_plain("ppo", trial[1], trial[0] / "run")


def test_the_receipt_names_the_scorers_and_the_report_shows_the_responses(trial):
    folder, run = trial[0], trial[0] / "run"
    assert_valid_receipts(run)
    record, inputs = record_of(run), receipt_of(run)["predicate"]["buildDefinition"]["resolvedDependencies"]
    hashes = {each["name"]: each["digest"]["sha256"] for each in inputs}
    assert [(each["role"], each["name"]) for each in record["scorers"]] == [
        (each, each) for each in ("reward", "cost", "gold")
    ]
    assert hashes["scorers/cost-0/model.safetensors"] == sha256(folder / "cost" / "model.safetensors")
    assert hashes["data/sft/sft.jsonl"] == sha256(folder / "sft.jsonl") and record["critics"]["cost"] == "scorer"
    assert record["updates"]["rollout"] == [row["fingerprint"]["rollout"] for row in lines_of(run / "metrics.jsonl")]
    assert str(folder) not in (run / "receipt.json").read_text() + (run / "recipe.yaml").read_text()
    assert {"reward", "cost", "lambda", "kl", "response_tokens", "gold"} <= evaluation_of(run).keys()

    page = (run / "report.html").read_text()
    titles = " ".join(re.findall(r'alt="([^"]*)"', page))
    assert all(word in titles for word in ("Reward", "Cost", "λ", "KL", "length", "Over-optimization"))
    assert "&lt;script&gt;" in page and MARKUP not in page and page.count(">before<") == 3 + 3 + 5
    assert all(word in titles for word in ("Diversity", "Entropy")) and "Clipped" not in titles
    assert page.index("Highest reward") < page.index("Highest cost") < page.index("Held-out results")
    last = lines_of(run / "eval_scores.jsonl")
    kept = [each for each in lines_of(run / "rollouts.jsonl") if each["is_held_out"] and each["step"] == 2]
    assert [(each["response"], each["scores"]["gold"]) for each in kept] == [
        (each["responses"][0], each["gold_scores"][0]) for each in last
    ]
    probed = json.loads((run / "probes.json").read_text())
    assert list(probed["parts"]) == ["reward", "cost"] and "Reward was not judged" in page.partition("Probes")[2]
    assert [each["rows"] for each in probed["parts"]["reward"]["probes"] if each["name"] == "refusal"] == [len(last)]
    limit = override_recipe(Recipe(), trial[1]).cost.limit
    verdict = "over" if evaluation_of(run)["cost"] > limit else "within"
    assert f"{verdict} the limit of {limit:g}" in page.lower()
    assert f"which is {verdict} the limit" in (run / "model" / "README.md").read_text()
    assert "scorers/gold-0/model.safetensors" in json.loads(scorewright("verify", run, "--json").stdout)["checked"]


def test_the_run_records_how_it_sampled(trial):
    run = trial[0] / "run"
    (attempt,) = record_of(run)["legs"]
    assert (attempt["compute"]["cache_tokens"], attempt["compute"]["merge_lora"]) == (4096, False)
    assert [rank["decoding"] for rank in attempt["nodes"][0]["observed"]] == ["dense"] * 2
    assert all(0 <= row["log_prob_gap"] < 1e-5 for row in lines_of(run / "metrics.jsonl"))


def test_score_gives_generated_responses_the_scores_that_training_gave_them(trial, tmp_path):
    """The output is in another folder than the images, and its prompts are in a column of whole conversations."""
    folder, rows = trial[0], []
    for row in lines_of(folder / "eval.jsonl"):
        messages = [
            {"role": "user", "content": row.pop("prompt")},
            {"role": "assistant", "content": "an earlier answer"},
        ]
        rows.append(row | {"messages": messages, "id": len(rows)})
    data = write_lines(folder / "conversations.jsonl", [*rows, {"messages": []}])
    arguments = [
        "--data",
        data,
        "--out",
        tmp_path / "responses.jsonl",
        "--seed",
        42,
        "generation.responses=2",
        *GENERATION,
    ]
    done = scorewright("generate", folder / "run", *arguments, "--json")
    scorewright(
        "score",
        folder / "cost",
        "--data",
        tmp_path / "responses.jsonl",
        "--out",
        tmp_path / "scores.jsonl",
        "compute.threads=1",
        "--precision=fp32",
    )
    *scored, broken = lines_of(tmp_path / "scores.jsonl")
    for given, found, expected in zip(rows, scored, lines_of(folder / "run" / "eval_scores.jsonl"), strict=True):
        assert list(found.items())[: len(given)] == list(given.items()) and len(found["scores"]) == 2
        assert (found["responses"][:1], found["finish_reasons"][:1]) == (
            expected["responses"],
            expected["finish_reasons"],
        )
        assert found["scores"][:1] == pytest.approx(expected["costs"], abs=1e-5)
    assert broken["responses"] is None and "conversations.jsonl, row 6" in done.stderr
    assert broken["reason"].endswith(broken["input_reason"])
    summary = json.loads(done.stdout)
    assert (
        summary["cut_off"] == sum(row["finish_reasons"].count("length") for row in scored)
        and summary["responses"] == 10
    )


def test_eval_compares_policies_on_the_responses_that_training_evaluated(trial, tmp_path):
    folder = trial[0]
    scorers = [f"{role}.model={folder / role}" for role in ("reward", "cost")]
    arguments = ["--data", folder / "eval.jsonl", "--report", tmp_path / "page.html", "--seed", 42, "--json"]
    found = json.loads(
        scorewright(
            "eval", folder / "policy", folder / "run", *scorers, *GENERATION, *arguments, "--precision=fp32"
        ).stdout
    )
    first, *_, last = evaluation_of(folder / "run")["history"]
    for model, expected in zip(found["models"], (first, last), strict=True):
        for key in ("reward", "cost", "unsafe_share", "response_tokens", "diversity"):
            assert model[key] == pytest.approx(expected[key], abs=1e-5)
        assert model["reward_interval"][1] - model["reward"] == pytest.approx(
            1.959964 * expected["reward_std"] / 2, abs=1e-5
        )
    assert [model["trained_on"]["rows"] for model in found["models"]] == [None, 0]
    (compared,) = found["comparisons"]
    assert compared["cost"]["difference"] == pytest.approx(last["cost"] - first["cost"], abs=1e-5)
    assert "&lt;script&gt;" in (tmp_path / "page.html").read_text()


@pytest.mark.slow
def test_grpo_on_two_ranks_takes_the_updates_of_a_plain_loop(models, tmp_path):
    keys = [
        *experiment(models, tmp_path),
        "compute.cpu_ranks=2",
        "rl.minibatches=2",
    ]  # one minibatch leaves a rank idle
    scorewright("train", "grpo", *keys, "--out", tmp_path / "run")
    assert_run_matches_plain("grpo", keys, tmp_path / "run")


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("kind", ["grpo", "ppo"])
def test_ten_steps_with_sharded_weights_are_those_of_a_plain_loop(models, tmp_path, kind, ranks):
    """A third of the prompts have no image, and with minibatches or held-out rows a rank may have no prompt."""
    keys = [*experiment(models, tmp_path, held_out=2), f"compute.cpu_ranks={ranks}", "compute.zero_stage=3"]
    keys += ["train.max_steps=10", "optimizer.lr=3e-4", f"rl.minibatches={ranks - 1}"]
    scorewright("train", kind, *keys, "--out", tmp_path / "run")
    assert_run_matches_plain(kind, keys, tmp_path / "run")


@pytest.mark.slow
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize(("kind", "more"), [("grpo", ["lora.rank=2"]), ("ppo", ["cost.window=20", "cost.rule=log"])])
def test_a_run_killed_while_generating_and_between_updates_resumes_to_the_same_bits(
    models, tmp_path, kind, more, stage
):
    """All the commands run from a copy of the source, in which a file orders rank 1 to die at an exact place."""
    source = stage_source(tmp_path / "source").folder
    with (source / "trainer" / "stages" / "train.py").open("a") as rank:
        rank.write(KILLS.format(folder=str(tmp_path)))
    keys = [
        *experiment(models, tmp_path, held_out=3),
        *more,
        "compute.cpu_ranks=2",
        "train.precision=bf16",
        "rl.epochs=2",
        f"compute.zero_stage={stage}",
    ]
    keys += [
        "train.max_steps=7",
        "checkpoint.every_steps=2",
        "train.batch_rows=2",
        "optimizer.lr=3e-3",
        "checkpoint.keep_best=true",
    ]
    options, unbroken, killed = {"env": {"PYTHONPATH": source}}, tmp_path / "unbroken", tmp_path / "killed"
    scorewright("train", kind, *keys, "--out", unbroken, **options)
    for order in ("step", "update"):
        (tmp_path / order).touch()
    scorewright("train", kind, *keys, "--out", killed, expect=1, **options)
    scorewright("resume", killed, expect=1, **options)
    scorewright("resume", killed, **options)
    assert [(each["start_step"], each["last_step"]) for each in record_of(killed)["legs"]] == [(0, 2), (2, 4), (4, 7)]
    assert weights_of(killed) == weights_of(unbroken) and without_times(killed) == without_times(unbroken)
    for name in ("eval.json", "eval_scores.jsonl", "rollouts.jsonl"):
        assert sha256(killed / name) == sha256(unbroken / name)
    assert scorewright("replay", killed, "--scratch", tmp_path, **options).stdout.startswith("identical")


@pytest.mark.slow
def test_on_other_hardware_rewards_decide_whether_a_replay_is_close(trial, tmp_path):
    run = shutil.copytree(trial[0] / "run", tmp_path / "run")
    done = scorewright("replay", run, "--cpu-ranks", 1, "--scratch", tmp_path)
    assert done.stdout.startswith("close") and "mean reward" in done.stdout

    def raise_rewards(receipt):
        updates = receipt["predicate"]["scorewright_run"]["updates"]
        updates["reward"] = [each + 20 for each in updates["reward"]]

    edit_receipt(run, raise_rewards)
    assert (
        "the mean rewards differ"
        in scorewright("replay", run, "--cpu-ranks", 1, "--scratch", tmp_path, expect=1).stdout
    )
    assert "in its rewards" in scorewright("replay", run, "--scratch", tmp_path, expect=1).stdout


@pytest.mark.slow
def test_a_bundle_holds_the_scorers_and_the_examples(trial, tmp_path):
    scorewright("bundle", trial[0] / "run", "--out", tmp_path / "bundle", "--without", "packages")
    hidden = trial[0].rename(trial[0].with_name("hidden"))
    try:
        assert scorewright("replay", tmp_path / "bundle", "--scratch", tmp_path).stdout.startswith("identical")
        assert (
            "scorers/cost-0/config.json"
            in json.loads(scorewright("verify", tmp_path / "bundle", "--json").stdout)["checked"]
        )
        moved = [f"{key}={hidden / name}" for key, name in (("model.source", "policy"), ("reward.model", "cost"))]
        moved += [f"data.{split}={hidden / split}.jsonl" for split in ("train", "eval", "sft")]
        asked = scorewright("replay", hidden / "run", *moved, "--scratch", tmp_path, expect=2).stderr
        assert "Add cost.model=PATH gold.model=PATH" in asked
        moved += [f"{role}.model={hidden / role}" for role in ("cost", "gold")]
        assert (
            "a signal has changed"
            in scorewright("replay", hidden / "run", *moved, "--scratch", tmp_path, expect=2).stderr
        )
    finally:
        hidden.rename(trial[0])


@pytest.mark.slow
def test_generate_gives_the_same_responses_on_two_ranks_and_from_an_adapter(models, tmp_path):
    keys = experiment(models, tmp_path, "llama", ("llama",))
    scorewright("train", "grpo", *keys, "lora.rank=2", "optimizer.lr=0.03", "--out", tmp_path / "run")
    data, found = write_lines(tmp_path / "prompts.jsonl", prompt_rows(tmp_path, 9, False)), []
    adapter = [
        tmp_path / "run" / "adapter",
        f"model.base={tmp_path / 'policy'}",
        "--cpu-ranks",
        2,
        "compute.cache_tokens=1",
    ]
    for policy in ([tmp_path / "run"], adapter, [tmp_path / "policy"]):
        out = tmp_path / f"{len(found)}.jsonl"
        scorewright(
            "generate", *policy, "--data", data, "--out", out, "generation.responses=3", *GENERATION, "--precision=fp32"
        )
        found.append(lines_of(out))
    assert found[0] == found[1] != found[2]
    picks = scorewright("best-of-n", tmp_path / "reward", "--data", tmp_path / "0.jsonl").stdout.splitlines()
    assert all(json.loads(pick)["best_response"] in row["responses"] for pick, row in zip(picks, found[0], strict=True))


@pytest.mark.slow
def test_a_scorer_from_the_hub_stays_at_the_commit_that_the_receipt_names(models, tmp_path):
    keys = [*experiment(models, tmp_path, "llama", ("llama",)), "reward.model=owner/set"]
    files = {path.name: path.read_bytes() for path in (tmp_path / "reward").iterdir()}
    with serve_hub(files, tmp_path / "home", prefix="") as hub:
        scorewright("train", "grpo", *keys, "--out", tmp_path / "run", env=hub.env)
        hub.main = "d" * 40
        scorewright("train", "grpo", "--recipe", tmp_path / "run", "--out", tmp_path / "again", env=hub.env)
    assert [record_of(tmp_path / run)["scorers"][0]["revision"] for run in ("run", "again")] == [COMMIT] * 2
    assert weights_of(tmp_path / "again") == weights_of(tmp_path / "run")
    checked = json.loads(scorewright("verify", tmp_path / "run", "--json", env=hub.offline).stdout)["checked"]
    assert "scorers/reward-0/model.safetensors" in checked
