"""Batches the rows of concurrent requests for scoring, and returns each request's results to it."""

import queue
import threading
import traceback
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field

import torch

from core.protocol.scores import Scored
from trainer.models.loaded_member import LoadedMember, Tokenized


@dataclass(frozen=True)
class Work:
    rows: list[list[Tokenized]]
    """The request's rows, tokenized once for each ensemble member."""
    result: Future[list[list[Scored]]] = field(default_factory=Future)

    @property
    def tokens(self) -> int:
        return sum(sum(row.unscored.tokens) for row in self.rows[0])


class Workers:
    """One thread per replica. Each batches the queued requests, up to a token limit, and never waits for more."""

    def __init__(self, replicas: Sequence[tuple[torch.device, Sequence[LoadedMember]]], max_tokens: int) -> None:
        self._waiting: queue.SimpleQueue[Work] = queue.SimpleQueue()
        self._max_tokens = max_tokens
        self.batches = self.requests = 0
        for replica in replicas:
            threading.Thread(target=self._work, args=replica, daemon=True).start()

    def submit(self, rows: list[list[Tokenized]]) -> Future[list[list[Scored]]]:
        work = Work(rows)
        work.result.set_running_or_notify_cancel()  # so that a disconnect cannot cancel it while it is being scored
        self._waiting.put(work)
        return work.result

    def _work(self, device: torch.device, members: Sequence[LoadedMember]) -> None:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        while True:
            batch = [self._waiting.get()]
            with suppress(queue.Empty):
                while sum(work.tokens for work in batch) < self._max_tokens:
                    batch.append(self._waiting.get_nowait())
            self._score(members, batch)

    def _score(self, members: Sequence[LoadedMember], batch: list[Work]) -> None:
        try:
            scored = [
                iter(member.score([row for work in batch for row in work.rows[index]]))
                for index, member in enumerate(members)
            ]
        except Exception as error:
            traceback.print_exc()
            if len(batch) == 1:
                return batch[0].result.set_exception(error.with_traceback(None))
        else:
            self.batches += 1
            self.requests += len(batch)
            for work in batch:
                work.result.set_result([[next(each) for _ in work.rows[0]] for each in scored])
            return None
        for work in batch:  # retry one by one, so that only the faulty request fails
            self._score(members, [work])
        return None
