"""The harness's own small files in a run folder."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from threading import Event
from typing import Any

import yaml

from core.base.documents import FORMAT_VERSION, Document, write_atomically
from core.protocol.run_folder import RunFolder
from core.recipe.schema import Recipe
from core.recipe.sources import sources_of

RUNS = Path("runs")


class LocalPaths(Document):
    """local.json: the recipe's inputs as this machine has them."""

    sources: dict[str, str | None]
    files: dict[str, str] = {}
    """The images that the data names by absolute paths, by their names in the receipt."""


def write_recipe(run: RunFolder, published: Recipe, local: Recipe, inputs: dict[str, Path]) -> None:
    content = {"format_version": FORMAT_VERSION, **published.model_dump(mode="json")}
    write_atomically(run.recipe, yaml.safe_dump(content, sort_keys=False))
    files = {name: str(path) for name, path in inputs.items() if name.split("/")[2:3] == ["elsewhere"]}
    LocalPaths(sources=sources_of(local), files=files).write(run.local)


def read_metrics(run: RunFolder) -> dict[int, dict[str, Any]]:
    """By step. A kill can cut the last line short."""
    rows = {}
    for line in run.metrics.read_bytes().splitlines() if run.metrics.exists() else []:
        with suppress(ValueError, KeyError, TypeError):
            row = json.loads(line)
            rows[int(row["step"])] = row
    return rows


def count_steps(run: RunFolder) -> int:
    """By the last whole row of metrics.jsonl."""
    for line in reversed(run.metrics.read_bytes().splitlines() if run.metrics.exists() else []):
        with suppress(ValueError, KeyError, TypeError):
            return int(json.loads(line)["step"])
    return 0


def follow_events(
    run: RunFolder, start: int, has_ended: Event, seconds_between_looks: float
) -> Iterator[dict[str, Any]]:
    """Those from the byte `start` on, as they are written, and once more after the end."""
    with run.events.open("rb") as file:
        file.seek(start)
        unfinished, is_last_look = b"", False
        while not is_last_look:
            is_last_look = has_ended.wait(seconds_between_looks)
            *lines, unfinished = (unfinished + file.read()).split(b"\n")
            for line in lines:
                with suppress(ValueError):  # cut short by a full disk
                    yield json.loads(line)
