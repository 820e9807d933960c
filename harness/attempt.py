"""The way through a run, in order. No GPU is held until all that can be checked without one has passed."""

from dataclasses import replace
from typing import Any

from harness.failures import Crash
from harness.gathering import gather_data, gather_model, open_built_model
from harness.gpus.probe import energy_joules
from harness.gpus.reserving import Reservation, reserve
from harness.inputs.model import BaseModel, config_of, open_model
from harness.inputs.pins import InputFile, refuse_if_changed
from harness.interruptions import Interruptions
from harness.launching import Launcher
from harness.nodes import Peers
from harness.planning.fitting import refuse_what_cannot_fit
from harness.planning.needs import Workload
from harness.receipts.facts import describe_data, describe_devices
from harness.receipts.journal import Journal
from harness.reporting import EventReporter, describe_rows, plural
from harness.request import Request
from harness.resuming.comparing import check_environment, check_inputs, check_rows, note_what_may_change_bits
from harness.resuming.rewinding import newest_whole_checkpoint, rewind
from harness.run_files import count_steps
from harness.runtimes.choosing import open_runtime
from harness.runtimes.interface import Launch, Stage
from harness.source import stage_source
from trainer.data.reading import PairReader
from trainer.data.staging import StagedData
from trainer.hashing import sha256_of_listing
from trainer.job import SPLITS, Job, Preparation
from trainer.recipe.schema import TINY_MODEL
from trainer.recipe.sources import with_logical_names
from trainer.run_folder import RunFolder
from trainer.schedule import Schedule


