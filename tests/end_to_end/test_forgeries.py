"""Every file of a run, and every field of its receipt that a verdict uses, is forged in turn.

Training again for each would take an hour. So an untouched copy of the run stands in for the trainer's output, which
test_replay.py shows it to be, and that file also repeats some of the forgeries with real training.
"""

import json
import shutil

import pytest

from core.base.errors import BadInput, ScorewrightError
from core.stored.run_folder import RunFolder
from harness.launch.options import DeviceOptions
from harness.provenance.artifacts import find_artifacts
from harness.provenance.verify import verify
from harness.receipts.statement import Receipt
from harness.replay import replay
from harness.replay.replay import Replayer, ReplayOptions
from harness.replay.report import describe_replay
from harness.replay.trainers import InstalledTrainer
from harness.report.reporter import QuietReporter
from tests.support.command import edit_receipt, lines_of, receipt_of, write_lines
from tests.support.faults import flip_a_byte
from tests.support.forging import forge_file, legs, run_record

CANNOT_MATCH = {"receipt.json", "receipt.dsse.json", "report.html", "local.json", "train.log"}
"""With model/'s copies of the first two, and the logs of TensorBoard and W&B."""


@pytest.fixture
def judged(study, tmp_path, monkeypatch):
    """judged(forge, form) is the verdict on a copy of the run that `forge` has changed, or the error that it gives."""
    original = study / "run"

    def train(trainer, segment, recipe, start, run, judge):
        shutil.copytree(original, run.root, ignore=shutil.ignore_patterns("wandb"))
        replayed = Receipt.read(run.receipt).record
        judge.note_conditions(segment.attempt, replayed.attempts[-1])
        judge.note_rows(trainer.artifacts.receipt.record, replayed)
        for row in lines_of(run.metrics)[segment.start_step : segment.last_step]:
            judge.judge_step(row)

    def verdict(forge=lambda run: None, form="run", **options):
        run, alone = tmp_path / "run", tmp_path / "alone"
        for folder in (run, alone):
            shutil.rmtree(folder, ignore_errors=True)
        forge(shutil.copytree(original, run, ignore=shutil.ignore_patterns("wandb")))
        if form == "model":
            shutil.copytree(run / "model", alone)
        elif form == "receipt":
            alone.mkdir()
            shutil.copy(run / "receipt.json", alone)
        try:
            artifacts = find_artifacts(run if form == "run" else alone)
            assert artifacts.form == form
            replayer = Replayer(artifacts, [], ReplayOptions(**options), DeviceOptions(), QuietReporter())
            return replayer.run(tmp_path / "scratch")
        except ScorewrightError as error:
            return error

    monkeypatch.setattr(InstalledTrainer, "train", train)
    digest = replay.digest_of(replay.source_files())
    monkeypatch.setattr(replay, "digest_of", lambda files: digest)
    training = replay.code_digest(replay.PACKAGES, replay.TRAINING)
    monkeypatch.setattr(replay, "code_digest", lambda *_: training)
    monkeypatch.setattr(replay, "source_files", dict)  # hashing the installed source once is enough
    monkeypatch.chdir(study)
    return verdict


def is_refuted(found):
    if isinstance(found, ScorewrightError):
        return found.cause in ("damaged_receipt", "bad_document", "run_died")
    return found.verdict == "different"


def files_of(run):
    names = (path.relative_to(run).as_posix() for path in sorted(run.rglob("*")) if path.is_file())
    return [
        name
        for name in names
        if name.removeprefix("model/") not in CANNOT_MATCH and not name.startswith(("tensorboard/", "wandb/"))
    ]


def as_other_source(run):
    edit_receipt(run, lambda receipt: legs(receipt)[0]["source"].update(sha256="0" * 64))


def as_other_code(run):
    edit_receipt(run, lambda receipt: legs(receipt)[0]["source"].update(sha256="0" * 64, training_sha256="0" * 64))


