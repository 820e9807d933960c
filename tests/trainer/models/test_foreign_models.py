"""Value heads, PEFT adapters, and tokenizers or templates that do not quite fit their model."""

import json
import shutil
from datetime import date

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from core.recipe.loading import override_recipe
from core.recipe.schema import ModelSection, Recipe
from core.rows.problems import RowProblem
from core.rows.sample import exchange
from harness.commands.pin import make_manifest
from harness.report.reporter import QuietReporter
from tests.support.adapters import as_given_to_trainer, save_adapter
from tests.support.errors import refused
from tests.support.models import PlainScorer, noise_image
from tests.support.packs import ROWS, packed, tokens_of
from tests.trainer.algorithms.test_policies import LORA, export, load, nudge
from tests.trainer.export.test_exchange import scores_of
from trainer.models.pretrained import open_pretrained


def plain_scores(plain):
    return torch.stack([plain.score(prompt, each, image) for prompt, responses, image in ROWS for each in responses])


def with_value_head(folder, width, name="value_head.safetensors"):
    head = {"v_head.summary.weight": torch.linspace(-1, 1, width)[None], "v_head.summary.bias": torch.tensor([0.25])}
    (save_file if name.endswith("safetensors") else torch.save)(head, folder / name)
    return head["v_head.summary.weight"]


@pytest.mark.parametrize(
    ("name", "width", "file"), [("llama", 32, "value_head.bin"), ("llava", 64, "value_head.safetensors")]
)
def test_a_value_head_scores_with_its_bias(models, tmp_path, name, width, file):
    source = shutil.copytree(models(name), tmp_path / "theirs")
    head = with_value_head(source, width, file)
    expected, folder = plain_scores(PlainScorer(source, head)), as_given_to_trainer(source, tmp_path / "given")
    torch.testing.assert_close(scores_of(folder), expected + 0.25, atol=1e-5, rtol=0)
    assert not (as_given_to_trainer(source, tmp_path / "headless", value_head=False) / file).exists()


def test_a_value_head_of_another_model_is_refused(models, tmp_path):
    source = shutil.copytree(models("llama"), tmp_path / "theirs")
    with_value_head(source, 48)
    with refused("head_shape", "(1, 48)", "(1, 32)"):
        scores_of(source)


@pytest.mark.parametrize("settings", [{}, {"use_dora": True}, {"use_rslora": True, "rank_pattern": {"q_proj": 2}}])
@torch.no_grad()
def test_a_classifiers_adapter_scores_as_in_plain_peft(models, tmp_path, settings):
    base = transformers.AutoModelForSequenceClassification.from_pretrained(
        models("llama"), num_labels=1, pad_token_id=None
    )
    adapted, plain = (
        save_adapter(base, tmp_path / "adapter", "SEQ_CLS", **settings),
        PlainScorer(models("llama"), torch.zeros(1)),
    )
    expected = [
        adapted(**plain.inputs(prompt, each)).logits[0, 0] for prompt, responses, _ in ROWS for each in responses
    ]
    found = scores_of(as_given_to_trainer(tmp_path / "adapter", tmp_path / "given"))
    torch.testing.assert_close(found, torch.stack(expected), atol=2e-5, rtol=0)


@torch.no_grad()
def test_llama_factorys_adapter_with_a_value_head_scores_and_is_a_base_for_lora(models, tmp_path):
    plain = PlainScorer(models("llama"), torch.zeros(1))
    plain.model = save_adapter(plain.model, tmp_path / "adapter", "CAUSAL_LM")
    plain.head = with_value_head(tmp_path / "adapter", 32)
    folder = as_given_to_trainer(tmp_path / "adapter", tmp_path / "given")
    torch.testing.assert_close(scores_of(folder), plain_scores(plain) + 0.25, atol=2e-5, rtol=0)
    for overrides in ([], LORA):
        pretrained, scorer, rm = load(folder, "rm", *overrides)
        assert all(each.requires_grad for each in scorer.parameters()) == (not overrides)
        nudge(scorer)
        exported = export(pretrained, rm, "rm", tmp_path / f"run {overrides}").model
        assert not exported.with_name("adapter").exists()
        torch.testing.assert_close(scores_of(exported), scorer(packed(pretrained, ROWS)).scores, atol=2e-5, rtol=0)


