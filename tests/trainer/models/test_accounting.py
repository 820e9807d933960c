"""Each tensor of a model or an adapter is used, is known to be unneeded, or is refused by name.

tests/transformers_5 runs these too.
"""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from core.base.errors import BadInput
from core.protocol.findings import Computation
from core.recipe.schema import ModelSection
from core.stored.export import METADATA_FILE, ExportMetadata
from tests.support.adapters import as_given_to_trainer, save_adapter
from tests.support.random_models import byte_tokenizer, language_model, last_states_of, log_probs_of, save_as
from tests.trainer.models.test_random_models import NEAR, Loaded
from trainer.models.loading import load_policy, load_scorer
from trainer.models.pretrained import open_pretrained

CPU = torch.device("cpu")
ROW, LAYER = torch.linspace(-1, 1, 32)[None], "model.layers.1"


def saved(folder, added=None, removed=(), model=None, **changes):
    model = model or language_model()
    weights = {name: each for name, each in model.state_dict().items() if name not in removed}
    return save_as(folder, model, byte_tokenizer(), weights | (added or {}), **changes)


def loaded(folder, role="policy", dtype=torch.float32, **settings):
    pretrained = open_pretrained(folder, ModelSection(**settings), Computation(shares_prefix=False))
    return load_policy(pretrained, dtype, CPU) if role == "policy" else load_scorer(pretrained, dtype, CPU, 0)


def assert_refused(folder, role, *named):
    with pytest.raises(BadInput) as caught:
        loaded(folder, role)
    assert all(each in caught.value.problem for each in named), caught.value.problem


@pytest.mark.parametrize("role", ["policy", "scorer"])
@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        (f"{LAYER}.self_attn.q_proj.bias", torch.ones(32)),
        (f"{LAYER}.self_attn.q_norm.weight", torch.ones(8)),
        (f"{LAYER}.mlp.up_proj.weight_scale", torch.ones(1)),
        (f"{LAYER}.mlp.up_proj.lora_A.default.weight", torch.ones(1, 32)),
        ("model.layers.2.input_layernorm.weight", torch.ones(32)),
        ("model.mm_projector.weight", torch.ones(32, 8)),
        ("norm.weight", torch.full((32,), 3.0)),
        ("model.norm.weight", torch.ones(0)),
        ("model.embed_tokens.weight", torch.ones(300, 32)),
        (f"{LAYER}.mlp.up_proj.weight", torch.ones(48, 32, dtype=torch.int8)),
    ],
)
def test_a_tensor_that_the_model_cannot_use_is_named(tmp_path, role, name, tensor):
    assert_refused(saved(tmp_path, {name: tensor}), role, name)


def test_a_config_with_fewer_layers_than_the_weights_is_refused(tmp_path):
    model = language_model()
    assert_refused(saved(tmp_path, model=model, num_hidden_layers=1), "policy", f"{LAYER}.input_layernorm.weight")


def test_a_policy_needs_its_lm_head(tmp_path):
    assert_refused(saved(tmp_path, {"score.weight": ROW}, ["lm_head.weight"]), "policy", "lm_head.weight")


@pytest.mark.parametrize(
    ("model_type", "unneeded", "changes"),
    [
        ("llama", [f"{LAYER}.self_attn.rotary_emb.inv_freq", f"{LAYER}.mlp.up_proj._extra_state"], {}),
        ("llama", ["model.layers.2.eh_proj.weight"], {"num_nextn_predict_layers": 1}),
        ("llama", ["v_head.summary.weight", "v_head.summary.bias"], {}),
        ("gpt_neox", [f"gpt_neox.layers.0.attention.{each}" for each in ("bias", "masked_bias")], {}),
    ],
)
def test_a_tensor_that_is_known_to_be_unneeded_changes_nothing(tmp_path, model_type, unneeded, changes):
    model = language_model(model_type)
    folder = saved(tmp_path, dict.fromkeys(unneeded, torch.ones(4)), model=model, **changes)
    torch.testing.assert_close(Loaded(folder, "sft").outputs(), log_probs_of(model, byte_tokenizer()), **NEAR)


