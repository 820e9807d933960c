"""How the supervisor takes SIGTERM and SIGINT."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager


class Interruptions:
    """A signal raises KeyboardInterrupt, which libraries let through, except where that could leave a
    container behind or a receipt unwritten. There it is only counted."""

    def __init__(self) -> None:
        self.count = 0
        self._may_raise = False
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._receive)

    def _receive(self, number: int, frame: object) -> None:
        self.count += 1
        if self._may_raise:
            self._may_raise = False
            raise KeyboardInterrupt

    @contextmanager
    def raising(self) -> Iterator[None]:
        if self.count:
            raise KeyboardInterrupt
        self._may_raise = True
        try:
            yield
        finally:
            self._may_raise = False

    @contextmanager
    def counting(self) -> Iterator[None]:
        before, self._may_raise = self._may_raise, False
        try:
            yield
        finally:
            self._may_raise = before and not self.count
