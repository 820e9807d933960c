"""Evaluates on the held-out rows, and writes eval.json and eval_scores.jsonl."""

import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from core.base.documents import FORMAT_VERSION, write_atomically
from core.base.errors import RunFailed
from core.protocol.events import Evaluated, emit
from core.recipe.data_sections import MAIN
from core.rows.sample import as_text
from core.stored.evaluation import Evaluation, EvaluationReport, best_evaluation
from core.stored.evidence import ErrorRates
from core.stored.run_folder import RunFolder
from trainer.algorithms.algorithm import HeldOutResult, NotFinite
from trainer.batching.batches import Rows
from trainer.training.loader import Loader
from trainer.training.state import TrainingState


@dataclass(frozen=True)
class Evaluator:
    state: TrainingState
    loader: Loader
    run: RunFolder
    cost_models: list[ErrorRates] | None

    def evaluate(self, step: int, should_stop: Callable[[], bool]) -> bool:
        """Adds an evaluation to the state. Returns False, and records nothing, if `should_stop` cut it short."""
        state, batch = self.state, self.loader.held_out()
        if not batch.rows.indices:
            return True
        try:
            result = state.algorithm.evaluate(batch, should_stop)
        except NotFinite as error:
            raise RunFailed(
                f"the evaluation after {step} updates gave scores that are not finite.",
                "Lower optimizer.lr." if step else "Look for NaN in the base weights.",
                cause="not_finite",
            ) from error
        if result is None:
            return False
        pairs = sum(len(labels.comparisons()) for labels in batch.rows.labels)
        place = {"step": step, "epoch": step / self.loader.schedule.steps_per_epoch, "rows": len(batch.rows.indices)}
        sets = self._by_set(batch.rows, result) if self.loader.schedule.recipe.data.mix else None
        limits = {part.key: part.limit for part in self.loader.schedule.recipe.parts_of("cost")}
        costs = {"cost_models": self.cost_models, "cost_limits": limits or None}
        evaluation = Evaluation.model_validate({**place, "pairs": pairs, **result.metrics, "sets": sets, **costs})
        if evaluation.is_of_own_responses:
            start = next((each.habits for each in state.evaluations if each.step == 0 < step), None)
            evaluation.faults = evaluation.habits.faults(start, self.loader.schedule.recipe.rl.collapse_below) or None
        state.evaluations = [*(each for each in state.evaluations if each.step < step), evaluation]
        if state.algorithm.ranks.is_first:
            self._write(evaluation, result)
        return True

    def _by_set(self, rows: Rows, result: HeldOutResult) -> dict[str, dict[str, float]]:
        examples, by_set = self.loader.examples["eval"], defaultdict[str, list[int]](list)
        for index in rows.indices:
            by_set[examples.row(index).data_set or MAIN].append(index)
        pairs = {index: len(labels.comparisons()) for index, labels in zip(rows.indices, rows.labels, strict=True)}
        return {
            name: {"rows": len(own), "pairs": sum(pairs[index] for index in own), **result.metrics_of(own)}
            for name, own in by_set.items()
        }

    def best(self) -> Evaluation | None:
        recipe, steps = self.loader.schedule.recipe, self.loader.schedule.steps
        return best_evaluation(self.state.evaluations, recipe.cost.limit, recipe.checkpoint.keep_best, steps)

    def _write(self, evaluation: Evaluation, result: HeldOutResult) -> None:
        lines, examples = [], self.loader.examples["eval"]
        for index in result.scores or result.columns:
            row = examples.row(index)
            line: dict[str, object] = {"format_version": FORMAT_VERSION, "file": row.file, "row": row.number}
            if result.scores:
                line["scores"] = row.labels.in_file_order(list(result.scores[index]))
            else:
                line |= {"prompt": as_text(examples[index].prompt), **result.columns[index]}
            lines.append(json.dumps(line) + "\n")
        write_atomically(self.run.evaluation_scores, "".join(lines))
        EvaluationReport.of(self.state.evaluations).write(self.run.evaluation)
        emit(self.run.events, Evaluated(evaluation=evaluation))
