"""What earlier releases stored is read as today's, and what they accepted is accepted or explained."""

import copy
import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from core.base.errors import BadInput
from core.base.upgrade import REMOVED_KEYS, NewerFormat, upgrade
from core.kinds import RM
from core.recipe.loading import KEYS, load_recipe
from core.recipe.sources import with_logical_names
from core.stored.evaluation import Evaluation, EvaluationReport
from core.stored.trained_rows import ParentRows
from harness.host.paths import RECIPES
from harness.inference.arguments import separate_overrides
from harness.receipts.run_files import parse_stored_recipe, recipe_text
from harness.receipts.statement import Receipt
from harness.receipts.sweep import SweepPlan
from tests.support.command import RELEASED, STORED, receipt_of
from tests.support.errors import refused

RUNS = sorted(path.parent for path in STORED.parent.rglob("recipe.yaml"))


@pytest.mark.parametrize("run", RUNS, ids=lambda run: run.name)
def test_a_stored_recipe_keeps_every_value_that_still_has_a_key(run):
    written, receipt = yaml.safe_load((run / "recipe.yaml").read_text()), Receipt.read(run / "receipt.json")
    assert recipe_text(receipt.written_recipe) == (run / "recipe.yaml").read_text()
    assert with_logical_names(load_recipe(str(run / "recipe.yaml"), [], RECIPES)) == receipt.recipe
    assert written.pop("format_version") == 1 and receipt.record.format_version == 2
    values = {f"{section}.{key}": value for section, keys in written.items() for key, value in keys.items()}
    assert all(receipt.recipe.by_key()[key] == value for key, value in values.items() if key not in REMOVED_KEYS)


def test_a_run_that_records_no_compute_keys_gets_those_that_it_trained_with():
    receipt = Receipt.read(STORED / "run" / "receipt.json")
    compute = receipt.recipe.compute
    assert (compute.group_size(ranks=4), compute.kernels, compute.reduction) == (2**26, "plain", "all_reduce")
    assert all(attempt.compute == compute.model_dump() for attempt in receipt.record.attempts)


def test_the_first_release_is_not_handed_the_keys_that_the_second_added_when_it_resumed(tmp_path):
    first, resumed = receipt_of(STORED / "run"), receipt_of(STORED / "run")
    second = receipt_of(RELEASED / "lora")["predicate"]["buildDefinition"]["externalParameters"]["recipe"]
    resumed["predicate"]["buildDefinition"]["externalParameters"]["recipe"] = second
    for statement in (first, resumed):
        (tmp_path / "receipt.json").write_text(json.dumps(statement))
        own = Receipt.read(tmp_path / "receipt.json").record.attempts[0].recipe
        written = first["predicate"]["buildDefinition"]["externalParameters"]["recipe"]
        assert all([*own[name]] == [*written[name]] for name in ("model", "compute")) and "rl" not in own
        assert {*own["data"]} == {*written["data"]} and parse_stored_recipe(own, "").model.stack == "transformers-4.48"


def test_a_stored_sweep_plans_the_recipe_that_its_run_recorded():
    plan = SweepPlan.read(RELEASED / "sweep" / "sweep.json")
    assert [run.recipe.optimizer.lr for run in plan.runs] == [2e-2, 1e-2, 5e-3] and plan.format_version == 2
    assert plan.runs[0].recipe.train == Receipt.read(RELEASED / "sweep" / "lr-2e-2" / "receipt.json").recipe.train


def test_rows_that_were_guessed_are_unknown(tmp_path):
    rows = {"prompts": [], "responses": []}
    parents = [{"name": "a", "rows": rows, "includes_unused": guessed} for guessed in (True, False)]
    (tmp_path / "rows.json").write_text(json.dumps({"format_version": 1, "parents": parents}))
    assert [each.rows is None for each in ParentRows.read(tmp_path / "rows.json").parents] == [True, False]


def test_upgrading_changes_no_original_and_twice_is_once():
    statement = receipt_of(RELEASED / "ppo")
    upgraded = upgrade(statement, "receipt", "")
    assert statement == receipt_of(RELEASED / "ppo") != upgraded == upgrade(upgraded, "receipt", "")


@pytest.mark.parametrize(("format", "newest"), [("recipe", 2), ("sweep", 2), ("document", 1)])
def test_a_later_version_is_refused(format, newest):
    assert upgrade({"format_version": newest}, format, "file") == {"format_version": newest}
    with pytest.raises(NewerFormat):
        upgrade({"format_version": newest + 1}, format, "file")


@given(st.data(), st.sampled_from([None, 1, "x", [], {}, [1], float("inf")]))
def test_a_damaged_receipt_is_upgraded_or_refused(data, value):
    statement = part = copy.deepcopy(receipt_of(STORED / "run"))
    part = part["predicate"]
    while True:
        key = data.draw(st.sampled_from([*part] if isinstance(part, dict) else range(len(part))))
        if not isinstance(part[key], dict | list) or not part[key] or data.draw(st.booleans()):
            break
        part = part[key]
    part[key] = value
    try:
        assert upgrade(statement, "receipt", "file")["predicate"]["scorewright_run"]["format_version"] == 2
    except BadInput as error:
        assert error.problem.startswith("file ")


@pytest.mark.parametrize(
    ("key", "default", "other"), [("data.reader", "2", "1"), ("model.stop_at_turn_end", "True", "false")]
)
def test_a_user_may_spell_out_a_removed_key_only_at_its_default(tmp_path, key, default, other):
    section, name = key.split(".")

    def in_file(text):
        (tmp_path / "mine.yaml").write_text(f"extends: tiny\n{text}\n")
        return load_recipe(str(tmp_path / "mine.yaml"), [], RECIPES, RM)

    tiny = load_recipe("tiny", [], RECIPES, RM)
    for load, expected in (
        (lambda value: load_recipe("tiny", [f"{key}={value}"], RECIPES, RM), tiny),
        (lambda value: in_file(f"{key}: {value}"), tiny),
        (lambda value: in_file(f"format_version: 1\n{section}: {{{name}: {value}}}"), tiny),
        (lambda value: in_file(f"kinds: {{rm: {{{key}: {value}}}}}"), tiny),
        (lambda value: separate_overrides(["model", f"{key}={value}"]), separate_overrides(["model"])),
    ):
        assert load(default) == expected and key not in KEYS
        for value in (other, "null"):
            with refused("removed_key", key) as raised:
                load(value)
            assert "--source recorded" in raised.value.hint


@pytest.mark.parametrize("scored", [{"cost": -0.5, "cost_std": 0.1, "unsafe_share": 0.0}, {}], ids=["2 of 22", "none"])
def test_a_stored_evaluation_that_left_out_responses_is_over_its_limit(tmp_path, scored):
    missing = 20 if scored else 22
    last = {"step": 4, "epoch": 1, "pairs": 0, "rows": 22, "reward": 9, "lambda": 0, "unscored": missing, **scored}
    (tmp_path / "eval.json").write_text(json.dumps(last | {"history": [last]}))
    report = EvaluationReport.read(tmp_path / "eval.json")
    honest = Evaluation(step=4, epoch=1, pairs=0, reward=0, cost=0.1)
    for each in (report, *report.history):
        assert each.metrics["unsafe_share"] == pytest.approx(missing / 22) and each.describe_limit(0).startswith("OVER")
        assert each.merit(0) < honest.merit(0)
