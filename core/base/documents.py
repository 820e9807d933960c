"""Reads and writes our JSON files, which are versioned, validated when read, and written atomically."""

import json
import os
import secrets
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import AfterValidator, BaseModel, Field, ValidationError

from core.base.errors import BadInput
from core.base.upgrade import FORMAT_VERSION as FORMAT_VERSION
from core.base.upgrade import Format, upgrade

Value = TypeVar("Value")
OmittedIfNone = Annotated[Value | None, Field(exclude_if=lambda value: value is None)]
"""An optional field whose key is left out of the JSON when it has no value."""


def write_atomically(path: Path, content: str | bytes) -> None:
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with temporary.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def sync(*paths: Path) -> None:
    """Calls fsync on each path, so that a file's contents or a folder's entries survive a power cut."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}.", cause="unreadable") from error
    except (ValueError, RecursionError) as error:
        raise BadInput(
            f"{path} is not valid JSON: {error}.", "Restore it from a good copy.", cause="not_json"
        ) from error
    if not isinstance(content, dict):
        raise BadInput(f"{path} does not hold a JSON object.", "Restore it from a good copy.", cause="not_an_object")
    return content


def document_text(content: dict[str, Any]) -> str:
    return json.dumps(content, indent=2) + "\n"


class Document(BaseModel):
    FORMAT: ClassVar[Format] = "document"
    format_version: int = FORMAT_VERSION

    @classmethod
    def read(cls, path: Path) -> Self:
        content = upgrade(read_json_object(path), cls.FORMAT, path)
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            first = error.errors()[0]
            key = ".".join(map(str, first["loc"]))
            raise BadInput(
                f"{path}, key {key}: {first['msg']}.", "Restore it from a good copy.", cause="bad_document"
            ) from error

    def write(self, path: Path) -> None:
        write_atomically(path, document_text(self.model_dump(mode="json")))


def append_line(path: Path, content: dict[str, Any]) -> None:
    """Appends one JSON line in a single write, so that lines from several processes never interleave."""
    with path.open("ab") as file:
        file.write(json.dumps(content, allow_nan=False).encode() + b"\n")


# The type of a file's name in a manifest, which must not lead out of the manifest's folder.


def is_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return not (path.is_absolute() or ".." in path.parts or not path.parts or "\0" in name or str(path) != name)


def _inside(name: str) -> str:
    if not is_inside(name):
        raise ValueError(f"{name!r} is not a plain path inside the folder")
    return name


InsidePath = Annotated[str, AfterValidator(_inside)]