class Attempt:
    def __init__(self, request: Request, run: RunFolder, reporter: EventReporter, interruptions: Interruptions) -> None:
        self.request, self.run, self.reporter, self.interruptions = request, run, reporter, interruptions
        self.peers = Peers(run.root, request.run_id, request.cluster)
        self.source = stage_source(run.work / "source")
        self.journal = Journal(request, run, self.source)
        self.model_files: list[InputFile] = []
        self.has_launched = False
        if not request.resumes:
            self.journal.begin()

    def carry_out(self) -> None:
        request, journal, reporter = self.request, self.journal, self.reporter
        config = config_of(journal.recipe.model, reporter)
        refuse_what_cannot_fit(request, config, Workload.smallest(), self.run.root)
        model = None if journal.recipe.model.source == TINY_MODEL else open_model(journal.recipe.model, reporter)
        staged = self._gather_data(model_sees="vision_config" in config)
        if model:
            self._gather_model(model)

        needs_gpus = request.wanted_gpus.count > 0
        runtime, fallback = open_runtime(request.runtime, self.source, request.allow_unpinned, reporter, needs_gpus)
        journal.node.runtime = runtime.describe() | {
            "fallback_reason": fallback,
            "allow_unpinned": request.allow_unpinned,
        }
        launcher = Launcher(runtime, self.peers, self.interruptions, reporter)
        preparation = self._prepare(launcher, staged)
        if not model:
            self._gather_model(open_built_model(self.run.built_model, journal.recipe.model, reporter))
        start_step = newest_whole_checkpoint(self.run, journal.receipt.invocation, reporter) if request.resumes else 0
        self.peers.agree("inputs", self._inputs_and_environment() | {"the step to start from": start_step})

        if start_step < self._steps() == count_steps(self.run) and self.run.model.is_dir():
            reporter.note("The model was already saved, whole. Only the receipt is missing.")
            journal.leg.start_step = self._steps()
            return journal.begin()
        gpu_bytes = refuse_what_cannot_fit(request, config, Workload.of(preparation), self.run.root, start_step)

        with reserve(replace(request.wanted_gpus, memory_bytes=gpu_bytes), request.wait, reporter) as reservation:
            self.peers.agree("devices", {"GPUs": [gpu.name for gpu in reservation.gpus], "driver": reservation.driver})
            journal.node.declared = describe_devices(reservation, journal.recipe.compute.ranks_per_node)
            if request.resumes:
                note_what_may_change_bits(journal, start_step, reporter)
                journal.begin()
            return self._train_with_restarts(launcher, reservation, start_step)

    def _steps(self) -> int:
        return self.journal.receipt.record.steps_planned or 0

    def _gather_data(self, model_sees: bool) -> StagedData:
        journal = self.journal
        data = gather_data(
            PairReader(self.request.kind, journal.recipe, model_sees), self.run.staged_data, self.reporter
        )
        for split, files in data.files.items():
            journal.receipt.add_inputs(f"data/{split}", files)
        check_inputs(journal, "data")
        journal.recipe = journal.recipe.changed("data", revision=data.revision)
        journal.recipe = journal.recipe.changed("loss", safety_labels=data.staged.safety_labels)
        return data.staged

    def _gather_model(self, model: BaseModel) -> None:
        journal = self.journal
        self.model_files = gather_model(model, self.reporter)
        journal.receipt.add_inputs("base-model", self.model_files)
        check_inputs(journal, "base-model")
        journal.receipt.record.parent = journal.receipt.record.parent or model.parent
        journal.recipe = journal.recipe.changed("model", revision=model.place.revision)

    def _prepare(self, launcher: Launcher, staged: StagedData) -> Preparation:
        journal = self.journal
        self.reporter.stage("Tokenising")
        launcher.run(self._job(), self._launch("prepare"))
        self.interruptions.raise_if_asked()
        preparation = Preparation.read(self.run.preparation)
        assert journal.node.runtime is not None
        journal.node.runtime |= {"python": preparation.python, "packages_sha256": preparation.packages_sha256}
        journal.receipt.record.data = describe_data(staged, preparation)
        journal.receipt.record.steps_planned = Schedule(journal.recipe, preparation.splits["train"].used).steps
        check_rows(journal)
        check_environment(journal, self.request.allow_changed_environment)
        self.reporter.note(describe_rows(preparation))
        return preparation

    def _train_with_restarts(self, launcher: Launcher, reservation: Reservation, start_step: int) -> None:
        for restart in range(1, self.request.restarts + 1):
            try:
                return self._train(launcher, reservation, start_step)
            except Crash as crash:
                self.interruptions.raise_if_asked()
                self.reporter.note(f"Restart {restart} of {self.request.restarts}, because {crash.problem}")
                self.journal.begin_again()
                start_step = newest_whole_checkpoint(self.run, self.journal.receipt.invocation, self.reporter)
        return self._train(launcher, reservation, start_step)

    def _train(self, launcher: Launcher, reservation: Reservation, start_step: int) -> None:
        request, journal = self.request, self.journal
        assert journal.node.runtime is not None
        refuse_if_changed(self.model_files)
        if self.run.node == 0:
            rewind(self.run, start_step, self.reporter)
        if len(journal.receipt.record.legs) > 1:
            anew = "There is no whole checkpoint, so training starts again from step 0"
            self.reporter.note(f"Resuming after step {start_step:,}" if start_step else anew)
        journal.leg.start_step = start_step
        journal.write()
        self.peers.agree("start", {})
        devices = ", ".join(f"GPU {gpu.index}" for gpu in reservation.gpus)
        devices = devices or plural(journal.recipe.compute.ranks_per_node, "CPU rank")
        devices += f" of each of {request.cluster.nodes} nodes" if request.cluster.nodes > 1 else ""
        updates = plural(self._steps() - start_step, "more update" if start_step else "update")
        self.reporter.note(f"Training for {updates} on {devices}, in the {journal.node.runtime['name']} runtime")
        self.reporter.stage("Starting the ranks" if self.run.node == 0 else "Training; node 0 shows the progress")

        self.has_launched = True
        launch = replace(
            self._launch("train"),
            gpu_uuids=reservation.uuids,
            lock_descriptors=reservation.lock_descriptors,
            needs_network=request.cluster.nodes > 1,
        )
        meters = energy_joules(reservation.gpus)
        try:
            launcher.run(self._job(gpu_uuids=reservation.uuids, start_step=start_step), launch)
        finally:
            journal.note_observations()
            journal.note_energy(meters, energy_joules(reservation.gpus))

    def _job(self, **details: Any) -> Job:
        self.journal.write()
        return Job(
            kind=self.request.kind,
            recipe=self.journal.receipt.recipe,
            cluster=self.request.cluster,
            allow_unpinned=self.request.allow_unpinned,
            invocation=self.journal.receipt.invocation,
            base_model_sha256=sha256_of_listing({file.name: file.sha256 for file in self.model_files}),
            builds_model=self.journal.recipe.model.source == TINY_MODEL,
            **details,
        )

    def _launch(self, stage: Stage) -> Launch:
        model = {f"model/{file.name}": file.path for file in self.model_files}
        return Launch(stage, self.run, {"data": self.run.staged_data, **model})

    def _inputs_and_environment(self) -> dict[str, Any]:
        journal = self.journal
        assert journal.receipt.record.data is not None
        return {
            "kind": self.request.kind,
            "--nodes": self.request.cluster.nodes,
            **with_logical_names(journal.recipe).by_key(),
            **{name: each["digest"]["sha256"] for name, each in journal.receipt.inputs.items()},
            **{f"the {split} rows": journal.receipt.record.data[split]["sha256"] for split in SPLITS},
            **journal.leg.environment(),
        }
