"""The sizes that are computed from a config, against the models that transformers and peft build."""

import json

import pytest
import torch
import transformers

from core.architectures.shape import shape_of
from core.architectures.table import ARCHITECTURES
from core.kinds import KINDS
from core.recipe.schema import Recipe
from harness.host.pins import built_in_manifests
from tests.support.models import FAMILIES
from trainer.models.factory import FromPretrained
from trainer.models.pretrained import open_pretrained


def test_every_family_is_tested():
    assert set(FAMILIES) == {name for name, each in ARCHITECTURES.items() if each.is_on_4_48}


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(("kind", "rank"), [("rm", None), ("sft", None), ("cm", 4), ("dpo", 2)])
def test_parameters_are_counted_as_transformers_and_peft_build_them(models, name, kind, rank):
    recipe = Recipe().changed("lora", rank=rank, alpha=8)
    shape = shape_of(json.loads((models(name) / "config.json").read_text()), KINDS[kind], recipe.lora)
    pretrained = open_pretrained(models(name), recipe.model)
    factory = FromPretrained(pretrained, recipe, torch.device("cpu"))
    model = factory.policy() if kind in ("sft", "dpo") else factory.scorer()
    network = model.network
    trained = [each for each in network.parameters() if each.requires_grad]
    assert shape.trainable == sum(each.numel() for each in trained)
    assert list(shape.matrices) == [each.numel() for each in trained if each.ndim > 1]
    assert shape.trainable + shape.frozen == sum(
        each.numel() for each in {*model.module.parameters(), *network.head.parameters()}
    )
    assert (shape.outer, *shape.by_layer) == tuple(sum(map(torch.numel, unit)) for unit in model.units)


@pytest.mark.parametrize("name", [name for name, pin in built_in_manifests("models").items() if pin.files])
def test_each_pins_shape_is_its_models(models, name):
    facts = built_in_manifests("models")[name].facts["config"]
    shape, config = shape_of(facts), transformers.AutoConfig.for_model(**facts)
    with torch.device("meta"):
        model = (transformers.AutoModelForVision2Seq if shape.frozen else transformers.AutoModel).from_config(config)
    assert shape.trainable + shape.frozen == model.num_parameters() + shape.width


@pytest.mark.parametrize("encoder", ["clip_vision_model", "siglip_vision_model"])
@pytest.mark.parametrize("strategy", ["default", "full"])
def test_an_image_has_as_many_tokens_as_transformers_gives_it(models, encoder, strategy):
    config = json.loads((models("llava") / "config.json").read_text()) | {"vision_feature_select_strategy": strategy}
    config["vision_config"]["model_type"] = encoder
    model = transformers.LlavaForConditionalGeneration(transformers.AutoConfig.for_model(**config))
    pixels = torch.zeros(1, 3, *[model.config.vision_config.image_size] * 2)
    assert shape_of(config).image_tokens == model.get_image_features(pixels, -1, strategy).shape[1]
