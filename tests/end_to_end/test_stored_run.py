"""A stopped run on synthetic data, in format version 1. Later releases must open it: never remake it."""

import json
import shutil

import pytest

from harness.host.source_archive import read_archive
from harness.receipts.run_files import recipe_text
from harness.receipts.statement import Receipt
from tests.support.command import STORED, assert_valid_receipts, lines_of, receipt_of, record_of, scorewright


def test_its_recipe_file_can_be_written_again_from_its_receipt():
    """A replay expects these bytes, whatever keys later releases add or reorder."""
    receipt = Receipt.read(STORED / "run" / "receipt.json")
    assert recipe_text(receipt.recipe, receipt.written_keys) == (STORED / "run" / "recipe.yaml").read_text()
    assert receipt.recipe.data.reader == 1


def test_it_opens_and_resumes(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "stored")
    run = folder / "run"
    checked = json.loads(scorewright("verify", run, "--json", cwd=folder).stdout)["checked"]
    assert {"metrics.jsonl", "data/train/train.jsonl", "base-model/model.safetensors"} <= {*checked}
    assert_valid_receipts(run)
    (state,) = json.loads(scorewright("runs", run, "--json").stdout)
    assert state["status"] == "stopped"
    assert json.loads(scorewright("archive", "inspect", run, "--json").stdout)["step"] == state["checkpoint"]

    scorewright("resume", run, "--allow-changed-environment", cwd=folder)
    attempt = record_of(run)["legs"][-1]
    assert (attempt["status"], attempt["start_step"]) == ("finished", state["checkpoint"])
    assert read_archive(run / "source" / f"{attempt['source']['sha256']}.zip", attempt["source"]["sha256"])
    assert any("digest of Scorewright's source" in change for change in attempt["changes"])
    recipe = receipt_of(run)["predicate"]["buildDefinition"]["externalParameters"]["recipe"]
    assert attempt["compute"]["group_elements"] == recipe["compute"]["group_elements"] == 2**26
    assert not any("group_elements" in change for change in attempt["changes"])
    unbroken = json.loads((folder / "unbroken-losses.json").read_text())
    assert [row["loss"] for row in lines_of(run / "metrics.jsonl")] == pytest.approx(unbroken, abs=1e-4)
