"""Training from a saved head: its bias stays, and its sign means what the new kind says."""

import shutil

import pytest
import torch

from core.kinds import KINDS
from core.recipe.loading import override_recipe
from core.recipe.schema import ModelSection, Recipe
from harness.commands.export import write_safe_rlhf_v
from tests.support.adapters import as_given_to_trainer
from tests.support.errors import refused
from tests.support.models import TEXT_FAMILIES, PlainScorer, scorer_from_card
from tests.support.packs import ROWS, packed
from tests.trainer.algorithms.test_policies import LORA, export, nudge
from tests.trainer.export.test_exchange import CPU, scores_of
from tests.trainer.models.test_foreign_models import plain_scores, with_value_head
from trainer.algorithms.algorithm import algorithm_of
from trainer.models.factory import FromPretrained
from trainer.models.pretrained import open_pretrained
from trainer.runtime.ranks import Ranks

WIDTHS = {"llama": 32, "llava": 64}
near = {"atol": 2e-5, "rtol": 0}


def start(folder, kind, *keys):
    recipe, pretrained = (
        override_recipe(Recipe(), ["train.precision=fp32", *keys]),
        open_pretrained(folder, ModelSection()),
    )
    return pretrained, algorithm_of(KINDS[kind])(
        recipe, FromPretrained(pretrained, recipe, CPU, kind=KINDS[kind]), Ranks(0, 1, CPU)
    )


def with_bias(models, name, folder):
    source = shutil.copytree(models(name), folder)
    return source, plain_scores(PlainScorer(source, with_value_head(source, WIDTHS[name]))) + 0.25


@pytest.mark.parametrize(
    ("name", "kind", "keys"),
    [("llama", "cm", []), ("llama", "rm", []), ("llava", "cm", []), ("llama", "cm", LORA), ("llama", "rm", LORA)],
)
@torch.no_grad()
def test_a_heads_bias_stays_through_training_and_every_export(models, tmp_path, name, kind, keys):
    source, expected = with_bias(models, name, tmp_path / "theirs")
    pretrained, algorithm = start(source, kind, *keys)
    torch.testing.assert_close(algorithm.values(packed(pretrained, ROWS)), expected, **near)

    nudge(algorithm.network)
    trained, run = algorithm.values(packed(pretrained, ROWS)), export(pretrained, algorithm, kind, tmp_path / "run")
    score = scorer_from_card(run.model)
    by_card = [score(prompt, each, *[image][name in TEXT_FAMILIES :]) for prompt, own, image in ROWS for each in own]
    assert by_card == pytest.approx(trained.tolist(), abs=2e-5)
    torch.testing.assert_close(scores_of(run.model), trained, **near)
    if keys:
        adapted = as_given_to_trainer(run.adapter, tmp_path / "adapted", base=str(source))
        torch.testing.assert_close(scores_of(adapted), trained, **near)
    # Loaded as a classifier, a cost model would have lost its threshold without a word.
    assert ("ForSequenceClassification" in (run.model / "config.json").read_text()) == (kind == "rm")


@torch.no_grad()
def test_a_checkpoint_decides_the_bias(models, tmp_path):
    source, expected = with_bias(models, "llama", tmp_path / "theirs")
    pretrained, algorithm = start(source, "cm")
    for state, bias in (({}, 0.0), (algorithm.state_dict(), 0.25)):
        algorithm.load_state_dict(state)
        torch.testing.assert_close(algorithm.values(packed(pretrained, ROWS)), expected - 0.25 + bias, **near)


@pytest.mark.parametrize("name", WIDTHS)
@pytest.mark.parametrize(("saved", "kind", "sign"), [("cm", "rm", -1), ("rm", "cm", -1), ("cm", "cm", 1)])
@torch.no_grad()
def test_a_head_of_the_other_kind_is_negated(models, tmp_path, name, saved, kind, sign):
    source, expected = with_bias(models, name, tmp_path / "theirs")
    pretrained, algorithm = start(export(*start(source, saved), saved, tmp_path / "run").model, kind)
    found = algorithm.values(packed(pretrained, ROWS))
    torch.testing.assert_close(found, expected if sign == 1 else 0.25 - expected, **near)


@torch.no_grad()
def test_a_layout_with_no_place_for_a_bias_refuses_a_cost_model_that_has_one(models, tmp_path):
    source, expected = with_bias(models, "llava", tmp_path / "theirs")
    (converted := tmp_path / "converted").mkdir()
    with refused("head_has_bias"):
        write_safe_rlhf_v(export(*start(source, "cm"), "cm", tmp_path / "cm").model, converted)
    write_safe_rlhf_v(export(*start(source, "rm"), "rm", tmp_path / "rm").model, converted)
    torch.testing.assert_close(scores_of(converted), expected, **near)
