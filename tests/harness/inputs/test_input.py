"""Inputs have the places that released receipts and bundles gave them, and errors name the user's own key."""

import json
import shutil

import pytest

from core.kinds import CM, GRPO
from core.reading.reader import SampleReader
from core.recipe.loading import override_recipe
from core.recipe.schema import Recipe
from core.recipe.sources import sources_of
from harness.data.staging import RecordedData, gather_run_data
from harness.host.cache import Cache
from harness.inputs.input import BASE_MODEL, DATA, input_keys, is_input_key, refuse_changed_in_sweep
from harness.launch.request import Request
from harness.receipts.statement import Receipt
from harness.receipts.sweep import SweepFolder, SweepPlan
from harness.report.reporter import QuietReporter
from harness.sweep.scheduler import hold_to_earlier_inputs
from tests.support.calling import call, call_json
from tests.support.command import RELEASED, edit_receipt, sha256, write_lines
from tests.support.errors import refused

MIXED = ["data.train=a.jsonl", "data.mix.own.train=b.jsonl", "reward.model=x/a,x/b", "cost.model=x/c"]


def test_each_file_of_a_released_receipt_belongs_to_one_key():
    receipt = Receipt.read(RELEASED / "ppo" / "receipt.json")
    owned = {key.name: key.among(receipt.input_hashes) for key in input_keys(receipt.recipe)}
    assert sorted(name for files in owned.values() for name in files) == sorted(receipt.inputs)
    assert list(owned["data.train"]) == ["data/train/prompts.jsonl"]
    assert "scorers/cost-0/model.safetensors" in owned["cost.model[0]"]
    assert "base-model/model.safetensors" in owned["model.source"]


def test_every_source_of_a_recipe_is_an_input_or_only_helps_to_find_one():
    recipe = override_recipe(Recipe(), MIXED)
    keys = input_keys(recipe)
    assert [key.name for key in keys] == list(filter(is_input_key, sources_of(recipe)))
    assert [(key.folder, key.revision_key) for key in keys[3:]] == [
        ("data/sft", "data.sft_revision"),
        ("data/own.train", "data.mix.own.revision"),
        ("data/own.eval", "data.mix.own.revision"),
        ("scorers/reward-0", None),
        ("scorers/reward-1", None),
        ("scorers/cost-0", None),
    ]


def test_data_may_be_renamed_but_not_reordered_and_a_models_files_keep_their_names():
    data = {"data/train/a": "1", "data/train/b": "2", "pictures/train/c": "3"}
    DATA.refuse_other(data, {"data/train/x": "1", "data/train/y": "2", "pictures/train/c": "3", "base-model/a": "4"})
    with refused("changed_input", "data/train/a"):
        DATA.refuse_other(data, data | {"data/train/a": "2", "data/train/b": "1"})
    with refused("changed_input", "pictures/train/d"):
        DATA.refuse_other(data, data | {"pictures/train/d": "4"})
    with refused("changed_input", "base-model/b"):
        BASE_MODEL.refuse_other({"base-model/a": "1"}, {"base-model/b": "1"})


def test_a_bundle_lays_out_its_inputs_as_the_released_one_does(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "lab"))
    call("bundle", "lora", "--without", "packages", "--out", "again", expect=[0])
    made, released = (json.loads((tmp_path / "lab" / each / "bundle.json").read_text()) for each in ("again", "bundle"))
    for key in ("sources", "inputs", "moved_images"):
        assert list(made[key].items()) == list(released[key].items())


def test_a_file_that_no_key_names_is_never_counted_as_checked(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "lab"))
    stray = {"name": "data/other.train/pairs.jsonl", "digest": {"sha256": "0" * 64}}
    edit_receipt(
        tmp_path / "lab" / "transformers-5",
        lambda receipt: receipt["predicate"]["buildDefinition"]["resolvedDependencies"].append(stray),
    )
    assert stray["name"] in call_json("verify", "transformers-5")["unchecked"]


