"""Trains a replay's segments with the installed source."""

from contextlib import suppress
from dataclasses import asdict, dataclass

from core.base.errors import BadInput, Interrupted, Stopped
from core.protocol.events import Event, Launched, StepDone
from core.protocol.job import ReplayPlan
from core.protocol.run_folder import RunFolder
from core.recipe.schema import Recipe
from harness.commands.replay.judge import Judge
from harness.commands.replay.segments import Segment
from harness.commands.replay.start import Start
from harness.console.reporter import Reporter
from harness.inputs.adapter import MissingBase
from harness.launch.options import DeviceOptions, LaunchOptions
from harness.launch.placement import place
from harness.launch.request import Replay, Request
from harness.provenance.artifacts import Artifacts
from harness.receipts.statement import Receipt
from harness.runtimes.registry import choice_for_replay
from harness.training.client import start_and_watch
from harness.training.new_request import request_for
from harness.training.preflight import preflight
from harness.training.resume.checks import POINT_TO_INPUTS, USE_SOURCE
from harness.training.run_lock import claim


@dataclass(frozen=True)
class InstalledTrainer:
    artifacts: Artifacts
    options: DeviceOptions
    reporter: Reporter
    checkpoints: dict[int, int] | None
    """The checkpoints to hash, as in `ReplayPlan`. None if the replay compares no outputs, and so need not evaluate."""

    def train(self, segment: Segment, recipe: Recipe, start: Start | None, run: RunFolder, judge: Judge) -> None:
        def on_event(event: Event) -> None:
            if isinstance(event, Launched):
                replayed = Receipt.read(run.receipt).record
                judge.note_conditions(segment.attempt, replayed.attempts[-1])
                judge.note_rows(self.artifacts.receipt.record, replayed)
            elif isinstance(event, StepDone) and not judge.difference:
                judge.judge_step(event.metrics, event.places)
            if judge.difference:
                with suppress(FileNotFoundError):  # the replay has already ended
                    run.stop_request.touch()

        request = self._request(segment, recipe, start)
        try:
            preflight(request)
        except BadInput as error:
            raise BadInput(error.problem, error.hint if isinstance(error, MissingBase) else POINT_TO_INPUTS) from error
        outcome = start_and_watch(request, claim(run, request, self.reporter), False, on_event)
        if outcome.by_ctrl_c:
            raise Interrupted("the replay was interrupted.")
        has_verdict = judge.difference or (isinstance(outcome.error, Stopped) and segment.last_step in judge.steps)
        if isinstance(outcome.error, BadInput) and judge.has_other_code and not has_verdict:
            raise BadInput(outcome.error.problem, f"{outcome.error.hint} {USE_SOURCE}".strip())
        if outcome.error and not has_verdict:
            raise outcome.error

    def _request(self, segment: Segment, recipe: Recipe, start: Start | None) -> Request:
        receipt, options = self.artifacts.receipt, self.options
        # The plan says what is saved. These settings are for the estimate of the disk that is needed.
        keeps_best = self.checkpoints is not None and recipe.checkpoint.keep_best
        recipe = recipe.changed("checkpoint", keep=int(not segment.is_last), keep_best=keeps_best)
        recipe, placement = place(recipe, options, self.reporter)
        placement.runtime = choice_for_replay(options.runtime, segment.attempt.environment.runtime)
        request = request_for(receipt.kind, recipe, placement, ["replay"], LaunchOptions(**asdict(options)))
        plan = ReplayPlan(
            last_step=segment.last_step,
            last_evaluation=self._last_evaluation(segment),
            hashed_checkpoints=self.checkpoints or {},
            saves_last=not segment.is_last,
        )
        request.replay = Replay(
            receipt=self.artifacts.receipt_path,
            plan=plan,
            checkpoint=start.checkpoint if start else None,
            moved_images=self.artifacts.moved_images,
        )
        return request

    def _last_evaluation(self, segment: Segment) -> int | None:
        record = self.artifacts.receipt.record
        if self.checkpoints is None:
            return None
        # A stopped run may not have evaluated its last step. A resumed one evaluates the step that it starts from.
        last = record.steps_done if record.status == "finished" else (record.metrics or {}).get("step")
        return min(last, segment.last_step - (not segment.is_last)) if isinstance(last, int) else None
