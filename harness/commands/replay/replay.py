"""Trains the chosen steps again in a scratch folder. The original run is never modified."""

import shutil
import tempfile
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from core.base.errors import BadInput, Interrupted, RunFailed, Stopped, listing
from core.base.hashing import sha256_of_file
from core.protocol.checkpoint import MANIFEST, checkpoint_problems, checkpoint_steps, folder_of
from core.protocol.events import Event, Launched, StepDone
from core.protocol.run_folder import RunFolder
from core.recipe.loading import override_recipe
from core.recipe.schema import CheckpointSection
from harness.commands.replay.judge import Judge
from harness.commands.replay.segments import Segment, segments_of
from harness.commands.replay.verdict import Verdict
from harness.console.reporter import Reporter
from harness.host.source import digest_of, source_files
from harness.launch.options import DeviceOptions, LaunchOptions
from harness.launch.placement import place
from harness.launch.request import Replay, Request
from harness.provenance.input_locations import separate_moved, with_local_inputs
from harness.provenance.run_state import live_status
from harness.provenance.verify import output_differences
from harness.receipts.metrics import read_metrics
from harness.receipts.statement import Receipt
from harness.runtimes.registry import choice_for_replay
from harness.training.client import start_and_watch
from harness.training.new_request import request_for
from harness.training.preflight import preflight
from harness.training.resume.checks import POINT_TO_INPUTS
from harness.training.run_lock import claim


@dataclass
class Replayer:
    original: RunFolder
    overrides: list[str]
    options: DeviceOptions
    reporter: Reporter

    def __post_init__(self) -> None:
        if live_status(self.original):
            raise BadInput(f"{self.original.root} is still running.", "Wait for it, or stop it.")
        self.receipt = Receipt.read(self.original.receipt)
        self.moved, self.settings = separate_moved(self.overrides)
        for setting in (each for each in self.settings if not each.startswith("compute.")):
            raise BadInput(
                f"{setting} would change the experiment.",
                "`replay` accepts compute.* keys, and new paths for model.source, data.train and data.eval.",
            )

    def run(self, start_step: int, steps: int | None, tolerance: float, scratch: Path) -> Verdict:
        if scratch.resolve().is_relative_to(self.original.root):
            raise BadInput("a replay never writes into the run that it replays.", "Name another folder with --scratch.")
        record = self.receipt.record
        judge = Judge(self._recorded(), tolerance)
        if start_step >= record.steps_done:
            raise BadInput(
                f"the run has {record.steps_done:,} updates, so there is none to replay after {start_step:,}."
            )
        last_step = min(record.steps_done, start_step + (steps or record.steps_done))
        checkpoint = self._checkpoint(start_step) if start_step else None
        segments = segments_of(record, start_step, last_step)
        if any(each.attempt.source.sha256 != digest_of(source_files()) for each in segments):
            commit = segments[0].attempt.source.git_commit
            recorded = f" The run used git commit {commit}." if commit else ""
            self.reporter.note(
                f"warning: the replay uses the installed source, which differs from the recorded source.{recorded}"
            )
        scratch.mkdir(parents=True, exist_ok=True)
        folder, keeps_log = Path(tempfile.mkdtemp(prefix="replay-", dir=scratch)).resolve(), False
        try:
            for segment in segments:
                run = RunFolder(folder / f"from-{segment.start_step}")
                request = self._request(segment, checkpoint, keeps_checkpoint=segment is not segments[-1])
                self._train(request, run, segment, judge)
                checkpoint = folder_of(run.checkpoints, segment.last_step)
                if judge.difference or segment.last_step not in judge.losses:
                    break
            replayed = Receipt.read(run.receipt)
        except RunFailed:
            keeps_log = True
            raise
        finally:
            if not keeps_log:
                shutil.rmtree(folder, ignore_errors=True)
        if replayed.record.status == record.status == "finished":
            damage = output_differences(self.original, "model") if self.original.model.exists() else []
            judge.judge_end(self.receipt, replayed, damage)
        digests = [
            [(each.record.data or {}).get(split, {}).get("sha256") for split in ("train", "eval")]
            for each in (self.receipt, replayed)
        ]
        return judge.verdict(last_step, record.steps_done, same_rows=digests[0] == digests[1])

    def _recorded(self) -> dict[int, dict[str, Any]]:
        metrics = self.original.metrics
        if not metrics.exists():
            raise BadInput(
                f"{self.original.root} has no metrics.jsonl.", "A replay needs the run folder, not only its model."
            )
        if self.receipt.record.status == "running":
            raise BadInput("the run died before its receipt was finalized.", "Continue it with `scorewright resume`.")
        if sha256_of_file(metrics) != self.receipt.subjects.get(metrics.name):
            raise RunFailed("metrics.jsonl does not match the receipt.", "`scorewright verify` lists every difference.")
        return read_metrics(self.original)

    def _checkpoint(self, step: int) -> Path:
        folder = folder_of(self.original.checkpoints, step)
        if not folder.is_dir():
            available = ", ".join(map(str, sorted(checkpoint_steps(self.original.checkpoints)))) or "none"
            raise BadInput(
                f"--from-step: there is no checkpoint of step {step:,}.", f"Steps with a checkpoint: {available}."
            )
        self.reporter.stage(f"Verifying the checkpoint of step {step:,}")
        problems = checkpoint_problems(folder, self.receipt.invocation)
        recorded = self.receipt.byproducts.get((folder / MANIFEST).relative_to(self.original.root).as_posix())
        if problems or recorded not in (None, sha256_of_file(folder / MANIFEST)):
            raise RunFailed(f"checkpoints/{folder.name} is not the recorded one.\n{listing(problems)}".strip())
        if recorded is None:
            self.reporter.note(f"warning: the receipt does not list checkpoints/{folder.name}.")
        return folder

    def _request(self, segment: Segment, checkpoint: Path | None, keeps_checkpoint: bool) -> Request:
        saving = CheckpointSection(every_minutes=None, keep=int(keeps_checkpoint))
        recipe = self.receipt.recipe.model_copy(update={"compute": segment.compute, "checkpoint": saving})
        recipe = with_local_inputs(override_recipe(recipe, self.settings), self.original, self.receipt, self.moved)
        recipe, placement = place(recipe, self.options, self.reporter)
        request = request_for(self.receipt.kind, recipe, placement, ["replay"], LaunchOptions(**asdict(self.options)))
        request.replay = Replay(
            receipt=self.original.receipt,
            start_step=segment.start_step,
            last_step=segment.last_step,
            checkpoint=checkpoint,
        )
        request.placement.runtime = choice_for_replay(self.options.runtime, segment.attempt.environment.runtime)
        return request

    def _train(self, request: Request, run: RunFolder, segment: Segment, judge: Judge) -> None:
        def on_event(event: Event) -> None:
            if isinstance(event, Launched):
                judge.note_conditions(segment.attempt, Receipt.read(run.receipt).record.attempts[-1])
            elif isinstance(event, StepDone) and not judge.difference:
                judge.judge_step(event)
                if judge.difference:
                    with suppress(FileNotFoundError):  # the replay has already ended
                        run.stop_request.touch()

        try:
            preflight(request)
        except BadInput as error:
            raise BadInput(error.problem, POINT_TO_INPUTS) from error
        outcome = start_and_watch(request, claim(run, request, self.reporter), False, on_event)
        if outcome.by_ctrl_c:
            raise Interrupted("the replay was interrupted.")
        has_verdict = judge.difference or (isinstance(outcome.error, Stopped) and segment.last_step in judge.losses)
        if outcome.error and not has_verdict:
            raise outcome.error
