"""Turns the arguments of `train` and `plan` into a request."""

import re
from pathlib import Path

from core.base.errors import BadInput
from core.protocol.job import Cluster
from core.recipe.loading import load_recipe
from core.recipe.schema import POLICIES, TINY_MODEL, Kind, Recipe
from core.recipe.sources import SOURCE_KEYS, anchor_source, is_local, logical_name
from harness.console.reporter import Reporter
from harness.host.paths import RECIPES
from harness.launch.options import LaunchOptions
from harness.launch.placement import Placement, note_slow_bf16, place
from harness.launch.request import Request
from harness.training.receipt_recipe import names_a_receipt, recipe_of_receipt

DEFAULT_PORT = 29500
KINDS_THAT_USE: dict[str, tuple[Kind, ...]] = {
    **dict.fromkeys(("loss.variant", "loss.beta", "loss.reference_free"), ("dpo",)),
    **dict.fromkeys(("loss.margin", "loss.margin_scale", "loss.label_smoothing"), ("rm", "cm", "dpo")),
    "loss.centering": ("rm", "cm"),
    "lora.dropout": ("rm", "cm", "sft"),
}


def make_request(
    kind: Kind, recipe_name: str | None, overrides: list[str], options: LaunchOptions, reporter: Reporter
) -> Request:
    if recipe_name and names_a_receipt(recipe_name):
        recipe, origin = recipe_of_receipt(kind, recipe_name, overrides, reporter)
    else:
        recipe, origin = load_recipe(recipe_name, overrides, RECIPES), None
    if recipe.optimizer.schedule is None:
        recipe = recipe.changed("optimizer", schedule="constant" if kind == "rm" else "cosine")
    if kind in POLICIES:  # so that a head which it would never read is not one of its inputs
        recipe = recipe.changed("model", value_head=False)
    if recipe.lora.rank and recipe.lora.alpha is None:
        recipe = recipe.changed("lora", alpha=2.0 * recipe.lora.rank)
    _refuse_ineffective_settings(kind, recipe)
    if recipe_name is None and recipe.model.source == TINY_MODEL and is_local(recipe.data.train):
        reporter.note("With no --recipe or model.source the model is tiny-llava, which is small and random.")
    recipe_words = ["--recipe", Path(recipe_name).name] if recipe_name else []
    recipe, placement = place(recipe, options, reporter)
    note_slow_bf16(recipe, "train.precision=fp32", reporter)
    words = ["train", kind, *recipe_words, *map(publishable, overrides)]
    return request_for(kind, recipe, placement, words, options).model_copy(update={"origin": origin})


def requests_for_seeds(request: Request, seeds: str, overrides: list[str]) -> dict[str, Request]:
    """Returns one request per seed, keyed by the name of its run folder."""
    words = [word.strip() for word in seeds.split(",")]
    if not all(re.fullmatch(r"[0-9]{1,18}", word) for word in words) or len({*map(int, words)}) < len(words):
        raise BadInput(f"--seeds {seeds!r} is not a list of different whole numbers.", "Write it like 1,2,3.")
    if request.cluster.nodes > 1 or any(each.startswith("train.seed=") for each in overrides):
        raise BadInput("--seeds cannot be used with train.seed or --nodes.", "Start each run with its own train.seed.")
    return {
        f"seed-{seed}": request.model_copy(
            update={
                "recipe": request.recipe.changed("train", seed=seed),
                "command": [*request.command, f"train.seed={seed}"],
            }
        )
        for seed in map(int, words)
    }


def _refuse_ineffective_settings(kind: Kind, recipe: Recipe) -> None:
    defaults = Recipe().by_key()
    for key, value in recipe.by_key().items():
        if value != defaults[key] and kind not in KINDS_THAT_USE.get(key, (kind,)):
            raise BadInput(
                f"{key} does nothing in {kind}.", f"It is for these kinds: {', '.join(KINDS_THAT_USE[key])}."
            )
        if value != defaults[key] and key.startswith("lora.") and not recipe.lora.rank:
            raise BadInput(f"{key} is set, and LoRA is off.", "Set lora.rank, say to 16.")
    if recipe.loss.variant == "ipo" and recipe.loss.label_smoothing:
        raise BadInput("loss.label_smoothing does nothing in IPO.", "It applies only to loss.variant=dpo.")
    data = recipe.data
    if data.revision and all(is_local(source) for source in (data.train, data.eval) if source):
        raise BadInput(
            "data.revision is set, and the data is on disk.", "Set it to null. Use data.pin to pin local files."
        )
    if recipe.checkpoint.keep_best and not (data.eval or data.eval_fraction):
        raise BadInput(
            "checkpoint.keep_best is set, but there is no evaluation data.", "Set data.eval or data.eval_fraction."
        )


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