@pytest.mark.parametrize("name", ["llama", "llava"])
@torch.no_grad()
def test_our_own_adapter_scores_as_its_merged_model(models, tmp_path, name):
    pretrained, scorer, rm = load(models(name), "rm", *LORA)
    nudge(scorer)
    run = export(pretrained, rm, "rm", tmp_path / "run")
    folder = as_given_to_trainer(run.adapter, tmp_path / "given", base=str(models(name)))
    torch.testing.assert_close(scores_of(folder), scores_of(run.model), atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"base_model_name_or_path": "/gone/base"}, ["missing_base", "/gone/base"]),
        ({"peft_type": "PREFIX_TUNING"}, ["unsupported_adapter", "PREFIX_TUNING"]),
        ({"megatron_config": {"a": 1}, "megatron_core": "os"}, ["unmergeable_adapter", "megatron_config"]),
        ({"target_modules": ["q_proj"]}, ["adapter_mismatch"]),
        ({"r": 2}, ["adapter_does_not_load"]),
        ("a weight is missing", ["adapter_mismatch"]),
    ],
)
def test_an_adapter_that_cannot_be_applied_whole_is_refused(models, tmp_path, change, why):
    base = transformers.AutoModelForSequenceClassification.from_pretrained(models("llama"), num_labels=1)
    save_adapter(base, adapter := tmp_path / "adapter", "SEQ_CLS")
    if isinstance(change, dict):
        path = adapter / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | change))
    else:
        path = adapter / "adapter_model.safetensors"
        save_file({key: each.clone() for key, each in load_file(path).items() if "1.mlp.up_proj" not in key}, path)
    with refused(*why):
        scores_of(as_given_to_trainer(adapter, tmp_path / "given"))


def test_an_adapter_is_pinned_together_with_its_base(models, tmp_path):
    save_adapter(transformers.AutoModelForCausalLM.from_pretrained(models("llama")), tmp_path / "adapter")
    pinned = make_manifest(str(tmp_path / "adapter"), None, False, QuietReporter()).files
    assert pinned.keys() == {
        path.name for path in as_given_to_trainer(tmp_path / "adapter", tmp_path / "given").iterdir()
    }
    assert {"model.safetensors", "applied_adapter_model.safetensors"} < pinned.keys()


def with_tokenizer(models, tmp_path, added=(), **settings):
    folder = shutil.copytree(models("llama"), tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **settings)
    tokenizer.add_tokens(list(added), special_tokens=True)
    tokenizer.save_pretrained(folder)
    return folder, len(tokenizer)


def test_a_token_past_the_embedding_breaks_only_the_rows_that_have_it(models, tmp_path):
    template = "{% if messages[0].content == 'Q' %}<|opening|>{% endif %}{{ messages[1].content }}"
    folder, size = with_tokenizer(models, tmp_path, ["<|opening|>"], chat_template=template)
    pretrained = open_pretrained(folder, ModelSection())
    assert tokens_of(pretrained, "other", "R", [])
    with refused("token_past_embedding", "<|opening|>", str(size - 1), str(size), kind=RowProblem):
        tokens_of(pretrained, "Q", "R", [])


def test_a_template_with_a_token_past_the_embedding_is_refused_as_a_whole(models, tmp_path):
    folder, _ = with_tokenizer(models, tmp_path, ["<|opening|>"], chat_template="<|opening|>{{ messages[1].content }}")
    with refused("token_past_embedding", "<|opening|>"):
        tokens_of(open_pretrained(folder, ModelSection()), "Q", "R", [])


def test_an_exported_policy_stops_at_the_end_of_its_turn(models, tmp_path):
    template = "{% for m in messages %}{{ m.role }}\n{{ m.content }}<s>\n{% endfor %}"
    folder, _ = with_tokenizer(models, tmp_path, chat_template=template)
    pretrained, _, sft = load(folder, "sft")
    model = transformers.AutoModelForCausalLM.from_pretrained(export(pretrained, sft, "sft", tmp_path / "run").model)
    tokens = model.generate(torch.tensor([[5, 6]]), max_new_tokens=5, sequence_bias=[[[1], 100.0]])
    assert tokens[0, 2:].tolist() == [1]


def test_the_templates_date_is_a_setting_that_the_export_keeps(models, tmp_path):
    template = "{{ strftime_now('%A, %-d %B %Y') }} {{ messages[1].content }}"
    folder, _ = with_tokenizer(models, tmp_path, chat_template=template)
    messages = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "R"}]

    def rendered(folder, *overrides):
        chat = open_pretrained(folder, override_recipe(Recipe(), overrides).model).chat
        return chat.date, chat.render(exchange("Q", "R"), [])

    today = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, tokenize=False)
    assert rendered(folder, "model.template_date=today") == (str(date.today()), today)
    pretrained, _, rm = load(folder, "rm", "model.template_date=2025-03-09")
    exported, expected = export(pretrained, rm, "rm", tmp_path / "run").model, "Sunday, 9 March 2025 R"
    assert (
        transformers.AutoTokenizer.from_pretrained(exported).apply_chat_template(messages, tokenize=False) == expected
    )
    assert rendered(exported) == ("2025-03-09", expected)
    assert rendered(exported, "model.template_date=2026-01-01")[1] == "Thursday, 1 January 2026 R"
    assert rendered(models("llama"))[0] is None


@pytest.mark.parametrize(("cap", "tokens"), [(4, 4), (19, 4), (20, 20), (39, 20), (1000, 40)])
def test_the_cap_on_an_images_tokens_limits_its_tiles(models, cap, tokens):
    pretrained = open_pretrained(models("idefics3"), ModelSection(max_image_tokens=cap))
    assert tokens_of(pretrained, "a", "b", [(300, 300)]).count(pretrained.chat.image_token_id) == tokens
    assert 4 * len(pretrained.pixels([noise_image(300, 300)])[0].values) == tokens
