"""Turns the arguments of `train` and `plan` into a request."""

import re
from dataclasses import dataclass
from pathlib import Path

from harness.devices import DeviceOptions, resolve_devices
from harness.locations import RECIPES
from harness.reporting import Reporter
from harness.request import Request
from harness.runtimes.interface import RuntimeChoice
from trainer.errors import BadInput
from trainer.job import Cluster
from trainer.recipe.loading import load_recipe
from trainer.recipe.schema import Kind
from trainer.recipe.sources import SOURCE_KEYS, anchor_source, logical_name

DEFAULT_PORT = 29500


@dataclass(frozen=True)
class NodeOptions:
    nodes: int = 1
    node_rank: int | None = None
    master: str | None = None
    run_id: str | None = None


@dataclass(frozen=True)
class LaunchOptions:
    devices: DeviceOptions
    nodes: NodeOptions
    runtime: RuntimeChoice
    wait: bool
    allow_unpinned: bool
    ignore_estimates: bool


def make_request(
    kind: Kind, recipe_name: str | None, overrides: list[str], options: LaunchOptions, reporter: Reporter
) -> Request:
    recipe = load_recipe(recipe_name, overrides, RECIPES)
    if recipe.optimizer.schedule is None:
        recipe = recipe.changed("optimizer", schedule="constant" if kind == "rm" else "cosine")
    recipe_words = ["--recipe", Path(recipe_name).name] if recipe_name else []
    recipe, named_gpus = resolve_devices(recipe, options.devices, options.wait, reporter)
    return Request(
        kind=kind,
        recipe=recipe,
        command=["train", kind, *recipe_words, *map(publishable, overrides), *option_words(options)],
        runtime=options.runtime,
        named_gpus=named_gpus,
        wait=options.wait,
        allow_unpinned=options.allow_unpinned,
        ignore_estimates=options.ignore_estimates,
        cluster=make_cluster(options.nodes),
        run_id=options.nodes.run_id,
    )


def publishable(override: str) -> str:
    key, _, value = override.partition("=")
    return f"{key}={logical_name(anchor_source(key, value, Path.cwd()))}" if key in SOURCE_KEYS else override


def option_words(options: LaunchOptions) -> list[str]:
    """The options that shape a run. Those that name a folder or a host are not for a receipt."""
    values = {**vars(options.devices), "runtime": options.runtime, "nodes": options.nodes.nodes}
    given = {
        name: value
        for name, value in values.items()
        if value is not None and (name, value) not in (("runtime", "auto"), ("nodes", 1))
    }
    words = [word for name, value in given.items() for word in (f"--{name.replace('_', '-')}", str(value))]
    return words + [f"--{name.replace('_', '-')}" for name, value in vars(options).items() if value is True]


def make_cluster(options: NodeOptions) -> Cluster:
    given = [value is not None for value in (options.node_rank, options.master, options.run_id)]
    if options.nodes == 1 and not any(given):
        return Cluster()
    if options.node_rank is None or options.master is None or options.run_id is None:
        raise BadInput(
            "--nodes, --node-rank, --master and --run-id go together.", "docs/shared-hosts.md has an example."
        )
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
