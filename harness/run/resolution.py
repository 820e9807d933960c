"""Resolves a run's recipe: every value that the user left unset or at `auto` is chosen here.

The recipe lives in `Request.recipe`, with local paths. It is resolved in three steps, as the facts become known:

1. The command fills in what the kind and the local files decide, in `resolve_new`, and the devices, in `place`.
2. The supervisor adds what it finds: the stack, the inputs' revisions, the safety labels, and what fits in memory.
3. `recorded` gives the form that leaves this host, for the receipt, recipe.yaml and the trainer.
"""

from pathlib import Path

from core.architectures.shape import Shape
from core.kinds import Kind
from core.recipe.schema import Recipe
from core.recipe.sources import is_local, sources_of, value_of, with_logical_names, with_sources
from harness.data.row_store import StagedData
from harness.estimates.fit import refuse_what_cannot_fit
from harness.estimates.model_facts import Config
from harness.estimates.needs import Workload
from harness.host.paths import Stack
from harness.inputs.input import revision_keys
from harness.inputs.model import shared_stack
from harness.inputs.run_models import policy_named
from harness.inputs.signals import with_members
from harness.launch.options import DeviceOptions
from harness.launch.request import Request
from harness.provenance.checkpoint_models import with_checkpoint_models
from harness.report.reporter import Reporter
from harness.report.terminal import plural

FITTED = {"zero_stage", "recompute_layers", "micro_batch_tokens", "cache_tokens", "merge_lora"}
"""The keys of `compute` whose `auto` depends on the rows and on the memory."""
FOUND_LATE = {"model.stack": "auto", "loss.safety_labels": None}
"""Like the revisions, these are found by the supervisor. Each has its value until then."""


def for_other_kind(recipe: Recipe, before: Kind, kind: Kind) -> Recipe:
    """Gives a recorded recipe the defaults of another kind, where those of its own kind would spoil the run."""
    if before.trains_policy and not kind.trains_policy:  # a policy records that it read no head
        recipe = recipe.changed("model", value_head=True)
    if before.is_rl and not kind.is_rl:  # what `auto` chose for sampling would be refused as doing nothing
        recipe = recipe.changed("compute", **Recipe().compute.model_dump(include={"cache_tokens", "merge_lora"}))
    old_rate, new_rate = (each.defaults.get("optimizer.lr", Recipe().optimizer.lr) for each in (before, kind))
    return recipe.changed("optimizer", lr=new_rate) if recipe.optimizer.lr == old_rate else recipe


def resolve_new(kind: Kind, recipe: Recipe, is_model_recorded: bool, reporter: Reporter) -> Recipe:
    """Fills in a new run's defaults, and replaces the folders of runs and seeds with the models that they mean.

    A model that a receipt recorded is taken as it is.
    """
    for key, value in kind.defaults.items():
        if not _is_given(recipe, key) or value_of(recipe, key) is None:
            section, name = key.split(".")
            recipe = recipe.changed(section, **{name: value})
    if kind.trains_policy:  # so that a head which it would never read is not one of its inputs
        recipe = recipe.changed("model", value_head=False)
    if recipe.lora.rank and recipe.lora.alpha is None:
        recipe = recipe.changed("lora", alpha=2.0 * recipe.lora.rank)
    if recipe.parts_of("cost") and recipe.data.has_held_out and not _is_given(recipe, "checkpoint.keep_best"):
        recipe = recipe.changed("checkpoint", keep_best=True)
    if kind.is_rl:
        recipe = with_members(recipe)
    if is_local(recipe.model.source) and not is_model_recorded:
        recipe = recipe.changed("model", source=policy_named(recipe.model.source, reporter))
    return recipe


def _is_given(recipe: Recipe, key: str) -> bool:
    section, name = key.split(".")
    return name in getattr(recipe, section).model_fields_set


def resolve_checkpoints(request: Request, devices: DeviceOptions) -> None:
    """Making a checkpoint's model takes long, so this comes after a new run's other checks."""
    request.recipe = with_checkpoint_models(request.recipe, devices)


def resolve_stack(request: Request, configs: dict[str, Config], reporter: Reporter) -> Stack:
    """`configs` has the config of each model in the run, by its name."""
    stack = shared_stack(request.recipe.model, configs, reporter)
    request.recipe = request.recipe.changed("model", stack=stack.name)
    return stack


def resolve_revisions(request: Request, revisions: dict[str, str | None]) -> None:
    """Takes the hub commits at which inputs were found, by their recipe keys."""
    request.recipe = with_sources(request.recipe, revisions)


def resolve_safety_labels(request: Request, staged: StagedData) -> None:
    request.recipe = request.recipe.changed("loss", safety_labels=staged.safety_labels)


def resolve_memory(
    request: Request, shape: Shape, workload: Workload, root: Path, start_step: int, reporter: Reporter
) -> int:
    """Chooses the `FITTED` keys for the real rows, and returns the memory that each GPU must have."""
    asked = request.recipe.compute
    settled, gpu_bytes = refuse_what_cannot_fit(request, shape, workload, root, start_step)
    if asked.is_sharded:
        reporter.note("ZeRO-3 shards the weights.")
    elif asked.zero_stage == "auto":
        reporter.note(
            "ZeRO-3 shards the weights, as `auto` chose: whole ones would not fit."
            if settled.is_sharded
            else "ZeRO-2 keeps whole weights on each rank, as `auto` chose."
        )
    if asked.micro_batch_tokens == "auto":
        reporter.note(f"Micro-batches have up to {settled.max_tokens:,} tokens, as `auto` chose.")
    if asked.cache_tokens == "auto":
        reporter.note(f"The KV cache has room for {settled.max_cache_tokens:,} tokens, as `auto` chose.")
    if settled.recomputed != asked.recomputed:
        reporter.note(f"To fit in memory, the activations of {plural(settled.recomputed, 'layer')} are recomputed.")
    request.recipe = request.recipe.changed("compute", **settled.model_dump(include=FITTED))
    return gpu_bytes


def recorded(request: Request, first: Recipe | None) -> Recipe:
    """Returns the recipe with logical names for its paths.

    `first` is the recorded recipe of the run that this one resumes or replays. An input that has moved keeps the name
    and the revision that it has there.
    """
    # The request keeps `auto`, since advice on what would fit tries other numbers of ranks.
    compute = request.recipe.compute
    group_size = compute.group_size(request.cluster.nodes * compute.ranks_per_node)
    recipe = request.recipe.changed("compute", group_elements=group_size)
    if first is None:
        return with_logical_names(recipe)
    named = with_sources(recipe, sources_of(first))
    return with_sources(named, {key: value_of(first, key) or value_of(named, key) for key in revision_keys(first)})
