"""The SIF files in the cache folder, which hold the locked packages and none of the source.

Reference: environment > Runtimes > Apptainer's image

The image holds only the packages, and the source is mounted read-only. So a new image is needed only when the base, a
lock or the Dockerfile's install steps change. If there is a usable Docker engine, the Docker image is converted.
Otherwise Apptainer runs the Dockerfile's steps itself, on the same base. Nodes that share a cache wait for one build.

Images are kept in `images/` in the cache folder until you delete them. A build needs 19 GB there, or in
`APPTAINER_TMPDIR` if that is set. Apptainer cannot build in a path with spaces or punctuation such as colons and
quotes, so the system's temporary folder is used in that case. Two builds do not give the same bytes.

On the Debian base the file has 4.8 GB. On 2 cores that were also doing other work, it took 6 minutes to convert the
Docker image, and about 12 to build with no engine. The compression is gzip at its fastest level, which every kernel can
mount. Apptainer before 1.4 cannot choose the level, and takes longer.
"""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from docker import DockerClient
from docker.errors import APIError
from filelock import FileLock, Timeout

from core.base.documents import sync
from core.base.errors import BadInput, NoResources
from core.base.hashing import sha256_of_file
from harness.host.cache import cache_key
from harness.host.source import StagedSource
from harness.report.reporter import Reporter
from harness.runtimes.apptainer import builder
from harness.runtimes.apptainer.base_image import Base, images_folder, is_sif, remembered_sha256
from harness.runtimes.apptainer.builder import package_steps
from harness.runtimes.base import RuntimeUnavailable
from harness.runtimes.docker.image import connect, ensure_image

BUILD_BYTES = 19e9
"""The installed packages, their compressed copy, and the SIF file that this is copied into."""
UNPACKED_BYTES_PER_BYTE = 2


def checked_sif(path: Path) -> Path:
    if not is_sif(path):
        raise BadInput(
            f"{path} is not a SIF file.", "`scorewright image --runtime apptainer` builds one.", cause="not_sif"
        )
    return path.resolve()


def find_sif(base: Base, source: Path) -> Path | None:
    """`source` is the folder that holds the Dockerfile and pins/."""
    key = _key(base, source)
    # A tag can be moved to another base, which only an engine can tell. A node with none takes the newest image.
    found = images_folder().glob(f"{key}-{_local_id(base) or '*'}.sif")
    return max(found, key=lambda path: path.stat().st_mtime, default=None)


def ensure_sif(base: Base, source: StagedSource, reporter: Reporter) -> Path:
    def build(stem: Path) -> None:
        client = _engine(base)
        tag = client and ensure_image(client, source, reporter)
        target = stem.with_name(f"{stem.name}-{_local_id(base) or 'base'}.sif")
        with builder.build_folder(stem, BUILD_BYTES) as scratch:
            if client and tag:
                reporter.stage(f"Converting {tag} to an Apptainer image (once: 5 GB and some minutes)")
                _publish(builder.convert_docker_image(client, tag, scratch), target)
            else:
                reporter.stage("Building the Apptainer image (once: 5 GB and some minutes)")
                steps = package_steps(source.folder / "Dockerfile")
                _publish(builder.build_from_definition(base, steps, source.folder, scratch), target)

    stem = images_folder() / _key(base, source.folder)
    return _once(stem, lambda: find_sif(base, source.folder), build, reporter)


def ensure_unpacked(image: Path, reporter: Reporter) -> Path:
    def build(target: Path) -> None:
        with builder.build_folder(target, UNPACKED_BYTES_PER_BYTE * image.stat().st_size) as scratch:
            reporter.stage(f"Unpacking the Apptainer image into {target} (once: 8 GB)")
            _publish(builder.unpack(image, scratch), target)

    folder = images_folder() / f"unpacked-{remembered_sha256(image)[:32]}"
    return _once(folder, lambda: folder if folder.is_dir() else None, build, reporter)


def _once(stem: Path, find: Callable[[], Path | None], build: Callable[[Path], None], reporter: Reporter) -> Path:
    """Returns what `find` finds, building it first if need be. Several nodes may share the cache."""
    if found := find():
        return found
    lock = FileLock(f"{stem}.lock")
    try:
        stem.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            reporter.stage("Waiting for another process to make the Apptainer image")
            lock.acquire()
    except OSError as error:
        hint = f"Set SCOREWRIGHT_CACHE to a writable folder other than {stem.parents[1]}."
        raise NoResources(f"the cache folder cannot be written: {error.strerror}.", hint, cause="unwritable") from error
    try:
        if not find():
            for abandoned in stem.parent.glob(f"{stem.name}*.partial-*"):
                shutil.rmtree(abandoned, ignore_errors=True)
            build(stem)
    finally:
        lock.release()
    found = find()
    assert found is not None
    return found


def _publish(built: Path, target: Path) -> None:
    """Moves a file or folder into the cache, perhaps from another disk, so that it appears whole or not at all."""
    partial = target.with_name(f"{target.name}.partial-copy")
    try:
        partial.mkdir()
        moved = Path(shutil.move(built, partial))
        if moved.is_dir():
            os.sync()
        sync(moved)
        moved.rename(target)
    except OSError as error:
        raise NoResources(
            f"the image cannot be put in the cache: {error}.", builder.MAKE_ROOM, cause="image_not_cached"
        ) from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _key(base: Base, source: Path) -> str:
    steps = package_steps(source / "Dockerfile")
    locks = {name: sha256_of_file(source / name) for name in steps.files.values()}
    return cache_key("scorewright", base.name, steps.sections(), locks)


def _engine(base: Base) -> DockerClient | None:
    """Returns the Docker engine, if there is one that can build on this base."""
    with suppress(RuntimeUnavailable):
        return None if base.path else connect()
    return None


def _local_id(base: Base) -> str | None:
    """Returns the id of the engine's image, for a base that is named by a tag alone."""
    if "sha256:" not in base.name and (client := _engine(base)):
        with suppress(APIError):
            return str(client.images.get(base.name).id).removeprefix("sha256:")[:12]
    return None
