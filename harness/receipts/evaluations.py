"""A run's evaluations: which was the best, and where its weights are."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from core.base.errors import BadInput
from core.protocol.checkpoint import folder_of
from core.protocol.evaluation import Evaluation, EvaluationReport, best_evaluation
from core.protocol.export import METADATA_FILE, ExportMetadata
from core.protocol.run_folder import RunFolder
from harness.receipts.statement import Receipt


@dataclass(frozen=True)
class Best:
    evaluation: Evaluation
    weights: Path | None
    """A folder that can be given as MODEL, or None if the weights of that step were not kept."""
    is_earlier: bool
    """Whether it came before the last evaluation, and so is better than that."""


def read_history(run: RunFolder) -> list[Evaluation]:
    with suppress(BadInput):  # the file is missing before the first evaluation, and `resume` rewrites it
        return EvaluationReport.read(run.evaluation).history
    return []


def find_best(run: RunFolder, receipt: Receipt, history: list[Evaluation]) -> Best | None:
    steps, limit = receipt.record.steps_planned or 0, receipt.recipe.cost.limit
    if (best := best_evaluation(history, limit, "all", steps)) is None:
        return None
    if history[-1].merit(limit) == best.merit(limit):  # nothing is gained by going back
        best = history[-1]
    folders = [run.model] if best.step == steps else []
    folders += [run.best_model] if step_of_best_model(receipt, history) == best.step else []
    folders += [run.checkpoint_model(best.step), folder_of(run.checkpoints, best.step)]
    return Best(best, next((each for each in folders if each.is_dir()), None), best is not history[-1])


def kept_within_limit(run: RunFolder, receipt: Receipt, history: list[Evaluation]) -> Evaluation | None:
    """Returns the evaluation of best-model/, if that is within the cost limit and better than the last policy.

    It is then the run's result.
    """
    best = find_best(run, receipt, history)
    if not (best and best.is_earlier and best.evaluation.is_within(receipt.recipe.cost.limit)):
        return None
    with suppress(BadInput):
        if ExportMetadata.read(run.best_model / METADATA_FILE).step == best.evaluation.step:
            return best.evaluation
    return None


def step_of_best_model(receipt: Receipt, history: list[Evaluation]) -> int | None:
    """Returns the last step at which best-model/ was written. A resume may have changed `checkpoint.keep_best`."""
    recipe, steps = receipt.recipe, receipt.record.steps_planned or 0
    attempts = [each for each in receipt.record.attempts if each.has_trained]
    ends = [*(each.start_step for each in attempts[1:]), steps]
    for count, evaluation in reversed(list(enumerate(history, start=1))):
        for attempt, end in zip(attempts, ends, strict=False):
            among = attempt.keep_best
            is_its_own = among and attempt.start_step <= evaluation.step <= end
            if is_its_own and best_evaluation(history[:count], recipe.cost.limit, among, steps) is evaluation:
                return evaluation.step
    return None


def headline(evaluation: Evaluation) -> tuple[str, float] | None:
    """Returns the name and value of the one figure that a run is judged by."""
    names = ("reward",) if evaluation.loss is None else ("accuracy", "loss")
    return next(((name, value) for name in names if (value := getattr(evaluation, name)) is not None), None)


def figure_text(name: str, value: float) -> str:
    return (
        f"{value:.1%}"
        if name.endswith(("accuracy", "share"))
        else f"{value:z.4f}"
        if name == "loss"
        else f"{value:z.3f}"
    )


def headline_text(evaluation: Evaluation) -> str:
    if (found := headline(evaluation)) is None:
        return "-"
    name, value = found
    words = [figure_text(name, value) if name == "accuracy" else f"{name} {figure_text(name, value)}"]
    words += [] if evaluation.sign_accuracy is None else [f"sign {evaluation.sign_accuracy:.1%}"]
    words += [] if evaluation.cost is None else [f"cost {figure_text('cost', evaluation.cost)}"]
    words += [f"{evaluation.uncosted:,} with no cost"] if evaluation.uncosted else []
    return ", ".join(words)
