"""Refuses recipe keys that would do nothing in a run, or that contradict each other."""

from collections.abc import Iterator
from typing import get_args

from core.base.errors import BadInput
from core.recipe.data_sections import key_of_part, part_name
from core.recipe.schema import REINFORCED, Kind, Recipe
from core.recipe.sources import is_local
from harness.console.reporter import Reporter

PPO_KEYS = ("gamma", "gae_lambda", "whiten", "score_clip", "value_clip", "critic_lr", "critic_schedule", "critic_rank")
KINDS_THAT_USE: dict[str, tuple[Kind, ...]] = {
    **dict.fromkeys(("loss.variant", "loss.beta", "loss.reference_free"), ("dpo",)),
    **dict.fromkeys(("loss.margin", "loss.margin_scale", "loss.label_smoothing"), ("rm", "cm", "dpo")),
    "loss.centering": ("rm", "cm"),
    "lora.dropout": ("rm", "cm", "sft"),
    **dict.fromkeys(("reward", "cost", "gold", "generation", "rl", "loss.kl", "loss.clip", "data.sft"), REINFORCED),
    **dict.fromkeys(("data.sft_revision", "compute.cache_tokens", "compute.frozen_on_host"), REINFORCED),
    "rl.variant": ("grpo",),
    **{f"rl.{key}": ("ppo",) for key in PPO_KEYS},
}
"""By key, or else by section."""


def _kinds_of(key: str) -> tuple[Kind, ...]:
    return KINDS_THAT_USE.get(key) or KINDS_THAT_USE.get(key.partition(".")[0], get_args(Kind))


def is_used(key: str, kind: Kind) -> bool:
    return kind in _kinds_of(key)


def check_settings(kind: Kind, recipe: Recipe, overrides: list[str], reporter: Reporter) -> None:
    defaults = Recipe().by_key()
    for key in (key for key, value in recipe.by_key().items() if value != defaults[key]):
        if not is_used(key, kind):
            instead = " The weight of the KL term is loss.kl." if key == "loss.beta" and kind in REINFORCED else ""
            raise BadInput(
                f"{key} does nothing in {kind}.", f"It is for these kinds: {', '.join(_kinds_of(key))}.{instead}"
            )
        if key.startswith("lora.") and not recipe.lora.rank:
            raise BadInput(f"{key} is set, and LoRA is off.", "Set lora.rank, say to 16.")
    if recipe.loss.variant == "ipo" and recipe.loss.label_smoothing:
        raise BadInput("loss.label_smoothing does nothing in IPO.", "It applies only to loss.variant=dpo.")
    data = recipe.data
    for name, each in data.sets().items():
        if each.revision and all(is_local(source) for source in (each.train, each.eval) if source):
            problem = f"{key_of_part(part_name(name, 'revision'))} is set, and the data is on disk."
            raise BadInput(problem, "Set it to null. Use data.pin to pin local files.")
    for key in ("checkpoint.keep_best", "gold.model"):
        if recipe.by_key()[key] and not data.has_held_out:
            raise BadInput(f"{key} is set, but there is no evaluation data.", "Set data.eval or data.eval_fraction.")
    if kind in REINFORCED:
        for error in _rl_errors(kind, recipe, [each.partition("=")[0] for each in overrides]):
            raise error
        if recipe.reward.model and not recipe.cost.model:
            reporter.note("There is no cost.model, so the policy is trained for reward alone, with no limit on harm.")


def _rl_errors(kind: Kind, recipe: Recipe, given: list[str]) -> Iterator[BadInput]:
    """`given` has the command line's keys. A recipe file may hold settings for a cost model that a run leaves out."""
    generation, cost, rl = recipe.generation, recipe.cost, recipe.rl
    if problem := generation.contradiction:
        yield BadInput(problem)
    if not generation.temperature:
        yield BadInput("generation.temperature=0 is greedy, so the policy would explore nothing.", "Set it above 0.")
    if kind == "grpo" and generation.responses == 1:
        yield BadInput(
            "GRPO compares the responses to a prompt, and generation.responses is 1.", "Set it to 2 or more."
        )
    if recipe.data.too_long == "truncate":
        yield BadInput("data.too_long=truncate cuts responses, and a prompt is never cut.", "Set it to drop or error.")
    if rl.minibatches > recipe.train.batch_rows:
        yield BadInput("rl.minibatches is above train.batch_rows, and a minibatch needs at least one prompt.")
    if rl.length_buffer > generation.max_new_tokens:
        yield BadInput("rl.length_buffer is above generation.max_new_tokens.")
    if recipe.loss.kl and not rl.reference:
        yield BadInput("loss.kl needs the reference, and rl.reference is false.", "Set loss.kl=0 too.")
    if cost.lambda_ > cost.lambda_max:
        yield BadInput("cost.lambda is above cost.lambda_max.")
    if cost.rule == "log" and not cost.lambda_:
        yield BadInput("cost.rule=log can never move a multiplier of 0.", "Set cost.lambda above 0.")
    if recipe.reward.model and not cost.model:
        yield from (
            BadInput(f"{key} is set, and there is no cost model.", "Add cost.model=CM.")
            for key in given
            if key.startswith("cost.") and key != "cost.model"
        )
    if "rl.sft_weight" in given and not recipe.data.sft:
        yield BadInput("rl.sft_weight is set, and there are no example responses.", "Add data.sft=FILE.")