@pytest.mark.parametrize(
    "head",
    [
        {"score.weight": torch.ones(3, 32)},
        {"score_head.weight": torch.ones(2, 32), "score_head.bias": torch.ones(2)},
        {"score.0.weight": torch.ones(32, 32), "score.2.weight": ROW},
        {"v_head.dense.weight": torch.ones(32, 32), "v_head.summary.weight": ROW},
        {"score.weight": ROW, "cost_head.weight": -ROW},
    ],
)
def test_a_head_that_is_not_one_linear_layer_with_one_output_is_named(tmp_path, head):
    assert_refused(saved(tmp_path, head), "scorer", *head)


def test_the_layer_before_a_head_of_another_name_is_not_dropped(tmp_path):
    assert_refused(saved(tmp_path, {"judge.dense.weight": torch.eye(32), "judge.out.weight": ROW}), "scorer", "dense")


def test_a_file_beside_the_weights_must_hold_their_head_and_nothing_else(tmp_path):
    folder, path = saved(tmp_path, {"score.weight": ROW}), tmp_path / "value_head.safetensors"
    save_file({"v_head.summary.weight": -ROW}, path)
    assert_refused(folder, "scorer", path.name, "score")
    assert loaded(folder, "scorer", value_head=False).network.head.weight.equal(ROW)
    save_file({"v_head.summary.weight": ROW, "temperature": torch.ones(1)}, path)
    assert_refused(folder, "scorer", path.name, "temperature")


def test_a_value_head_among_the_weights_can_be_ignored(tmp_path):
    folder = saved(tmp_path, {"v_head.summary.weight": ROW})
    assert [loaded(folder, "scorer", value_head=each).has_new_head for each in (True, False)] == [False, True]


def test_a_cost_model_from_safe_rlhf_is_negated_to_start_a_reward_model(tmp_path):
    model = language_model()
    folder = saved(tmp_path, {"score_head.weight": ROW}, ["lm_head.weight"], model, score_type="cost")
    torch.testing.assert_close(Loaded(folder, "rm").outputs(), -last_states_of(model, byte_tokenizer()) @ ROW[0])


def test_two_shards_may_not_disagree(tmp_path):
    folder = saved(tmp_path)
    (folder / "model.safetensors").rename(folder / "first.safetensors")
    save_file({"model.norm.weight": torch.zeros(32)}, folder / "second.safetensors")
    index = {"weight_map": {"lm_head.weight": "first.safetensors", "model.norm.weight": "second.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_refused(folder, "policy", "model.norm.weight")


def with_adapter(root, model, added=None, changes=None, **settings):
    base, adapter = saved(root / "base", model=model), root / "adapter"
    adapted = save_adapter(copy.deepcopy(model), adapter, **{"target_modules": ["q_proj"]} | settings)
    config, weights = adapter / "adapter_config.json", adapter / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | (changes or {})))
    added = {f"base_model.model.{name}": each for name, each in (added or {}).items()}
    save_file({name: each.clone() for name, each in load_file(weights).items()} | added, weights)
    return as_given_to_trainer(adapter, root / "given", base=str(base)), adapted


@pytest.mark.filterwarnings("ignore:.*lora_bias")
@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"added": {f"{LAYER}.mlp.up_proj.lora_A.weight": torch.ones(4, 32)}}, "up_proj.lora_A"),
        ({"added": {"lm_head.lora_A.weight": torch.ones(4, 32)}}, "lm_head.lora_A"),
        ({"added": {f"{LAYER}.self_attn.q_proj.lora_magnitude_vector": torch.ones(32)}}, "lora_magnitude_vector"),
        ({"added": {"prompt_embeddings": torch.ones(4, 32)}}, "prompt_embeddings"),
        ({"changes": {"modules_to_save": ["embed_tokens"]}}, "embed_tokens"),
        ({"changes": {"use_dora": True}}, "lora_magnitude_vector"),
        ({"changes": {"lora_alpha": 0}}, "lora_alpha"),
        ({"changes": {"alpha_pattern": {"q_proj": 0}}}, "alpha_pattern"),
        ({"changes": {"init_lora_weights": "pissa_niter_4"}}, "pissa_niter_4"),
        ({"changes": {"layer_replication": [[0, 2], [1, 2]]}}, "layer_replication"),
        ({"lora_bias": True}, "lora_bias"),
    ],
)
def test_an_adapter_that_cannot_be_merged_whole_is_refused_by_name(tmp_path, options, named):
    assert_refused(with_adapter(tmp_path, language_model(), **options)[0], "policy", named)


