"""Tokenised rows on disk. The file is memory-mapped, so the ranks of a node share one copy."""

from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path

import pyarrow
import pyarrow.ipc

from trainer.data.pairs import Row

SCHEMA = pyarrow.schema(
    {
        "row": pyarrow.string(),
        "sequences": pyarrow.list_(pyarrow.list_(pyarrow.int32())),
        "packed_length": pyarrow.int32(),
    }
)


class Example(Row, frozen=True):
    sequences: list[list[int]]
    """Each whole conversation's token ids, in the order of the labels."""


def shared_prefix_length(sequences: Sequence[Sequence[int]]) -> int:
    """Each sequence keeps at least its last token, which is the one that is scored."""
    most = min(map(len, sequences)) - 1
    for position, tokens in enumerate(islice(zip(*sequences, strict=False), most)):
        if len(set(tokens)) > 1:
            return position
    return most


def packed_length(sequences: Sequence[Sequence[int]]) -> int:
    return sum(map(len, sequences)) - (len(sequences) - 1) * shared_prefix_length(sequences)


def write_examples(path: Path, examples: Iterable[Example]) -> None:
    records = (
        {
            "row": example.model_dump_json(exclude={"sequences"}),
            "sequences": example.sequences,
            "packed_length": packed_length(example.sequences),
        }
        for example in examples
    )
    with pyarrow.ipc.new_file(str(path), SCHEMA) as writer:
        while batch := list(islice(records, 1024)):
            writer.write_batch(pyarrow.RecordBatch.from_pylist(batch, SCHEMA))


class Examples:
    def __init__(self, path: Path) -> None:
        self._table = pyarrow.ipc.open_file(pyarrow.memory_map(str(path))).read_all()
        self.packed_lengths: list[int] = self._table["packed_length"].to_pylist()

    def __len__(self) -> int:
        return len(self.packed_lengths)

    def row(self, index: int) -> Row:
        return Row.model_validate_json(self._table["row"][index].as_py())

    def __getitem__(self, index: int) -> Example:
        return Example(**dict(self.row(index)), sequences=self._table["sequences"][index].as_py())
