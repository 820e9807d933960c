"""Turns the arguments of `train` and `plan` into a request."""

import re
from pathlib import Path

from core.base.errors import BadInput
from core.protocol.job import Cluster
from core.recipe.loading import load_recipe
from core.recipe.schema import POLICIES, REINFORCED, TINY_MODEL, Kind, Recipe
from core.recipe.section import NULLS
from core.recipe.sources import (
    SCORER_KEYS,
    anchor_source,
    is_layout_file,
    is_local,
    is_source_key,
    logical_name,
    split_scorers,
)
from harness.console.reporter import Reporter
from harness.host.paths import RECIPES
from harness.inputs.run_models import policy_named
from harness.inputs.scorers import with_members
from harness.launch.options import LaunchOptions
from harness.launch.placement import Placement, note_slow_bf16, place
from harness.launch.request import Request
from harness.provenance.checkpoint_models import with_checkpoint_models
from harness.training.receipt_recipe import names_a_receipt, recipe_of_receipt
from harness.training.settings_checks import check_settings

DEFAULT_PORT = 29500
DEFAULT_RESPONSES = {"grpo": 8, "ppo": 1}


def make_request(
    kind: Kind, recipe_name: str | None, overrides: list[str], options: LaunchOptions, reporter: Reporter
) -> Request:
    if recipe_name and names_a_receipt(recipe_name):
        recipe, origin = recipe_of_receipt(kind, recipe_name, overrides, reporter)
    else:
        recipe, origin = load_recipe(recipe_name, overrides, RECIPES, kind), None
    if recipe.optimizer.schedule is None:
        recipe = recipe.changed("optimizer", schedule="constant" if kind == "rm" else "cosine")
    if kind in POLICIES:  # so that a head which it would never read is not one of its inputs
        recipe = recipe.changed("model", value_head=False)
    if recipe.lora.rank and recipe.lora.alpha is None:
        recipe = recipe.changed("lora", alpha=2.0 * recipe.lora.rank)
    if kind in REINFORCED:
        responses = recipe.generation.responses or DEFAULT_RESPONSES[kind]
        recipe = with_members(recipe).changed("generation", responses=responses)
    if recipe.cost.model and recipe.data.has_held_out and "keep_best" not in recipe.checkpoint.model_fields_set:
        recipe = recipe.changed("checkpoint", keep_best=True)
    is_recorded = origin and not any(each.startswith("model.source=") for each in overrides)
    if is_local(recipe.model.source) and not is_recorded:
        recipe = recipe.changed("model", source=policy_named(recipe.model.source, reporter))
    check_settings(kind, recipe, overrides, reporter)
    if recipe_name is None and recipe.model.source == TINY_MODEL and is_local(recipe.data.train):
        reporter.note("With no --recipe or model.source the model is tiny-llava, which is small and random.")
    recipe_words = ["--recipe", Path(recipe_name).name] if recipe_name else []
    recipe, placement = place(recipe, options, reporter)
    note_slow_bf16(recipe, "train.precision=fp32", reporter)
    recipe = with_checkpoint_models(recipe, options)
    words = ["train", kind, *recipe_words, *map(publishable, overrides)]
    return request_for(kind, recipe, placement, words, options).model_copy(update={"origin": origin})


def request_for(kind: Kind, recipe: Recipe, placement: Placement, words: list[str], options: LaunchOptions) -> Request:
    return Request(
        kind=kind,
        recipe=recipe,
        command=[*words, *options.words()],
        placement=placement,
        restarts=options.restarts,
        ignore_estimates=options.ignore_estimates,
        cluster=_cluster(options),
        run_id=options.run_id,
        sign_key=options.sign_key and options.sign_key.resolve(),
        wandb=options.wandb,
    )


def publishable(override: str) -> str:
    """Returns the override with any local path replaced by its logical name, for the receipt."""
    key, _, value = override.partition("=")
    if is_layout_file(key, value):
        return f"{key}={Path(value).name}"
    if key == "data.mix" and value not in NULLS:  # the receipt's recipe has its sets, under their logical names
        return f"{key}=..."
    if not is_source_key(key):
        return override
    sources = split_scorers(value) if key in SCORER_KEYS else [value]
    return f"{key}={','.join(logical_name(anchor_source(key, each, Path.cwd())) for each in sources)}"


def _cluster(options: LaunchOptions) -> Cluster:
    given = [value is not None for value in (options.node_rank, options.master, options.run_id)]
    if options.nodes == 1 and not any(given):
        return Cluster()
    if options.node_rank is None or options.master is None or options.run_id is None:
        raise BadInput(
            "--nodes, --node-rank, --master and --run-id go together.", "docs/shared-hosts.md has an example."
        )
    if options.restarts:
        raise BadInput("--restarts works on one node only.", "With several, have the scheduler run `resume` on each.")
    if options.node_rank >= options.nodes:
        raise BadInput(
            f"--node-rank is {options.node_rank}, and {options.nodes} nodes count from 0 to {options.nodes - 1}."
        )
    if not re.fullmatch(r"\w[\w.-]{0,99}", options.run_id):
        raise BadInput(f"--run-id {options.run_id!r} is not a plain name.", "Use letters, digits, dots and dashes.")
    address = re.fullmatch(r"(\w[\w.-]*)(?::(\d{1,5}))?", options.master)
    if address is None or not 0 < int(address[2] or DEFAULT_PORT) < 2**16:
        raise BadInput(f"--master {options.master!r} is not HOST:PORT.", f"Write it like node01:{DEFAULT_PORT}.")
    return Cluster(
        nodes=options.nodes,
        node_rank=options.node_rank,
        master_host=address[1],
        master_port=int(address[2] or DEFAULT_PORT),
    )
