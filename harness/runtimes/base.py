"""The interface of a runtime, which gives the trainer its packages and devices. Other packages use only this.

Reference: environment > Variables > SCOREWRIGHT_BASE_IMAGE

The base image. Apptainer also takes the path of a `.sif` file, a `docker save` archive or a root folder. A name is read
as a path if it starts with `/` or `.`, or ends in `.sif` or `.tar`.

Where there is no registry, `sudo make base-image` builds a Debian base with debootstrap, and prints the value that
selects it. On a host with no Docker engine, or with `BASE=FILE.tar`, it writes an archive for Apptainer instead. You
can copy that file to a cluster where you are not root.

Reference: environment > Variables > SCOREWRIGHT_IMAGE

An image that is already built: a `.sif` file for Apptainer, or an image's id or tag for Docker. Nothing is built or
pulled. The installed source is mounted over the image's own, and the image's packages are checked against the lock. For
`transformers-5` it needs `/opt/venv-5`. The receipt identifies the image by its digest, and its `base_image` is `null`.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from core.base.errors import NoResources
from core.protocol.findings import InstalledSoftware
from harness.host.paths import PINS, Stack
from harness.host.source import StagedSource
from harness.report.reporter import Reporter
from harness.runtimes.launch import Launch

Wait = Callable[[float], int | None]
"""Waits at most this many seconds, and returns the exit code if the trainer has ended."""
RUNTIME_BYTES = 12e9
"""The disk space that building a stack needs."""
GpuIsolation = Literal["devices", "environment"]
"""`devices`: the trainer has no other GPU's device file. `environment`: only CUDA_VISIBLE_DEVICES hides the others."""
READY_IMAGE = "SCOREWRIGHT_IMAGE"
BASE_IMAGE = "SCOREWRIGHT_BASE_IMAGE"


class RuntimeUnavailable(NoResources):
    """The runtime cannot be used on this host at all. Only then may `auto` choose another.

    The receipt records the problem, so paths belong only in the hint.
    """


@dataclass(frozen=True)
class GpuHost:
    driver: str | None
    gpu_names: tuple[str, ...]


@dataclass(frozen=True)
class Diagnosis:
    """One line of `scorewright doctor`."""

    check: str
    state: Literal["ok", "note", "problem"]
    """A note means that some feature is unavailable. A problem will stop a run."""
    detail: str
    hint: str = ""


class Runtime(ABC):
    """An environment that runs the trainer's stages. In every method, `gpus` is None for work that needs no GPU."""

    name: ClassVar[str]
    gpu_isolation: GpuIsolation | None = None
    """Set by `build`. It stays None for work that needs no GPU."""

    def __init__(self, stack: Stack) -> None:
        self.stack = stack

    def check_available(self, gpus: GpuHost | None, is_automatic: bool) -> None:
        """Raises `RuntimeUnavailable` if this runtime cannot be used. `is_automatic` means that `auto` chose it."""
        if gpus and (refusal := self.driver_refusal(gpus)):
            raise refusal

    def driver_refusal(self, gpus: GpuHost) -> RuntimeUnavailable | None:
        """Returns an error if this runtime rejects a driver that the stack itself supports."""
        return None

    @abstractmethod
    def examine(self, gpus: GpuHost | None) -> Iterable[Diagnosis]:
        """Returns this runtime's lines of `scorewright doctor`."""

    @abstractmethod
    def preview(self, has_network: bool) -> str:
        """Describes what would run, for `plan`. It builds nothing."""

    @abstractmethod
    def build(self, source: StagedSource, gpus: GpuHost | None, reporter: Reporter) -> None:
        """Builds the stack if it is not built yet. Call this before `describe` or `start`."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Returns this runtime's part of the receipt: `base_image` and `gpu_isolation`, and any keys of its own."""

    @abstractmethod
    def start(self, launch: Launch) -> AbstractContextManager[Wait]:
        """Starts a stage, with its output going to the run's log. On exit, none of its processes is left."""

    def known_software(self) -> InstalledSoftware | None:
        """Returns what the probe stage would find, if that is known without starting a process."""
        return None

    def listen_host(self, published_host: str) -> str:
        """Returns the address that a server in this runtime must bind, to be reachable at `published_host`."""
        return published_host

    def gpus_in_use(self) -> dict[str, str]:
        """Maps GPU UUIDs to their holders, for stages that can outlive their supervisor and its GPU locks."""
        return {}


class ImageRuntime(Runtime):
    """A runtime that keeps its packages in an image, which can be carried to another host as one file."""

    image_file: ClassVar[str]
    """The name to give a saved image."""
    image: str
    """The value of SCOREWRIGHT_IMAGE that selects the image on this host. Set by `build`."""

    @abstractmethod
    def has_image(self) -> bool:
        """Whether `build` would find its image, and so neither build nor pull anything."""

    @abstractmethod
    def image_bytes(self) -> int:
        """Returns about how much `save_image` will write. Call `build` first."""

    @abstractmethod
    def save_image(self, path: Path) -> None:
        """Writes the image to this file. Call `build` first."""

    @abstractmethod
    def load_image(self, path: Path) -> dict[str, str]:
        """Makes a saved image usable with no network or base image, and returns the variables that select it."""


def ready_image() -> str | None:
    """Returns the image to use in place of building one, if the user has named one."""
    return os.environ.get(READY_IMAGE) or None


def pinned_base_image() -> str:
    return (PINS / "base-image").read_text().strip()


def base_image() -> str:
    return os.environ.get(BASE_IMAGE) or pinned_base_image()


def is_path(image: str) -> bool:
    """Whether this names a file or folder. Only the spelling decides, so it means the same in every directory."""
    return image.startswith(("/", ".")) or image.endswith((".sif", ".tar"))
