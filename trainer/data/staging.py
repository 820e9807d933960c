"""Chooses the training and evaluation rows, checks them, and writes them where a runtime can read them."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from trainer.data.files import DataFile
from trainer.data.images import STORE_NAME, ImageProblem, ImageStoreWriter, load_image
from trainer.data.pairs import Pair, StoredImage, digest_of_pairs, write_pairs
from trainer.data.reading import BrokenRow, PairReader
from trainer.errors import BadInput, listing
from trainer.job import SPLITS, Split
from trainer.schedule import shuffled

Rows = list[Pair | BrokenRow]


class RowCounts(BaseModel):
    read: int
    sampled: int
    broken: int
    images: int
    sha256: str
    """Covers the rows' text, labels and order, and their pictures' bytes."""


class StagedData(BaseModel):
    schemas: list[str]
    unused_columns: list[str]
    safety_labels: Literal["graded", "binary"] | None
    splits: dict[Split, RowCounts]
    skipped: list[str]


def stage_data(files: Mapping[Split, Sequence[DataFile]], reader: PairReader, folder: Path) -> StagedData:
    folder.mkdir(parents=True)
    kind, recipe = reader.kind, reader.recipe
    with ImageStoreWriter(folder / STORE_NAME) as images:
        rows: dict[Split, Rows] = {split: list(reader.read(files[split], images)) for split in SPLITS}
    _check_layouts(reader)
    if not files["eval"]:
        rows["train"], rows["eval"] = hold_out(rows["train"], recipe.data.eval_fraction)

    counts: dict[Split, RowCounts] = {}
    problems: list[str] = []
    for split, limit in zip(SPLITS, (recipe.data.limit_train, recipe.data.limit_eval), strict=True):
        sampled = _mark_undecodable(sample(rows[split], limit), folder / STORE_NAME)
        pairs = [row for row in sampled if isinstance(row, Pair)]
        problems += [row.problem for row in sampled if isinstance(row, BrokenRow)]
        write_pairs(folder / f"{split}.jsonl", pairs)
        counts[split] = RowCounts(
            read=len(rows[split]),
            sampled=len(sampled),
            broken=len(sampled) - len(pairs),
            images=len({image for pair in pairs for image in pair.images}),
            sha256=digest_of_pairs(pairs),
        )
    if problems and recipe.data.bad_rows == "error":
        raise BadInput(listing(problems), "Mend these rows, or set data.bad_rows=skip to leave them out.")

    layouts = reader.layouts.values()
    return StagedData(
        schemas=sorted({layout.schema.name for layout in layouts}),
        unused_columns=sorted({column for layout in layouts for column in layout.unused}),
        safety_labels=None if kind == "rm" else "graded" if any(each.graded for each in layouts) else "binary",
        splits=counts,
        skipped=problems,
    )


def _check_layouts(reader: PairReader) -> None:
    seen = {column for columns in reader.layouts for column in columns}
    for ours, theirs in reader.recipe.data.columns.items():
        if theirs is not None and theirs not in seen:
            raise BadInput(
                f"data.columns.{ours}: no row has a column {theirs}.", f"The columns are: {', '.join(sorted(seen))}."
            )
    if len({layout.graded for layout in reader.layouts.values()}) > 1:
        raise BadInput(
            "some rows have harmless rates and others have only yes/no safety labels.",
            "Set loss.safety_labels=binary to use the yes/no labels throughout.",
        )


def sample(rows: Rows, limit: int | None) -> Rows:
    """The same rows whatever the training seed, in the files' order."""
    return rows if limit is None else [rows[index] for index in sorted(shuffled(len(rows), "limit")[:limit])]


def hold_out(rows: Rows, fraction: float) -> tuple[Rows, Rows]:
    """Splits so that rows with one picture, or with one prompt and no picture, stay on one side."""
    groups: dict[bytes, list[int]] = defaultdict(list)
    for index, row in enumerate(rows):
        if isinstance(row, Pair):
            key = " ".join(image.sha256 for image in row.images) or row.prompt
            groups[hashlib.sha256(key.encode()).digest()].append(index)
    if fraction > 0 and len(groups) == 1:
        raise BadInput(
            "no rows can be held out, because all have the same prompt or picture.",
            "Set data.eval, or data.eval_fraction=0 to train with no evaluation.",
        )
    held: set[int] = set()
    for group in sorted(groups)[:-1]:
        if len(held) >= fraction * len(rows):
            break
        held.update(groups[group])
    return [row for index, row in enumerate(rows) if index not in held], [rows[index] for index in sorted(held)]


def _mark_undecodable(rows: Rows, store: Path) -> Rows:
    """Decodes every picture once now, so that a cut-off file cannot end the run hours later."""

    def problem_with(image: StoredImage) -> str | None:
        try:
            load_image(store, image)
        except ImageProblem as problem:
            return str(problem)
        return None

    images = list({image for row in rows for image in row.images})
    with ThreadPoolExecutor(min(8, len(os.sched_getaffinity(0)))) as pool:
        problems = {image: found for image, found in zip(images, pool.map(problem_with, images), strict=True) if found}
    return [
        BrokenRow(file=row.file, number=row.number, problem=f"{row.place}: {found[0]}")
        if (found := [problems[image] for image in row.images if image in problems])
        else row
        for row in rows
    ]
