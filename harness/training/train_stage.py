"""Launches the ranks on the reserved devices, and launches them again after a crash if --restarts allows."""

from contextlib import nullcontext
from dataclasses import dataclass

from harness.console.units import plural
from harness.gpus.probe import energy_joules
from harness.gpus.reservation import Reservation
from harness.host.cache import Cache
from harness.host.pins import refuse_if_changed
from harness.launch.failures import Crash
from harness.launch.launcher import Launcher
from harness.launch.request import Request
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

    def run(self, start_step: int) -> None:
        owner, restarts = self.launcher.owner, self.request.restarts
        for restart in range(1, restarts + 1):
            try:
                return self._launch(start_step)
            except Crash as crash:
                owner.interruptions.raise_if_asked()
                owner.reporter.note(f"Restart {restart} of {restarts}, because {crash.problem}")
                self.journal.begin_again()
                start_step = newest_intact_checkpoint(owner.run, self.journal.receipt.invocation, owner.reporter)
        return self._launch(start_step)

    def _launch(self, start_step: int) -> None:
        request, journal, replay = self.request, self.journal, self.request.replay
        run, reporter = journal.run, self.launcher.owner.reporter
        refuse_if_changed(self.inputs.model_files)
        is_recorded = run.node == 0 and not replay
        if is_recorded:
            rewind(run, start_step, reporter)
        journal.attempt.start_step = start_step
        job = make_job(request, journal, self.inputs.model_files, start_step)
        self.launcher.owner.peers.agree("start", {})
        self._announce(start_step, job.last_step or journal.steps_planned)

        journal.has_launched = True
        paths = self.inputs.paths
        if replay and replay.checkpoint:
            paths["checkpoint"] = replay.checkpoint
        if not replay and (reference := find_reference(journal, self.inputs, self.cache)):
            reporter.note("The reference's log-probabilities come from the cache.")
            paths["reference"] = reference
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
        updates = plural(last_step - start_step, "more update" if start_step else "update")
        reporter.note(f"Training for {updates} on {devices}, in the {self.launcher.runtime.name} runtime")
        reporter.stage("Starting the ranks" if journal.run.node == 0 else "Training; node 0 shows the progress")
