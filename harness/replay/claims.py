"""Reads what a run claims of its updates, and checks that its receipt agrees with itself."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from core.base.errors import BadInput, RunFailed
from core.recipe.schema import ComputeSection
from harness.provenance.artifacts import Artifacts
from harness.receipts.measurements import parse_metrics
from harness.receipts.record import Attempt
from harness.receipts.run_files import parse_stored_recipe
from harness.receipts.statement import Receipt
from harness.replay.verdict import Difference
from harness.run.resume_request import experiment_of

MetricsByStep = dict[int, dict[str, Any]]
EDITED = "The receipt or the run was edited."


class RunClaims:
    def __init__(self, artifacts: Artifacts) -> None:
        self._receipt = receipt = artifacts.receipt
        if receipt.record.status == "running":
            raise BadInput(
                "the run died before its receipt was finalized.",
                "Continue it with `scorewright resume`.",
                cause="run_died",
            )
        record = receipt.record
        if (
            record.status in ("failed", "interrupted")
            and receipt.has_model
            and record.steps_done == record.steps_planned
        ):
            raise BadInput(
                "the run saved its model, but did not finish.",
                "Finish it with `scorewright resume`.",
                cause="run_unfinished",
            )
        self.updates: dict[str, MetricsByStep] = {}
        """Each record of the updates, by the name of the file that holds it. A replay must match them all."""
        self._lines = 0
        if path := artifacts.metrics:
            content = path.read_bytes()
            if hashlib.sha256(content).hexdigest() != receipt.subjects.get(path.name):
                hint = "`scorewright verify` lists every difference."
                raise RunFailed("metrics.jsonl does not match the receipt.", hint, cause="changed_output")
            self.updates[path.name], self._lines = parse_metrics(content), len(content.splitlines())
        if receipt.record.updates:
            self.updates["the receipt"] = receipt.record.updates.by_step()

    def contradiction(self) -> Difference | None:
        problem = next(_contradictions(self._receipt), None) or next(self._extra_rows(), None)
        step = self._receipt.record.steps_done
        return Difference(step=step, part="record", problem=problem, cause=EDITED) if problem else None

    def _extra_rows(self) -> Iterator[str]:
        record = self._receipt.record
        for name, rows in self.updates.items():
            if any(not 1 <= step <= record.steps_done for step in rows):
                yield f"the receipt counts {record.steps_done:,} updates, but {name} has steps that lie outside them."
        if record.status == "finished" and self._lines > len(self.updates.get("metrics.jsonl", ())):
            yield "metrics.jsonl has a line that is repeated, or is not an update."


def _contradictions(receipt: Receipt) -> Iterator[str]:
    record, last = receipt.record, receipt.record.attempts[-1]
    if (record.status, record.steps_done) != (last.status, last.last_step):
        yield (
            f"the receipt says {record.status} after {record.steps_done:,} updates, but its last attempt says "
            f"{last.status} after {last.last_step}."
        )
    if record.status == "finished" and record.steps_done != record.steps_planned:
        yield f"the receipt says finished, but after {record.steps_done:,} of {record.steps_planned} updates."
    if (record.status == "finished") != receipt.has_model:
        yield f"the receipt says {record.status}, but it lists {'a' if receipt.has_model else 'no'} final model."
    trained = record.trained_attempts
    if record.steps_done and not any(attempt.start_step == 0 for attempt in trained):
        yield "no attempt in the receipt trained the first update."
    if any(attempt.node_count < 1 or _compute_of(attempt) is None for attempt in trained):
        yield "an attempt in the receipt has compute settings that no run can have."
    if last.has_trained and _compute_of(last) != receipt.recipe.compute:
        yield "the receipt's recipe has other compute settings than its last attempt."
    if not all(_is_same_experiment(attempt, receipt) for attempt in trained):
        yield "an attempt in the receipt has another recipe than the run."


def _is_same_experiment(attempt: Attempt, receipt: Receipt) -> bool:
    with suppress(BadInput, ValidationError):
        own = parse_stored_recipe(attempt.recipe, "the receipt") if attempt.recipe is not None else receipt.recipe
        return experiment_of(own) == experiment_of(receipt.recipe)
    return False


def _compute_of(attempt: Attempt) -> ComputeSection | None:
    with suppress(ValidationError):
        compute = ComputeSection.model_validate(attempt.compute)
        return None if compute.gpus == "auto" else compute
    return None