def as_other_hardware(run):
    edit_receipt(run, lambda receipt: legs(receipt)[0]["nodes"][0]["host"].update(cpu="another"))


def test_the_untouched_run_is_identical_in_each_form_and_every_file_is_accounted_for(study, judged):
    found = {form: judged(form=form) for form in ("run", "model", "receipt")}
    assert {(each.verdict, each.coverage.whole, each.coverage.final_model) for each in found.values()} == {
        ("identical", True, True)
    }
    outputs = {name for name in files_of(study / "run") if not name.startswith(("source/", "metrics"))}
    in_model = {name for name in outputs if name.startswith("model/")}
    assert {*found["run"].coverage.files.on_disk} == outputs and {*found["model"].coverage.files.on_disk} == in_model
    assert {*found["receipt"].coverage.files.by_hash} == {name for name in outputs if "checkpoints" not in name}


@pytest.mark.parametrize("is_other", [False, True], ids=["this source", "other source with this training code"])
def test_each_file_forged_with_its_hash(study, judged, is_other):
    names = files_of(study / "run")
    assert {"eval.json", "model/chat_template.json", "best-model/config.json", "checkpoints/step-4/state.json"} < {
        *names
    }
    for name in names:
        found = judged(lambda run, name=name: (forge_file(run, name), is_other and as_other_source(run)))
        assert found.verdict == "different", name
        assert name.rpartition("/")[2] in found.first_difference.problem or "checkpoints" in name, name


@pytest.mark.parametrize("form", ["model", "receipt"])
def test_each_file_forged_with_its_hash_when_the_run_folder_is_not_given(study, judged, form):
    for name in files_of(study / "run"):
        if not name.startswith(("checkpoints/", "source/", "metrics")):  # the receipt has its own copy of the updates
            found = judged(lambda run, name=name: forge_file(run, name), form)
            assert found.verdict == "different" and name in found.first_difference.problem, name


def test_a_file_that_is_changed_added_or_removed_is_named(judged):
    def unlisted(name):
        def drop(receipt):
            for listed in (receipt["subject"], receipt["predicate"]["runDetails"]["byproducts"]):
                listed[:] = [each for each in listed if each["name"] != name]

        return lambda run: (edit_receipt(run, drop), (run / name).unlink())

    def listed(name):
        entry = {"name": name, "digest": {"sha256": ""}}
        return lambda run: (
            (run / name).write_text("{}"),
            edit_receipt(run, lambda receipt: receipt["subject"].append(entry)),
        )

    for name, forge in (
        ("best-model/config.json", lambda run: (run / "best-model/config.json").write_text("{}")),
        ("eval_scores.jsonl", lambda run: (run / "eval_scores.jsonl").write_text("")),
        ("model/chat_template.jinja", lambda run: (run / "model/chat_template.jinja").touch()),
        ("model/linked/README.md", lambda run: (run / "model/linked").symlink_to(run / "best-model")),
        ("model/loop", lambda run: (run / "model/loop").symlink_to(run)),
        ("adapter/README.md", lambda run: shutil.copytree(run / "best-model", run / "adapter")),
        ("best-model/tokenizer.json", lambda run: (run / "best-model/tokenizer.json").unlink()),
        ("checkpoints/step-5/", lambda run: shutil.copytree(run / "checkpoints/step-4", run / "checkpoints/step-5")),
        *((name, unlisted(name)) for name in ("model/chat_template.json", "best-model/config.json", "eval.json")),
        *((name, listed(name)) for name in ("model/adapter_config.json", "results.json")),
    ):
        found = judged(forge)
        assert found.verdict == "different" and name in found.first_difference.problem, name


def test_what_a_user_may_delete_or_add_is_no_difference_and_is_reported(judged):
    def tidy(run):
        for folder in ("checkpoints", "best-model", "source", "tensorboard"):
            shutil.rmtree(run / folder)
        (run / "notes.txt").write_text("mine")

    found = judged(tidy)
    assert found.verdict == "identical" and "best-model/model.safetensors" in found.coverage.files.by_hash
    assert {"notes.txt", "checkpoints/step-4/manifest.json"} <= found.coverage.files.not_compared.keys()


