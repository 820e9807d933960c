"""What GRPO, PPO and `generate` refuse before a runtime is built."""

import json
from unittest.mock import Mock

import pytest

from core.base.errors import BadInput
from core.kinds import KINDS, SFT
from harness.inputs.model import open_model
from harness.inputs.scorers import open_policy
from harness.launch.options import LaunchOptions
from harness.report.reporter import QuietReporter
from harness.run.new_request import make_request
from harness.run.preflight import check_policy_start, preflight
from tests.support.command import scorewright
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
    ("kind", "more", "words"),
    [
        ("grpo", ["reward.model=cost"], "is a cost model"),
        ("grpo", ["reward.model=reward,cost"], "is a cost model"),
        ("grpo", ["gold.model=cost", "data.eval_fraction=0.5"], "is a cost model"),
        ("ppo", ["cost.model=reward"], "is a reward model"),
        ("grpo", ["model.source=cost"], "is a scorer, so it cannot generate"),
        ("ppo", ["model.source=reward"], "is a scorer, so it cannot generate"),
        ("ppo", ["reward.model=missing"], "reward.model: there is no folder"),
        ("ppo", ["reward.model=null"], "needs a reward model"),
        ("ppo", ["rl.variant=dapo"], "does nothing in ppo"),
        ("grpo", ["rl.critic_rank=4"], "does nothing in grpo"),
        ("dpo", [], "does nothing in dpo"),
        ("grpo", ["generation.responses=1"], "compares the responses"),
        ("grpo", ["generation.temperature=0"], "is greedy"),
        ("grpo", ["generation.min_new_tokens=9"], "above generation.max_new_tokens"),
        ("grpo", ["rl.minibatches=4"], "above train.batch_rows"),
        ("grpo", ["data.too_long=truncate"], "a prompt is never cut"),
        ("grpo", ["rl.reference=false"], "needs the reference"),
        ("grpo", ["cost.lambda=30"], "above cost.lambda_max"),
        ("grpo", ["cost.lambda=0", "cost.rule=log"], "can never move"),
        ("grpo", ["cost.model=null", "cost.limit=0"], "there is no cost model"),
        ("grpo", ["rl.sft_weight=2"], "no example responses"),
        ("grpo", ["gold.model=reward"], "no evaluation data"),
    ],
)
def test_a_run_that_makes_no_sense_is_refused(keys, kind, more, words):
    with pytest.raises(BadInput, match=words):
        preflight(make_request(KINDS[kind], None, [*keys, *more], LaunchOptions(), QuietReporter()))


def test_a_scorer_that_cannot_see_the_images_is_refused(keys, tmp_path):
    done = scorewright("train", "grpo", *keys, "--out", tmp_path / "run", expect=2)
    assert "reads only text" in done.stderr and "runtime" not in done.stderr and not (tmp_path / "run").exists()


@pytest.mark.parametrize(("source", "warnings"), [("cost", 1), ("policy", 0)])
def test_sft_warns_when_it_starts_from_a_scorer(keys, source, warnings):
    given, reporter = [f"model.source={source}", "data.train=tiny-pictures:train"], Mock()
    request = make_request(SFT, None, given, LaunchOptions(), QuietReporter())
    check_policy_start(request, open_model(request.recipe.model, QuietReporter()), reporter)
    assert reporter.note.call_count == warnings


def test_a_scorer_cannot_generate(keys):
    with pytest.raises(BadInput, match="is a scorer"):
        open_policy("cost", None, QuietReporter())
