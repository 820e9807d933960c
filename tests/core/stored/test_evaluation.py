"""An evaluation's open set of metrics, and how it stands to its cost limit."""

import json
from pathlib import Path

import pytest
from pydantic import ValidationError

from core.metrics import ACCURACY, LOSS, REWARD
from core.stored.evaluation import Evaluation, EvaluationReport, best_evaluation
from core.stored.evidence import ErrorRates

GUESSING = ErrorRates(miss_rate=0.5, unsafe_rows=40, false_alarm_rate=0.5, safe_rows=40)


def evaluation(step=1, reward=0.0, cost=-1.0, rows=101, **more):
    return Evaluation(step=step, epoch=1, pairs=0, rows=rows, reward=reward, cost=cost, cost_std=1, **more)


@pytest.mark.parametrize(
    ("found", "start", "is_clear"),
    [
        (evaluation(cost=-0.2), "within", True),  # the interval is 0.196 to each side
        (evaluation(cost=-0.19), "within", False),
        (evaluation(rows=1), "within", False),
        (evaluation(cost=0.01), "OVER", True),
        (evaluation(uncosted=1), "OVER", True),
        (evaluation(cost_models=[GUESSING]), "not over", True),
        (evaluation(cost=0.01, cost_models=[GUESSING]), "OVER", True),
    ],
)
def test_within_is_said_only_on_the_evidence(found, start, is_clear):
    verdict = found.describe_limit(0)
    assert verdict.startswith(start) and ("not clearly" not in verdict) == is_clear


def test_the_best_policy_is_one_whose_every_response_had_a_cost():
    history = [evaluation(1, reward=1), evaluation(2, reward=9, uncosted=1), evaluation(3, reward=5, cost=0.1)]
    assert best_evaluation(history, 0, True, 3).step == 1


@pytest.mark.parametrize("run", ["lora", "ppo", "transformers-5"])
def test_a_stored_report_is_written_again_to_the_byte(run, tmp_path):
    stored = Path(__file__).parents[2] / "stored" / "0.1.0" / run / "eval.json"
    EvaluationReport.read(stored).write(tmp_path / "eval.json")
    assert (tmp_path / "eval.json").read_bytes() == stored.read_bytes()


def test_any_number_is_kept_as_a_metric_after_the_declared_ones():
    given = {"reward/style": 0.5, "sets": {}, "cut_off": 2, "reward": 1.0, "loss": None, "from_a_later_release": [1]}
    found = Evaluation.model_validate({"step": 1, "epoch": 1.0, "pairs": 0, **given})
    expected = {"step": 1, "epoch": 1.0, "pairs": 0, "reward": 1.0, "cut_off": 2, "reward/style": 0.5, "sets": {}}
    assert json.dumps(found.model_dump(mode="json")) == json.dumps(expected)
    assert found[REWARD] == 1.0 and LOSS not in found and found.get(ACCURACY) is None


def test_a_declared_metric_must_be_a_number():
    with pytest.raises(ValidationError, match="accuracy"):
        evaluation(accuracy="high")
