"""What passes between the command and a sweep's supervisor: the runs to start, and their events."""

from pydantic import BaseModel, Field

from core.base.documents import Document
from core.protocol.events import Event
from harness.launch.request import Request


class QueuedRun(BaseModel):
    name: str
    request: Request
    attempt: int = 1


class Queue(Document):
    runs: list[QueuedRun]
    parallel: int | None
    is_new: bool
    """Whether this is the sweep's first launch, which leaves nothing behind if it is refused."""
    stops_together: bool
    """Whether stopping one run ends the sweep, as it does for an ensemble."""
    starts_all: bool = False
    """Whether every run starts at once, to train or to wait for GPUs by itself."""


class RunEvent(BaseModel):
    run: str
    event: Event = Field(discriminator="event")
