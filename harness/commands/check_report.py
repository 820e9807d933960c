"""Prints what `check` found."""

from collections.abc import Iterator
from itertools import starmap
from textwrap import indent
from typing import Any

from core.base.errors import listing
from core.kinds import KINDS, Kind
from core.rows.problems import DROPPED, Problem
from harness.data.row_report import describe_votes
from harness.data.usable_rows import REASONS, WARNINGS
from harness.report.terminal import echo, echo_table, plural

MAX_SHOWN_PER_CAUSE = 5
MAX_CHARACTERS_SHOWN, MAX_CHARACTERS_UNDERSTOOD, MAX_RESPONSES_SHOWN = 700, 300, 6
TITLES = {"broken": "Broken"} | {cause: f"Dropped, {REASONS[cause]}" for cause in DROPPED}
TITLES |= {cause: f"Kept, {words}" for cause, words in WARNINGS.items()}


def print_check(report: dict[str, Any], shows_all: bool, stderr: bool) -> None:
    if "kind" not in report:
        return
    higher = "less safe" if KINDS[report["kind"]].higher_is_worse else "preferred"
    echo("", stderr=True)
    rows = [("Schema", f"{report['schema'] or 'unknown'}, read for {report['kind']}"), *_split_rows(report, higher)]
    echo_table(
        [*rows, *([("", ""), ("Held out", ""), *_split_rows(report["eval"], higher)] if report["eval"] else [])], stderr
    )
    if report["sets"]:
        echo("", stderr)
        echo_table(
            [("Set", "Layout", "Weight", "Rows used", "Held out"), *starmap(_set_row, report["sets"].items())], stderr
        )
    for row in report["understood"]:
        margin = f", with a margin of {row['margin']:g}" if row["margin"] else ""
        echo(f"\n{row['file']}, row {row['row']}, as it was understood{margin}:", stderr)
        echo("\n".join(_understood_lines(row, KINDS[report["kind"]], shows_all)), stderr)
    names = (
        [f"The first row's {higher} response", "Its other response"]
        if len(report["example"]) > 1
        else ["The first row"]
    )
    for name, text in zip(names, report["example"] if report["tokens"] else (), strict=False):
        shown = text if shows_all else _shortened(text, MAX_CHARACTERS_SHOWN)
        echo(f"\n{name}, as the model sees it:\n" + indent(shown, "  | ", bool), stderr)
    if report["learned"]:
        spans = (
            f"  {_shortened(each, MAX_CHARACTERS_UNDERSTOOD)!r}" for each in report["learned"][:MAX_RESPONSES_SHOWN]
        )
        echo("\n".join(["\nOf the first row, these parts are learned:", *spans]), stderr)
    for cause, title in TITLES.items():
        if lines := [f"  {Problem(**each)}" for each in report["problems"] if each["cause"] == cause]:
            more = " (--all lists them)" if len(lines) > MAX_SHOWN_PER_CAUSE and not shows_all else ""
            echo(
                f"\n{title}: {len(lines):,}{more}\n{listing(lines, len(lines) if shows_all else MAX_SHOWN_PER_CAUSE)}",
                stderr,
            )


def _shortened(text: str, most: int) -> str:
    half = most // 2
    return min(text, f"{text[:half]} [... {len(text) - 2 * half:,} more characters ...] {text[-half:]}", key=len)


def _understood_lines(row: dict[str, Any], kind: Kind, shows_all: bool) -> Iterator[str]:
    responses = row["responses"]
    last = max((each["rank"] for each in responses), default=1)
    named = [("prompt", row["prompt"])] if row["prompt"] else []
    for each in responses[: None if shows_all else MAX_RESPONSES_SHOWN]:
        best, worst = ("* SAFER", "less safe") if kind.higher_is_worse else ("* PREFERRED", "other")
        rank = best if each["rank"] == 1 else worst if last == 2 else f"rank {each['rank']}"
        words = [rank if last > 1 else "response"]
        named.append((", ".join(words + {None: [], True: ["unsafe"], False: ["safe"]}[each["unsafe"]]), each["text"]))
    width = max(len(name) for name, _ in named)
    for name, text in named:
        # Every line has the bar, so that a text cannot pose as a mark.
        lines = (text if shows_all else _shortened(text, MAX_CHARACTERS_UNDERSTOOD)).replace("\n\n", "\n").split("\n")
        yield from (f"  {'' if index else name:>{width}} | {line}".rstrip() for index, line in enumerate(lines))
    if not shows_all and (more := len(responses) - MAX_RESPONSES_SHOWN) > 0:
        yield f"  and {plural(more, 'more response')}"


def _set_row(name: str, figures: dict[str, Any]) -> tuple[str, ...]:
    train, held_out = figures["train"], figures["eval"]
    usable = f"{train['usable']:,} of {train['read']:,}"
    return name, figures["schema"], f"{figures['weight']:g}", usable, f"{held_out['usable']:,}"


def _split_rows(split: dict[str, Any], higher: str) -> list[tuple[str, str]]:
    images = f", with {plural(split['pictures'], 'distinct image')}" if split["pictures"] else ""
    rows = [("Rows", f"{split['usable']:,} usable of {split['rows']:,}{images}"), ("Digest", split["digest"])]
    if split["pairs"]:
        pairs = plural(split["pairs"], "pair")
        rows.append(("Balance", f"the {higher} response comes first in {split['first_is_higher']:.1%} of {pairs}"))
        rows.append(
            ("Length", f"always picking the longer response as {higher} would score {split['longer_accuracy']:.1%}")
        )
    if split["votes"]:
        rows.append(("Votes", describe_votes(split["votes"])))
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