def changed(value):
    if isinstance(value, dict | list):
        return {"other": 1} if isinstance(value, dict) else [*value, "other"]
    return value[::-1] + "0" if isinstance(value, str) else value + 1


def paths_in(value, path=()):
    if isinstance(value, dict | list) and value:
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from paths_in(value[key], (*path, key))
    else:
        yield path


@pytest.mark.parametrize("form", [pytest.param("run", marks=pytest.mark.slow), "receipt"])
def test_each_field_of_the_record_changed_or_removed(study, judged, form):
    record = run_record(receipt_of(study / "run"))
    used = {key: record[key] for key in ("status", "steps_planned", "steps_done", "data", "metrics", "updates")}
    fields = [*paths_in(used), *(("legs", 0, key) for key in ("status", "start_step", "last_step"))]
    assert len(fields) > 55
    for *parents, key in fields:

        def container(receipt, parents=parents):
            found = run_record(receipt)
            for parent in parents:
                found = found[parent]
            return found

        def change(receipt, key=key):
            container(receipt)[key] = "stopped" if key == "status" else changed(container(receipt)[key])

        assert is_refuted(judged(lambda run: edit_receipt(run, change), form)), (parents, key)
        if form == "receipt" and key != "start_step":  # which is 0 if it is absent
            removed = judged(lambda run, key=key: edit_receipt(run, lambda receipt: container(receipt).pop(key)), form)
            assert is_refuted(removed), (parents, key)


@pytest.mark.parametrize("form", ["run", "model", "receipt"])
@pytest.mark.parametrize("care", range(5))
def test_a_lowered_count_of_updates_however_carefully_it_is_done(judged, form, care):
    def lower(receipt):
        record = run_record(receipt)
        record["steps_done"] = 5
        if care >= 1:
            legs(receipt)[0]["last_step"], record["updates"] = (
                5,
                {key: each[:5] for key, each in record["updates"].items()},
            )
        if care in (2, 4):
            record["steps_planned"] = 5
        if care >= 3:
            record["status"] = legs(receipt)[0]["status"] = "stopped"

    def forge(run):
        write_lines(run / "metrics.jsonl", lines_of(run / "metrics.jsonl")[: 5 if care else None])
        edit_receipt(run, lower)

    assert judged(forge, form).verdict == "different"


def test_each_key_of_an_update_but_its_times(study, judged):
    rows = lines_of(study / "run" / "metrics.jsonl")
    for *parents, key in paths_in(rows[2]):
        forged = json.loads(json.dumps(rows))
        values = forged[2][parents[0]] if parents else forged[2]
        values[key] = changed(values[key])
        found = judged(
            lambda run, forged=forged: (write_lines(run / "metrics.jsonl", forged), edit_receipt(run, lambda _: None))
        )
        assert (found.verdict == "identical") == ("second" in key), key
    for forged in (rows[:2] + rows[3:], [rows[0] | {"loss": 0.0}, *rows], [*rows, rows[-1] | {"step": 7}]):
        found = judged(
            lambda run, forged=forged: (write_lines(run / "metrics.jsonl", forged), edit_receipt(run, lambda _: None))
        )
        assert found.verdict == "different"


def test_a_name_with_two_hashes_is_refused(judged):
    def repeat(receipt):
        receipt["predicate"]["runDetails"]["byproducts"].append({"name": "eval.json", "digest": {"sha256": "0" * 64}})

    assert judged(lambda run: edit_receipt(run, repeat)).cause == "damaged_receipt"


