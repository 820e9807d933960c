"""What GRPO, PPO and `generate` refuse before a runtime is built."""

import json
from unittest.mock import Mock

import pytest

from core.kinds import KINDS, SFT
from harness.inputs.model import open_model
from harness.inputs.scorers import open_policy
from harness.launch.options import LaunchOptions
from harness.report.reporter import QuietReporter
from harness.run.new_request import make_request
from harness.run.preflight import check_policy_start, preflight
from tests.support.command import scorewright
from tests.support.errors import assert_refused, refused
from tests.support.rl import experiment


@pytest.fixture(scope="module")
def keys(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("refusals")
    keys = experiment(models, folder, scorers=("llama", "llava"))
    for role, kind in (("reward", "rm"), ("cost", "cm")):
        (folder / role / "scorewright.json").write_text(json.dumps({"kind": kind, "precision": "fp32"}))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        yield keys


@pytest.mark.parametrize(
    ("kind", "more", "cause", "places"),
    [
        ("grpo", ["reward.model=cost"], "wrong_scorer_kind", ["reward.model:", "/cost "]),
        ("grpo", ["reward.model=reward,cost"], "wrong_scorer_kind", ["reward.model:", "/cost "]),
        ("grpo", ["gold.model=cost", "data.eval_fraction=0.5"], "wrong_scorer_kind", ["gold.model:", "/cost "]),
        ("ppo", ["cost.model=reward"], "wrong_scorer_kind", ["cost.model:", "/reward "]),
        ("grpo", ["model.source=cost"], "is_scorer", ["model.source"]),
        ("ppo", ["model.source=reward"], "is_scorer", ["model.source"]),
        ("ppo", ["reward.model=missing"], "no_such_folder", ["reward.model:", "missing"]),
        ("ppo", ["reward.model=null"], "needs_reward_model", ["reward.model"]),
        ("ppo", ["rl.variant=dapo"], "key_of_other_kind", ["rl.variant", "ppo"]),
        ("grpo", ["rl.critic_rank=4"], "key_of_other_kind", ["rl.critic_rank", "grpo"]),
        ("dpo", [], "key_of_other_kind", ["dpo"]),
        ("grpo", ["generation.responses=1"], "one_response", ["generation.responses"]),
        ("grpo", ["generation.temperature=0"], "greedy_sampling", ["generation.temperature"]),
        (
            "grpo",
            ["generation.min_new_tokens=9"],
            "above_limit",
            ["generation.min_new_tokens", "generation.max_new_tokens"],
        ),
        ("grpo", ["rl.minibatches=4"], "above_limit", ["rl.minibatches", "train.batch_rows"]),
        ("grpo", ["data.too_long=truncate"], "truncates_prompt", ["data.too_long"]),
        ("grpo", ["rl.reference=false"], "needs_reference", ["loss.kl", "rl.reference"]),
        ("grpo", ["cost.lambda=30"], "above_limit", ["cost.lambda_max"]),
        ("grpo", ["cost.lambda=0", "cost.rule=log"], "zero_multiplier", ["cost.rule", "cost.lambda"]),
        ("grpo", ["cost.model=null", "cost.limit=0"], "needs_cost_model", ["cost.limit"]),
        ("grpo", ["rl.sft_weight=2"], "needs_sft_data", ["rl.sft_weight", "data.sft"]),
        ("grpo", ["gold.model=reward"], "needs_eval_data", ["gold.model"]),
    ],
)
def test_a_run_that_makes_no_sense_is_refused(keys, kind, more, cause, places):
    with refused(cause, *places):
        preflight(make_request(KINDS[kind], None, [*keys, *more], LaunchOptions(), QuietReporter()))


def test_a_scorer_that_cannot_see_the_images_is_refused(keys, tmp_path):
    done = scorewright("train", "grpo", *keys, "--out", tmp_path / "run", "--json", expect=2)
    assert_refused(done, "image_for_text_model")
    assert "runtime" not in done.stderr and not (tmp_path / "run").exists()


@pytest.mark.parametrize(("source", "warnings"), [("cost", 1), ("policy", 0)])
def test_sft_warns_when_it_starts_from_a_scorer(keys, source, warnings):
    given, reporter = [f"model.source={source}", "data.train=tiny-pictures:train"], Mock()
    request = make_request(SFT, None, given, LaunchOptions(), QuietReporter())
    check_policy_start(request, open_model(request.recipe.model, QuietReporter()), reporter)
    assert reporter.note.call_count == warnings


def test_a_scorer_cannot_generate(keys):
    with refused("is_scorer", "cost"):
        open_policy("cost", None, QuietReporter())
