"""Prints what `check` found."""

from textwrap import indent
from typing import Any

from core.base.errors import listing
from core.data.problems import DROPPED, Problem
from harness.console.terminal import echo, echo_table
from harness.console.units import plural
from harness.data.usable_rows import REASONS, WARNINGS

MAX_SHOWN_PER_CAUSE = 10
MAX_CHARACTERS_SHOWN = 700
TITLES = {"broken": "Broken"} | {cause: f"Dropped, {REASONS[cause]}" for cause in DROPPED}
TITLES |= {cause: f"Kept, {words}" for cause, words in WARNINGS.items()}


def print_check(report: dict[str, Any], shows_all: bool, stderr: bool) -> None:
    if "kind" not in report:
        return
    higher = "less safe" if report["kind"] == "cm" else "preferred"
    echo("", stderr=True)
    rows = [("Schema", f"{report['schema']}, read for {report['kind']}"), *_split_rows(report, higher)]
    echo_table(
        [*rows, *([("", ""), ("Held out", ""), *_split_rows(report["eval"], higher)] if report["eval"] else [])], stderr
    )
    names = (
        [f"The first row's {higher} response", "Its other response"]
        if len(report["example"]) > 1
        else ["The first row"]
    )
    for name, text in zip(names, report["example"], strict=False):
        half = MAX_CHARACTERS_SHOWN // 2
        cut = f"{text[:half]} [... {len(text) - 2 * half:,} more characters ...] {text[-half:]}"
        how = "as the model sees it" if report["tokens"] else "before a model's chat template"
        echo(f"\n{name}, {how}:\n" + indent(text if shows_all or len(cut) > len(text) else cut, "  | ", bool), stderr)
    for cause, title in TITLES.items():
        if lines := [f"  {Problem(**each)}" for each in report["problems"] if each["cause"] == cause]:
            more = " (--all lists them)" if len(lines) > MAX_SHOWN_PER_CAUSE and not shows_all else ""
            echo(
                f"\n{title}: {len(lines):,}{more}\n{listing(lines, len(lines) if shows_all else MAX_SHOWN_PER_CAUSE)}",
                stderr,
            )


def _split_rows(split: dict[str, Any], higher: str) -> list[tuple[str, str]]:
    images = f", with {plural(split['pictures'], 'distinct image')}" if split["pictures"] else ""
    rows = [("Rows", f"{split['usable']:,} usable of {split['rows']:,}{images}"), ("Digest", split["digest"])]
    if split["pairs"]:
        pairs = plural(split["pairs"], "pair")
        rows.append(("Balance", f"the {higher} response comes first in {split['first_is_higher']:.1%} of {pairs}"))
        rows.append(
            ("Length", f"always picking the longer response as {higher} would score {split['longer_accuracy']:.1%}")
        )
    if split["unsafe_share"] is not None:
        rows.append(("Safety", f"{split['unsafe_share']:.1%} of the responses are labelled unsafe"))
    if categories := list(split["categories"].items()):
        rows.append(
            (
                "Categories",
                f"{len(categories):,}; the largest is {categories[0][0]}, with {plural(categories[0][1], 'row')}",
            )
        )
    if (tokens := split["tokens"]) and tokens["percentiles"]:
        lengths = "median {:,}, 90% within {:,}, 99% within {:,}, longest {:,}".format(*tokens["percentiles"].values())
        cost = f"drops {plural(split['dropped'].get('too_long', 0), 'row')} and truncates {tokens['truncated']:,}"
        rows += [("Tokens", lengths), ("Limit", f"{tokens['limit']:,} tokens, which {cost}")]
    return rows
