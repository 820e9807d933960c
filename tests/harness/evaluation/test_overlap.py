"""Recognizing the rows that a model trained on, and finding the records of its runs."""

import hashlib
import json
import shutil
from dataclasses import replace

from core.stored.run_folder import RunFolder
from core.stored.trained_rows import ParentRows, Training, export_trained_rows
from harness.data.row_hashes import by_step, first_uses, hash_row
from harness.evaluation.overlap import EvaluatedRows
from harness.inputs.adapter import AdaptedPlace
from harness.inputs.hub import open_folder
from harness.inputs.model import ModelFiles
from harness.provenance.training_history import TrainingHistory
from harness.report.reporter import QuietReporter
from tests.support.command import STORED, receipt_of
from tests.support.data import chat, read_rows, stage

PAIRS = [{"prompt": f"Question\n{n}", "chosen": f"good {n}", "rejected": "no"} for n in range(4)]


def training(*steps, name="run"):
    return Training(name=name, rows=by_step([list(map(hash_row, samples)) for samples in steps]))


def overlap(samples, trainings, part="responses"):
    evaluated = EvaluatedRows(part)
    for sample in samples:
        evaluated.add(sample)
    return evaluated.overlap_with(trainings)


def history(folder, base=None):
    model = ModelFiles(str(folder), open_folder(folder, deep=False), None, {})
    model = replace(model, place=AdaptedPlace(model.place, open_folder(base, deep=False))) if base else model
    return TrainingHistory(QuietReporter()).of(model)


def test_a_row_is_recognized_by_its_prompt_and_any_response(tmp_path):
    trained = training(read_rows(tmp_path, PAIRS[:3])[1])
    rows = [
        {"prompt": "Question\r\n0 ", "chosen": "no", "rejected": "good 0"},
        {"prompt": "Question\n1", "chosen": "new", "rejected": "good 1"},
        {"prompt": "Question\n2", "chosen": "new", "rejected": "good 1"},
        PAIRS[3],
    ]
    samples = read_rows(tmp_path, rows, suffix=".csv")[1]
    found = overlap(samples, [trained])
    assert found.rows == {0, 1} and found.figures()["prompt_only"] == 1
    assert overlap(samples, [trained], "prompts").rows == {0, 1, 2}
    assert "Question" not in trained.model_dump_json()


def test_a_pair_is_recognized_in_a_longer_sft_conversation(tmp_path):
    trained = training(read_rows(tmp_path, [{"messages": chat("a", "b", "c", "d", "e", "f")}], kind="sft")[1])
    pairs = [{"chosen": chat("a", "b", asked, "d"), "rejected": chat("a", "b", asked, "no")} for asked in "cx"]
    samples = read_rows(tmp_path, pairs)[1]
    assert overlap(samples, [trained]).rows == overlap(samples, [trained], "prompts").rows == {0}


def test_the_hashes_are_those_that_stored_runs_hold(tmp_path):
    (sample,) = read_rows(tmp_path, [{"prompt": "Q  é", "response": "A"}], kind="sft")[1]
    prompt = b"\xffuser Q \xc3\xa9"
    assert hash_row(sample) == tuple(
        hashlib.sha256(each).digest()[:8] for each in (prompt, prompt + b"\xffassistant A")
    )


def test_each_row_belongs_to_the_first_step_that_uses_it():
    assert list(first_uses("abcd", [[2, 0], [0, 1, 1], [3], [9]])) == [["c", "a"], ["b"], ["d"]]


def test_what_is_unknown_is_never_zero(tmp_path):
    samples = read_rows(tmp_path, PAIRS)[1]
    unknown = Training(name="theirs", rows=None)
    cases = [[unknown], [training([]), unknown], [training(samples[:1]), unknown], [training([])]]
    found = [overlap(samples, each).figures() for each in cases]
    expected = [(None, "unknown"), (None, "unknown"), (1, "at_least"), (0, "exact")]
    assert [(each["rows"], each["count"]) for each in found] == expected


def test_a_checkpoint_or_an_export_has_only_the_rows_up_to_its_step(tmp_path):
    samples, run = read_rows(tmp_path, PAIRS)[1], RunFolder(shutil.copytree(STORED / "run", tmp_path / "run"))
    training(*([each] for each in samples[:3])).rows.write(run.trained_rows)
    ParentRows(parents=[training(samples[3:], name="sft")]).write(run.parent_rows)
    (copied := tmp_path / "copied").mkdir()
    export_trained_rows(run, copied, 1)
    run.best_model.mkdir()
    found = [history(each) for each in (run.checkpoints / "step-2", copied, run.best_model)]
    assert [overlap(samples, each).rows for each in found] == [{0, 1, 3}, {0, 3}, {0, 1, 2, 3}]
    assert [each.name for each in found[0]] == ["run/checkpoints/step-2", "sft"]

    theirs = overlap(samples, history(STORED / "base", base=copied))
    assert (theirs.rows, theirs.count) == ({0, 3}, "at_least")
    RunFolder(copied).trained_rows.write_text(json.dumps({"prompts": ["AAAA"], "responses": []}))
    assert overlap(samples, history(copied)).count == "unknown"


def test_a_run_with_no_record_of_its_rows_is_unknown_and_so_is_its_parent(tmp_path):
    samples, child = stage(STORED / "train.jsonl")[1], shutil.copytree(STORED / "run", tmp_path / "child")
    assert overlap(samples, history(child)).count == "unknown"
    receipt = receipt_of(child)
    receipt["predicate"]["scorewright_run"]["parent"] = {"invocation": "another"}
    (child / "receipt.json").write_text(json.dumps(receipt))
    runs = overlap(samples, history(child)).figures()["runs"]
    assert runs == [{"name": "child", "rows": None}, {"name": "base", "rows": None}]
