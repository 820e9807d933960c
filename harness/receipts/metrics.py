"""Reads metrics.jsonl, whose last line a kill may have cut short."""

import json
from contextlib import suppress
from typing import Any

from core.protocol.run_folder import RunFolder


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
