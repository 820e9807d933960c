"""The savings on this stack, and which types get them."""

import pytest
import transformers

from tests.trainer.models.test_savings import *  # noqa: F403
from tests.transformers_5.loading import proved
from tests.transformers_5.small_models import DECODERS, UNSHARED, build_model, vision_parts
from tests.transformers_5.test_types import assert_scorer_parity, slow_but
from trainer.models.proof import prove


@pytest.mark.parametrize("name", slow_but([each for each in DECODERS if each not in UNSHARED], "qwen2_5_vl", "gemma3"))
def test_every_listed_type_that_shares_has_all_the_savings(models, name):
    """GPT-2 gives its output the shape of its input, so its last layer must return every token."""
    computation = proved(models(name))
    assert computation.memory_efficient and computation.short_last_layer == (name != "gpt2")


def test_a_last_layer_that_cannot_be_shortened_keeps_the_other_savings():
    """Qwen3-VL adds image features to the output of its first layers, which here are all that it has."""
    settings = vision_parts("qwen3_vl")[1]
    settings["vision_config"]["deepstack_visual_indexes"] = [0, 1]
    found = prove(transformers.Qwen3VLForConditionalGeneration, transformers.Qwen3VLConfig(**settings))
    assert (found.shares_prefix, found.memory_efficient, found.short_last_layer) == (True, True, False)


@pytest.mark.parametrize("layer", [-1, [1, 2]])
def test_llava_takes_its_features_from_any_layers(tmp_path, layer):
    assert_scorer_parity(build_model("llava", tmp_path, vision_feature_layer=layer), "llava")


def test_llava_with_siglip_matches_too(tmp_path):
    encoder = vision_parts("llava")[1]["vision_config"] | {"model_type": "siglip_vision_model"}
    folder = build_model("llava", tmp_path, vision_config=encoder, vision_feature_select_strategy="full")
    assert_scorer_parity(folder, "llava")
