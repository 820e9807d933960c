"""The savings in a model's own `forward` do take effect. tests/transformers_5 runs these on the other stack."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers

from tests.support.packs import ROWS, packed
from tests.support.random_models import language_model
from tests.transformers_5.loading import Ours
from trainer.models.backbones.fused import use_fused_rotation


def tokens_seen_by(module):
    seen = []
    module.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].shape[1]))
    return seen


def steps_behind(tensor):
    """Returns the names of the steps in the backward pass."""
    seen, waiting = set(), [tensor.grad_fn]
    while waiting:
        if (step := waiting.pop()) is not None and step not in seen:
            seen.add(step)
            waiting += [each for each, _ in step.next_functions]
    return [step.name() for step in seen]


@pytest.mark.parametrize("name", ["llama", "llava"])
def test_every_layer_uses_our_norm_activation_and_rotation(models, name):
    ours = Ours(models(name))
    steps, layers = steps_behind(ours.values()), len(ours.network.backbone.layers)
    counts = [steps.count(f"{each}Backward") for each in ("_RmsNorm", "_GatedSilu", "_Rotation")]
    assert counts == [2 * layers + 1, layers, 2 * layers]


@pytest.mark.parametrize("overrides", [(), ("lora.rank=2", "lora.alpha=2")])
def test_a_scorers_last_layer_computes_only_keys_and_values_for_most_tokens(models, overrides):
    ours = Ours(models("llama"), "rm", *overrides)
    last, pack = ours.network.backbone.layers[-1], packed(ours.pretrained, ROWS)
    parts = last.self_attn.k_proj, last.self_attn.q_proj, last.self_attn.o_proj, last.mlp.up_proj
    seen = [tokens_seen_by(each) for each in parts]
    ours.network(pack)
    assert seen == [[len(pack.token_ids)], *[[pack.sequences]] * 3]


def test_the_vision_encoder_stops_at_the_layer_in_use(models):
    ours = Ours(models("llava"))
    layers = [each for name, each in ours.model.module.named_modules() if "vision" in name and name.endswith(".mlp")]
    seen = [tokens_seen_by(each) for each in layers]
    ours.values()
    assert ours.pretrained.config.vision_feature_layer == -2
    assert [len(each) for each in seen] == [*[1] * (len(layers) - 1), 0]


@pytest.mark.parametrize("name", ["llava", "idefics3"])
def test_an_images_features_are_kept(models, name):
    ours = Ours(models(name))
    pack, encoder = packed(ours.pretrained, ROWS[:1]), ours.network.backbone.image_encoder
    expected = ours.network(pack).scores
    pack = replace(pack, images=((replace(pack.images[0][0], kept_as="a name"),),))
    seen = tokens_seen_by(encoder.tower.embeddings.patch_embedding)
    first, calls = ours.network(pack).scores, len(seen)
    assert torch.equal(first, expected) and torch.equal(ours.network(pack).scores, expected)
    assert ours.pretrained.can_keep_features and len(seen) == calls > 0


def test_the_fused_rotation_has_the_gradient_of_the_plain_one_and_leaves_other_models_alone():
    plain, fused = (language_model("llama").model.layers[0].self_attn for _ in range(2))
    fused.load_state_dict(plain.state_dict())
    use_fused_rotation(fused)
    states, rotation = torch.randn(1, 5, 32, requires_grad=True), (torch.randn(1, 5, 8), torch.randn(1, 5, 8))
    outputs = [each(states, position_embeddings=rotation, attention_mask=None)[0] for each in (plain, fused)]
    assert ["_RotationBackward" in steps_behind(each) for each in outputs] == [False, True]
    torch.testing.assert_close(*((each, torch.autograd.grad(each.square().sum(), states)) for each in outputs))


@pytest.mark.parametrize("model_type", ["cohere", "glm"])
def test_a_rotation_of_neighbouring_pairs_is_not_replaced(model_type):
    attention = language_model(model_type).model.layers[0].self_attn
    own_class = type(attention)
    use_fused_rotation(attention)
    assert type(attention) is own_class


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["llama", "gpt_neox"])
def test_what_a_config_asks_of_forward_changes_no_score(models, tmp_path, name):
    folder = shutil.copytree(models(name), tmp_path / "model")
    asked = {"gradient_checkpointing": True, "output_hidden_states": True, "use_cache": True}
    if transformers.__version__.startswith("4."):
        asked |= {"output_attentions": True, "return_dict": False}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | asked))
    found, expected = Ours(folder), Ours(models(name))
    found.network.train()
    assert torch.equal(found.values(), expected.values())
