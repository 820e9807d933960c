"""events.jsonl: the progress events that the supervisor and the trainer write while they run."""

import json
import signal as signals
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, Field, TypeAdapter

from core.base.documents import Document, append_line
from core.base.errors import ScorewrightError
from core.stored.evaluation import Evaluation

Message = TypeVar("Message")

FULL_DISK_EXIT_CODE = 28
"""The trainer's exit code when the disk is too full even to write its `Failure`."""

FailureCause = Literal["known", "crash", "hang", "signal", "lost_peer"]
"""`known` is an error that the trainer can explain. It would recur after a restart."""


class ErrorRecord(BaseModel):
    """An error, as it passes between processes."""

    exit_code: int = 1
    problem: str
    hint: str = ""
    cause: str = "crash"

    @classmethod
    def of(cls, error: ScorewrightError) -> Self:
        return cls(exit_code=error.exit_code, problem=error.problem, hint=error.hint, cause=error.cause)

    def as_error(self, prefix: str = "") -> ScorewrightError:
        classes = {each.exit_code: each for each in ScorewrightError.__subclasses__()}
        return classes[self.exit_code](prefix + self.problem, self.hint, cause=self.cause)


class Failure(Document):
    """Why one of the trainer's processes ended."""

    time: float
    rank: int | None
    cause: FailureCause
    error: ErrorRecord
    signal: int | None = None

    @property
    def is_consequence(self) -> bool:
        """Whether this failure was caused by another rank's. torchrun ends the surviving ranks with SIGTERM."""
        return self.cause == "lost_peer" or self.signal == signals.SIGTERM


RefusalCause = Literal[
    "not_http",
    "not_json",
    "token",
    "no_route",
    "slow_body",
    "too_large",
    "bad_row",
    "too_long",
    "queue_full",
    "failed",
    "out_of_memory",
    "abandoned",
    "stalled",
]
"""Why a server gives a request no scores. The names are public: replies and /health carry them.

Reference: server > Refusals

A refusal applies to the whole request. Its reply has one of these as its `cause`, and an `error` that says what is
wrong. The terminal shows the first refusal at once, and later ones in one line at most every 10 s.

- `not_json` (400): the body is not JSON.
- `not_http` (400, in plain text): the client did not speak HTTP.
- `token` (401): the token is missing or wrong.
- `no_route` (404, 405): the path or the method is wrong, or a server with only a cost model was asked for a reward.
- `slow_body` (408): the body took more than 60 s to arrive.
- `too_large` (413): the request exceeds 64 MiB, 4,096 responses, 8,000,000 characters, 2,000,000 JSON values, 64 images
  or 256 MiB of pixels.
- `too_long` (422): a row has too many tokens.
- `bad_row` (422): a row cannot be scored for another reason.
- `queue_full` (429): there is no room for the request. Try again shortly.
- `failed` (500): scoring raised an error, or a score was not finite.
- `out_of_memory` (503): the server is out of memory.
- `abandoned` (no reply): the client left first.
- `stalled` (no reply): the server dropped a connection that kept it waiting, or that sent over 1 MiB ahead of its
  replies.
"""

Status = Literal["running", "finished", "failed", "refused", "stopped", "interrupted", "died"]


class Activity(BaseModel):
    """The current activity. On a terminal, the next one overwrites it."""

    event: Literal["stage"] = "stage"
    text: str


class Note(BaseModel):
    """A message that stays on the screen."""

    event: Literal["note"] = "note"
    text: str


class Listening(BaseModel):
    """The supervisor's signal handlers are in place."""

    event: Literal["listening"] = "listening"


class Waiting(BaseModel):
    """The run is queueing for GPUs."""

    event: Literal["waiting"] = "waiting"


class Estimated(BaseModel):
    """What the run is expected to take of the host, which a sweep adds up."""

    event: Literal["estimated"] = "estimated"
    host_bytes: int
    disk_bytes: int


class Launched(BaseModel):
    """The ranks have been started."""

    event: Literal["launched"] = "launched"


class ServerReady(BaseModel):
    event: Literal["serving"] = "serving"


class ServerCounts(BaseModel):
    """What a server has refused or truncated since it started."""

    event: Literal["server_counts"] = "server_counts"
    refused: dict[RefusalCause, int] = {}
    last_error: str = ""
    truncated: int = 0


class StepDone(BaseModel):
    event: Literal["step"] = "step"
    step: int
    steps: int
    """The step at which this launch will end."""
    metrics: dict[str, Any]
    """The step's row of metrics.jsonl."""
    places: list[str] = []
    """Set only in a replay: the file and row number of each row in the step."""


class Evaluated(BaseModel):
    event: Literal["evaluation"] = "evaluation"
    evaluation: Evaluation


class Ended(BaseModel):
    """The supervisor's last event."""

    event: Literal["end"] = "end"
    status: Status
    launched: bool
    error: ErrorRecord | None


Event = (
    Activity
    | Note
    | Listening
    | Waiting
    | Estimated
    | Launched
    | ServerReady
    | ServerCounts
    | StepDone
    | Evaluated
    | Ended
)
EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="event")])


def emit(path: Path, event: Event) -> None:
    append_line(path, event.model_dump())


class LineReader:
    """Reads a file while it is being written."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.partial_line = b""

    def new_lines(self) -> list[bytes]:
        """Returns the lines that were completed since the last call."""
        *lines, self.partial_line = (self.partial_line + self._file.read()).split(b"\n")
        return lines

    def new_messages(self, messages: TypeAdapter[Message]) -> Iterator[Message]:
        for line in self.new_lines():
            with suppress(ValueError):  # a full disk can cut a line short
                yield messages.validate_python(json.loads(line))  # pydantic's parser refuses non-UTF-8 file names


def follow_events(path: Path, offset: int, has_ended: threading.Event, poll_seconds: float) -> Iterator[Event]:
    """Yields events from byte `offset` as they are written. After `has_ended` is set, it reads once more and stops."""
    with path.open("rb") as file:
        file.seek(offset)
        reader, is_last_poll = LineReader(file), False
        while not is_last_poll:
            is_last_poll = has_ended.wait(poll_seconds)
            yield from reader.new_messages(EVENT)
