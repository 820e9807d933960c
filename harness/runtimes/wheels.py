"""Lists and downloads the files that a lock installs from, and has uv install from them with no network."""

import json
import shutil
import sys
import tempfile
import tomllib
import urllib.error
import urllib.request
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from packaging.tags import sys_tags
from packaging.utils import parse_wheel_filename

from core.base.errors import NoResources
from core.base.package_versions import locked_versions
from harness.runtimes.venv import run_uv

TIMEOUT_SECONDS = 180
NEEDS_AN_INDEX = "Run this where a package index answers (UV_DEFAULT_INDEX names one), or add --without packages."


@dataclass(frozen=True)
class PackageFile:
    """A wheel or, for a package that has none, its source archive."""

    url: str
    sha256: str
    size: int
    """0 if the index does not say."""

    @property
    def file_name(self) -> str:
        return Path(unquote(urlsplit(self.url).path)).name

    def download(self, target: Path) -> None:
        try:
            with urllib.request.urlopen(self.url, timeout=TIMEOUT_SECONDS) as response, target.open("wb") as file:
                shutil.copyfileobj(response, file)
        except (urllib.error.URLError, HTTPException, TimeoutError, ConnectionError) as error:
            raise NoResources(
                f"{self.file_name} could not be downloaded: {error}.", NEEDS_AN_INDEX, cause="download_failed"
            ) from error


def distributions_of(lock_text: str) -> list[PackageFile]:
    """Asks the package index for the file of each locked package that this Python would install."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "lock.txt").write_text(lock_text)
        # Only the names and versions go to uv. The lock may have come with a run, and could hold options or URLs.
        wanted = "".join(f"{name}=={version}\n" for name, version in locked_versions(folder / "lock.txt").items())
        (folder / "wanted.txt").write_text(wanted)
        arguments = "--no-deps", "--python", sys.executable, "wanted.txt", "--output-file", "pylock.toml"
        if (done := run_uv("pip", "compile", *arguments, cwd=folder)).returncode:
            raise NoResources(
                "\n".join(["the packages could not be listed.", *done.stderr.splitlines()[-6:]]),
                NEEDS_AN_INDEX,
                cause="packages_not_listed",
            )
        packages = tomllib.loads((folder / "pylock.toml").read_text())["packages"]
        return [_best_file(package, lock_text, folder) for package in packages]


def _best_file(package: dict[str, Any], lock_text: str, folder: Path) -> PackageFile:
    preference = {tag: -position for position, tag in enumerate(sys_tags())}

    def rank(file: PackageFile) -> tuple[bool, int, object]:
        if not file.file_name.endswith(".whl"):
            return False, 0, ()
        *_, build, tags = parse_wheel_filename(file.file_name)
        return True, max(preference.get(tag, -len(preference)) for tag in tags), build

    listed = [*package.get("wheels", ()), *filter(None, [package.get("sdist")])]
    files = [
        PackageFile(each.get("url") or (folder / each["path"]).resolve().as_uri(), digest, each.get("size", 0))
        for each in listed
        if f"--hash=sha256:{(digest := each.get('hashes', {}).get('sha256'))}" in lock_text
    ]
    if not files:
        raise NoResources(
            f"the index has no file of {package['name']} with a hash that the lock allows.",
            NEEDS_AN_INDEX,
            cause="no_locked_file",
        )
    return max(files, key=rank)


def offline_settings(wheels: Path, scratch: Path) -> dict[str, str]:
    """Returns the variables that make uv, in any release, install from this folder alone. It still checks hashes."""
    (scratch / "uv.toml").write_text(f"no-index = true\nfind-links = [{json.dumps(wheels.as_uri())}]\n")
    return {"UV_CONFIG_FILE": str(scratch / "uv.toml"), "UV_OFFLINE": "1"}
