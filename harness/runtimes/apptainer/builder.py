"""Runs `apptainer build`: from a definition, from a Docker image, or to unpack a SIF file."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import cast

from docker import DockerClient
from docker.errors import APIError

from core.base.errors import NoResources, RunFailed
from harness.host.machine import free_disk
from harness.report.terminal import byte_size
from harness.runtimes.apptainer.base_image import Base
from harness.runtimes.apptainer.program import host_fault, last_lines, running
from harness.runtimes.launch import SOURCE

BUILD_TMP = "/var/scorewright-build"
KEPT_SETTINGS = re.compile(r"(APPTAINER|SINGULARITY)_(DOCKER_(USERNAME|PASSWORD)|AUTH_?FILE|MKSQUASHFS_ARGS)")
FAST_COMPRESSION = "-Xcompression-level 1"
"""Still gzip, since not every kernel can mount zstd. Apptainer before 1.4 ignores this, and takes longer."""
PLAIN_PATH = re.compile(r"[\w./+@-]+")
MAKE_ROOM = "Free some space, or move the images with SCOREWRIGHT_CACHE and the build with APPTAINER_TMPDIR."


@dataclass(frozen=True)
class Steps:
    files: dict[str, str]
    """Maps each path in the image to the source file that is copied there."""
    commands: list[str]

    def sections(self) -> str:
        """Returns the definition without its header. The source files are named relative to the build's folder."""
        lines = [
            "%files",
            *(f"    {source} {target}" for target, source in self.files.items()),
            "%post",
            # /tmp is the host's during a build, and may have no room for the wheels.
            f"    mkdir -m 1777 {BUILD_TMP}",
            f"    export TMPDIR={BUILD_TMP}",
            # In a subshell, because `sh -e` overlooks a failure in the middle of `a && b`.
            *(f"    ( {command} )" for command in self.commands),
            f"    rm -rf {BUILD_TMP}",
            "%environment",
            "    export PATH=/opt/venv/bin:$PATH",
        ]
        return "\n".join([*lines, ""])


def package_steps(dockerfile: Path) -> Steps:
    """Derives the steps that install the packages from the Dockerfile, so that the two cannot drift apart.

    A launch sets the environment and mounts the source.
    """
    text = re.sub(r"(?m)^\s*#.*\n", "", dockerfile.read_text())
    steps = Steps({}, [])
    for line in filter(str.strip, re.sub(r"\s*\\\n\s*", " ", text).splitlines()):
        instruction, rest = line.split(maxsplit=1)
        if instruction == "RUN":
            steps.commands.append(rest)
        elif instruction == "COPY":
            *sources, target = rest.split()
            if sources != ["."]:
                for source in sources:
                    steps.files[target + PurePosixPath(source).name if target.endswith("/") else target] = source
        else:
            assert instruction in ("ARG", "FROM", "ENV", "ENTRYPOINT"), f"{instruction} has no translation"
    return steps


@contextmanager
def build_folder(target: Path, needed_bytes: float) -> Iterator[Path]:
    """Yields a temporary folder in which to build `target`: beside it, since /tmp is often small."""
    # Apptainer puts this path unquoted into scripts and bind options.
    places = [os.environ.get("APPTAINER_TMPDIR"), target.parent, tempfile.gettempdir(), "/var/tmp"]
    parent = next(path for place in places if place and PLAIN_PATH.fullmatch(str(path := Path(place).resolve())))
    if (free := free_disk(parent)) < needed_bytes:
        problem = f"the image needs {byte_size(needed_bytes)} to build, and there is only {byte_size(free)}."
        raise NoResources(problem, f"It is built in {parent}. {MAKE_ROOM}", cause="disk_too_small")
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f"{target.name}.partial-", dir=parent, ignore_cleanup_errors=True) as name:
        yield Path(name)


