"""Finds duplicates, train/eval leaks and label imbalance. It keeps a few hashes for each row, and no text."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from core.data.problems import Cause, Problem
from core.data.reader import ReadResult
from core.data.rows import Sample, StoredImage, characters, plain_form
from core.data.schemas import READS_PROMPTS


@dataclass(frozen=True, slots=True)
class RowSummary:
    """The part of a row that the audit keeps in memory."""

    file: str
    number: int
    problems: tuple[Problem, ...]
    is_broken: bool = True
    images: tuple[StoredImage, ...] = ()
    prompt: bytes = b""
    responses: bytes = b""
    """A hash of the responses that ignores their order."""
    ranking: bytes = b""
    columns: tuple[str | None, ...] = ()
    """The names of the prompt, image and response columns, in that order."""

    def problem(self, cause: Cause, message: str, column: int) -> Problem:
        return Problem(file=self.file, row=self.number, column=self.columns[column], message=message, cause=cause)

    @property
    def place(self) -> str:
        return f"{self.file}, row {self.number}"


class Balance(BaseModel):
    """Label statistics that expose shortcuts, such as always preferring the first or the longer response."""

    pairs: int = 0
    first_is_higher: int = 0
    longer_is_higher: float = 0
    """Length is measured in characters. A pair of equal length counts as half."""
    labelled_responses: int = 0
    unsafe_responses: int = 0
    categories: Counter[str] = Counter()


def outline(reading: ReadResult) -> RowSummary:
    sample, layout = reading.sample, reading.layout
    if sample is None or layout is None:
        return RowSummary(reading.file, reading.number, tuple(reading.problems))
    columns = reading.column(layout.prompt), reading.column("image", "images"), reading.column(*layout.schema.responses)
    problems = list(reading.problems)
    at: dict[str, Any] = {"file": reading.file, "row": reading.number}
    if not all(each[-1].text.strip() for each in sample.responses):
        problems.append(Problem(**at, column=columns[2], message="a response is empty.", cause="empty"))
    if layout.purpose not in ("sft", "score", *READS_PROMPTS):
        if len(set(sample.responses)) == 1:
            problems.append(Problem(**at, column=columns[2], message="the responses are identical.", cause="identical"))
        elif not sample.labels.ranks[-1]:
            column = reading.column(layout.label, "scores", "ratings", "ranks")
            problems.append(Problem(**at, column=column, message="the responses are tied.", cause="tied"))
    prompt = plain_form(sample.prompt, "user", 0) if sample.prompt else sample.responses[0]
    responses = [_hash(each) for each in sample.responses]
    return RowSummary(
        reading.file,
        reading.number,
        tuple(problems),
        is_broken=False,
        images=sample.images,
        prompt=hashlib.sha256((prompt if isinstance(prompt, str) else json.dumps(prompt)).encode()).digest(),
        responses=_hash(sorted(each.hex() for each in responses)),
        ranking=_hash(sorted(zip(sample.labels.ranks, map(bytes.hex, responses), strict=True))),
        columns=columns,
    )


def _hash(content: object) -> bytes:
    return hashlib.blake2b(json.dumps(content).encode(), digest_size=12).digest()


def find_duplicates(rows: Sequence[RowSummary]) -> Iterator[Problem]:
    """Yields a problem for each row that has the same prompt, images and responses as an earlier one."""
    first: dict[object, RowSummary] = {}
    for row in rows:
        earlier = first.setdefault((row.prompt, row.responses, *(image.sha256 for image in row.images)), row)
        if earlier is not row and earlier.ranking == row.ranking:
            yield row.problem("duplicate", f"a duplicate of {earlier.place}.", 2)
        elif earlier is not row:
            yield row.problem(
                "reversed", f"it has the same responses as {earlier.place}, but ranks them differently.", 2
            )


def first_of_each_prompt(rows: Sequence[RowSummary], chosen: Sequence[int]) -> list[int]:
    """Leaves out the rows that repeat an earlier prompt. The same question about another image is another prompt."""
    first: dict[object, int] = {}
    for index in chosen:
        row = rows[index]
        first.setdefault(index if row.is_broken else (row.prompt, *(image.sha256 for image in row.images)), index)
    return list(first.values())


def leaks(training: Sequence[RowSummary], evaluation: Sequence[RowSummary]) -> Iterator[Problem]:
    """Yields a problem for each eval row whose image, or text-only prompt, is also in the training split.

    The same prompt about two different images is not a leak.
    """
    prompts = {row.prompt: row for row in reversed(training) if not row.images}
    images = {image.sha256: row for row in reversed(training) for image in row.images}
    for row in evaluation:
        if other := next((images[image.sha256] for image in row.images if image.sha256 in images), None):
            yield row.problem("shared_image", f"this image is also trained on, in {other.place}.", 1)
        elif not row.images and row.prompt in prompts:
            yield row.problem("shared_prompt", f"this prompt is also trained on, in {prompts[row.prompt].place}.", 0)


def add_to_balance(balance: Balance, sample: Sample) -> None:
    """Adds one sample's labels to `balance`."""
    labels, lengths = sample.labels, [characters(each) for each in sample.responses]
    for high, low in labels.comparisons():
        balance.pairs += 1
        balance.first_is_higher += labels.order[high] < labels.order[low]
        balance.longer_is_higher += 0.5 if lengths[high] == lengths[low] else lengths[high] > lengths[low]
    balance.labelled_responses += len(labels.unsafe or ())
    balance.unsafe_responses += sum(labels.unsafe or ())
    if sample.category is not None:
        balance.categories[sample.category] += 1
