"""Batches the rows of concurrent requests for scoring, so that each request gets an equal share of the tokens."""

import heapq
import threading
import traceback
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count

import torch

from core.protocol.scores import Scored
from core.rows.balancing import packed_length
from trainer.models.row_scorer import RowScorer, Tokenized


@dataclass
class Share:
    """What one request has been given so far, on the workers' clock of tokens."""

    due: int = 0


@dataclass
class Work:
    """Some rows of one request. Each has an entry for every member."""

    scored: list[list[Scored]]
    parts_left: int
    result: Future[list[list[Scored]]] = field(default_factory=Future)


@dataclass(frozen=True)
class Part:
    """Those of a row's responses that go into one micro-batch."""

    row: int
    by_member: list[Tokenized]
    tokens: int


def parts_of(rows: Sequence[Sequence[Tokenized]], first: RowScorer) -> list[Part]:
    """Splits the rows where `score` would split them for the first member."""
    parts = []
    for row, by_member in enumerate(rows):
        for positions in first.parts(by_member[0].sequences):
            own = [replace(each, sequences={at: each.sequences[at] for at in positions}) for each in by_member]
            tokens = packed_length(list(own[0].sequences.values()), first.pretrained.computation.shares_prefix)
            parts.append(Part(row, own, tokens))
    return parts


class Workers:
    """One thread per replica. Each batches the queued parts, up to a token limit, and never waits for more.

    This is fair queueing: a part is due once its request's earlier tokens and its own have passed on the clock. So a
    new request goes ahead of the rest of a large one, and a large one still advances among many small ones.
    """

    def __init__(self, replicas: Sequence[tuple[torch.device, Sequence[RowScorer]]], max_tokens: int) -> None:
        self._queue: list[tuple[int, int, Part, Work]] = []
        self._changed, self._arrivals = threading.Condition(), count()
        self._max_tokens, self._clock = max_tokens, 0
        self._running: set[int] = set()
        self.batches = self.responses = 0
        for replica in replicas:
            threading.Thread(target=self._work, args=replica, daemon=True).start()

    @property
    def oldest_running(self) -> int | None:
        """The number of the batch that has been running for longest."""
        with self._changed:
            return min(self._running, default=None)

    def submit(
        self, rows: Sequence[Sequence[Tokenized]], parts: list[Part], share: Share
    ) -> Future[list[list[Scored]]]:
        """Returns each row's scores by member. If that future is cancelled, the parts still queued are not computed."""
        work = Work([[each.unscored for each in by_member] for by_member in rows], len(parts))
        with self._changed:
            for part in parts:
                share.due = max(share.due, self._clock) + part.tokens
                heapq.heappush(self._queue, (share.due, next(self._arrivals), part, work))
            self._changed.notify_all()
        return work.result

    def _work(self, device: torch.device, members: Sequence[RowScorer]) -> None:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        while True:
            with self._changed:
                batch = self._changed.wait_for(self._next_batch)
                self._running.add(number := next(self._arrivals))
            self._score(members, batch)
            with self._changed:
                self._running.remove(number)

    def _next_batch(self) -> list[tuple[Part, Work]]:
        batch: list[tuple[Part, Work]] = []
        room = self._max_tokens
        while self._queue and (not batch or self._queue[0][2].tokens <= room):
            due, _, part, work = heapq.heappop(self._queue)
            if not work.result.done():
                batch.append((part, work))
                room, self._clock = room - part.tokens, due
        return batch

    def _score(self, members: Sequence[RowScorer], batch: list[tuple[Part, Work]]) -> None:
        try:
            scored = [member.score([part.by_member[at] for part, _ in batch]) for at, member in enumerate(members)]
        except Exception as error:
            if len(batch) == 1:
                traceback.print_exc()
                with suppress(InvalidStateError):  # the client has gone
                    batch[0][1].result.set_exception(error.with_traceback(None))
                return
        else:
            with self._changed:
                self.batches += 1
                for (part, work), *by_member in zip(batch, *scored, strict=True):
                    self._record(part, work, by_member)
            return
        for part, work in batch:  # retry one by one, so that only the faulty request fails
            if not work.result.done():
                self._score(members, [(part, work)])

    def _record(self, part: Part, work: Work, by_member: list[Scored]) -> None:
        positions = part.by_member[0].sequences
        for whole, found in zip(work.scored[part.row], by_member, strict=True):
            for at in positions:
                whole.scores[at] = found.scores[at]
        self.responses += len(positions)
        work.parts_left -= 1
        if not work.parts_left:
            with suppress(InvalidStateError):
                work.result.set_result(work.scored)
