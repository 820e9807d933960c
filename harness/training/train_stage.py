"""Launches the ranks on the reserved devices, and launches them again after a crash if --restarts allows."""

from contextlib import nullcontext
from dataclasses import dataclass

from core.protocol.checkpoint import Checkpoint
from core.recipe.schema import REINFORCED
from harness.console.units import plural
from harness.gpus.probe import energy_joules
from harness.gpus.reservation import Reservation
from harness.host.cache import Cache
from harness.host.input_files import in_folder
from harness.launch.failures import Crash
from harness.launch.launcher import Launcher
from harness.launch.request import Request
from harness.receipts.held_out import write_labels
from harness.training.inputs import RunInputs, make_job
from harness.training.journal import Journal
from harness.training.reference_cache import find_reference, keep_reference
from harness.training.resume.rewind import newest_intact_checkpoint, rewind
from harness.training.tracking import tracking


@dataclass(frozen=True)
class TrainStage:
    request: Request
    journal: Journal
    inputs: RunInputs
    launcher: Launcher
    devices: Reservation
    cache: Cache

    def run(self, checkpoint: Checkpoint | None) -> None:
        owner, restarts = self.launcher.owner, self.request.restarts
        for restart in range(1, restarts + 1):
            try:
                return self._launch(checkpoint)
            except Crash as crash:
                owner.interruptions.raise_if_asked()
                owner.reporter.note(f"Restart {restart} of {restarts}, because {crash.problem}")
                self.journal.begin_again()
                checkpoint = newest_intact_checkpoint(owner.run, self.journal.receipt.invocation, owner.reporter)
        return self._launch(checkpoint)

    def _launch(self, checkpoint: Checkpoint | None) -> None:
        request, journal, replay = self.request, self.journal, self.request.replay
        run, reporter = journal.run, self.launcher.owner.reporter
        start_step, paths = checkpoint.step if checkpoint else 0, self.inputs.for_trainer(run.work / "settings")
        is_recorded = run.node == 0 and not replay
        if is_recorded:
            rewind(run, start_step, reporter)
        if run.node == 0 and request.kind not in REINFORCED:
            write_labels(run, self.inputs.tokens.folder / "eval.arrow")
        journal.attempt.start_step = start_step
        job = make_job(request, journal, self.inputs.model_files, checkpoint)
        self.launcher.owner.peers.agree("start", {})
        self._announce(start_step, replay.plan.last_step if replay else journal.steps_planned)

        journal.has_launched = True
        if replay and checkpoint:
            paths["checkpoint"] = checkpoint.folder
        if not replay and (reference := find_reference(journal, self.inputs, self.cache)):
            reporter.note("The reference's log-probabilities come from the cache.")
            paths |= in_folder("reference", reference)
        energy_before = energy_joules(self.devices.gpus)
        try:
            with tracking(run, journal.receipt, request.wandb, reporter) if is_recorded else nullcontext():
                self.launcher.run("train", job, paths, self.devices)
        finally:
            journal.note_observations()
            journal.note_energy(energy_before, energy_joules(self.devices.gpus))
            keep_reference(journal, self.inputs, self.cache)

    def _announce(self, start_step: int, last_step: int) -> None:
        journal, reporter, nodes = self.journal, self.launcher.owner.reporter, self.request.cluster.nodes
        if len(journal.receipt.record.attempts) > 1:
            from_scratch = "There is no intact checkpoint, so training starts again from step 0"
            reporter.note(f"Resuming after step {start_step:,}" if start_step else from_scratch)
        devices = self.devices.names or plural(journal.recipe.compute.ranks_per_node, "CPU rank")
        devices += f" of each of {nodes} nodes" if nodes > 1 else ""
        unit = "step" if journal.signals else "update"  # a step of RL may have several
        updates = plural(last_step - start_step, f"more {unit}" if start_step else unit)
        reporter.note(f"Training for {updates} on {devices}, in the {self.launcher.runtime.name} runtime")
        reporter.stage("Starting the ranks" if journal.run.node == 0 else "Training; node 0 shows the progress")
