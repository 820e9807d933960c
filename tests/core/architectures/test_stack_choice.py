import pytest

from core.architectures.table import architecture_of, stack_for
from core.recipe.schema import ModelSection
from tests.support.errors import refused

LLAVA = {"model_type": "llava", "vision_config": {}}


@pytest.mark.parametrize(
    ("config", "stack"),
    [
        *(({"model_type": name}, "4.48") for name in ("llama", "mistral", "qwen2", "gpt_neox")),
        ({"model_type": "llama", "transformers_version": "4.57.1"}, "4.48"),
        ({"base_config": {"model_type": "gpt_neox"}}, "4.48"),
        (LLAVA | {"text_config": {}}, "4.48"),
        (LLAVA | {"text_config": {"model_type": "qwen3"}}, "5"),
        ({"model_type": "llama", "transformers_version": "5.1.0"}, "5"),
        ({"model_type": "llama", "rope_parameters": {"rope_theta": 9.0}}, "5"),
        *(({"model_type": name}, "5") for name in ("qwen3", "gpt2", "bert", "mixtral")),
    ],
)
def test_auto_takes_the_older_stack_wherever_it_is_right(config, stack):
    assert stack_for(ModelSection(), config) == f"transformers-{stack}"
    assert stack_for(ModelSection(stack="transformers-5"), config) == "transformers-5"


def test_the_older_stack_takes_a_newer_config_only_if_it_can_read_its_rope():
    older, rope = ModelSection(stack="transformers-4.48"), {"model_type": "llama", "rope_parameters": {"rope_theta": 9}}
    for config in (rope, LLAVA | {"text_config": rope}):
        with refused("hidden_rope", "rope_parameters"):
            stack_for(older, config)
    assert stack_for(older, rope | {"rope_theta": 9, "transformers_version": "5.1.0"}) == older.stack


def test_the_older_stack_refuses_a_newer_type():
    with refused("needs_newer_stack", "mine", "qwen3", "model.stack"):
        stack_for(ModelSection(source="mine", stack="transformers-4.48"), {"model_type": "qwen3"})


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "internlm2", "auto_map": {"AutoModel": "x.Y"}}, "remote_code"),
        ({"model_type": "t5"}, "unknown_architecture"),
        ({"model_type": ["llama"]}, "unknown_architecture"),
    ],
)
def test_a_type_that_no_stack_has_is_refused_by_name(config, cause):
    with refused(cause, "mine", str(config["model_type"])):
        architecture_of(config, "mine")
