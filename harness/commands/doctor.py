"""`scorewright doctor`: is this host ready to train?"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from docker import DockerClient

from core.base.errors import BadInput
from core.base.package_versions import locked_versions
from harness.console.reporter import byte_size, plural
from harness.estimates.fit import free_disk
from harness.gpus.availability import survey
from harness.gpus.probe import OLDEST_DRIVER, Survey
from harness.host.paths import RUNTIME_LOCK, cache_folder
from harness.host.pins import built_in_manifests
from harness.host.source import digest_of, source_files
from harness.receipts.run_files import RUNS
from harness.runtimes.docker.cuda_base import driver_refusal
from harness.runtimes.docker.engine import USE_VENV, DockerUnavailable, connect, shows_toolkit
from harness.runtimes.docker.image import base_image, find_image, image_tag
from harness.runtimes.venv import find_python

RUNTIME_BYTES = 12e9
SMALL_RUN_BYTES = 6e9


@dataclass(frozen=True)
class Finding:
    check: str
    state: Literal["ok", "note", "problem"]
    """A note limits what can be done, and a problem will stop a run."""
    detail: str
    hint: str = ""


def examine() -> list[Finding]:
    found = survey()
    findings = [_driver(found)]
    try:
        client = connect()
    except DockerUnavailable as error:
        findings.append(Finding("engine", "note", error.problem, error.hint))
        findings += [Finding(check, "note", "not checked, as there is no engine") for check in ("toolkit", "image")]
    else:
        findings += _docker(client, has_gpus=bool(found.gpus))
    return [*findings, _venv(), _disk(), _pins()]


def _driver(found: Survey) -> Finding:
    if not found.gpus:
        return Finding(
            "driver", "note", f"{found.problem}", f"Only the CPU can train. GPUs need driver {OLDEST_DRIVER} or later."
        )
    states = Counter(gpu.state for gpu in found.gpus)
    detail = f"{found.driver}; GPUs: {', '.join(f'{count} {state}' for state, count in states.items())}"
    if states["unknown"] == len(found.gpus):
        return Finding(
            "driver", "problem", f"{detail}: {found.gpus[0].reason}", "`scorewright gpus` gives each GPU's reason."
        )
    if refusal := driver_refusal(found):
        return Finding("driver", "note", f"{detail}; {refusal.problem}", refusal.hint)
    return Finding("driver", "ok", detail)


def _docker(client: DockerClient, has_gpus: bool) -> Iterator[Finding]:
    info = client.info()
    yield Finding("engine", "ok", f"Docker {info['ServerVersion']}")
    if shows_toolkit(client):
        yield Finding("toolkit", "ok", "the NVIDIA Container Toolkit is installed")
    else:
        hint = f"For GPUs, install nvidia-container-toolkit and restart Docker. {USE_VENV}"
        yield Finding("toolkit", "problem" if has_gpus else "note", "the NVIDIA Container Toolkit was not found", hint)

    tag = image_tag(client, digest_of(source_files()))
    if tag and find_image(client, tag):
        yield Finding("image", "ok", tag)
    elif Path(info["DockerRootDir"]).exists() and (free := free_disk(Path(info["DockerRootDir"]))) < RUNTIME_BYTES:
        detail = f"not built, and the engine's disk has only {byte_size(free)} free"
        yield Finding("image", "problem", detail, f"Free {byte_size(RUNTIME_BYTES)} there. {USE_VENV}")
    elif find_image(client, base_image()):
        yield Finding("image", "note", "not built yet", "The first run builds it, or `scorewright image` does now.")
    else:
        hint = "The first run pulls the base. With no registry, run `make base-image` and set SCOREWRIGHT_BASE_IMAGE."
        yield Finding("image", "note", f"not built, and {base_image().partition('@')[0]} is not here", hint)


def _venv() -> Finding:
    if python := find_python():
        return Finding("venv", "ok", f"{python} has the locked packages")
    hint = f"The first venv run builds it, in up to {byte_size(RUNTIME_BYTES)}. SCOREWRIGHT_CACHE moves it."
    return Finding(
        "venv", "note", f"not built yet; {cache_folder()} has {byte_size(free_disk(cache_folder()))} free", hint
    )


def _disk() -> Finding:
    free = free_disk(RUNS)
    detail = f"{byte_size(free)} free for {RUNS}/"
    if free < SMALL_RUN_BYTES:
        return Finding("disk", "problem", detail, "Free some, or put runs elsewhere with --out.")
    return Finding("disk", "ok", f"{detail}; `scorewright plan` says what a run needs")


def _pins() -> Finding:
    try:
        counts = len(locked_versions(RUNTIME_LOCK)), len(built_in_manifests("models")), len(built_in_manifests("data"))
    except (BadInput, OSError, ValueError) as error:
        return Finding("pins", "problem", str(error), "Install Scorewright again, or restore pins/ with git.")
    if counts[0] == 0:
        return Finding("pins", "problem", "the lock has no package for this platform", "Use Linux on x86-64.")
    return Finding("pins", "ok", ", ".join(map(plural, counts, ("locked package", "model", "data set"))))