def build_from_definition(base: Base, steps: Steps, source: Path, scratch: Path) -> Path:
    for name in steps.files.values():
        (scratch / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source / name, scratch / name)
    hint = "The build needs a Debian-like base, and access to apt's and Python's package indexes."
    if base.path is None:
        hint += " With no registry, run `make base-image` and set SCOREWRIGHT_BASE_IMAGE to a file."
    return _build_sif(base.header(scratch) + steps.sections(), scratch, hint)


def convert_docker_image(client: DockerClient, tag: str, scratch: Path) -> Path:
    """Streams the image's files into a SIF. `docker-daemon:` would store and compress each layer on the way."""
    reader, writer = os.pipe()
    with open(reader, "rb", buffering=0) as source, open(writer, "wb") as sink:  # noqa: PTH123 - descriptors
        excluded = f"--anchored --exclude 'dev/*' --exclude '{SOURCE.relative_to('/')}/*' --exclude .dockerenv"
        extract = f'tar -xpf /dev/fd/{reader} --no-same-owner {excluded} -C "$APPTAINER_ROOTFS"'
        definition = f"Bootstrap: scratch\n%setup\n    {extract}\n%environment\n    export PATH=/opt/venv/bin:$PATH\n"
        (scratch / "image.def").write_text(definition)
        with _building(_sif_arguments(), scratch, MAKE_ROOM, (reader,)):
            source.close()  # so that writing fails, and does not block, once Apptainer has gone
            with suppress(BrokenPipeError), sink, _exported(client, tag) as chunks:
                sink.writelines(chunks)
    return scratch / "image.sif"


def unpack(image: Path, scratch: Path) -> Path:
    with _building(["--sandbox", "--fix-perms", "root", image], scratch, MAKE_ROOM):
        return scratch / "root"


def _build_sif(definition: str, scratch: Path, hint: str) -> Path:
    (scratch / "image.def").write_text(definition)
    with _building(_sif_arguments(), scratch, hint):
        return scratch / "image.sif"


def _sif_arguments() -> list[str]:
    # Debian lists every user in /etc/subuid, and Apptainer then fails unless the optional uidmap package is there.
    mapping = [] if shutil.which("newuidmap") else ["--ignore-subuid"]
    return [*mapping, "--fix-perms", "image.sif", "image.def"]


@contextmanager
def _exported(client: DockerClient, tag: str) -> Iterator[Iterable[bytes]]:
    try:
        container = client.containers.create(tag, ["python"], labels={"scorewright.stage": "export"})
        try:
            yield cast(Iterable[bytes], container.export())
        finally:
            container.remove(force=True)
    except APIError as error:
        raise RunFailed(
            f"the Docker engine could not export {tag}: {error.explanation}", "See its log.", cause="image_not_exported"
        ) from error


@contextmanager
def _building(
    arguments: Sequence[str | Path], scratch: Path, hint: str, passed: tuple[int, ...] = ()
) -> Iterator[None]:
    """Starts a build, and waits for it on exit."""
    environment = {"APPTAINER_MKSQUASHFS_ARGS": FAST_COMPRESSION} | {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("APPTAINER", "SINGULARITY")) or KEPT_SETTINGS.fullmatch(name)
    }
    environment |= {"APPTAINER_TMPDIR": str(scratch), "APPTAINER_CACHEDIR": str(scratch / "cache")}
    log = scratch / "build.log"
    with log.open("wb") as output, running(["build", *arguments], environment, scratch, output, passed=passed) as build:
        yield
        exit_code = build.wait()
    if exit_code:
        said = log.read_text(errors="replace")
        problem = f"the Apptainer image could not be built.\n{last_lines(said)}"
        if re.search("no space left|quota exceeded", said, re.IGNORECASE):
            raise NoResources(problem, MAKE_ROOM, cause="full_disk")
        if re.search(r"GLIBC_[\d.]+' not found", said):
            hint = "This host's fakeroot does not run on the base. Ask for uidmap and a range in /etc/subuid."
        raise host_fault(last_lines(said)) or RunFailed(
            problem, f"{hint} Or use --runtime venv.", cause="image_not_built"
        )
