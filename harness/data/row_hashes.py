"""Hashes a row's prompt and responses, so that `eval` can recognize it in any file, layout or order."""

import hashlib
from base64 import b64encode
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from core.rows.sample import Sample, Turn, without_arguments
from core.stored.trained_rows import HASH_BYTES, TrainedRows

NOT_ANSWERS = ("system", "user", "tool", "tools")


class RowHashes(NamedTuple):
    """Each field has hashes end to end."""

    prompts: bytes
    responses: bytes


def hash_row(sample: Sample) -> RowHashes:
    """Hashes the conversation just before and just after each answer. Stored runs hold these, so it must not change.

    Labels are left out, as an RM and a CM order a pair differently. It does not matter where the prompt ends, which
    differs between SFT and a pair.
    """
    prompt = hashlib.sha256(" ".join(image.sha256 for image in sample.images).encode())
    prompt.update(b"".join(map(_encoded, without_arguments(sample.prompt))))
    prompts, responses = {prompt.digest()[:HASH_BYTES]} if sample.prompt else set(), set()
    for response in sample.responses:
        conversation = prompt.copy()
        for index, turn in enumerate(response):
            is_answer = turn.role not in NOT_ANSWERS
            if is_answer and index:
                prompts.add(conversation.digest()[:HASH_BYTES])
            conversation.update(_encoded(turn))
            if is_answer:
                responses.add(conversation.digest()[:HASH_BYTES])
    return RowHashes(b"".join(sorted(prompts)), b"".join(sorted(responses)))


def _encoded(turn: Turn) -> bytes:
    # Formats and editors change line ends and outer spaces. The byte 0xff is in no UTF-8 text.
    words = f"{turn.role} {turn.text} {turn.details}".encode(errors="surrogatepass").split()
    return b"\xff" + b" ".join(words)


def by_step(steps: Iterable[Sequence[RowHashes]]) -> TrainedRows:
    """Makes the record from the rows that each step is the first to use."""
    prompts, responses = [], []
    for rows in steps:
        prompts.append(b64encode(b"".join(row.prompts for row in rows)).decode())
        responses.append(b64encode(b"".join(row.responses for row in rows)).decode())
    return TrainedRows(prompts=prompts, responses=responses)


def first_uses(rows: Sequence[RowHashes], steps: Iterable[Iterable[int]]) -> Iterator[list[RowHashes]]:
    """Given each step's indices into `rows`, yields the rows that it uses first. Ends once all have been used."""
    is_used, unused = bytearray(len(rows)), len(rows)
    for indices in steps:
        new = [index for index in dict.fromkeys(indices) if not is_used[index]]
        for index in new:
            is_used[index] = True
        yield [rows[index] for index in new]
        if not (unused := unused - len(new)):
            return
