"""The error that refuses a request, and the counts of what the server refused or truncated."""

from collections import Counter
from dataclasses import dataclass, field

from core.protocol.events import ServerCounts
from core.protocol.refusals import RefusalCause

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


class Refused(Exception):
    def __init__(self, cause: RefusalCause, problem: str) -> None:
        super().__init__(problem.encode(errors="replace").decode())
        self.cause, self.status = cause, STATUSES[cause]


@dataclass
class Tally:
    refused: Counter[RefusalCause] = field(default_factory=Counter)
    last_error: str = ""
    truncated: int = 0

    def refuse(self, cause: RefusalCause, problem: str) -> None:
        self.last_error = " ".join(problem[:MAX_SHOWN_CHARACTERS].split())  # it may quote the client
        self.refused[cause] += 1

    def counts(self) -> ServerCounts:
        return ServerCounts(refused=dict(self.refused), last_error=self.last_error, truncated=self.truncated)
