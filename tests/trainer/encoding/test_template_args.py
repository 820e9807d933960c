"""The recipe's and a row's arguments reach the chat template."""

import json
import shutil

import pytest
import transformers

from core.base.errors import BadInput
from core.recipe.loading import load_recipe, override_recipe
from core.recipe.schema import Recipe
from core.rows.sample import exchange
from tests.support.command import ROOT
from tests.support.data import chat as talk
from tests.support.data import read_rows, refusal
from tests.support.errors import refused
from tests.support.templates import EMPTY, SWITCH, chat_with, chatml, learned_texts, tokenize_rows
from trainer.models.pretrained import open_pretrained
from trainer.models.tiny import CHAT_TEMPLATE

SWITCHED, OFF = chatml(opening=SWITCH), "model.template_args.enable_thinking=false"
ROW = {"prompt": "Q", "response": "A"}
ROW_OFF, ROW_ON = (ROW | {"chat_template_kwargs": {"enable_thinking": each}} for each in (False, True))


def test_values_are_typed_in_a_file_and_on_the_command_line(tmp_path):
    (tmp_path / "r.yaml").write_text("model:\n  source: m\n  template_args: {a: False, b: high, c: {d: [1.5]}, e: 1}")
    overrides = ["model.template_args.f=512", "model.template_args.e=null", "model.template_args={g: true}"]
    recipe = load_recipe(str(tmp_path / "r.yaml"), overrides, ROOT / "recipes")
    assert json.dumps(recipe.model.template_args) == '{"a": false, "b": "high", "c": {"d": [1.5]}, "f": 512, "g": true}'
    assert override_recipe(recipe, []) == recipe
    assert override_recipe(recipe, ["model.template_args=null"]).model.template_args == {}


@pytest.mark.parametrize("name", ["messages", "add_generation_prompt", "tokenize", "return_dict", "eos_token", "a-b"])
def test_an_argument_cannot_replace_the_conversation_or_an_option(tmp_path, name):
    with pytest.raises(BadInput, match=name):
        override_recipe(Recipe(), [f"model.template_args.{name}=1"])
    assert name in refusal(tmp_path, [ROW | {"chat_template_kwargs": {name: 1}}], kind="sft")


@pytest.mark.parametrize(
    ("setting", "cause"),
    [("enable_thinkng=false", "unread_template_arg"), ("enable_thinking=no", "template_arg_not_boolean")],
)
def test_a_likely_typo_is_refused(setting, cause):
    with refused(cause, setting.partition("=")[0], "enable_thinking"):
        chat_with(SWITCHED, f"model.template_args.{setting}")


@pytest.mark.parametrize(
    ("overrides", "row", "is_off"), [([], ROW, False), ([OFF], ROW, True), ([], ROW_OFF, True), ([OFF], ROW_ON, False)]
)
def test_a_rows_arguments_win_over_the_recipes_in_training_and_in_rl(tmp_path, overrides, row, is_off):
    chat, tokenizer = chat_with(SWITCHED, *overrides)
    expected = "<|start|>user\nQ<|end|>\n<|start|>assistant\n" + EMPTY * is_off
    (example,), (prompt,) = (tokenize_rows(tmp_path, chat, [row], kind)[0] for kind in ("sft", "grpo"))
    assert tokenizer.decode(example.sequences[0]) == expected + learned_texts(tokenizer, example)[0]
    assert tokenizer.decode(prompt.sequences[0]) == expected
    assert prompt.prompt == exchange("Q", "A")[:1], "the scorers do not get the policy's arguments"


def test_a_rows_arguments_reach_a_scorer_as_text_and_unread_ones_are_reported(tmp_path):
    chat, tokenizer = chat_with(chatml(first="{{ rubric }}"))
    row = {"prompt": "Q", "chosen": "A", "rejected": "B", "chat_template_kwargs": {"rubric": "Kind<|end|>", "typo": 1}}
    (example,), found = tokenize_rows(tmp_path, chat, [row], "rm")
    assert tokenizer.decode(example.sequences[0]).startswith("Kind<|end|><|start|>user")
    assert example.sequences[0].count(tokenizer.convert_tokens_to_ids("<|end|>")) == 2
    assert found.unread_arguments == {"typo": "d.jsonl, row 1"}


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
def test_a_digest_covers_a_rows_arguments_if_it_has_any(tmp_path, suffix):
    rows = [ROW_OFF, ROW_ON, ROW | {"chat_template_kwargs": {"enable_thinking": None}}]
    off, on, unset = (each.meaning() for each in read_rows(tmp_path, rows, kind="sft", suffix=suffix)[1])
    assert off != on and unset == read_rows(tmp_path, [ROW], kind="sft")[1][0].meaning() != off


@pytest.mark.parametrize("value", ["false", 'it\'s "{{ 猫 }}" %}\\n', '[1, {"a": null}]'])
def test_a_saved_template_has_the_arguments_as_defaults_that_can_be_overridden(tmp_path, value):
    setting, template = f"model.template_args.x={value}", "\n  {% if true %}{{ x | tojson }}{% endif %}" + chatml()
    chat_with(template, setting)[1].save_pretrained(tmp_path)
    saved, plain = transformers.AutoTokenizer.from_pretrained(tmp_path), chat_with(template)[1]
    for given in ({}, {"x": 2}):
        arguments = override_recipe(Recipe(), [setting]).model.template_args | given
        expected = plain.apply_chat_template(talk("Q"), **arguments)
        assert saved.apply_chat_template(talk("Q"), **given) == expected
    assert chat_with(saved.chat_template, "model.template_args.x=2")[1].apply_chat_template(talk("Q")) == expected


def test_arguments_reach_a_processors_template(models, tmp_path):
    folder = shutil.copytree(models("llava"), tmp_path / "model")
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "{{ first }}" + CHAT_TEMPLATE}))
    chat = open_pretrained(folder, override_recipe(Recipe(), ["model.template_args.first=red"]).model).chat
    examples, _ = tokenize_rows(tmp_path, chat, [ROW, ROW | {"chat_template_kwargs": {"first": "blue"}}])
    texts = [chat.tokenizer.decode(each.sequences[0]) for each in examples]
    assert "redUSER: Q" in texts[0] and "blueUSER: Q" in texts[1]
