"""The way through a run, in order. No GPU is held until all that can be checked without one has passed."""

from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

from core.data.reader import SampleReader
from core.data.schedule import Schedule
from core.protocol.job import SPLITS, Job
from core.protocol.run_folder import BUILT_MODEL, RunFolder
from core.recipe.schema import TINY_MODEL
from core.recipe.sources import with_logical_names
from harness.console.reporter import EventReporter, plural
from harness.data.staging import GatheredData, gather_data, gather_model, open_built_model
from harness.data.tokenization import (
    Prepared,
    model_inputs,
    prepare,
    probe_environment,
    refuse_unusable_data,
    report_rows,
)
from harness.estimates.fit import refuse_what_cannot_fit
from harness.estimates.needs import Workload
from harness.gpus.probe import energy_joules
from harness.gpus.reservation import Reservation, reserve
from harness.host.cache import Cache, cache_key
from harness.host.pins import InputFile, refuse_if_changed
from harness.host.signals import Interruptions
from harness.host.source import stage_source
from harness.inputs.model import BaseModel, config_of, open_model
from harness.launch.failures import Crash
from harness.launch.launcher import Launcher
from harness.launch.nodes import Peers
from harness.launch.request import Request
from harness.receipts.run_files import count_steps
from harness.runtimes.base import Launch
from harness.runtimes.registry import open_runtime
from harness.training.facts import describe_data, describe_devices
from harness.training.journal import Journal
from harness.training.preflight import refuse_wrong_base
from harness.training.resume.checks import check_environment, check_inputs, check_rows, note_what_may_change_bits
from harness.training.resume.rewind import newest_whole_checkpoint, rewind
from harness.training.tracking import tracking


