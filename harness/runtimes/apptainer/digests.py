"""The SHA256 of images and bases. An image has gigabytes, so its digest is remembered until the file changes."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path

from core.base.documents import write_atomically
from core.base.hashing import sha256_of_file, sha256_of_files, sha256_of_listing
from harness.host.cache import cache_key
from harness.host.paths import cache_folder


def images_folder() -> Path:
    return cache_folder() / "images"


def remembered_sha256(path: Path) -> str:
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
