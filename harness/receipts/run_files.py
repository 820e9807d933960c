"""The harness's own small files in a run folder."""

import json
import secrets
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml

from core.base.documents import FORMAT_VERSION, Document, write_atomically
from core.protocol.run_folder import RunFolder
from core.recipe.schema import Recipe
from core.recipe.sources import sources_of

RUNS = Path("runs")


class LocalPaths(Document):
    """local.json: the local paths of the recipe's inputs, which the receipt leaves out."""

    sources: dict[str, str | None]
    files: dict[str, str] = {}
    """The local paths of the images that the receipt lists under elsewhere/, by their names in the receipt."""


def timestamped_name(suffix: str = "") -> Path:
    """A new name under runs/, for a run or a report."""
    return RUNS / f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}{suffix}"


def write_recipe(run: RunFolder, published: Recipe, local: Recipe, inputs: dict[str, Path]) -> None:
    content = {"format_version": FORMAT_VERSION, **published.model_dump(mode="json")}
    write_atomically(run.recipe, yaml.safe_dump(content, sort_keys=False))
    files = {name: str(path) for name, path in inputs.items() if name.split("/")[2:3] == ["elsewhere"]}
    LocalPaths(sources=sources_of(local), files=files).write(run.local)


def read_metrics(run: RunFolder) -> dict[int, dict[str, Any]]:
    """Returns the rows of metrics.jsonl by step. Skips unreadable lines, since a kill can truncate the last one."""
    rows = {}
    for line in run.metrics.read_bytes().splitlines() if run.metrics.exists() else []:
        with suppress(ValueError, KeyError, TypeError):
            row = json.loads(line)
            rows[int(row["step"])] = row
    return rows


def count_steps(run: RunFolder) -> int:
    """Returns the step of the last complete row of metrics.jsonl, or 0 if there is none."""
    for line in reversed(run.metrics.read_bytes().splitlines() if run.metrics.exists() else []):
        with suppress(ValueError, KeyError, TypeError):
            return int(json.loads(line)["step"])
    return 0
