"""Turns the arguments of `train` and `plan` into a request."""

import re
from pathlib import Path

from harness.devices import resolve_devices
from harness.launch_options import LaunchOptions
from harness.locations import RECIPES
from harness.reporting import Reporter
from harness.request import Request
from trainer.errors import BadInput
from trainer.job import Cluster
from trainer.recipe.loading import load_recipe
from trainer.recipe.schema import TINY_MODEL, Kind, Recipe
from trainer.recipe.sources import SOURCE_KEYS, anchor_source, is_local, logical_name

DEFAULT_PORT = 29500


def make_request(
    kind: Kind, recipe_name: str | None, overrides: list[str], options: LaunchOptions, reporter: Reporter
) -> Request:
    recipe = load_recipe(recipe_name, overrides, RECIPES)
    if recipe.optimizer.schedule is None:
        recipe = recipe.changed("optimizer", schedule="constant" if kind == "rm" else "cosine")
    _refuse_idle_settings(recipe)
    if recipe_name is None and recipe.model.source == TINY_MODEL and is_local(recipe.data.train):
        reporter.note("With no --recipe or model.source the model is tiny-llava, which is small and random.")
    recipe_words = ["--recipe", Path(recipe_name).name] if recipe_name else []
    recipe, named_gpus = resolve_devices(recipe, options, reporter)
    return request_for(kind, recipe, named_gpus, ["train", kind, *recipe_words, *map(publishable, overrides)], options)


def _refuse_idle_settings(recipe: Recipe) -> None:
    data = recipe.data
    if data.revision and all(is_local(source) for source in (data.train, data.eval) if source):
        raise BadInput("data.revision is set, and the data is on disk.", "Set it to null; data.pin fixes local files.")
    if recipe.checkpoint.keep_best and not (data.eval or data.eval_fraction):
        raise BadInput("checkpoint.keep_best has no evaluation to go by.", "Set data.eval or data.eval_fraction.")


def request_for(
    kind: Kind, recipe: Recipe, named_gpus: tuple[str, ...], words: list[str], options: LaunchOptions
) -> Request:
    return Request(
        kind=kind,
        recipe=recipe,
        command=[*words, *options.words()],
        runtime=options.runtime,
        named_gpus=named_gpus,
        wait=options.wait,
        restarts=options.restarts,
        allow_unpinned=options.allow_unpinned,
        ignore_estimates=options.ignore_estimates,
        cluster=_cluster(options),
        run_id=options.run_id,
    )


def publishable(override: str) -> str:
    key, _, value = override.partition("=")
    return f"{key}={logical_name(anchor_source(key, value, Path.cwd()))}" if key in SOURCE_KEYS else override


def _cluster(options: LaunchOptions) -> Cluster:
    given = [value is not None for value in (options.node_rank, options.master, options.run_id)]
    if options.nodes == 1 and not any(given):
        return Cluster()
    if options.node_rank is None or options.master is None or options.run_id is None:
        raise BadInput(
            "--nodes, --node-rank, --master and --run-id go together.", "docs/shared-hosts.md has an example."
        )
    if options.restarts:
        raise BadInput("--restarts works on one node.", "With several, have the scheduler run `resume` on each.")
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
