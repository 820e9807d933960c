"""Reading events.jsonl while it is being written."""

import os

from hypothesis import given
from hypothesis import strategies as st

from core.protocol.events import EVENT, Ended, ErrorRecord, Launched, LineReader, Note, emit

NOT_UTF8 = os.fsdecode(b"caf\xe9.jsonl")
EVENTS = [
    Note(text=f"{NOT_UTF8}\n猫"),
    Launched(),
    Ended(status="refused", launched=False, error=ErrorRecord(problem=NOT_UTF8)),
]


@given(st.lists(st.integers(0, 300), max_size=6))
def test_every_event_arrives_once_wherever_the_reads_fall(tmp_path_factory, cuts):
    written, growing = (tmp_path_factory.mktemp("events") / "events.jsonl" for _ in range(2))
    for event in EVENTS:
        emit(written, event)
    content, found = b'{"event": "note", "te\n' + written.read_bytes(), []  # a full disk cut the first line short
    with growing.open("wb", buffering=0) as writer, growing.open("rb") as file:
        reader = LineReader(file)
        for end in (*sorted(cuts), len(content)):
            writer.write(content[writer.tell() : end])
            found += reader.new_messages(EVENT)
    assert found == EVENTS
