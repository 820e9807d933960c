"""The list of runtimes, and the choice among them.

Reference: environment > Runtimes

`--runtime auto` is `docker` by default. It uses `venv`, and says why, under Slurm, if there is no local Docker engine,
or if the base image is unavailable or would reject the driver. It never chooses `apptainer`. `resume` and `replay` use
the runtime that the run recorded. If that is Apptainer and this host cannot use it, `replay` chooses as `auto` does.

The Docker and Apptainer images hold both stacks, in `/opt/venv` and `/opt/venv-5`, so one image serves every model. The
second is made of links to the first, and adds about 0.2 GB.

A container runs as your user, also under rootless Docker. It has no capabilities, a read-only root and read-only
inputs, and does not see your home folder. It has no network, except for `serve` and multi-node training. Under
Apptainer, `serve` shares the host's network and binds only the address that you give.
"""

from collections.abc import Callable
from typing import TypeVar, cast

from core.base.errors import BadInput
from harness.host.paths import DEFAULT_STACK, Stack
from harness.host.source import StagedSource
from harness.report.reporter import Reporter
from harness.runtimes.apptainer.runtime import ApptainerRuntime
from harness.runtimes.base import GpuHost, ImageRuntime, Runtime, RuntimeUnavailable
from harness.runtimes.choices import ImageChoice, RuntimeChoice
from harness.runtimes.docker.runtime import DockerRuntime
from harness.runtimes.venv import UnpinnedRuntime, VenvRuntime

RUNTIMES: tuple[type[Runtime], ...] = (DockerRuntime, ApptainerRuntime, VenvRuntime)
AUTOMATIC = (DockerRuntime, VenvRuntime)
"""In the order in which `auto` tries them. The last is always available."""
Result = TypeVar("Result")


def all_runtimes(stack: Stack = DEFAULT_STACK) -> list[Runtime]:
    return [runtime(stack) for runtime in RUNTIMES]


def check_runtime(choice: RuntimeChoice, allow_unpinned: bool, gpus: GpuHost | None) -> None:
    """Refuses a named runtime that cannot be used here. It builds nothing."""
    if choice != "auto":
        _first_usable(choice, allow_unpinned, DEFAULT_STACK, gpus, lambda runtime, reason: None)


def refuse_unpinned(choice: RuntimeChoice) -> None:
    """Refuses a runtime that is incompatible with --allow-unpinned."""
    if choice not in ("auto", UnpinnedRuntime.name):
        raise BadInput(
            "--allow-unpinned trains with this interpreter's packages.",
            f"Drop --runtime {choice}.",
            cause="unpinned_needs_venv",
        )


def choice_for_replay(choice: RuntimeChoice, recorded: str | None) -> RuntimeChoice:
    """Turns `auto` into the recorded runtime, unless `auto` tries that one first anyway or this host cannot use it."""
    if choice != "auto" or recorded not in {runtime.name for runtime in RUNTIMES} - {AUTOMATIC[0].name}:
        return choice
    try:
        check_runtime(cast(RuntimeChoice, recorded), False, None)
    except RuntimeUnavailable:
        return choice
    return cast(RuntimeChoice, recorded)


def open_runtime(
    choice: RuntimeChoice,
    allow_unpinned: bool,
    stack: Stack,
    gpus: GpuHost | None,
    source: StagedSource,
    reporter: Reporter,
) -> tuple[Runtime, str | None]:
    """Returns the built runtime, and the reason if `auto` had to skip its first choice."""

    def build(runtime: Runtime, reason: str | None) -> tuple[Runtime, str | None]:
        if reason:
            reporter.note(f"Using the {runtime.name} runtime: {reason}")
        runtime.build(source, gpus, reporter)
        return runtime, reason

    return _first_usable(choice, allow_unpinned, stack, gpus, build)


def preview_runtime(
    choice: RuntimeChoice, allow_unpinned: bool, stack: Stack, gpus: GpuHost | None, has_network: bool
) -> str:
    """Describes the runtime that `open_runtime` would return, without building or pulling anything."""

    def preview(runtime: Runtime, reason: str | None) -> str:
        return runtime.preview(has_network) + (f", because {reason}" if reason else "")

    try:
        return _first_usable(choice, allow_unpinned, stack, gpus, preview)
    except RuntimeUnavailable as error:
        return f"unavailable: {error.problem}"


def image_runtime(choice: RuntimeChoice) -> ImageRuntime:
    """Returns a runtime that has images, or raises if this host cannot use it. It builds nothing."""
    (runtime,) = (each for each in all_runtimes() if isinstance(each, ImageRuntime) and each.name == choice)
    runtime.check_available(None, is_automatic=False)
    return runtime


def build_image(choice: ImageChoice, gpus: GpuHost, source: StagedSource, reporter: Reporter) -> str:
    """Builds the image for `scorewright image`, even if the driver is unsupported, and returns its tag or path."""
    runtime = image_runtime(choice)
    if refusal := runtime.driver_refusal(gpus):
        reporter.note(f"warning: {refusal.problem} {refusal.hint}")
    runtime.build(source, None, reporter)
    return runtime.image


def _first_usable(
    choice: RuntimeChoice,
    allow_unpinned: bool,
    stack: Stack,
    gpus: GpuHost | None,
    use: Callable[[Runtime, str | None], Result],
) -> Result:
    """Returns `use(runtime, fallback_reason)` for the first candidate that does not raise `RuntimeUnavailable`."""
    named = AUTOMATIC if choice == "auto" else [runtime for runtime in RUNTIMES if runtime.name == choice]
    *others, last = [UnpinnedRuntime(stack)] if allow_unpinned else [runtime(stack) for runtime in named]
    reason = None
    for runtime in others:
        try:
            runtime.check_available(gpus, is_automatic=True)
            return use(runtime, reason)
        except RuntimeUnavailable as error:
            reason = reason or error.problem
    last.check_available(gpus, is_automatic=choice == "auto")
    return use(last, reason)
