"""Reads metrics.jsonl, whose last line a kill may have cut short."""

import json
from contextlib import suppress
from typing import Any

from core.protocol.run_folder import RunFolder
from harness.receipts.record import Updates


def read_metrics(run: RunFolder) -> dict[int, dict[str, Any]]:
    return parse_metrics(run.metrics.read_bytes()) if run.metrics.exists() else {}


def parse_metrics(content: bytes) -> dict[int, dict[str, Any]]:
    """Returns the rows of metrics.jsonl by step. Skips unreadable lines, since a kill can truncate the last one."""
    rows = {}
    for line in content.splitlines():
        with suppress(ValueError, KeyError, TypeError):
            row = json.loads(line)
            rows[int(row["step"])] = row
    return rows


def read_updates(run: RunFolder) -> Updates | None:
    """Returns the receipt's copy of the updates, or None unless metrics.jsonl has all of them from step 1."""
    rows = read_metrics(run)
    with suppress(KeyError, TypeError, ValueError):
        return Updates.of([rows[step] for step in range(1, max(rows) + 1)])
    return None


def count_steps(run: RunFolder) -> int:
    """Returns the step of the last complete row of metrics.jsonl, or 0 if there is none."""
    for line in reversed(run.metrics.read_bytes().splitlines() if run.metrics.exists() else []):
        with suppress(ValueError, KeyError, TypeError):
            return int(json.loads(line)["step"])
    return 0
