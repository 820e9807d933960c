"""Decides whether a split may be trained on, given what is wrong with its rows."""

from collections import Counter
from collections.abc import Sequence

from core.base.errors import BadInput, listing
from core.data.problems import DROPPED, Cause, Problem
from core.data.rows import SPLITS, Split
from core.protocol.preparation import Preparation
from core.recipe.schema import Recipe
from harness.data.row_store import StagedData

MAX_DROPPED_FRACTION = 0.1
REASONS: dict[Cause, str] = {"too_long": "too long", "identical": "with identical responses", "tied": "tied"}


class BrokenRows(BadInput):
    """Some rows cannot be read, and data.bad_rows does not allow skipping them."""


def left_out(problems: Sequence[Problem], recipe: Recipe) -> Counter[Cause]:
    """Counts the dropped rows by cause."""
    causes = [cause for cause in DROPPED if cause != "tied" or recipe.loss.ties != "train"]
    return Counter(problem.cause for problem in problems if problem.cause in causes)


def refuse_broken(problems: Sequence[Problem], recipe: Recipe) -> None:
    if recipe.data.bad_rows == "error" and (broken := [str(each) for each in problems if each.cause == "broken"]):
        hint = "Fix these rows, or set data.bad_rows=skip to leave them out. `scorewright check` lists them all."
        raise BrokenRows(listing(broken), hint)


def refuse_unusable(split: Split, rows: int, problems: Sequence[Problem], recipe: Recipe) -> None:
    """Raises if the split has no usable rows, or would lose rows that the recipe does not allow it to lose.

    `rows` is the number of sampled rows, including broken ones.
    """
    refuse_broken(problems, recipe)
    too_long = [str(each) for each in problems if each.cause == "too_long"]
    lengths = "Raise data.max_length, or set data.too_long to drop or truncate."
    if recipe.generation.responses:  # only in RL
        lengths = "Raise data.max_length, lower generation.max_new_tokens, or set data.too_long=drop."
    if too_long and recipe.data.too_long == "error":
        raise BadInput(listing(too_long), lengths)
    dropped = left_out(problems, recipe)
    total = rows - sum(each.cause == "broken" for each in problems)
    reasons = ", ".join(f"{count:,} {REASONS[cause]}" for cause, count in dropped.items())
    if total == dropped.total() and (rows or split == "train"):
        raise BadInput(
            f"data.{split} has no usable rows: {reasons or 'all are broken'}.",
            f"The first is {next((each for each in problems if each.cause in ('broken', *dropped)), 'not there.')}",
        )
    if recipe.loss.ties is None and dropped["tied"] > MAX_DROPPED_FRACTION * total:
        raise BadInput(
            f"{dropped['tied']:,} of the {total:,} {split} rows are ties, which would be dropped.",
            "Check that the ids count from 1. If these are ties, set loss.ties to drop or train.",
        )
    if recipe.data.too_long in (None, "error") and dropped.total() - dropped["tied"] > MAX_DROPPED_FRACTION * total:
        raise BadInput(
            f"{dropped.total():,} of the {total:,} {split} rows would be dropped: {reasons}.",
            lengths if too_long else "Set data.too_long=drop to train without them.",
        )


WARNINGS: dict[Cause, str] = {
    "empty": "empty responses",
    "contradiction": "labels that contradict each other",
    "duplicate": "duplicates",
    "reversed": "duplicates with conflicting rankings",
    "shared_prompt": "prompts that are also trained on",
    "shared_image": "images that are also trained on",
}


def problems_of(split: Split, staged: StagedData, preparation: Preparation | None) -> list[Problem]:
    return [*staged.splits[split].problems, *(preparation.splits[split].problems if preparation else ())]


def refuse_unusable_data(staged: StagedData, preparation: Preparation | None, recipe: Recipe) -> None:
    """Checks both splits. Their broken rows are listed together, so that the user can fix them all at once."""
    refuse_broken([problem for split in SPLITS for problem in problems_of(split, staged, preparation)], recipe)
    for split in SPLITS:
        refuse_unusable(split, staged.splits[split].counts.sampled, problems_of(split, staged, preparation), recipe)
