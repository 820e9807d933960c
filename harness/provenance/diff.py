"""Says why two runs differ: first what went in, then where they part, then what came out."""

from collections.abc import Mapping
from typing import Any

from core.protocol.job import SPLITS
from core.protocol.run_folder import RunFolder
from harness.receipts.record import Attempt
from harness.receipts.run_files import read_metrics
from harness.receipts.statement import Receipt

Row = Mapping[str, Any]
PARTS = {"batch": "its rows", "lr": "its learning rate", "loss": "its loss", "gradients": "its gradients"}


def differing_part(first: Row, second: Row) -> str | None:
    """The earliest part of an update in which two rows of metrics.jsonl differ, as a key of PARTS."""
    sides = [{**row, **row.get("fingerprint", {})} for row in (first, second)]
    for part in (*PARTS, "grad_norm"):
        if all(part in side for side in sides) and sides[0][part] != sides[1][part]:
            return "gradients" if part == "grad_norm" else part
    return None


def diff(first: RunFolder, second: RunFolder) -> dict[str, Any]:
    """Each section maps a name to its two values. Times, run ids and GPUs' serial numbers are no differences."""
    sides = [_facts(Receipt.read(run.receipt)) for run in (first, second)]
    sections = {name: _changes(sides[0][name], sides[1][name]) for name in sides[0]}
    metrics = read_metrics(first), read_metrics(second)
    parted = None
    for step in sorted(metrics[0].keys() & metrics[1].keys()):
        if part := differing_part(metrics[0][step], metrics[1][step]):
            parted = {"step": step, "part": part, "losses": [side[step].get("loss") for side in metrics]}
            break
    return {
        "same": not parted and not any(sections.values()),
        **sections,
        "steps_compared": len(metrics[0].keys() & metrics[1].keys()),
        "first_difference": parted,
    }


def _changes(first: Row, second: Row) -> dict[str, list[Any]]:
    return {key: [first.get(key), second.get(key)] for key in {**first, **second} if first.get(key) != second.get(key)}


def _facts(receipt: Receipt) -> dict[str, dict[str, Any]]:
    record, inputs = receipt.record, receipt.input_hashes
    attempts = [attempt for attempt in record.attempts if attempt.nodes[0].declared] or record.attempts
    rows = {
        f"{split} rows, {key}": record.data[split].get(key)
        for split in SPLITS
        for key in ("used", "sha256")
        if record.data
    }
    hardware = _over_attempts([attempt.execution() for attempt in attempts])
    return {
        "recipe": {"kind": receipt.kind, **receipt.recipe.by_key()},
        "data": {name: digest for name, digest in inputs.items() if not name.startswith("base-model/")} | rows,
        "base_model": {name: digest for name, digest in inputs.items() if name.startswith("base-model/")},
        "environment": _over_attempts([_packages(attempt) | attempt.environment() for attempt in attempts]),
        "hardware": {
            key: value for key, value in hardware.items() if not key.startswith("compute.") or " then " in str(value)
        },
        "results": {"status": record.status, "steps done": record.steps_done, **(record.metrics or {})},
        "weights": {name: digest for name, digest in receipt.subjects.items() if name.endswith(".safetensors")},
    }


def _packages(attempt: Attempt) -> dict[str, Any]:
    observed = attempt.nodes[0].observed
    return dict(observed[0].get("packages", {})) if observed else {}


def _over_attempts(attempts: list[dict[str, Any]]) -> dict[str, Any]:
    """One value for each name, or the values in turn where a resume changed it."""
    merged = {}
    for key in {name: None for attempt in attempts for name in attempt}:
        values = list(dict.fromkeys(attempt[key] for attempt in attempts if key in attempt))
        merged[key] = values[0] if len(values) == 1 else " then ".join(map(str, values))
    return merged
