"""Chooses the training and evaluation rows, checks them, and writes them where a runtime can read them."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from core.base.documents import Document, OmittedIfNone
from core.data.files import DataFile
from core.data.image_store import STORE_NAME, ImageStoreWriter
from core.data.images import undecodable
from core.data.problems import DROPPED, Problem
from core.data.reader import SampleReader
from core.data.rows import SPLITS, Sample, Split
from core.data.schemas import READS_PROMPTS, SAFER
from harness.data.audit import (
    Balance,
    RowSummary,
    add_to_balance,
    find_duplicates,
    first_of_each_prompt,
    leaks,
    outline,
)
from harness.data.splits import hold_out, sample

SUMMARY_NAME = "staged.json"


class RowCounts(BaseModel):
    read: int
    repeated: OmittedIfNone[int] = None
    """Where only prompts are read: the rows that repeat an earlier row's prompt, and so count once."""
    sampled: int
    broken: int
    images: int
    sha256: str
    """Covers the rows' text, labels and order, and their images' bytes."""


class StagedSplit(BaseModel):
    counts: RowCounts
    problems: list[Problem]
    balance: Balance


class ImageFile(BaseModel):
    split: Split
    data_file: str
    written: str
    """The image's path, exactly as the data file writes it."""
    sha256: str | None


class StagedData(Document):
    schemas: list[str]
    notes: list[str]
    safety_labels: Literal["graded", "binary"] | None
    splits: dict[Split, StagedSplit]
    images: list[ImageFile]


def stage_data(files: Mapping[Split, Sequence[DataFile]], reader: SampleReader, folder: Path) -> StagedData:
    """Reads, splits, samples and audits the rows, and writes each split and its images into `folder`.

    Broken rows are left out and listed. The caller decides whether that is an error.
    """
    settings, spool = reader.recipe.data, folder / "all.jsonl"
    rows: list[RowSummary] = []
    chosen: dict[Split, Sequence[int]] = {}
    with (folder / STORE_NAME).open("wb") as store, spool.open("wb") as lines:
        images = ImageStoreWriter(store)
        for split in SPLITS:
            start = len(rows)
            for reading in (each for file in files[split] for each in reader.read(file, images)):
                rows.append(outline(reading))
                lines.write(f"{reading.sample.model_dump_json() if reading.sample else ''}\n".encode())
            chosen[split] = range(start, len(rows))
    reader.check_all_rows()
    if not files["eval"]:
        chosen["train"], chosen["eval"] = hold_out(rows, settings.eval_fraction)
    read, reads_prompts = {split: len(chosen[split]) for split in SPLITS}, reader.purpose in READS_PROMPTS
    if reads_prompts:
        chosen = {split: first_of_each_prompt(rows, chosen[split]) for split in SPLITS}
    limits = {"train": settings.limit_train, "eval": settings.limit_eval}
    sampled = {split: sample(chosen[split], limits[split]) for split in SPLITS}
    _mark_undecodable(rows, [*sampled["train"], *sampled["eval"]], folder / STORE_NAME)

    intact = {split: [rows[index] for index in sampled[split] if not rows[index].is_broken] for split in SPLITS}
    splits = {}
    for split in SPLITS:
        own = {index: rows[index] for index in sampled[split]}
        digest, balance = _write_split(spool, own, folder / f"{split}.jsonl")
        problems = [*(problem for row in own.values() for problem in row.problems), *find_duplicates(intact[split])]
        counts = RowCounts(
            read=read[split],
            repeated=read[split] - len(chosen[split]) if reads_prompts else None,
            sampled=len(own),
            broken=len(own) - len(intact[split]),
            images=len({image.sha256 for row in intact[split] for image in row.images}),
            sha256=digest,
        )
        problems += leaks(intact["train"], intact["eval"]) if split == "eval" else []
        splits[split] = StagedSplit(counts=counts, problems=problems, balance=balance)
    spool.unlink()

    split_of = {file: split for split in SPLITS for file in files[split]}
    is_graded = any(layout.graded for layout in reader.layouts.values())
    return StagedData(
        schemas=sorted(reader.schemas),
        notes=_notes(reader, sum(each.counts.repeated or 0 for each in splits.values())),
        safety_labels=None if reader.purpose != "cm" else "graded" if is_graded else "binary",
        splits=splits,
        images=[
            ImageFile(split=split_of[file], data_file=file.name, written=written, sha256=digest)
            for (file, written), digest in images.named.items()
        ],
    )


def _write_split(spool: Path, rows: Mapping[int, RowSummary], path: Path) -> tuple[str, Balance]:
    digest, balance = hashlib.sha256(), Balance()
    with spool.open("rb") as lines, path.open("wb") as file:
        for index, line in enumerate(lines):
            if index in rows and not rows[index].is_broken:
                file.write(line)
                found = Sample.model_validate_json(line)
                digest.update(found.meaning())
                if not any(problem.cause in DROPPED for problem in rows[index].problems):
                    add_to_balance(balance, found)
    return digest.hexdigest(), balance


def _notes(reader: SampleReader, repeated: int) -> list[str]:
    layouts, notes = reader.layouts.values(), []
    if unused := sorted({column for layout in layouts for column in layout.unused}):
        notes.append(f"Columns not used: {', '.join(unused)}".encode(errors="replace").decode())
    if reader.purpose != "cm" and any(layout.label == SAFER for layout in layouts):
        notes.append("The data has no helpfulness label, so the safer response is the preferred one.")
    if reader.purpose in READS_PROMPTS:
        notes += [f"Each prompt is used once. Rows that repeat an earlier one: {repeated:,}"] if repeated else []
    elif not reader.recipe.loss.margin_scale and any("margin" in layout.columns for layout in layouts):
        notes.append("The margin column is used only with loss.margin_scale=1.")
    if reader.first_without_prompt:
        notes.append("The data has no prompt column, so each text is read whole, with no chat template.")
    return notes


def _mark_undecodable(rows: list[RowSummary], chosen: Sequence[int], store: Path) -> None:
    """Marks the rows whose images cannot be decoded as broken, so that a truncated file cannot fail the run later."""
    images = {image for index in chosen for image in rows[index].images}
    with store.open("rb") as file:
        problems = undecodable(images, lambda image: os.pread(file.fileno(), image.length, image.offset))
    for index in chosen:
        row = rows[index]
        if found := next((problems[image] for image in row.images if image in problems), None):
            rows[index] = replace(row, is_broken=True, problems=(row.problem("broken", found, 1),))
