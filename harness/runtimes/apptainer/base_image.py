"""The base that an image is built on: an image in a registry or a Docker engine, or a local file or folder."""

import hashlib
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from core.base.documents import write_atomically
from core.base.errors import BadInput
from core.base.hashing import sha256_of_file, sha256_of_files, sha256_of_listing
from harness.host.cache import cache_key
from harness.host.paths import cache_folder
from harness.runtimes.base import BASE_IMAGE, base_image, is_path

SIF_MAGIC, SIF_MAGIC_OFFSET = b"SIF_MAGIC", 32


def images_folder() -> Path:
    return cache_folder() / "images"


def remembered_sha256(path: Path) -> str:
    """An image has gigabytes, so its digest is remembered until the file changes."""
    # The change time cannot be set back. The device is left out, because it differs between a cluster's nodes.
    status = path.stat()
    stamp = cache_key("file", status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    note = images_folder() / "digests" / stamp
    with suppress(OSError, ValueError):
        if re.fullmatch(r"[0-9a-f]{64}", digest := note.read_text()):
            return digest
    digest = sha256_of_file(path)
    with suppress(OSError):  # a ready-made image needs no writable cache
        note.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(note, digest)
    return digest


def sha256_of_folder(folder: Path) -> str:
    """Returns one digest of a root folder's regular files and of where its symlinks point."""
    paths = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*")}
    links = {
        name: hashlib.sha256(bytes(path.readlink())).hexdigest() for name, path in paths.items() if path.is_symlink()
    }
    files = {name: path for name, path in paths.items() if name not in links and path.is_file()}
    return sha256_of_listing(sha256_of_files(files) | links)


@dataclass(frozen=True)
class Base:
    name: str
    """What the receipt calls it. A local base goes by its digest, so that the receipt holds no path."""
    path: Path | None = None

    def header(self, scratch: Path) -> str:
        """Returns the first lines of a definition that is built in `scratch`."""
        if self.path is None:
            # Apptainer takes a tag or a digest, but not both.
            return f"Bootstrap: docker\nFrom: {re.sub(r':[^:/@]+@', '@', self.name)}\n"
        (scratch / "base").symlink_to(self.path)  # a definition has no way to quote a path
        return (
            f"Bootstrap: {'localimage' if self.path.is_dir() or is_sif(self.path) else 'docker-archive'}\nFrom: base\n"
        )


def chosen_base() -> Base:
    if not is_path(name := base_image()):
        return Base(name)
    path = Path(name).resolve()
    if path.is_file():
        return Base(f"sha256:{remembered_sha256(path)}", path)
    if (path / "etc").is_dir():
        return Base(f"sha256:{sha256_of_folder(path)}", path)
    raise BadInput(
        f"{BASE_IMAGE} is {name}, which is neither a file nor the root folder of a Linux system.",
        "Name a .sif file, a `docker save` archive or a root folder. `make base-image` makes one.",
        cause="not_a_base_image",
    )


def is_sif(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(SIF_MAGIC_OFFSET + len(SIF_MAGIC))[SIF_MAGIC_OFFSET:] == SIF_MAGIC
    except OSError as error:
        raise BadInput(
            f"{path} cannot be read: {error.strerror}.", "Check the image's path.", cause="unreadable"
        ) from error
