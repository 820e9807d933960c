"""The type of a file's name in a manifest, which must not lead out of the manifest's folder."""

from pathlib import PurePosixPath
from typing import Annotated

from pydantic import AfterValidator


def is_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return not (path.is_absolute() or ".." in path.parts or not path.parts or "\0" in name or str(path) != name)


def _inside(name: str) -> str:
    if not is_inside(name):
        raise ValueError(f"{name!r} is not a plain path inside the folder")
    return name


InsidePath = Annotated[str, AfterValidator(_inside)]
