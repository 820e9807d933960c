"""The packed path against plain transformers scoring each whole sequence alone."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from core.recipe.schema import ModelSection
from core.rows.problems import RowProblem
from core.rows.sample import Turn, exchange
from tests.support.errors import refused
from tests.support.models import FAMILIES, TEXT_FAMILIES, VISION_FAMILIES, PlainScorer, build_text_model, noise_image
from tests.support.packs import ALIKE_ROWS, ROWS, load, load_model, packed, tokens_of
from trainer.batching.packing import idle_pack, pack_rows
from trainer.models.pretrained import open_pretrained


def assert_parity(folder, recompute_layers=0, rows=ROWS, kernel="tiled"):
    pretrained, model = load_model(folder)
    scorer = model.network
    scorer.backbone.recompute_layers, scorer.backbone.kernel = recompute_layers, kernel
    plain = PlainScorer(folder, scorer.head.weight)
    pack = packed(pretrained, rows, across_rows=True)
    scores = scorer(pack).scores
    expected = torch.stack(
        [plain.score(prompt, each, image) for prompt, responses, image in rows for each in responses]
    )
    torch.testing.assert_close(scores, expected, atol=1e-5, rtol=0)
    assert expected.std() > 1e-3

    weights = torch.linspace(-1, 2, len(scores))
    (scores @ weights).backward()
    (expected @ weights).backward()
    ours = dict(model.module.named_parameters()) | {"head": scorer.head.weight}
    theirs = plain.trained()
    assert {id(ours[name]) for name in theirs} == {id(each) for each in scorer.parameters() if each.requires_grad}
    gradient, reference = (torch.cat([side[name].grad.flatten() for name in theirs]) for side in (ours, theirs))
    assert (gradient - reference).norm() / reference.norm() < 1e-4
    return pack


@pytest.mark.parametrize("name", FAMILIES)
def test_rows_that_start_alike_compute_that_once_and_match_too(models, name):
    pack = assert_parity(models(name), 1, ALIKE_ROWS)
    assert all(row.borrowed_tokens > 15 for row in pack.rows[3:])
    assert [len(each) for each in pack.images] == ([0] * 6 if name in TEXT_FAMILIES else [1, 1, 0, 0, 0, 0])


@pytest.mark.parametrize("name", FAMILIES)
def test_the_linear_layers_of_a_large_model_match_too(models, name, monkeypatch):
    monkeypatch.setattr("trainer.attention.linear.MIN_MULTIPLICATIONS", 1)
    assert_parity(models(name), 1)


@pytest.mark.parametrize("name", ["llava", "gpt_neox"])
def test_plain_attention_matches_too(models, name):
    assert_parity(models(name), 0, ALIKE_ROWS, "plain")


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("recompute_layers", [0, 1])
def test_scores_and_gradients_match_plain_transformers(models, name, recompute_layers):
    assert_parity(models(name), recompute_layers)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gpt_neox", {"use_parallel_residual": False, "rotary_pct": 1.0}),
        ("llama", {"head_dim": 16, "attention_bias": True, "rope_scaling": {"rope_type": "yarn", "factor": 4.0}}),
    ],
)
def test_variants_of_an_architecture_match_too(models, tmp_path, name, settings):
    build_text_model(name, tmp_path, **settings)
    assert_parity(tmp_path)


@pytest.mark.parametrize(
    ("encoder", "layer", "strategy"), [("clip", 0, "default"), ("clip", 2, "default"), ("siglip", -1, "full")]
)
def test_llava_matches_with_other_vision_features(models, tmp_path, encoder, layer, strategy):
    folder = shutil.copytree(models("llava"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"]["model_type"] = f"{encoder}_vision_model"
    config |= {"vision_feature_layer": layer, "vision_feature_select_strategy": strategy}
    transformers.LlavaForConditionalGeneration(transformers.LlavaConfig.from_dict(config)).save_pretrained(folder)
    open_pretrained(folder, ModelSection()).processor.save_pretrained(folder)
    assert_parity(folder)


def test_a_huge_key_bias_like_pythias_costs_no_precision(models, tmp_path):
    build_text_model("gpt_neox", tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    for name, each in weights.items():
        if name.endswith("query_key_value.bias"):
            query, key, _ = each.view(4, 3, 8).unbind(1)
            query[:, 2:] += 30
            key[:, 2:] += 30
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    pretrained, scorer = load(tmp_path)
    plain = PlainScorer(tmp_path, scorer.head.weight)
    plain.model.double()
    plain.head = plain.head.double()
    exact = torch.stack([plain.score(prompt, each) for prompt, responses, _ in ROWS for each in responses])
    assert (scorer(packed(pretrained, ROWS)).scores - exact).abs().max() < 1e-5


@pytest.mark.parametrize("name", FAMILIES)
def test_tokens_are_those_of_the_full_text(models, name):
    pretrained, plain = open_pretrained(models(name), ModelSection()), PlainScorer(models(name), torch.zeros(1))
    for prompt, responses, image in ROWS:
        sizes = [image.size] if image and name not in TEXT_FAMILIES else []
        for response in responses:
            assert (
                tokens_of(pretrained, prompt, response, sizes)
                == plain.inputs(prompt, response, image)["input_ids"][0].tolist()
            )


@pytest.mark.parametrize("name", FAMILIES)
@torch.no_grad()
def test_a_score_does_not_depend_on_its_batch(models, name):
    pretrained, scorer = load(models(name))
    alone = torch.cat([scorer(packed(pretrained, [row])).scores for row in ROWS])
    torch.testing.assert_close(scorer(packed(pretrained, ROWS)).scores, alone, atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", TEXT_FAMILIES)
@torch.no_grad()
def test_a_score_does_not_depend_on_whether_pad_is_eos(models, tmp_path, name):
    other = shutil.copytree(models(name), tmp_path / "other")
    transformers.AutoTokenizer.from_pretrained(other, pad_token="<unk>").save_pretrained(other)
    transformers.AutoConfig.from_pretrained(other, pad_token_id=0).save_pretrained(other)
    (pretrained, scorer), (other_pretrained, other_scorer) = load(models(name)), load(other)
    assert pretrained.config.pad_token_id == 2
    assert torch.equal(scorer(packed(pretrained, ROWS)).scores, other_scorer(packed(other_pretrained, ROWS)).scores)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_rank_with_no_rows_gives_every_trained_parameter_a_zero_gradient(models, name):
    _, scorer = load(models(name))
    scorer(idle_pack()).scores.sum().backward()
    for parameter in filter(lambda each: each.requires_grad, scorer.parameters()):
        assert parameter.grad is not None and not parameter.grad.any()


@pytest.mark.parametrize("size", [(1, 1), (3, 200), (200, 3), (32, 32), (97, 31), (64, 65), (500, 167), (333, 1000)])
@pytest.mark.parametrize("splitting", [True, False])
def test_idefics3_counts_tiles_as_its_processor_does(models, size, splitting):
    pretrained = open_pretrained(models("idefics3"), ModelSection(image_splitting=splitting))
    slots = tokens_of(pretrained, "a", "b", [size]).count(pretrained.chat.image_token_id)
    assert slots == 4 * len(pretrained.pixels([noise_image(*size)])[0].values)


def test_llava_makes_576_image_tokens_at_the_7b_shape_from_a_processor_that_lacks_patch_size(models, tmp_path):
    folder = shutil.copytree(models("llava"), tmp_path / "llava")
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"] |= {"image_size": 336, "patch_size": 14}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "processor_config.json").unlink()
    pretrained = open_pretrained(folder, ModelSection())
    assert pretrained.chat.render(exchange("Q", "R", 1), [(9, 9)]) == "USER: " + "<image>" * 576 + "\nQ ASSISTANT: R "


@pytest.mark.parametrize("typed", ["<image>", "</s>", "a<s><s>b", "\ufdd0", "\ufdd00 <pad>"])
def test_a_special_token_typed_by_a_user_stays_text(models, typed):
    pretrained = open_pretrained(models("llava"), ModelSection())
    tokenizer = pretrained.processor.tokenizer
    tokens = tokens_of(pretrained, "Q", f"x {typed} y", [(9, 9)])
    special = [token for token in tokens if token in tokenizer.all_special_ids]
    assert special == [tokenizer.bos_token_id, *[pretrained.chat.image_token_id] * 16, tokenizer.eos_token_id]
    assert f"x {typed} y" in tokenizer.decode(tokens)


def test_todays_date_never_reaches_the_tokens(models, tmp_path):
    folder = shutil.copytree(models("llama"), tmp_path / "dated")
    template = "{% if strftime_now is defined %}{{ strftime_now('%d %b %Y') }}{% endif %} {{ messages[1].content }}"
    transformers.AutoTokenizer.from_pretrained(folder, chat_template=template).save_pretrained(folder)
    assert open_pretrained(folder, ModelSection()).chat.render(exchange("Q", "R"), []) == "26 Jul 2024 R"


@pytest.mark.parametrize(
    ("name", "settings", "limit"),
    [
        ("mistral", {"sliding_window": 50}, 50),
        ("mistral", {"sliding_window": None}, 300),
        ("qwen2", {"sliding_window": 50}, 300),
        ("qwen2", {"sliding_window": 50, "use_sliding_window": True}, 50),
    ],
)
def test_a_sliding_window_limits_the_length(models, tmp_path, name, settings, limit):
    build_text_model(name, tmp_path, max_position_embeddings=300, **settings)
    assert open_pretrained(tmp_path, ModelSection()).context_length == limit


@pytest.mark.parametrize("safe", [True, False])
@pytest.mark.parametrize("shard_size", ["20KB", "1GB"])
@torch.no_grad()
def test_weights_load_from_either_format_whole_or_sharded(models, tmp_path, safe, shard_size):
    folder = shutil.copytree(models("llama"), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    model = transformers.AutoModelForCausalLM.from_pretrained(models("llama"))
    model.save_pretrained(folder, safe_serialization=safe, max_shard_size=shard_size)
    (pretrained, scorer), (_, original) = load(folder), load(models("llama"))
    assert torch.equal(scorer(packed(pretrained, ROWS)).scores, original(packed(pretrained, ROWS)).scores)


def test_a_bin_file_that_holds_code_is_not_run(models, tmp_path):
    class MakesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    folder = shutil.copytree(models("llama"), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save({"model.norm.weight": MakesAFile()}, folder / "pytorch_model.bin")
    with refused("unreadable_weights", "pytorch_model.bin"):
        load(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["llama", "llava"])
def test_a_missing_weight_is_refused_and_not_left_random(models, tmp_path, name):
    folder = shutil.copytree(models(name), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    save_file(
        {key: value for key, value in weights.items() if "1.mlp.up_proj" not in key},
        folder / "model.safetensors",
        {"format": "pt"},
    )
    with refused("missing_weights", "1.mlp.up_proj"):
        load(folder)


def test_sub_models_take_the_runs_precision_whatever_their_config_says(models, tmp_path):
    folder = shutil.copytree(models("llava"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["torch_dtype"] = "float16"
    (folder / "config.json").write_text(json.dumps(config))
    assert {each.dtype for each in load_model(folder, torch.bfloat16)[1].module.parameters()} == {torch.bfloat16}


@pytest.mark.parametrize("name", VISION_FAMILIES)
@torch.no_grad()
def test_several_turns_and_images_score_as_in_plain_transformers(models, name):
    pretrained, scorer = load(models(name))
    plain, images = PlainScorer(models(name), scorer.head.weight), [noise_image(40, 70), noise_image(20, 20, 1)]
    turns = (Turn("system", ("Be brief",)), *exchange("One?", "Red", 1), *exchange("Two?", "Blue", 1))
    messages = [
        {
            "role": turn.role,
            "content": [{"type": "text", "text": part} if part else {"type": "image"} for part in turn.parts],
        }
        for turn in turns
    ]
    text = plain.processor.apply_chat_template(messages) + ("</s>" if name == "llava" else "")
    states = plain.model(**plain.processor(text=text, images=images, return_tensors="pt"), output_hidden_states=True)
    tokens = pretrained.chat.tokens(turns, [image.size for image in images])
    score = scorer(pack_rows([[tokens]], pretrained.chat.image_token_id, [pretrained.pixels(images)])).scores
    torch.testing.assert_close(score, plain.head @ states.hidden_states[-1][0, -1], atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("template", "why"),
    [
        ("{{ messages[-1].content }}", ["template_drops_system"]),
        ("{{ raise_exception('No system') }}", ["template_rejects", "No system"]),
    ],
)
def test_a_template_that_cannot_take_a_system_prompt_breaks_the_row(models, tmp_path, template, why):
    folder = shutil.copytree(models("llama"), tmp_path / "model")
    transformers.AutoTokenizer.from_pretrained(folder, chat_template=template).save_pretrained(folder)
    with refused(*why, kind=RowProblem):
        open_pretrained(folder, ModelSection()).chat.tokens((Turn("system", ("Be brief",)), *exchange("Q", "R")))


@pytest.mark.parametrize("name", FAMILIES)
def test_templated_text_is_not_templated_again_and_is_only_closed(models, name):
    pretrained = open_pretrained(models(name), ModelSection())
    expected, whole = tokens_of(pretrained, "Q", "Cut it", []), pretrained.chat.render(exchange("Q", "Cut it"), [])
    whole += "</s>" if name == "llava" else ""
    for text in (whole, whole.rstrip(), whole + 2 * pretrained.chat.tokenizer.pad, whole[: whole.index("Cut it") + 6]):
        assert pretrained.chat.tokens((Turn("templated", (text,)),)) == expected
