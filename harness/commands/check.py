"""`scorewright check`: finds every problem that training would find in a data set, and computes its statistics."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from core.architectures.table import is_multimodal
from core.base.errors import BadInput
from core.data.problems import DROPPED, Problem, UnusableFile
from core.data.reader import SampleReader
from core.data.rows import SPLITS, Sample, Split, read_samples
from core.protocol.preparation import Preparation
from core.recipe.loading import load_recipe
from core.recipe.schema import Kind, Recipe
from harness.console.reporter import StagesOnly
from harness.data.staging import GatheredData, gather_data, open_sources
from harness.data.tokenization import prepare_without_weights
from harness.data.usable_rows import BrokenRows, left_out, problems_of, refuse_unusable_data
from harness.estimates.model_facts import model_facts
from harness.host.paths import RECIPES
from harness.inputs.model import choose_stack, config_of
from harness.launch.placement import Placement
from harness.launch.session import Session


@dataclass(frozen=True)
class CheckResult:
    report: dict[str, Any]
    refusal: BadInput | None
    """The error that `train` would raise on this data, if any."""


def check(
    source: str,
    overrides: list[str],
    kind: Kind | None,
    recipe_name: str | None,
    placement: Placement,
    session: Session,
) -> CheckResult:
    """Reads and checks the rows. They are also tokenized if a recipe is given or the overrides name a model."""
    recipe = load_recipe(recipe_name, ["data.eval_fraction=0", *overrides, f"data.train={source}"], RECIPES, kind)
    has_model = recipe_name is not None or any(each.startswith("model.source=") for each in overrides)
    hint = ""
    try:
        if kind is None:
            kind, hint = _likeliest_kind(recipe, session)
        config = config_of(recipe.model, session.reporter) if has_model else None
        reader = SampleReader(kind, recipe, config is None or is_multimodal(config))
        data = gather_data(reader, session.run.work, session.cache, session.reporter)
    except UnusableFile as error:
        unread = {"schema": None, "rows": 0, "usable": 0, "digest": None, "problems": [_described(error.found)]}
        return CheckResult(unread, BadInput(error.problem, hint))
    preparation = None
    if config is not None:
        stack = choose_stack(recipe.model, config, session.reporter)
        launcher = session.launcher(placement, stack, gpus=None)
        facts = model_facts(kind, recipe, config, stack, lambda: launcher, session.cache)
        preparation = prepare_without_weights(
            launcher, kind, recipe, facts.computation, data, session.cache
        ).preparation
    splits = {split: _describe_split(split, data, preparation, recipe) for split in SPLITS}
    problems = [problem for split in SPLITS for problem in problems_of(split, data.staged, preparation)]
    first = next(read_samples(data.folder / "train.jsonl"), None)
    report = {
        "schema": " and ".join(data.staged.schemas) or None,
        "kind": kind,
        **splits["train"],
        "eval": splits["eval"] if splits["eval"]["rows"] else None,
        "example": (preparation and preparation.splits["train"].first_row) or (_as_turns(first) if first else []),
        "problems": [_described(each) for each in sorted(problems, key=lambda each: (each.file, each.row))],
    }
    try:
        refuse_unusable_data(data.staged, preparation, recipe)
    except BadInput as error:
        if isinstance(error, BrokenRows) and report["broken"]:  # the report lists them already
            hint = "Fix them, or set data.bad_rows=skip to leave them out."
            return CheckResult(report, BadInput("training would stop at the broken rows above.", hint))
        return CheckResult(report, error)
    return CheckResult(report, None)


def _likeliest_kind(recipe: Recipe, session: Session) -> tuple[Kind, str]:
    """Returns the first of rm, cm, sft and grpo that fits the columns. If none does: rm, and a hint for its error."""
    file = open_sources(recipe.data, session.run.work, StagesOnly(session.reporter))["train"].files()[0]
    kinds: tuple[Kind, ...] = ("rm", "cm", "sft", "grpo")
    hint = ""
    for kind in kinds:
        with suppress(UnusableFile):
            layout = SampleReader(kind, recipe).check_columns(file)
            # Pairs with a misnamed label would pass as examples, and examples with a misnamed response as prompts.
            is_plain = layout and not layout.has_several_responses and not (kind == "grpo" and layout.unused)
            if kind in ("rm", "cm") or is_plain:
                return kind, ""
            if kind == "grpo" and layout:
                hint = "To check only the prompts, as generate, GRPO and PPO read them, add --kind grpo."
    return "rm", hint


def _describe_split(
    split: Split, data: GatheredData, preparation: Preparation | None, recipe: Recipe
) -> dict[str, Any]:
    staged, problems = data.staged.splits[split], problems_of(split, data.staged, preparation)
    balance, dropped = staged.balance, left_out(problems, recipe)
    broken = sum(each.cause == "broken" for each in problems)
    tokens = None
    if preparation:
        tokenized = preparation.splits[split]
        tokens = {
            "limit": preparation.max_length,
            "percentiles": tokenized.length_percentiles,
            **tokenized.counts.model_dump(),
        }
    return {
        "rows": staged.counts.sampled,
        "usable": staged.counts.sampled - broken - dropped.total(),
        "digest": staged.counts.sha256,
        "broken": broken,
        "dropped": dict(dropped),
        "pictures": staged.counts.images,
        "pairs": balance.pairs,
        "first_is_higher": balance.first_is_higher / balance.pairs if balance.pairs else None,
        "longer_accuracy": balance.longer_is_higher / balance.pairs if balance.pairs else None,
        "unsafe_share": balance.unsafe_responses / balance.labelled_responses if balance.labelled_responses else None,
        "categories": dict(balance.categories.most_common()),
        "tokens": tokens,
    }


def _described(problem: Problem) -> dict[str, Any]:
    severity = "error" if problem.cause == "broken" else "dropped" if problem.cause in DROPPED else "warning"
    return problem.model_dump() | {"severity": severity}


def _as_turns(sample: Sample) -> list[str]:
    return [
        "\n".join(
            f"[{turn.role}] " + "".join("[image]" if part is None else part for part in turn.parts)
            for turn in (*sample.prompt, *response)
        )
        for response in sample.responses or [()]
    ]