def test_a_claim_of_other_code_makes_no_forged_file_identical(study, judged):
    def as_other_lock(run):
        edit_receipt(run, lambda receipt: legs(receipt)[0]["source"].update(sha256="0" * 64, lock_sha256="0" * 64))

    assert judged(as_other_lock).other_code and not judged(as_other_source).other_code
    honest = judged(as_other_code)
    assert (honest.verdict, honest.other_code, honest.coverage.final_model) == ("identical", True, True)
    for name in files_of(study / "run"):
        found = judged(lambda run, name=name: (forge_file(run, name), as_other_code(run)))
        if any(word in name for word in ("config", "token", "template", "source/", "recipe")):
            assert found.verdict == ("close" if name.endswith("generation_config.json") else "different"), name
        else:
            assert found.verdict == "close" and (name in found.coverage.files.differing or "metrics" in name), name
            assert found.coverage.final_model == (not name.startswith("model/") or "safetensors" not in name)
            assert "metrics" in name or name in "\n".join(describe_replay(found))


def test_a_claim_of_other_code_excuses_neither_reworded_prose_nor_added_weights(judged):
    def reword(run):
        card = run / "model" / "README.md"
        card.write_text(card.read_text() + "import os\n")

    def add(run):
        (run / "model" / "adapter_model.safetensors").touch()
        entry = {"name": "model/adapter_model.safetensors", "digest": {}}
        edit_receipt(run, lambda receipt: receipt["subject"].append(entry))

    for form in ("run", "model", "receipt"):
        found = judged(lambda run: (reword(run), as_other_code(run)), form)
        assert (found.verdict, found.coverage.files.differing) == ("close", ["model/README.md"])
        assert judged(lambda run: (add(run), as_other_code(run)), form).verdict == "different"


def test_other_codes_updates_are_judged_as_on_other_hardware(judged):
    def verdict(factor=1, batch=None, **rows):
        def edit(receipt):
            record = run_record(receipt)
            record["updates"]["loss"] = [factor * loss for loss in record["updates"]["loss"]]
            record["updates"]["batch"][0] = batch or record["updates"]["batch"][0]
            record["data"]["train"] |= rows

        found = judged(lambda run: (edit_receipt(run, edit), as_other_code(run)), "receipt", steps=3)
        return "--source" in found.hint and "refused" if isinstance(found, BadInput) else found.verdict

    assert [verdict(), verdict(1.001), verdict(1.5), verdict(batch="0")] == ["identical", "close", *["different"] * 2]
    tokens = {"batch": "0", "tokens_in_full_sequences": 1}
    assert [verdict(1.001, **tokens), verdict(1.5, **tokens), verdict(sha256="0")] == ["close", "refused", "refused"]


def test_a_partial_replay_of_other_rows_is_different(judged):
    def edit(receipt):
        run_record(receipt)["data"]["train"]["sha256"] = "0" * 64

    found = judged(lambda run: edit_receipt(run, edit), steps=1)
    assert (found.verdict, found.same_rows) == ("different", False)


def test_an_attempt_cannot_hand_its_source_another_recipe_than_the_runs(judged):
    def verdict(lr):
        def edit(receipt):
            recipe = receipt["predicate"]["buildDefinition"]["externalParameters"]["recipe"]
            optimizer = recipe["optimizer"] | {"lr": lr or recipe["optimizer"]["lr"]}
            legs(receipt)[0]["recipe"] = {"format_version": 2, **recipe, "optimizer": optimizer}

        return judged(lambda run: edit_receipt(run, edit), "receipt").verdict

    assert [verdict(None), verdict(0.5), verdict("fast")] == ["identical", "different", "different"]


def test_on_other_hardware_the_files_that_rounding_cannot_change_are_still_compared(judged):
    found = judged(lambda run: (forge_file(run, "model/model.safetensors"), as_other_hardware(run)))
    assert (found.verdict, found.coverage.final_model, found.outputs_compared) == ("close", False, [])
    assert (
        judged(lambda run: (forge_file(run, "model/chat_template.json"), as_other_hardware(run))).verdict == "different"
    )


