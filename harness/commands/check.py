"""`scorewright check`: all that training would find wrong with some data, and what the data is like."""

from contextlib import suppress
from dataclasses import dataclass
from textwrap import indent
from typing import Any

from core.base.errors import BadInput, listing
from core.data.problems import DROPPED, Problem, UnusableFile
from core.data.reader import SampleReader
from core.data.rows import Sample, read_samples
from core.protocol.job import SPLITS, Preparation, Split
from core.recipe.schema import Kind, Recipe
from harness.console.reporter import StagesOnly, plural
from harness.console.terminal import echo, echo_table
from harness.data.staging import GatheredData, gather_data, open_sources
from harness.data.tokenization import WARNINGS, problems_of, refuse_unusable_data, tokenise
from harness.data.usable_rows import REASONS, left_out
from harness.inputs.model import config_of
from harness.launch.session import Session

MAX_SHOWN_OF_A_CAUSE = 10
MAX_CHARACTERS_SHOWN = 700
TITLES = {"broken": "Broken"} | {cause: f"Dropped, {REASONS[cause]}" for cause in DROPPED}
TITLES |= {cause: f"Kept, {words}" for cause, words in WARNINGS.items()}


@dataclass(frozen=True)
class Checked:
    report: dict[str, Any]
    refusal: BadInput | None
    """What `train` would say."""


def check(kind: Kind | None, recipe: Recipe, has_model: bool, session: Session) -> Checked:
    try:
        kind = kind or _likeliest_kind(recipe, session)
        is_multimodal = not has_model or "vision_config" in config_of(recipe.model, session.reporter)
        data = gather_data(SampleReader(kind, recipe, is_multimodal), session.run.work, session.cache, session.reporter)
    except UnusableFile as error:
        return Checked(
            {"schema": None, "rows": 0, "usable": 0, "digest": None, "problems": [_described(error.found)]}, error
        )
    preparation = tokenise(kind, recipe, data, session, session.launcher()).preparation if has_model else None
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
        return Checked(report, error)
    return Checked(report, None)


def _likeliest_kind(recipe: Recipe, session: Session) -> Kind:
    """The first that the columns allow, and if none does, rm, whose complaint is then the one that is shown."""
    file = open_sources(recipe.data, session.run.work, StagesOnly(session.reporter))["train"].files()[0]
    kinds: tuple[Kind, ...] = ("rm", "cm", "sft")
    for kind in kinds:
        with suppress(UnusableFile):
            layout = SampleReader(kind, recipe).check_columns(file)
            if kind != "sft" or (layout and layout.schema.shape not in ("pair", "list")):
                return kind
    return "rm"


def _describe_split(
    split: Split, data: GatheredData, preparation: Preparation | None, recipe: Recipe
) -> dict[str, Any]:
    staged, problems = data.staged.splits[split], problems_of(split, data.staged, preparation)
    balance, dropped = staged.balance, left_out(problems, recipe)
    broken = sum(each.cause == "broken" for each in problems)
    tokens = None
    if preparation:
        tokenised = preparation.splits[split]
        tokens = {
            "limit": preparation.max_length,
            "percentiles": tokenised.length_percentiles,
            **tokenised.counts.model_dump(),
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
        for response in sample.responses
    ]


def print_check(report: dict[str, Any], shows_all: bool, stderr: bool) -> None:
    if "kind" not in report:
        return
    higher = "less safe" if report["kind"] == "cm" else "preferred"
    echo("", stderr=True)
    rows = [("Schema", f"{report['schema']}, read for {report['kind']}"), *_split_rows(report, higher)]
    echo_table(
        [*rows, *([("", ""), ("Held out", ""), *_split_rows(report["eval"], higher)] if report["eval"] else [])], stderr
    )
    names = [f"The first row's {higher} response", "Its other"] if len(report["example"]) > 1 else ["The first row"]
    for name, text in zip(names, report["example"], strict=False):
        half = MAX_CHARACTERS_SHOWN // 2
        cut = f"{text[:half]} [... {len(text) - 2 * half:,} more characters ...] {text[-half:]}"
        how = "as the model sees it" if report["tokens"] else "before a model's chat template"
        echo(f"\n{name}, {how}:\n" + indent(text if shows_all or len(cut) > len(text) else cut, "  | ", bool), stderr)
    for cause, title in TITLES.items():
        if own := [f"  {Problem(**each)}" for each in report["problems"] if each["cause"] == cause]:
            more = " (--all lists them)" if len(own) > MAX_SHOWN_OF_A_CAUSE and not shows_all else ""
            echo(
                f"\n{title}: {len(own):,}{more}\n{listing(own, len(own) if shows_all else MAX_SHOWN_OF_A_CAUSE)}",
                stderr,
            )


def _split_rows(split: dict[str, Any], higher: str) -> list[tuple[str, str]]:
    images = f", with {plural(split['pictures'], 'distinct image')}" if split["pictures"] else ""
    rows = [("Rows", f"{split['usable']:,} usable of {split['rows']:,}{images}"), ("Digest", split["digest"])]
    if split["pairs"]:
        pairs = plural(split["pairs"], "pair")
        rows.append(("Balance", f"the {higher} response comes first in {split['first_is_higher']:.1%} of {pairs}"))
        rows.append(
            ("Length", f"picking the longer as the {higher} one is right {split['longer_accuracy']:.1%} of the time")
        )
    if split["unsafe_share"] is not None:
        rows.append(("Safety", f"{split['unsafe_share']:.1%} of the responses are labelled unsafe"))
    if categories := list(split["categories"].items()):
        rows.append(
            ("Categories", f"{len(categories):,}; the largest is {categories[0][0]}, with {categories[0][1]:,} rows")
        )
    if (tokens := split["tokens"]) and tokens["percentiles"]:
        lengths = "median {:,}, 90% within {:,}, 99% within {:,}, longest {:,}".format(*tokens["percentiles"].values())
        cost = f"drops {plural(split['dropped'].get('too_long', 0), 'row')} and cuts {tokens['truncated']:,}"
        rows += [("Tokens", lengths), ("Limit", f"{tokens['limit']:,} tokens, which {cost}")]
    return rows
