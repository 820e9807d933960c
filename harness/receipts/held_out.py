"""eval_labels.jsonl: the label of each held-out row, which `compare` needs beside the row's scores."""

import json
from pathlib import Path
from typing import Any

from core.base.documents import FORMAT_VERSION, write_atomically
from core.base.errors import BadInput
from core.rows.examples import Examples
from core.stored.run_folder import RunFolder

LABELS = {"order", "ranks", "unsafe", "target_tokens"}


def write_labels(run: RunFolder, held_out: Path) -> None:
    """`held_out` has the tokenized rows."""
    examples = Examples(held_out)
    lines = (
        {"format_version": FORMAT_VERSION, "file": row.file, "row": row.number, **row.labels.model_dump(include=LABELS)}
        for row in map(examples.row, range(len(examples)))
    )
    if text := "".join(json.dumps(line) + "\n" for line in lines):
        write_atomically(run.evaluation_labels, text)


def read_rows(path: Path) -> list[dict[str, Any]]:
    """Reads eval_labels.jsonl or eval_scores.jsonl. A run may have neither."""
    try:
        return list(map(json.loads, path.read_bytes().splitlines())) if path.exists() else []
    except ValueError as error:
        raise BadInput(
            f"{path} is not JSON Lines: {error}.", "Restore it from a good copy.", cause="not_json"
        ) from error
