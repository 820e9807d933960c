import re

import pytest

from core.recipe.key_advice import KEYS, PEER_NAMES, advice_on
from core.recipe.loading import load_recipe
from harness.host.paths import RECIPES
from harness.inference.arguments import separate_overrides
from tests.support.calling import call
from tests.support.errors import assert_refused, refused

A_KEY = re.compile(rf"\b(?:{'|'.join({key.partition('.')[0] for key in KEYS})})\.[a-z_]+")


def refusal(*overrides, recipe=None):
    with refused("unknown_key") as raised:
        load_recipe(recipe, overrides, RECIPES)
    return f"{raised.value.problem} {raised.value.hint}"


def test_every_peer_name_is_refused_with_real_keys_only():
    assert PEER_NAMES.keys().isdisjoint(KEYS)
    for name, advice in PEER_NAMES.items():
        named = set(A_KEY.findall(refusal(f"{name}=1").partition(f"{name}. ")[2]))
        assert set(advice.keys) <= named <= set(KEYS) and (advice.keys or advice.caveat), name


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("learning_rate", ["optimizer.lr"]),
        ("optimizer.learning_rate", ["optimizer.lr"]),
        ("lerning-rate", ["optimizer.lr"]),
        ("actor.adam.lr", ["optimizer.lr"]),
        ("critic.adam.lr", ["rl.critic_lr"]),
        ("algo.kl.init_coef", ["loss.kl"]),
        ("weight_decay", ["optimizer.weight_decay"]),
        ("cutoff_len", ["data.max_length", "data.too_long"]),
        ("beta", ["loss.beta", "loss.kl"]),
        ("gradient_accumulation_steps", ["compute.micro_batch_tokens", "train.batch_rows"]),
        ("optimizer.momentum", []),
        ("dataloader_num_workers", []),
        ("checkpoint.dir", []),
    ],
)
def test_a_name_is_answered_with_the_keys_that_it_means_and_no_others(name, keys):
    assert sorted(set(A_KEY.findall(advice_on(name) or ""))) == keys


def test_another_trainers_config_gets_all_its_answers_at_once(tmp_path):
    (tmp_path / "theirs.yaml").write_text("lora_rank: 8\nper_device_train_batch_size: 1\nplot_loss: true\n")
    rank, batch, plot = refusal(recipe=str(tmp_path / "theirs.yaml")).splitlines()
    assert rank.endswith("unknown key lora_rank. Use lora.rank.") and "times the devices" in batch
    assert "unknown key plot_loss. docs/reference/keys.md" in plot


def test_flags_are_answered_too_and_only_with_keys_that_the_command_takes():
    assert "Use optimizer.lr" in call("train", "rm", "--learning_rate", "1e-5", expect=[2]).stderr
    assert "Use optimizer.lr" in call("plan", "rm", "--optimizer.lr=1", expect=[2]).stderr
    assert "--out names" in call("train", "rm", "--output-dir", "x", expect=[2]).stderr
    assert "generation.responses" in call("generate", "m", "--num_generations", "2", expect=[2]).stderr
    assert "optimizer.lr" not in call("score", "m", "--learning_rate", "1", expect=[2]).stderr
    assert_refused(call("plan", "rm", "--recipe", "--epochs", "--json", expect=[2]), "no_such_recipe", "--epochs")
    with refused("key_of_other_command", "batch_size") as raised:
        separate_overrides(["m", "batch_size=4"])
    assert raised.value.hint.startswith("Use compute.micro_batch_tokens. It accepts")
