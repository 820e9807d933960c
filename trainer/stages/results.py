"""A rank's file of results. The harness may start it with the whole chunks that an interrupted job finished."""

from collections.abc import Iterable
from pathlib import Path

from pydantic import BaseModel


def finished_rows(path: Path) -> int:
    path.touch()
    with path.open("rb") as file:
        return sum(1 for _ in file)


def append_results(path: Path, results: Iterable[BaseModel]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.writelines(each.model_dump_json() + "\n" for each in results)