def test_a_lora_bias_is_merged_into_the_bases_own(tmp_path):
    folder, adapted = with_adapter(tmp_path, language_model("qwen2"), lora_bias=True)
    torch.testing.assert_close(Loaded(folder, "sft").outputs(), log_probs_of(adapted, byte_tokenizer()), **NEAR)


def test_lora_on_a_head_is_merged_into_it_and_needs_it(tmp_path):
    model = language_model()
    model.score = torch.nn.Linear(32, 1, bias=False)
    folder, adapted = with_adapter(tmp_path, model, target_modules=["q_proj", "score"])
    expected = adapted.base_model.model.score(last_states_of(adapted, byte_tokenizer()))[:, 0]
    torch.testing.assert_close(Loaded(folder, "rm").outputs(), expected, **NEAR)
    saved(tmp_path / "base", removed=["score.weight"], model=model)
    assert_refused(folder, "scorer", "score.weight")


def kept_share(found, base, exact):
    """How much of the update is in the weights: 1 for all of it."""
    update = exact - base.float()
    return (((found.float() - base.float()) * update).sum() / update.square().sum()).item()


@pytest.mark.parametrize("name", [f"{LAYER}.self_attn.q_proj.weight", "lm_head.weight"])
@torch.no_grad()
def test_a_small_update_survives_a_merge_in_bf16(tmp_path, name):
    torch.manual_seed(0)
    model = language_model(hidden_size=256, num_attention_heads=32).bfloat16().float()
    folder, adapted = with_adapter(tmp_path, model, lora_alpha=0.005, modules_to_save=["lm_head"])
    path, base = tmp_path / "adapter" / "adapter_model.safetensors", model.state_dict()[name]
    lm_head = model.lm_head.weight + 2e-5 * torch.randn_like(model.lm_head.weight)
    tensors = {key: each.clone() for key, each in load_file(path).items()}
    save_file(tensors | {"base_model.model.lm_head.weight": lm_head}, path)
    exact = (adapted.merge_and_unload().state_dict() | {"lm_head.weight": lm_head})[name]
    found = loaded(folder, dtype=torch.bfloat16).module.state_dict()[name]
    assert kept_share(exact.bfloat16(), base, exact) < 0.5
    assert found.dtype == torch.bfloat16 and kept_share(found, base, exact) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("is_adapted", [False, True])
@torch.no_grad()
def test_an_export_that_was_merged_in_fp32_keeps_its_update_in_bf16(tmp_path, is_adapted):
    torch.manual_seed(0)
    model = language_model(hidden_size=256, tie_word_embeddings=True).bfloat16().float()
    base, folder = model.lm_head.weight.clone(), tmp_path / "base"
    model.lm_head.weight += 2e-5 * torch.randn_like(base)
    folder.mkdir()
    ExportMetadata(kind="sft", precision="bf16", merged_in_fp32=True).write(folder / METADATA_FILE)
    folder = with_adapter(tmp_path, model)[0] if is_adapted else saved(folder, model=model)
    module = loaded(folder, dtype=torch.bfloat16).module
    assert module.lm_head.weight is module.get_input_embeddings().weight
    assert kept_share(module.lm_head.weight, base, model.lm_head.weight) == pytest.approx(1, abs=0.1)
    for name, each in module.named_parameters():
        assert each.dtype == torch.bfloat16 and each.is_contiguous()
        if "q_proj" not in name:
            torch.testing.assert_close(each.float(), model.get_parameter(name), rtol=2**-7, atol=0)
    assert loaded(folder).module.lm_head.weight.equal(model.lm_head.weight)
