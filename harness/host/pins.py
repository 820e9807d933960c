"""Reads pins, which are manifests of SHA256 hashes, and verifies files against them.

Reference: models > Pins

A pin is a manifest of the expected SHA256 of each file. Every file that the trainer will read is hashed first, and the
trainer has access to no others. A mismatch stops the run with exit 2, and the error gives the file and both hashes. A
model with no pin is still hashed, and is recorded as unpinned. The output of `sha256sum` also works as a pin.

A built-in pin is selected by its hub id. For a local copy, name it:
`model.source=/models/llava model.pin=llava-1.5-7b`. The hashes of `llava-1.5-7b` are those of its three weight shards,
from public reports, and those of `beavertails-v` are of its training files, from a public reproduction. Their other
files are pinned by revision only. A pin with no hashes holds only the sizes that `plan` needs, from a public copy of
the config.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from core.base.documents import Document
from core.base.errors import BadInput, listing
from core.recipe.schema import ModelSection
from core.recipe.sources import is_local
from core.tables.text import open_text
from harness.host.input_files import InputFile, hash_files
from harness.host.paths import PINS

PinKind = Literal["models", "data"]
CHECKSUM_LINE = re.compile(r"([0-9a-fA-F]{64}) [ *](?:\./)?(.+)")


class Manifest(Document):
    """Reference: files > Pins

    `pin` writes one.
    """

    source: str
    """The name of the model or data set."""
    revision: str | None = None
    """Its hub revision."""
    complete: bool = True
    """False if the manifest lacks some files. Those are hashed at each run, and recorded as unpinned."""
    files: dict[str, Annotated[str, Field(pattern="^[0-9a-f]{64}$")]]
    """The SHA256 of each file."""
    facts: dict[str, Any] = {}
    """What `plan` needs before any download: a model's config, or a data set's rows."""


def built_in_manifests(shelf: PinKind) -> dict[str, Manifest]:
    return {path.stem: Manifest.read(path) for path in sorted((PINS / shelf).glob("*.json"))}


def find_manifest(shelf: PinKind, pin: str | None, source: str, revision: str | None) -> Manifest | None:
    if pin is not None and is_local(pin):
        return read_manifest(Path(pin))
    built_in = built_in_manifests(shelf)
    if pin is None:
        known = (each for each in built_in.values() if each.source.lower() == source.lower())
        return next((each for each in known if each.revision and each.revision.startswith(revision or "")), None)
    if pin not in built_in:
        raise BadInput(
            f"there is no pin {pin}.", f"Name a file, or a built-in pin: {', '.join(built_in)}.", cause="no_such_pin"
        )
    return built_in[pin]


def pinned_config(settings: ModelSection) -> dict[str, Any] | None:
    """Returns the config in a hub model's pin. A built-in pin with no revision has only that, and no hashes."""
    pin = find_manifest("models", settings.pin, settings.source, settings.revision)
    if pin is None and settings.revision is None:
        known = built_in_manifests("models").values()
        pin = next((each for each in known if each.source.lower() == settings.source.lower()), None)
    return dict(pin.facts["config"]) if pin and "config" in pin.facts else None


def read_manifest(path: Path) -> Manifest:
    """Reads a manifest, either Scorewright's JSON or the output of `sha256sum`."""
    if not path.is_file():
        raise BadInput(
            f"there is no pin file {path}.", "`scorewright pin SOURCE --out FILE` writes one.", cause="no_such_file"
        )
    with open_text(path) as file:
        lines = list(filter(None, map(str.strip, file)))
    if not lines or not CHECKSUM_LINE.fullmatch(lines[0]):
        return Manifest.read(path)
    files = {}
    for line in lines:
        if not (match := CHECKSUM_LINE.fullmatch(line)):
            raise BadInput(f"{path}: expected a SHA256 and a file's name, found {line[:100]!r}.", cause="damaged_pin")
        files[match[2]] = match[1].lower()
    return Manifest(source=path.name, complete=False, files=files)


def hash_and_verify(files: dict[str, Path], expected: dict[str, str], must_be_pinned: Iterable[str]) -> list[InputFile]:
    """Hashes `files`, and raises unless every file in `expected` is among them and has its pinned hash.

    It also raises if a name in `must_be_pinned` is missing from `expected`.
    """
    problems = [f"{name} is pinned, and is missing." for name in expected if name not in files]
    problems += [
        f"{files[name]} would be used, and is not in the pin." for name in must_be_pinned if name not in expected
    ]
    hint = "Fetch the files again. If the change is intended, write a new manifest with `scorewright pin`."
    if problems:
        raise BadInput(listing(problems), hint, cause="not_as_pinned")
    found = {file.name: file for file in hash_files(files)}
    for name, digest in expected.items():
        if (actual := found[name].sha256) != digest:
            problems.append(f"{files[name]} does not match its pin.\n  expected {digest}\n  found    {actual}")
    if problems:
        raise BadInput(listing(problems), hint, cause="pin_mismatch")
    return [replace(file, pinned=name in expected) for name, file in found.items()]


def describe_pins(files: Sequence[InputFile]) -> str:
    pinned = sum(file.pinned for file in files)
    if pinned == len(files):
        return "verified against the pin"
    return (
        f"{pinned:,} verified against the pin, and the rest not pinned"
        if pinned
        else "SHA256s recorded, with no pin to check them against"
    )
