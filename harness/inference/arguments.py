"""Separates the models from the KEY=VALUE overrides in a scoring command's arguments."""

from pathlib import Path

from core.base.errors import BadInput
from core.base.upgrade import REMOVED_KEYS
from core.recipe.key_advice import advice_on, keys_under
from core.recipe.loading import override_recipe
from core.recipe.schema import Recipe
from core.recipe.signals import URL, SignalName

MODEL_KEYS = (
    *("data.columns", "data.values", "data.where", "data.layout", "data.sheet"),
    "data.max_length",
    "compute.threads",
    "compute.zero_stage",
    "compute.micro_batch_tokens",
    "compute.kernels",
    "compute.hang_minutes",
    "compute.signal_seconds",
    "model.stack",
    "model.base",
    "model.template_date",
    "model.template_args",
    "model.max_image_tokens",
)
"""The keys, or their starts, that every such command takes. Some also take those below."""
GENERATION_KEYS = ("generation.", "compute.cache_tokens", "model.image_splitting")
SCORER_KEYS = ("reward.", "cost.model", "cost.mix", "cost.ensemble", "gold.model")
EVAL_KEYS = ("data.bad_rows", "data.limit_eval", "data.revision", "data.pin", "loss.safety_labels")


def is_override(argument: str) -> bool:
    """A sweep's folders have names such as lr=0.1, and a signal's address or folder may hold one."""
    key = argument.partition("=")[0]
    return key != argument and not URL.match(key) and not Path(SignalName.of(argument).place).exists()


def separate_overrides(arguments: list[str], also: tuple[str, ...] = ()) -> tuple[list[str], Recipe]:
    """Returns the model names, and a recipe built from the KEY=VALUE arguments. `also` lists extra allowed keys."""
    overrides = list(filter(is_override, arguments))
    for key in (each.partition("=")[0] for each in overrides):
        if not key.startswith((*MODEL_KEYS, *also)) and key not in REMOVED_KEYS:
            accepted = (f"{each}*" if each.endswith(".") else each for each in (*MODEL_KEYS, *also))
            advice = advice_on(key, keys_under((*MODEL_KEYS, *also))) or ""
            raise BadInput(
                f"{key} is not a key of this command.",
                f"{advice} It accepts {', '.join(accepted)}.".strip(),
                cause="key_of_other_command",
            )
    if not (models := [each for each in arguments if each not in overrides]):
        raise BadInput("no model is named.", "Name a run folder, a model folder or a hub id.", cause="no_model")
    defaults = ["compute.gpus=auto", "compute.cpu_ranks=1", f"data.max_length={2**30}", "loss.sign_weight=0"]
    return models, override_recipe(Recipe().changed("data", eval=None, eval_fraction=0), [*defaults, *overrides])
