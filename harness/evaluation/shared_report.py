"""What the reports on scorers and on policies have in common."""

import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from core.rows.images import STORE_NAME, load_image
from core.rows.sample import Sample, as_text
from harness.evaluation.overlap import describe_count, describe_unknown
from harness.report.blocks import Block, Cell, Excerpt, Table, TableRow, Text
from harness.report.terminal import plural

Figures = dict[str, Any]
"""`eval`'s JSON document, or a part of it."""
THUMBNAIL = (240, 240)


def answer_blocks(
    document: Figures, noun: str, headings: TableRow, cells_of: Callable[[Figures, str], Sequence[Cell]], caption: str
) -> list[Block]:
    """Returns the main table, and a note on what could not be checked. `noun` is what the data has: row or prompt.

    Each model has a row, and under it one for its unseen rows if it was trained on some of the others. `cells_of`
    takes the figures of one of those, and a warning for its cells.
    """
    rows: list[TableRow] = []
    for model in document["models"]:
        warning = f"includes training {noun}s" if model["trained_on"]["rows"] else ""
        rows.append([model["name"], *cells_of(model, warning), describe_count(model["trained_on"], document["rows"])])
        if unseen := model["unseen"]:
            rows.append([f"  on its {plural(unseen['rows'], f'unseen {noun}')}", *cells_of(unseen, ""), ""])
    if left_out := ", ".join(f"{count:,} {cause}" for cause, count in document["left_out"].items()):
        caption += f" {noun.capitalize()}s left out: {left_out}."
    return [
        Table(rows, [*headings, Cell(f"{noun.capitalize()}s trained on", "should be 0")], caption, is_answer=True),
        *(Text(each, "note") for each in describe_unknown(document["models"])),
    ]


def fair_comparison(compared: Figures, noun: str) -> tuple[Figures, str]:
    """Returns the figures to lead with, and words for their rows. The rows that a model trained on favour it."""
    if unseen := compared["unseen"]:
        return unseen, f" on the {plural(unseen['rows'], noun)} that neither trained on"
    return compared, f" on training {noun}s, which says little about new data" if compared["rows_trained_on"] else ""


def excerpt_of(sample: Sample, staged: Path, responses: Sequence[tuple[Cell, str]]) -> Excerpt:
    thumbnails = []
    for stored in sample.images:
        image, encoded = load_image(staged / STORE_NAME, stored), io.BytesIO()
        image.thumbnail(THUMBNAIL)
        image.save(encoded, "JPEG")
        thumbnails.append(encoded.getvalue())
    return Excerpt(sample.place, [(Cell("prompt"), as_text(sample.prompt)), *responses], thumbnails)
