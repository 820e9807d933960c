import pytest
from hypothesis import given
from hypothesis import strategies as st

from core.base.errors import BadInput
from core.kinds import GRPO, PPO, RM
from core.recipe.loading import KEYS, load_recipe
from core.recipe.schema import Recipe
from harness.host.paths import RECIPES
from tests.support.errors import refused


def load(*overrides, name=None):
    return load_recipe(name and str(name), overrides, RECIPES)


def test_the_defaults_are_the_reference_recipe_which_stays_on_zero_2():
    assert Recipe().compute.zero_stage == "auto"
    assert load(name="llava-1.5-7b") == Recipe().changed("compute", zero_stage=2)


def test_tiny_applies_only_with_no_recipe_and_no_model():
    assert load("train.epochs=1").model.source == "tiny-llava"
    assert load("model.source=owner/name") == Recipe().changed("model", source="owner/name")


def test_paths_are_relative_to_their_file_or_to_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "base.yaml").write_text("extends: tiny\ndata:\n  train: pairs.jsonl\n  pin: pin.json\n")
    (tmp_path / "child.yaml").write_text("extends: a/base.yaml\noptimizer.lr: 3e-4\n")
    monkeypatch.chdir(tmp_path / "a")
    recipe = load("data.eval=x/*.jsonl", name="../child.yaml")
    assert (recipe.data.train, recipe.data.eval) == (f"{tmp_path}/a/pairs.jsonl", f"{tmp_path}/a/x/*.jsonl")
    assert (recipe.data.pin, recipe.optimizer.lr, recipe.model.source) == (f"{tmp_path}/a/pin.json", 3e-4, "tiny-llava")


def test_a_new_source_clears_what_belonged_to_the_old(tmp_path):
    (tmp_path / "r.yaml").write_text(
        "model: {source: a/b, revision: 0123, pin: p}\ndata: {train: c/d, eval: e/f, revision: v, pin: q}"
    )
    assert load(name=tmp_path / "r.yaml").model.revision == "0123"
    recipe = load("data.revision=w", "model.source=g/h", "data.train=i/j", name=tmp_path / "r.yaml")
    assert (recipe.model.revision, recipe.model.pin, recipe.data.eval, recipe.data.pin) == (None,) * 4
    assert recipe.data.revision == "w"


def test_values_take_their_keys_types():
    recipe = load(
        "optimizer.betas=0.5,0.6",
        "data.columns={prompt: q, image: null}",
        "compute.deterministic=false",
        "data.eval=null",
    )
    assert (recipe.optimizer.betas, recipe.compute.deterministic, recipe.data.eval) == ((0.5, 0.6), False, None)
    assert recipe.data.columns == {"prompt": "q", "image": None}


@pytest.mark.parametrize(
    ("override", "cause", "places"),
    [
        ("train.epoch=1", "unknown_key", ["train.epochs"]),
        ("train.lr=1", "unknown_key", ["train.lr", "optimizer.lr"]),
        ("train.epochs=0", "bad_value", ["train.epochs", "greater than 0", "'0'"]),
        ("train.epochs=true", "bad_value", ["train.epochs", "integer"]),
        ("compute.micro_batch_tokens=4k", "bad_value", ["compute.micro_batch_tokens", "integer", "'auto'", "'4k'"]),
        ("compute.recompute_layers=-1", "bad_value", ["compute.recompute_layers", "equal to 0", "'auto'", "'-1'"]),
        ("optimizer.lr=nan", "bad_value", ["optimizer.lr", "finite"]),
        ("train.precision=fp16", "bad_value", ["train.precision", "'bf16'", "'fp32'"]),
        ("data.train=", "not_key_value", ["data.train="]),
        ("epochs", "not_key_value", ["epochs"]),
    ],
)
def test_a_bad_override_is_explained(override, cause, places):
    with refused(cause, *places):
        load(override)


@pytest.mark.parametrize(
    ("text", "cause", "places"),
    [
        ("train:\n  seed: 1\n  seed: 2\n", "bad_yaml", ["line 3: seed"]),
        ("train:\n\tseed: 1\n", "not_yaml", ["line 2"]),
        ("extends: r.yaml\n", "extends_itself", ["r.yaml"]),
        ("extends: smollm2-135m\n", "no_data", ["data.train"]),
        ("- 1\n", "not_a_recipe", ["r.yaml"]),
        ("format_version: 99\n", "newer_format", ["format_version 99"]),
    ],
)
def test_a_bad_file_is_explained(tmp_path, text, cause, places):
    (tmp_path / "r.yaml").write_text(text)
    with refused(cause, *places):
        load(name=tmp_path / "r.yaml")


@given(st.sampled_from(KEYS), st.text(max_size=12) | st.sampled_from(["[", "{a: [1]}", "{[1]: 2}", "null", "-1", "~x"]))
def test_any_override_gives_a_recipe_or_a_clear_refusal(key, value):
    try:
        assert isinstance(load(f"{key}={value}"), Recipe)
    except BadInput as error:
        assert error.problem


@pytest.mark.parametrize(
    "text",
    [
        *("", "# model.source: a/b\n", "---\n", "{}", "model:\ndata:\n", "format_version: 1\n", "extends: empty.yaml"),
        "model:\n  # source: a/b\noptimizer.lr: 1e-5\n",
        "kinds: {dpo: {train.epochs: 1}}",
        "train.epochs: 1\nkinds: {dpo: {model.source: a/b}}",
    ],
)
def test_a_recipe_that_lacks_its_model_by_accident_does_not_mean_the_7b(tmp_path, text):
    (tmp_path / "empty.yaml").touch()
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(BadInput) as raised:
        load_recipe(str(tmp_path / "r.yaml"), ["data.train=c/d"], RECIPES, RM)
    assert raised.value.cause in ("empty_recipe", "no_model") and ".yaml" in raised.value.problem
    assert "model.source" in raised.value.hint


def test_a_recipe_with_settings_takes_the_defaults_for_the_rest(tmp_path):
    (tmp_path / "r.yaml").write_text("train.epochs: 1")
    assert load(name=tmp_path / "r.yaml") == Recipe().changed("train", epochs=1)
    (tmp_path / "r.yaml").write_text("model:\ntrain.epochs: 1")
    assert load("model.source=a/b", name=tmp_path / "r.yaml").model.source == "a/b"


def test_a_file_has_settings_for_some_kinds(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text("extends: llava-1.5-7b\ntrain.epochs: 2\nkinds:\n  ppo, dpo:\n    train: {epochs: 5}\n")
    rm, grpo, ppo = (load_recipe(str(path), [], RECIPES, kind) for kind in (RM, GRPO, PPO))
    assert [each.train.epochs for each in (rm, grpo, ppo)] == [2, 2, 5]
    assert (ppo.cost.lambda_, ppo.cost.limit, ppo.rl.critic_rank, grpo.rl.critic_rank) == (10, -0.5, 16, None)
    for text, cause, place in (
        ("{gpro: {train.epochs: 1}}", "unknown_kind", "'gpro'"),
        ("{ppo: {rl.epoch: 1}}", "unknown_key", "rl.epoch"),
    ):
        path.write_text(f"kinds: {text}")
        with refused(cause, place):
            load(name=path)


@pytest.mark.parametrize("given", ["a,o/b", "[a, o/b]", '["a","o/b"]'])
def test_scorers_are_a_list_of_sources(tmp_path, monkeypatch, given):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "with,comma").mkdir()
    assert load(f"reward.model={given}").reward.model == (str(tmp_path / "a"), "o/b")
    assert load("cost.model=with,comma").cost.model == (str(tmp_path / "with,comma"),)
