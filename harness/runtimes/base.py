"""A runtime gives the trainer its stack and its devices. Nothing outside this package depends on which one is used."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from core.base.errors import NoResources
from harness.console.reporter import Reporter
from harness.host.source import StagedSource
from harness.host.stacks import Stack
from harness.runtimes.launch import Launch

Wait = Callable[[float], int | None]
"""Waits at most this many seconds, and returns the exit code if the trainer has ended."""
RUNTIME_BYTES = 12e9
"""The disk space that building a stack needs."""


class RuntimeUnavailable(NoResources):
    """The runtime cannot be used on this host at all. Only then may `auto` choose another.

    The receipt records the problem, so paths belong only in the hint.
    """


@dataclass(frozen=True)
class GpuHost:
    driver: str | None
    gpu_names: tuple[str, ...]


@dataclass(frozen=True)
class Finding:
    """One line of `scorewright doctor`."""

    check: str
    state: Literal["ok", "note", "problem"]
    """A note limits what can be done, and a problem will stop a run."""
    detail: str
    hint: str = ""


class Runtime(ABC):
    """In these methods `gpus` is None for work that needs no GPU."""

    name: ClassVar[str]

    def __init__(self, stack: Stack) -> None:
        self.stack = stack

    def check_available(self, gpus: GpuHost | None, is_automatic: bool) -> None:
        """Raises `RuntimeUnavailable` if it cannot be used. `is_automatic` means that the user did not name it."""
        if gpus and (refusal := self.driver_refusal(gpus)):
            raise refusal

    def driver_refusal(self, gpus: GpuHost) -> RuntimeUnavailable | None:
        """Why it cannot use this driver, although the stack could."""
        return None

    @abstractmethod
    def examine(self, gpus: GpuHost | None) -> Iterable[Finding]:
        """Its lines of `doctor`."""

    @abstractmethod
    def preview(self, has_network: bool) -> str:
        """Says for `plan` what would run. It builds nothing."""

    @abstractmethod
    def build(self, source: StagedSource, gpus: GpuHost | None, reporter: Reporter) -> None:
        """Builds the stack, unless that was done before. `describe` and `start` need this."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Its part of the receipt: `base_image`, which may be None, and any keys of its own."""

    @abstractmethod
    def start(self, launch: Launch) -> AbstractContextManager[Wait]:
        """Starts a stage, with its output going to the run's log. On exit, nothing of it is left running."""

    def listen_host(self, published_host: str) -> str:
        """The address that a server inside must listen on, to be reached at this address of the host."""
        return published_host

    def gpus_in_use(self) -> dict[str, str]:
        """By UUID, what holds each GPU that a stage still uses after its supervisor's locks are gone."""
        return {}
