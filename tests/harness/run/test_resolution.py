import pytest

from core.kinds import KINDS
from harness.launch.options import LaunchOptions
from harness.report.reporter import QuietReporter
from harness.run.new_request import make_request
from harness.run.resolution import recorded

SCORERS = ["reward.model=owner/reward", "cost.model=owner/cost"]


def request_of(kind, *overrides, recipe=None):
    given = ["model.source=owner/name", "train.precision=fp32", *overrides]
    return make_request(KINDS[kind], recipe, given, LaunchOptions(cpu_ranks=2), QuietReporter())


@pytest.mark.parametrize("recipe", [None, "llava-1.5-7b"])
@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("rm", (3e-5, "constant", None, True)),
        ("cm", (3e-5, "cosine", None, True)),
        ("grpo", (5e-7, "cosine", 8, False)),
        ("ppo", (5e-7, "cosine", 1, False)),
    ],
)
def test_a_kind_fills_in_its_defaults(kind, expected, recipe):
    found = request_of(kind, recipe=recipe).recipe
    assert (
        found.optimizer.lr,
        found.optimizer.schedule,
        found.generation.responses,
        found.model.value_head,
    ) == expected


def test_a_given_value_is_kept_even_if_it_is_the_schemas_default():
    recipe = request_of("grpo", *SCORERS, "optimizer.lr=3e-5", "checkpoint.keep_best=false").recipe
    assert (recipe.optimizer.lr, recipe.checkpoint.keep_best) == (3e-5, False)
    assert request_of("grpo", *SCORERS).recipe.checkpoint.keep_best is True
    assert request_of("grpo", "generation.responses=null").recipe.generation.responses == 8


def test_the_recorded_recipe_has_no_path_and_a_moved_input_keeps_its_first_name(tmp_path):
    first = recorded(request_of("rm", f"data.train={tmp_path}/rows.jsonl"), None)
    assert (first.data.train, first.compute.group_elements) == ("rows.jsonl", 2**30)
    moved = request_of("rm", f"data.train={tmp_path}/renamed.jsonl")
    assert recorded(moved, first.changed("model", revision="abc")) == first.changed("model", revision="abc")
    assert moved.recipe.data.train == f"{tmp_path}/renamed.jsonl"