@pytest.mark.parametrize(
    ("rows", "cause"), [(None, "no_such_file"), ([{"said": "Hello?", "replied": "Hello."}] * 3, "no_layout")]
)
def test_an_error_in_the_sft_examples_names_their_key_and_no_key_of_the_prompts(tmp_path, monkeypatch, rows, cause):
    monkeypatch.setenv("SCOREWRIGHT_CACHE", str(tmp_path / "cache"))
    prompts = write_lines(tmp_path / "prompts.jsonl", [{"prompt": f"Count to {number}."} for number in range(9)])
    if rows:
        write_lines(tmp_path / "examples.jsonl", rows)
    recipe = override_recipe(Recipe(), [f"data.train={prompts}", f"data.sft={tmp_path / 'examples.jsonl'}"])
    with Cache(tmp_path, QuietReporter()) as cache, refused(cause, "examples.jsonl") as raised:
        gather_run_data(SampleReader(GRPO, recipe), tmp_path, cache, QuietReporter(), RecordedData())
    said = f"{raised.value.problem}\n{raised.value.hint}"
    assert said.count("data.sft") == 1 and "data.train" not in said and "data.columns." not in said


def test_a_sweeps_later_run_is_held_to_the_files_and_commits_of_its_earlier_ones(tmp_path):
    sweep = SweepFolder(shutil.copytree(RELEASED / "sweep", tmp_path / "sweep"))
    plan = json.loads(sweep.plan.read_text())
    for run in plan["runs"]:
        run["recipe"]["data"]["mix"] = {"hub": {"train": "owner/set"}}
    sweep.plan.write_text(json.dumps(plan))

    def add_the_set(receipt):
        recipe = receipt["predicate"]["buildDefinition"]["externalParameters"]["recipe"]
        recipe["data"]["mix"] = {"hub": {"train": "owner/set", "revision": "c" * 40}}

    edit_receipt(sweep.root / "lr-2e-2", add_the_set)
    shutil.rmtree(sweep.root / "lr-1e-2")
    later = SweepPlan.read(sweep.plan).runs[-1].recipe.changed("data", eval="/srv/other.jsonl")
    hold_to_earlier_inputs(request := Request(kind=CM, recipe=later, command=[]), sweep)

    assert request.recipe.data.mix["hub"].revision == "c" * 40
    found = {"data/train/pairs.jsonl": sha256(RELEASED / "pairs.jsonl"), "data/eval/held-out.jsonl": "0" * 64}
    refuse_changed_in_sweep(request.same_inputs, found)
    with refused("changed_in_sweep", "data/train/pairs.jsonl"):
        refuse_changed_in_sweep(request.same_inputs, found | {"data/train/pairs.jsonl": "0" * 64})


@pytest.mark.parametrize(("varied", "held"), [("data.sft", "c" * 40), ("data.sft_revision", None)])
def test_a_sweep_that_varies_the_sft_examples_holds_each_to_its_commit(tmp_path, varied, held):
    sweep = SweepFolder(shutil.copytree(RELEASED / "sweep", tmp_path / "sweep"))
    plan = json.loads(sweep.plan.read_text()) | {"varied": [varied]}
    for run in plan["runs"]:
        run["recipe"]["data"]["sft"] = "owner/examples"
    sweep.plan.write_text(json.dumps(plan))

    def add_the_examples(receipt):
        recipe = receipt["predicate"]["buildDefinition"]["externalParameters"]["recipe"]
        recipe["data"] |= {"sft": "owner/examples", "sft_revision": "c" * 40}

    edit_receipt(sweep.root / "lr-2e-2", add_the_examples)
    shutil.rmtree(sweep.root / "lr-1e-2")
    request = Request(kind=GRPO, recipe=SweepPlan.read(sweep.plan).runs[-1].recipe, command=[])
    hold_to_earlier_inputs(request, sweep)
    assert request.recipe.data.sft_revision == held