class Stages:
    cache: Cache
    data: GatheredData
    prepared: Prepared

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
        with Cache(self.run.work, self.reporter) as self.cache:
            self._carry_out()

    def _carry_out(self) -> None:
        request, journal, reporter = self.request, self.journal, self.reporter
        config = config_of(journal.recipe.model, reporter)
        refuse_wrong_base(request, config)
        refuse_what_cannot_fit(request, config, Workload.smallest(), self.run.root)
        model = None if journal.recipe.model.source == TINY_MODEL else open_model(journal.recipe.model, reporter)
        self._gather_data(is_multimodal="vision_config" in config)
        if model:
            self._gather_model(model)

        needs_gpus = request.wanted_gpus.count > 0
        runtime, fallback = open_runtime(request.runtime, self.source, request.allow_unpinned, reporter, needs_gpus)
        journal.node.runtime = runtime.describe() | {
            "fallback_reason": fallback,
            "allow_unpinned": request.allow_unpinned,
        }
        launcher = Launcher(runtime, self.peers, self.interruptions, reporter)
        self._prepare(launcher)
        if not model:
            self._gather_model(open_built_model(self.prepared.folder / BUILT_MODEL, journal.recipe.model, reporter))
        start_step = newest_whole_checkpoint(self.run, journal.receipt.invocation, reporter) if request.resumes else 0
        start_step = request.replay.start_step if request.replay else start_step
        self.peers.agree("inputs", self._inputs_and_environment() | {"the step to start from": start_step})

        if start_step < self._steps() == count_steps(self.run) and self.run.model.is_dir():
            reporter.note("The model was already saved, whole. Only the receipt is missing.")
            journal.attempt.start_step = self._steps()
            return journal.begin()
        gpu_bytes = self._fit(config, start_step)

        with reserve(replace(request.wanted_gpus, memory_bytes=gpu_bytes), request.wait, reporter) as reservation:
            devices = {"GPUs": [gpu.name for gpu in reservation.gpus], "driver": reservation.driver}
            self.peers.agree("devices", devices | {"compute.recompute_layers": journal.recipe.compute.recomputed})
            journal.node.declared = describe_devices(reservation, journal.recipe.compute.ranks_per_node)
            journal.attempt.start_step = start_step
            if request.resumes:
                note_what_may_change_bits(journal, start_step, reporter)
                journal.begin()
            return self._train_with_restarts(launcher, reservation, start_step)

    def _steps(self) -> int:
        return self.journal.receipt.record.steps_planned or 0

    def _gather_data(self, is_multimodal: bool) -> None:
        journal = self.journal
        reader = SampleReader(self.request.kind, journal.recipe, is_multimodal)
        data = self.data = gather_data(reader, self.run.work, self.cache, self.reporter)
        for folder, by_split in (("data", data.files), ("pictures", data.images)):
            for split, files in by_split.items():
                journal.add_inputs(f"{folder}/{split}", files)
            check_inputs(journal, folder)
        refuse_unusable_data(data.staged, None, journal.recipe)
        journal.recipe = journal.recipe.changed("data", revision=data.revision)
        journal.recipe = journal.recipe.changed("loss", safety_labels=data.staged.safety_labels)

    def _gather_model(self, model: BaseModel) -> None:
        journal = self.journal
        self.model_files = gather_model(model, self.reporter)
        journal.add_inputs("base-model", self.model_files)
        check_inputs(journal, "base-model")
        journal.receipt.record.parent = journal.receipt.record.parent or model.parent
        journal.recipe = journal.recipe.changed("model", revision=model.place.revision)

    def _prepare(self, launcher: Launcher) -> None:
        journal, job, staged = self.journal, self._job(), self.data.staged
        assert journal.node.runtime is not None
        environment = probe_environment(launcher, job, self.run).model_dump(exclude={"format_version"})
        journal.node.runtime |= environment
        check_environment(journal, self.request.allow_changed_environment)
        self.prepared = prepare(launcher, job, self.run, self.data, self.model_files, self.cache, environment)
        preparation = self.prepared.preparation
        refuse_unusable_data(staged, preparation, journal.recipe)
        journal.receipt.record.data = describe_data(staged, preparation, journal.recipe)
        journal.receipt.record.steps_planned = Schedule(journal.recipe, preparation.splits["train"].counts.used).steps
        check_rows(journal)
        report_rows(staged, preparation, journal.recipe, self.reporter)

    def _fit(self, config: dict[str, Any], start_step: int) -> int:
        """Fixes the layers to recompute in the recipe, and returns the memory that each GPU must have."""
        journal, workload = self.journal, Workload.of_preparation(self.prepared.preparation)
        layers, gpu_bytes = refuse_what_cannot_fit(self.request, config, workload, self.run.root, start_step)
        if layers != journal.recipe.compute.recomputed:
            self.reporter.note(f"To fit in memory, the activations of {plural(layers, 'layer')} are recomputed.")
        journal.recipe = journal.recipe.changed("compute", recompute_layers=layers)
        journal.attempt.compute["recompute_layers"] = layers
        return gpu_bytes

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
        is_recorded = self.run.node == 0 and not request.replay
        if is_recorded:
            rewind(self.run, start_step, self.reporter)
        if len(journal.receipt.record.attempts) > 1:
            anew = "There is no whole checkpoint, so training starts again from step 0"
            self.reporter.note(f"Resuming after step {start_step:,}" if start_step else anew)
        journal.attempt.start_step = start_step
        journal.write()
        self.peers.agree("start", {})
        devices = ", ".join(f"GPU {gpu.index}" for gpu in reservation.gpus)
        devices = devices or plural(journal.recipe.compute.ranks_per_node, "CPU rank")
        devices += f" of each of {request.cluster.nodes} nodes" if request.cluster.nodes > 1 else ""
        last_step = request.replay.last_step if request.replay else None
        updates = plural((last_step or self._steps()) - start_step, "more update" if start_step else "update")
        self.reporter.note(f"Training for {updates} on {devices}, in the {journal.node.runtime['name']} runtime")
        self.reporter.stage("Starting the ranks" if self.run.node == 0 else "Training; node 0 shows the progress")

        self.has_launched = True
        inputs = {"data": self.data.folder, "tokens": self.prepared.folder, **model_inputs(self.model_files)}
        if request.replay and request.replay.checkpoint:
            inputs["checkpoint"] = request.replay.checkpoint
        if request.kind == "dpo" and not request.replay and (reference := self.cache.find(self._reference_key())):
            self.reporter.note("The reference's log-probabilities come from the cache.")
            inputs["reference"] = reference
        launch = Launch(
            "train", self.run, inputs, reservation.uuids, reservation.lock_descriptors, request.cluster.nodes > 1
        )
        job = self._job(gpu_uuids=reservation.uuids, start_step=start_step, last_step=last_step)
        meters = energy_joules(reservation.gpus)
        try:
            with tracking(self.run, journal.receipt, request.wandb, self.reporter) if is_recorded else nullcontext():
                launcher.run(job, launch)
        finally:
            journal.note_observations()
            journal.note_energy(meters, energy_joules(reservation.gpus))
            if any(self.run.reference.glob("*.json")):
                with suppress(OSError):  # a full cache must not fail a run that has trained
                    self.cache.adopt(self._reference_key(), self.run.reference)

    def _reference_key(self) -> str:
        """All that could change one bit of the reference's numbers, and not the rate, the loss or the epochs."""
        recipe, attempt = self.journal.recipe, self.journal.attempt
        first_epoch = Schedule(recipe, self.prepared.preparation.splits["train"].counts.used).steps_per_epoch
        batches = recipe.train.seed, recipe.train.batch_rows, min(first_epoch, self._steps())
        network = [file.sha256 for file in self.model_files], recipe.train.precision, recipe.lora.quantize
        return cache_key("reference", self.prepared.key, batches, network, attempt.execution(), attempt.environment())

    def _job(self, **details: Any) -> Job:
        self.journal.write()
        return Job(
            kind=self.request.kind,
            recipe=self.journal.receipt.recipe,
            cluster=self.request.cluster,
            allow_unpinned=self.request.allow_unpinned,
            invocation=self.journal.receipt.invocation,
            base_model={file.name: file.sha256 for file in self.model_files},
            builds_model=self.journal.recipe.model.source == TINY_MODEL,
            **details,
        )

    def _inputs_and_environment(self) -> dict[str, Any]:
        journal = self.journal
        assert journal.receipt.record.data is not None
        return {
            "kind": self.request.kind,
            "--nodes": self.request.cluster.nodes,
            **with_logical_names(journal.recipe).by_key(),
            **journal.receipt.input_hashes,
            **{f"the {split} rows": journal.receipt.record.data[split]["sha256"] for split in SPLITS},
            **journal.attempt.environment(),
        }
