import json

import pytest

from core.kinds import KINDS
from harness.report.reporter import QuietReporter
from harness.run.new_request import recipe_of_receipt
from tests.support.command import RELEASED, receipt_of


@pytest.mark.parametrize(
    ("recorded", "kind", "overrides", "expected"),
    [
        (3e-5, "grpo", [], (5e-7, False)),
        (3e-5, "grpo", ["optimizer.lr=3e-5"], (3e-5, False)),
        (1e-6, "grpo", [], (1e-6, False)),
        (3e-5, "sft", [], (3e-5, False)),
        (3e-5, "rm", [], (3e-5, True)),
    ],
)
def test_another_kind_gets_its_own_defaults(tmp_path, monkeypatch, recorded, kind, overrides, expected):
    monkeypatch.chdir(RELEASED)
    receipt = receipt_of(RELEASED / "transformers-5")
    receipt["predicate"]["buildDefinition"]["externalParameters"]["recipe"]["optimizer"]["lr"] = recorded
    (tmp_path / "sft.json").write_text(json.dumps(receipt))
    recipe, _ = recipe_of_receipt(KINDS[kind], str(tmp_path / "sft.json"), overrides, QuietReporter())
    assert (recipe.optimizer.lr, recipe.model.value_head) == expected
