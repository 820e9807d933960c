"""Reports how many rows are used and why the others are dropped, for the terminal and for the receipt."""

from collections import Counter
from typing import Any

from core.base.errors import listing
from core.data.rows import SPLITS
from core.protocol.preparation import Preparation
from core.recipe.schema import Recipe
from harness.console.reporter import Reporter
from harness.console.units import plural
from harness.data.row_store import StagedData
from harness.data.usable_rows import REASONS, WARNINGS, left_out, problems_of


def report_rows(staged: StagedData, preparation: Preparation, recipe: Recipe, reporter: Reporter) -> None:
    problems = {split: problems_of(split, staged, preparation) for split in SPLITS}
    everything = [*problems["train"], *problems["eval"]]
    if broken := [str(each) for each in everything if each.cause == "broken"]:
        reporter.note(f"Skipped {plural(len(broken), 'broken row')}:\n{listing(broken, 5)}")
    if warnings := Counter(each.cause for each in everything if each.cause in WARNINGS):
        counted = "; ".join(f"{WARNINGS[cause]}: {count:,}" for cause, count in warnings.items())
        reporter.note(f"warning: {counted}. These rows are kept, and `scorewright check` lists them.")
    if date := preparation.template_date:
        reporter.note(f"The chat template writes the date, as {date}. model.template_date changes it.")
    has_prompts = staged.splits["train"].counts.repeated is not None
    too_long = "too long to be answered and scored" if has_prompts else f"over {preparation.max_length:,} tokens"
    reasons = REASONS | {"too_long": too_long}
    parts = []
    for split, purpose in zip(SPLITS, ("to train on", "held out"), strict=True):
        counts = preparation.splits[split].counts
        changes = [f"dropped {count:,} {reasons[cause]}" for cause, count in left_out(problems[split], recipe).items()]
        changes += [f"truncated {counts.truncated:,}"] if counts.truncated else []
        parts.append(f"{counts.used:,} {purpose}" + (f" ({'; '.join(changes)})" if changes else ""))
    reporter.note(f"{'Prompts' if has_prompts else 'Rows'}: {', '.join(parts)}")


def describe_data(staged: StagedData, preparation: Preparation, recipe: Recipe) -> dict[str, Any]:
    described: dict[str, Any] = {"schemas": staged.schemas, "max_length": preparation.max_length}
    described |= {"template_date": preparation.template_date} if preparation.template_date else {}
    for split in SPLITS:
        problems = problems_of(split, staged, preparation)
        causes = Counter(each.cause for each in problems)
        described[split] = {
            **staged.splits[split].counts.model_dump(),
            **preparation.splits[split].counts.model_dump(),
            "broken": causes["broken"],
            "dropped": dict(left_out(problems, recipe)),
            "warnings": {cause: causes[cause] for cause in WARNINGS if causes[cause]},
        }
    return described