def test_a_partial_replay_never_reads_like_a_whole_one(judged):
    whole, first, last = judged(), judged(steps=2), judged(start_step=4)
    assert [(each.coverage.whole, each.coverage.final_model) for each in (first, last)] == [
        (False, False),
        (False, True),
    ]
    assert (first.coverage.updates_compared, last.coverage.starts_from) == (2, "checkpoints/step-4")
    texts = ["\n".join(describe_replay(each)) for each in (whole, first, last)]
    assert all(text.startswith("identical: ") for text in texts)
    assert [("only part" in text.partition("\n")[0], "partial" in text) for text in texts] == [
        (False, False),
        (True, True),
        (True, True),
    ]
    assert "nothing about the later updates, the evaluation or the final model" in texts[1]


@pytest.mark.parametrize("form", ["run", "model"])
@pytest.mark.parametrize("planted", ["bundle.json", "train.log", "recipe.yaml", "metrics.jsonl", "model/receipt.json"])
def test_no_added_file_exempts_changed_weights_from_verify_or_replay(study, tmp_path, monkeypatch, form, planted):
    monkeypatch.chdir(study)
    source = study / "run" if form == "run" else study / "run" / "model"
    folder = shutil.copytree(source, tmp_path / "held", ignore=shutil.ignore_patterns("wandb"))
    flip_a_byte(next(folder.glob("model/model.safetensors" if form == "run" else "model.safetensors")))
    invocation = Receipt.read(folder / "receipt.json").invocation
    empty = {
        "runtime": None,
        "python": "3.11",
        "left_out": [],
        "sources": {},
        "inputs": {},
        "moved_images": {},
        "files": {},
    }
    (folder / planted).parent.mkdir(exist_ok=True)
    content = json.dumps(empty | {"invocation": invocation}).encode()
    (folder / planted).write_bytes(content if planted == "bundle.json" else (study / "run" / planted).read_bytes())
    assert "model/model.safetensors" in verify(RunFolder(folder), None, {}).differences
    found = Replayer(find_artifacts(folder), [], ReplayOptions(), DeviceOptions(), QuietReporter()).run(
        tmp_path / "scratch"
    )
    assert found.verdict == "different" and "model/model.safetensors has the hash" in found.first_difference.problem


def test_a_model_as_it_comes_from_the_hub_and_a_receipt_among_other_files(study, judged, tmp_path):
    def publish(run):
        (run / "model" / ".cache" / "huggingface").mkdir(parents=True)
        for name in (".gitattributes", ".cache/huggingface/config.json.lock"):
            (run / "model" / name).touch()
        for name in ("eval.json", "metrics.jsonl"):
            shutil.copy(run / name, run / "model")

    found = judged(publish, "model")
    assert found.verdict == "identical" and "eval.json" in found.coverage.files.on_disk
    assert "model/.gitattributes" in found.coverage.files.not_compared

    project = shutil.copytree(study / "base", tmp_path / "project" / "model").parent
    for name in ("config.json", "recipe.yaml", "eval.json", "train.log"):
        (project / name).write_text("{}")
    receipt = receipt_of(study / "run")
    for source, form in (("base", "run"), ("model", "receipt")):  # model/ is an output unless it is the base model
        receipt["predicate"]["buildDefinition"]["externalParameters"]["recipe"]["model"]["source"] = source
        (project / "receipt.json").write_text(json.dumps(receipt))
        assert find_artifacts(project / "receipt.json").form == form


def test_compute_settings_that_only_the_recipe_has(judged):
    def forge(run):
        recipe = run / "recipe.yaml"
        recipe.write_text(recipe.read_text().replace("threads: 1", "threads: 2"))
        edit_receipt(
            run,
            lambda receipt: receipt["predicate"]["buildDefinition"]["externalParameters"]["recipe"]["compute"].update(
                threads=2
            ),
        )

    assert "other compute settings" in judged(forge, "receipt").first_difference.problem
