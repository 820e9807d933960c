"""Compares two runs: their inputs, the first update at which they diverge, and their outputs."""

from collections.abc import Mapping
from typing import Any

from core.rows.sample import SPLITS
from core.stored.run_folder import RunFolder
from harness.inputs.input import DATA, INPUT_TYPES
from harness.receipts.changes import labelled
from harness.receipts.measurements import read_metrics
from harness.receipts.statement import Receipt

StepMetrics = Mapping[str, Any]
"""A row of metrics.jsonl."""
PARTS = {
    "batch": "its rows",
    "lr": "its learning rate",
    "rollout": "its responses",
    "reward": "its rewards",
    "cost": "its costs",
    "loss": "its loss",
    "gradients": "its gradients",
}


def differing_part(first: StepMetrics, second: StepMetrics) -> str | None:
    """The earliest part of an update in which two rows of metrics.jsonl differ, as a key of PARTS."""
    sides = [{**row, **row.get("fingerprint", {})} for row in (first, second)]
    for part in (*PARTS, "grad_norm"):
        if all(part in side for side in sides) and sides[0][part] != sides[1][part]:
            return "gradients" if part == "grad_norm" else part
    return None


def diff(first: RunFolder, second: RunFolder) -> dict[str, Any]:
    """Returns the differences by section, each a name with its two values. Ignores times, run ids and GPU serials.

    Reference: json > diff

    - `same`: whether nothing differs.
    - `recipe`, `data`, `base_model`, `scorers`, `environment`, `hardware`, `results`, `weights`: by name, the two
      values of each thing that differs.
    - `steps_compared`: how many steps both runs have.
    - `first_difference`: its `step`, its `part`, and the two `losses`.
    """
    sides = [_facts(Receipt.read(run.receipt)) for run in (first, second)]
    sections = {name: _changes(sides[0][name], sides[1][name]) for name in sides[0]}
    metrics = read_metrics(first), read_metrics(second)
    diverged = None
    for step in sorted(metrics[0].keys() & metrics[1].keys()):
        if part := differing_part(metrics[0][step], metrics[1][step]):
            diverged = {"step": step, "part": part, "losses": [side[step].get("loss") for side in metrics]}
            break
    return {
        "same": not diverged and not any(sections.values()),
        **sections,
        "steps_compared": len(metrics[0].keys() & metrics[1].keys()),
        "first_difference": diverged,
    }


def _changes(first: dict[str, Any], second: dict[str, Any]) -> dict[str, list[Any]]:
    return {key: [first.get(key), second.get(key)] for key in {**first, **second} if first.get(key) != second.get(key)}


def _facts(receipt: Receipt) -> dict[str, dict[str, Any]]:
    record = receipt.record
    attempts = record.trained_attempts or record.attempts
    rows = {
        f"{split} rows, {key}": record.data[split].get(key)
        for split in SPLITS
        for key in ("used", "sha256")
        if record.data
    }
    software = [attempt.nodes[0].imported_packages | labelled(attempt.environment.values()) for attempt in attempts]
    hardware = _distinct_values([labelled(attempt.execution.hardware()) for attempt in attempts])
    # The recipe section already shows a compute key, unless a resume changed it.
    settings = _distinct_values([attempt.execution.settings() for attempt in attempts])
    hardware |= {key: values for key, values in settings.items() if len(values) > 1}
    files: dict[str, dict[str, Any]] = {each.section: each.among(receipt.input_hashes) for each in INPUT_TYPES}
    files[DATA.section] |= rows
    return {
        "recipe": {"kind": receipt.kind.name, **receipt.recipe.by_key()},
        **files,
        "environment": _joined(_distinct_values(software)),
        "hardware": _joined(hardware),
        "results": {"status": record.status, "steps done": record.steps_done, **(record.metrics or {})},
        "weights": {name: digest for name, digest in receipt.subjects.items() if name.endswith(".safetensors")},
    }


def _distinct_values(attempts: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """For each key, the distinct values that the attempts had."""
    keys = dict.fromkeys(key for attempt in attempts for key in attempt)
    return {key: list(dict.fromkeys(attempt[key] for attempt in attempts if key in attempt)) for key in keys}


def _joined(by_key: dict[str, list[Any]]) -> dict[str, Any]:
    return {key: values[0] if len(values) == 1 else " then ".join(map(str, values)) for key, values in by_key.items()}
