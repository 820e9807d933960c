"""The tests of loading that hold on both stacks, and those of the types that only this one has."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.errors import refused
from tests.trainer.models.test_accounting import *  # noqa: F403
from tests.trainer.models.test_accounting import assert_refused, loaded
from tests.trainer.models.test_random_models import *  # noqa: F403
from tests.transformers_5.small_models import ENCODERS, SHAPE, TYPES, build_model


def changed(source, folder, added=None, removed=()):
    path = shutil.copytree(source, folder) / "model.safetensors"
    weights = {name: each.clone() for name, each in load_file(path).items() if name not in removed}
    save_file(weights | (added or {}), path, {"format": "pt"})
    return folder


@pytest.mark.parametrize("name", TYPES)
def test_each_type_names_a_tensor_that_it_cannot_use(models, tmp_path, name):
    extra = max(load_file(models(name) / "model.safetensors"), key=len) + "_scale"
    assert_refused(changed(models(name), tmp_path / "model", {extra: torch.ones(1)}), "scorer", extra)


def test_gpt2s_masks_are_unneeded_and_a_bias_of_nearly_their_name_is_not(models, tmp_path):
    loaded(changed(models("gpt2"), tmp_path / "masks", {"transformer.h.0.attn.bias": torch.ones(1, 1, 4, 4)}))
    name = "transformer.h.2.attn.c_attn.bias"
    assert_refused(changed(models("gpt2"), tmp_path / "bias", {name: torch.ones(96)}), "policy", name)


@pytest.mark.parametrize("fault", ["missing", "extra", "narrow"])
def test_an_expert_that_does_not_fit_is_refused(models, tmp_path, fault):
    name = f"model.layers.0.mlp.experts.{8 if fault == 'extra' else 3}.up_proj.weight"
    added = {} if fault == "missing" else {name: torch.ones(16 if fault == "extra" else 8, 32)}
    assert_refused(changed(models("qwen3_moe"), tmp_path / "model", added, [name]), "policy", "layers.0.mlp.experts")


@pytest.mark.parametrize("task", ["", "ForPreTraining"])
@pytest.mark.parametrize("name", ["bert", "roberta"])
def test_a_pooler_and_the_heads_of_pretraining_are_unneeded(tmp_path, name, task):
    folder = build_model(name, tmp_path, getattr(transformers, f"AutoModel{task}"))
    assert loaded(folder, "scorer").has_new_head


def test_what_a_published_deberta_has_from_pretraining_is_unneeded(tmp_path):
    folder = build_model("deberta-v2", tmp_path, transformers.AutoModel, position_biased_input=False)
    weights = {f"deberta.{name}": each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    others = ["lm_predictions.lm_head.bias", "mask_predictions.classifier.weight"]
    others += [f"deberta.embeddings.{each}" for each in ("position_embeddings.weight", "word_embeddings._weight")]
    (folder / "model.safetensors").unlink()
    torch.save(weights | {name: torch.ones(1, 32) for name in others} | {"config": {}}, folder / "pytorch_model.bin")
    model = loaded(folder, "scorer")
    assert model.has_new_head and all(each.equal(model.module.state_dict()[name]) for name, each in weights.items())


def test_an_electra_may_have_a_projection_that_its_sizes_do_not_need(tmp_path):
    config = transformers.ElectraConfig(vocab_size=300, embedding_size=32, **SHAPE)
    transformers.ElectraForPreTraining(config).save_pretrained(build_model("bert", tmp_path / "base"))
    extra = {"electra.embeddings_project.weight": torch.ones(32, 32)}
    assert loaded(changed(tmp_path / "base", tmp_path / "model", extra), "scorer").has_new_head


@pytest.mark.parametrize("name", ENCODERS)
def test_an_encoders_head_must_score_a_whole_sequence_once(tmp_path, name):
    folder = build_model(name, tmp_path / "labels", transformers.AutoModelForSequenceClassification, num_labels=3)
    assert_refused(folder, "scorer", "classifier", "3")
    folder = build_model(name, tmp_path / "tokens", transformers.AutoModelForTokenClassification, num_labels=1)
    with refused("token_classifier"):
        loaded(folder, "scorer")
