"""Other people's scorers, against their own code."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification as Classifier

from core.recipe.schema import ModelSection, Recipe
from harness.inputs.model import open_model
from harness.report.reporter import QuietReporter
from tests.support.adapters import as_given_to_trainer, save_adapter
from tests.support.errors import refused
from tests.support.packs import CPU_FP32, ROWS, packed
from tests.trainer.models.test_foreign_models import with_value_head
from tests.transformers_5.loading import CPU, Ours
from tests.transformers_5.plain import Plain
from tests.transformers_5.small_models import CHAT_ML, ENCODERS, SHAPE, TEXT, build_model, byte_tokenizer, ids_of
from tests.transformers_5.test_types import card_scores, slow_but
from trainer.models.factory import frozen_scorer
from trainer.models.pretrained import open_pretrained
from trainer.stages.inspect import facts_of

HAVE_CLASSIFIERS = [*(name for name in TEXT if name not in ("cohere", "granite")), *ENCODERS, "gemma3", "qwen3_5"]


def scores_of(folder, bits=None):
    pretrained = open_pretrained(folder, ModelSection())
    return frozen_scorer(pretrained, CPU_FP32, bits, CPU)(packed(pretrained, ROWS)).scores


@pytest.mark.parametrize("name", slow_but(HAVE_CLASSIFIERS, "qwen3", "deberta-v2"))
@torch.no_grad()
def test_a_one_label_classifier_scores_as_its_own_code_and_can_be_trained_further(tmp_path, name):
    folder = build_model(name, tmp_path / "theirs", Classifier, num_labels=1)
    torch.testing.assert_close(scores_of(folder), Plain(folder, Classifier).scores(ROWS), atol=1e-5, rtol=0)
    ours = Ours(folder)
    assert torch.equal(ours.values(), scores_of(folder))
    scores = ours.nudge().values().tolist()
    assert card_scores(ours.export(tmp_path / "run").model, name) == pytest.approx(scores, abs=1e-5)


@pytest.mark.parametrize("name", slow_but(["qwen3", "qwen2_5_vl", "cohere"], "qwen2_5_vl"))
@pytest.mark.parametrize("is_adapter", [False, True])
@torch.no_grad()
def test_llama_factorys_scorers_score_as_theirs(models, tmp_path, name, is_adapter):
    plain, source = Plain(models(name)), tmp_path / "theirs"
    if is_adapter:
        plain.model = save_adapter(
            plain.model, source, "CAUSAL_LM", target_modules=["q_proj", "up_proj"]
        ).get_base_model()
    else:
        shutil.copytree(models(name), source)
    expected = plain.scores(ROWS, with_value_head(source, 32)) + 0.25
    torch.testing.assert_close(scores_of(as_given_to_trainer(source, tmp_path / "given")), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("name", slow_but(["qwen3", "qwen3_moe", "gpt2", "bert", "gemma3"], "qwen3"))
@torch.no_grad()
def test_a_classifiers_adapter_scores_as_in_plain_peft(models, tmp_path, name):
    source = models(name) if name != "bert" else build_model(name, tmp_path / "base", Classifier, num_labels=1)
    plain = Plain(source, Classifier, **({} if name == "bert" else {"num_labels": 1}))
    plain.model = save_adapter(plain.model, tmp_path / "adapter", "SEQ_CLS")
    found = scores_of(as_given_to_trainer(tmp_path / "adapter", tmp_path / "given"))
    torch.testing.assert_close(found, plain.scores(ROWS), atol=2e-5, rtol=0)
    config = open_model(ModelSection(source=str(tmp_path / "adapter")), QuietReporter()).config
    assert (
        facts_of(config, False, Recipe()).shape
        == facts_of(json.loads((source / "config.json").read_text()), False, Recipe()).shape
    )


@pytest.mark.parametrize("name", ["qwen3", "cohere", "bert", "qwen2_vl"])
def test_a_missing_head_is_an_error_and_never_a_fresh_one(models, name):
    with refused("no_head"):
        scores_of(models(name))


def test_a_class_that_only_remote_code_has_is_refused_by_name(models):
    config = json.loads((models("gemma2") / "config.json").read_text()) | {"auto_map": {"AutoModel": "own.Model"}}
    assert facts_of(config, False, Recipe()).computation.shares_prefix
    with refused("remote_code", "Gemma2ForQuantiles"):
        facts_of(config | {"architectures": ["Gemma2ForQuantiles"]}, False, Recipe())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3", "qwen2_5_vl", "qwen3_5_text", "qwen3_moe", "bert"])
@torch.no_grad()
def test_qlora_exports_what_it_computed_and_8_bits_follow_the_whole_scores(models, tmp_path, name):
    ours = Ours(models(name), "rm", "lora.rank=4", "lora.alpha=6", "lora.quantize=nf4").nudge()
    scores, folder = ours.values(), ours.export(tmp_path).model
    torch.testing.assert_close(scores_of(folder), scores, atol=1e-4, rtol=0)
    rounded = scores_of(folder, bits=8)
    assert not torch.equal(rounded, scores) and torch.corrcoef(torch.stack([rounded, scores]))[0, 1] > 0.95


@pytest.mark.slow
@torch.no_grad()
def test_a_type_with_other_encoders_and_no_family_trains_on_text(tmp_path):
    tokenizer = byte_tokenizer(chat_template=CHAT_ML)
    config = transformers.AutoConfig.for_model(
        "fuyu", text_config={"model_type": "persimmon"} | SHAPE | ids_of(tokenizer), hidden_size=32, patch_size=2
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    ours = Ours(tmp_path / "base").nudge()
    assert not any("vision" in name for name in ours.model.trained_parameter_names().values())
    assert card_scores(ours.export(tmp_path / "run").model, "fuyu") == pytest.approx(ours.values().tolist(), abs=1e-5)


@torch.no_grad()
def test_an_adapter_with_the_names_of_an_older_transformers_is_applied(models, tmp_path):
    plain, source = Plain(models("qwen2_vl")), tmp_path / "theirs"
    plain.model = save_adapter(plain.model, source, "CAUSAL_LM", target_modules=["q_proj"]).get_base_model()
    weights = load_file(source / "adapter_model.safetensors")
    old = {name.replace("model.language_model.", "model."): each.clone() for name, each in weights.items()}
    save_file(old, source / "adapter_model.safetensors")
    settings = json.loads((source / "adapter_config.json").read_text())
    targets = [f"model.layers.{index}.self_attn.q_proj" for index in (0, 1)]
    (source / "adapter_config.json").write_text(json.dumps(settings | {"target_modules": targets}))
    expected = plain.scores(ROWS, with_value_head(source, 32)) + 0.25
    assert old.keys().isdisjoint(weights)
    torch.testing.assert_close(scores_of(as_given_to_trainer(source, tmp_path / "given")), expected, atol=2e-5, rtol=0)


@torch.no_grad()
def test_our_own_head_file_is_read_beside_any_language_model(models, tmp_path):
    folder, head = shutil.copytree(models("qwen3"), tmp_path / "theirs"), torch.ones(1, 32)
    save_file({"weight": head}, folder / "score_head.safetensors")
    torch.testing.assert_close(scores_of(folder), Plain(folder).scores(ROWS, head), atol=2e-5, rtol=0)


@pytest.mark.slow
def test_a_decoder_that_sees_later_tokens_can_only_be_a_scorer(models):
    config = json.loads((models("gemma3_text") / "config.json").read_text()) | {"use_bidirectional_attention": True}
    assert not facts_of(config, False, Recipe()).computation.shares_prefix
    with refused("not_causal"):
        facts_of(config, True, Recipe())
