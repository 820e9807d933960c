"""Decides which requests the server takes on, by the bytes that they hold, and counts those that it refuses.

Reference: server > Many clients

`--queue-mib` is the size of the queue. A request takes the bytes of its body, 16 KiB, and 1 KiB for each response, so
about 20,000 usual ones fit by default. Requests over 64 KiB always leave an eighth of it free. `--max-waiting` is how
many requests each replica works on at once, while the others queue.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from core.protocol.events import RefusalCause, ServerCounts
from core.rows.problems import MAX_ROW_BYTES

STATUSES: dict[RefusalCause, int] = {
    "not_json": 400,
    "token": 401,
    "no_route": 404,
    "slow_body": 408,
    "too_large": 413,
    "bad_row": 422,
    "too_long": 422,
    "queue_full": 429,
    "abandoned": 499,  # nginx's code for it; nobody is left to read the reply
    "failed": 500,
    "out_of_memory": 503,
}
MAX_SHOWN_CHARACTERS = 300
SMALL_BYTES = 64 << 10
"""A body up to this size is counted only once it is whole. uvicorn buffers as much for any connection."""
REQUEST_BYTES = 16 << 10
RESPONSE_BYTES = 1 << 10
"""With `REQUEST_BYTES`, an allowance for the objects that a request needs beside its text."""


class Refused(Exception):
    def __init__(self, cause: RefusalCause, problem: str) -> None:
        super().__init__(problem.encode(errors="replace").decode())
        self.cause, self.status = cause, STATUSES[cause]


@dataclass
class Tally:
    """Counts what the server has refused or truncated."""

    refused: Counter[RefusalCause] = field(default_factory=Counter)
    last_error: str = ""
    truncated: int = 0

    def refuse(self, cause: RefusalCause, problem: str) -> None:
        self.last_error = " ".join(problem[:MAX_SHOWN_CHARACTERS].split())  # it may quote the client
        self.refused[cause] += 1

    def counts(self) -> ServerCounts:
        return ServerCounts(refused=dict(self.refused), last_error=self.last_error, truncated=self.truncated)


@dataclass
class Admission:
    queue_bytes: int
    max_waiting: int
    """The limit on requests if there is no queue."""
    waiting: int = 0
    """The requests that have arrived whole, and are not yet answered."""
    held_bytes: int = 0

    @contextmanager
    def ticket(self) -> Iterator["Ticket"]:
        ticket = Ticket(self)
        try:
            yield ticket
        finally:
            self.held_bytes -= ticket.held_bytes
            self.waiting -= ticket.is_waiting


@dataclass
class Ticket:
    """One request's share. Only bytes that have arrived count, so a client holds nothing by announcing a body."""

    admission: Admission
    held_bytes: int = 0
    is_waiting: bool = False

    def receive(self, body_bytes: int) -> None:
        """Takes room for what has arrived of the body so far."""
        if body_bytes > SMALL_BYTES:
            self._hold(body_bytes)

    def enter(self, body_bytes: int) -> None:
        """Joins the queue with the whole body."""
        admission = self.admission
        if not admission.queue_bytes and admission.waiting >= admission.max_waiting:
            raise Refused("queue_full", f"{admission.waiting} requests are waiting already. Try again shortly.")
        self._hold(body_bytes + REQUEST_BYTES)
        self.is_waiting = True
        admission.waiting += 1

    def add_responses(self, count: int) -> None:
        self._hold(self.held_bytes + count * RESPONSE_BYTES)

    def _hold(self, size: int) -> None:
        admission = self.admission
        limit = admission.queue_bytes or 2 * (admission.max_waiting + 1) * MAX_ROW_BYTES
        # A large request leaves room for smaller ones, so that large ones can never shut them out.
        spare = size + limit // 8 if size > SMALL_BYTES + REQUEST_BYTES else 0
        others = admission.held_bytes - self.held_bytes
        if others and others + size + spare > limit:
            problem = f"the queue of {limit >> 20:,} MiB has no room for this request."
            raise Refused("queue_full", f"{problem} Try again shortly, or raise the server's --queue-mib.")
        admission.held_bytes, self.held_bytes = others + size, size
