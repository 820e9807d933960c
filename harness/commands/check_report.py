"""`scorewright check`'s report: the data's figures, a few rows as they were understood, and its problems."""

from collections.abc import Iterator
from itertools import starmap
from typing import Any

from core.base.errors import listing
from core.kinds import KINDS, Kind
from core.rows.problems import DROPPED, Problem
from harness.commands.check import check
from harness.data.row_report import describe_votes
from harness.data.usable_rows import REASONS, WARNINGS
from harness.inference.arguments import is_override
from harness.launch.placement import Placement
from harness.launch.session import open_session
from harness.report.blocks import Block, Cell, Chapter, CommandResult, Excerpt, Report, Table, Text
from harness.report.terminal import plural
from harness.runtimes.choices import RuntimeChoice

MAX_SHOWN_PER_CAUSE = 5
MAX_CHARACTERS_SHOWN, MAX_CHARACTERS_UNDERSTOOD, MAX_RESPONSES_SHOWN = 700, 300, 6
TITLES = {"broken": "Broken"} | {cause: f"Dropped, {REASONS[cause]}" for cause in DROPPED}
TITLES |= {cause: f"Kept, {words}" for cause, words in WARNINGS.items()}


def report_check(
    data: str | None,
    overrides: list[str],
    kind: Kind | None,
    recipe: str | None,
    runtime: RuntimeChoice,
    shows_all: bool,
) -> CommandResult:
    if data and data.startswith(("data.", "model.", "loss.")) and is_override(data):
        overrides, data = [data, *overrides], None
    with open_session() as session:
        found = check(data, overrides, kind, recipe, Placement(runtime=runtime), session)
    blocks = list(_blocks(found.document, shows_all)) if "kind" in found.document else []
    if not found.refusal:
        blocks.append(Text("The data can be trained on."))
    return CommandResult(Report(blocks), found.document, error=found.refusal)


def _blocks(document: dict[str, Any], shows_all: bool) -> Iterator[Block]:
    kind = KINDS[document["kind"]]
    higher = "less safe" if kind.higher_is_worse else "preferred"
    yield Table(
        [("Schema", f"{document['schema'] or 'unknown'}, read for {kind.name}"), *_split_rows(document, higher)]
    )
    if document["eval"]:
        yield Chapter("Held out", [Table(_split_rows(document["eval"], higher))])
    yield Table(list(starmap(_set_row, document["sets"].items())), ["Set", "Layout", "Weight", "Rows used", "Held out"])
    yield from (_understood(row, kind, shows_all) for row in document["understood"])
    if document["tokens"]:
        is_pair = len(document["example"]) > 1
        names = [f"The first row's {higher} response", "Its other response"] if is_pair else ["The first row"]
        for name, text in zip(names, document["example"], strict=False):
            shown = text if shows_all else _shortened(text, MAX_CHARACTERS_SHOWN)
            yield Excerpt(f"{name}, as the model sees it", [(Cell(""), shown)])
    learned = (_shortened(each, MAX_CHARACTERS_UNDERSTOOD) for each in document["learned"][:MAX_RESPONSES_SHOWN])
    yield Chapter("Of the first row, these parts are learned:", [Text(f"  {each!r}") for each in learned])
    for cause, title in TITLES.items():
        if lines := [f"  {Problem(**each)}" for each in document["problems"] if each["cause"] == cause]:
            most = len(lines) if shows_all else MAX_SHOWN_PER_CAUSE
            more = " (--all lists them)" if len(lines) > most else ""
            yield Chapter(f"{title}: {len(lines):,}{more}", [Text(listing(lines, most))])


def _shortened(text: str, most: int) -> str:
    half = most // 2
    return min(text, f"{text[:half]} [... {len(text) - 2 * half:,} more characters ...] {text[-half:]}", key=len)


def _understood(row: dict[str, Any], kind: Kind, shows_all: bool) -> Excerpt:
    responses = row["responses"][: None if shows_all else MAX_RESPONSES_SHOWN]
    ranks = max((each["rank"] for each in row["responses"]), default=1)
    labelled = [("prompt", row["prompt"])] if row["prompt"] else []
    labelled += [(_label(each, ranks, kind), each["text"]) for each in responses]
    texts = [
        (Cell(label), (text if shows_all else _shortened(text, MAX_CHARACTERS_UNDERSTOOD)).replace("\n\n", "\n"))
        for label, text in labelled
    ]
    margin = f", with a margin of {row['margin']:g}" if row["margin"] else ""
    more = len(row["responses"]) - len(responses)
    caption = f"and {plural(more, 'more response')}" if more else ""
    return Excerpt(f"{row['file']}, row {row['row']}, as it was understood{margin}", texts, caption=caption)


def _label(response: dict[str, Any], ranks: int, kind: Kind) -> str:
    best, worst = ("* SAFER", "less safe") if kind.higher_is_worse else ("* PREFERRED", "other")
    if ranks == 1:
        rank = "response"
    else:
        rank = best if response["rank"] == 1 else worst if ranks == 2 else f"rank {response['rank']}"
    return rank + {None: "", True: ", unsafe", False: ", safe"}[response["unsafe"]]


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
