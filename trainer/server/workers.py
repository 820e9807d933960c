"""Batches the rows of concurrent requests for scoring, so that each request gets an equal share of the tokens.

Reference: server > Many clients > Fair shares

Rows from different requests share a micro-batch, and each request gets an equal share of the tokens. So a request of up
to about 16,000 characters waits for about two micro-batches, however large the requests before it are. A lower
`compute.micro_batch_tokens` shortens that wait.

With several GPUs, each has a replica of the models, and one large request is spread over them all. Models that
[ZeRO-3 shards](keys.md#computezero_stage) have one replica, which gathers each layer from the other GPUs. When a client
disconnects, the rest of its request is not computed.
"""

import heapq
import threading
import traceback
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import torch

from core.protocol.scores import unanswered_in
from trainer.server.served import RowPart
from trainer.signals.signal import Scores, Signal


@dataclass
class Share:
    """What one request has been given so far, on the workers' clock of tokens."""

    due: int = 0


@dataclass
class Work:
    """Some rows of one request."""

    scores: list[Scores]
    parts_left: int
    result: Future[list[Scores]] = field(default_factory=Future)


class Queued(NamedTuple):
    due: int
    arrival: int
    part: RowPart
    work: Work
    row: int
    """Which of the work's rows it is a part of."""


class Workers:
    """One thread per replica. Each batches the queued parts, up to a token limit, and never waits for more.

    This is fair queueing: a part is due once its request's earlier tokens and its own have passed on the clock. So a
    new request goes ahead of the rest of a large one, and a large one still advances among many small ones.
    """

    def __init__(self, replicas: Sequence[tuple[torch.device, Signal[Any]]], max_tokens: int) -> None:
        self._queue: list[Queued] = []
        self._changed, self._arrivals = threading.Condition(), count()
        self._max_tokens, self._clock = max_tokens, 0
        self._running: set[int] = set()
        self.batches = self.responses = self.unanswered = 0
        for replica in replicas:
            threading.Thread(target=self._work, args=replica, daemon=True).start()

    @property
    def oldest_running(self) -> int | None:
        """The number of the batch that has been running for longest."""
        with self._changed:
            return min(self._running, default=None)

    def submit(self, rows: Sequence[Sequence[RowPart]], share: Share) -> Future[list[Scores]]:
        """Returns each row's scores. If that future is cancelled, the parts still queued are not computed."""
        work = Work([{} for _ in rows], sum(map(len, rows)))
        with self._changed:
            for row, parts in enumerate(rows):
                for part in parts:
                    share.due = max(share.due, self._clock) + part.tokens
                    heapq.heappush(self._queue, Queued(share.due, next(self._arrivals), part, work, row))
            self._changed.notify_all()
        return work.result

    def _work(self, device: torch.device, signal: Signal[Any]) -> None:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        while True:
            with self._changed:
                batch = self._changed.wait_for(self._next_batch)
                self._running.add(number := next(self._arrivals))
            self._score(signal, batch)
            with self._changed:
                self._running.remove(number)

    def _next_batch(self) -> list[Queued]:
        batch: list[Queued] = []
        room = self._max_tokens
        while self._queue and (not batch or self._queue[0].part.tokens <= room):
            queued = heapq.heappop(self._queue)
            if not queued.work.result.done():
                batch.append(queued)
                room, self._clock = room - queued.part.tokens, queued.due
        return batch

    def _score(self, signal: Signal[Any], batch: list[Queued]) -> None:
        try:
            scored = signal.score([each.part.prepared for each in batch], on_progress=lambda: None)
        except Exception as error:
            if len(batch) == 1:
                traceback.print_exc()
                with suppress(InvalidStateError):  # the client has gone
                    batch[0].work.result.set_exception(error.with_traceback(None))
                return
        else:
            with self._changed:
                self.batches += 1
                for queued, scores in zip(batch, scored, strict=True):
                    self._record(queued, scores)
            return
        for queued in batch:  # retry one by one, so that only the faulty request fails
            if not queued.work.result.done():
                self._score(signal, [queued])

    def _record(self, queued: Queued, scores: Scores) -> None:
        work, responses = queued.work, queued.part.responses
        for name, found in scores.items():
            whole = work.scores[queued.row].setdefault(name, found)
            for at in responses:
                whole.scores[at] = found.scores[at]
            whole.skipped = sorted({*whole.skipped, *found.skipped})
        self.responses += len(responses)
        self.unanswered += unanswered_in(scores.values()) or 0
        work.parts_left -= 1
        if not work.parts_left:
            with suppress(InvalidStateError):
                work.result.set_result(work.scores)
