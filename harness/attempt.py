"""The way through a run, in order. No GPU is held until everything that can be checked without one has passed."""

from pathlib import Path
from typing import Any

from harness.failures import first_cause, oom_kills
from harness.gathering import gather_data, gather_model, open_built_model
from harness.gpus.probe import energy_joules
from harness.gpus.reserving import Reservation, reserve
from harness.inputs.model import BaseModel, open_model
from harness.inputs.pins import InputFile, refuse_if_changed
from harness.interruptions import Interruptions
from harness.nodes import Peers
from harness.receipts.facts import describe_data, describe_devices, describe_host, describe_source
from harness.receipts.record import Leg, NodeRecord, RunRecord, now
from harness.receipts.statement import Receipt
from harness.reporting import EventReporter, plural
from harness.request import Request
from harness.run_files import write_recipe
from harness.runtimes.choosing import open_runtime
from harness.runtimes.interface import Launch, Runtime
from harness.source import stage_source
from trainer.data.staging import StagedData
from trainer.job import SPLITS, Job, Preparation
from trainer.recipe.schema import TINY_MODEL
from trainer.recipe.sources import with_logical_names
from trainer.run_folder import RunFolder
from trainer.schedule import Schedule

POLL_SECONDS = 0.2


class Attempt:
    def __init__(self, request: Request, run: RunFolder, reporter: EventReporter, interruptions: Interruptions) -> None:
        self.request, self.run, self.reporter, self.interruptions = request, run, reporter, interruptions
        self.recipe = request.recipe
        self.peers = Peers(run.root, request.run_id, request.cluster)
        self.source = stage_source(run.work / "source")
        self.node = NodeRecord(node=run.node, host=describe_host())
        leg = Leg(command=request.command, started=now(), source=describe_source(self.source), nodes=[self.node])
        self.receipt = Receipt(request.kind, with_logical_names(self.recipe), RunRecord(legs=[leg]))
        self.model_files: list[InputFile] = []
        self.has_launched = False

    def carry_out(self) -> None:
        request, reporter = self.request, self.reporter
        self.write_records()
        is_built = self.recipe.model.source == TINY_MODEL
        model = None if is_built else open_model(self.recipe.model, reporter)
        staged = self._gather_data()
        if model:
            self._gather_model(model)
        runtime, fallback = open_runtime(request.runtime, self.source, request.allow_unpinned, reporter)
        self.node.runtime = runtime.describe() | {"fallback_reason": fallback, "allow_unpinned": request.allow_unpinned}
        preparation = self._prepare(runtime, staged)
        if is_built:
            self._gather_model(open_built_model(self.run.built_model, self.recipe.model, reporter))
        self.peers.agree("inputs", self._inputs_and_environment(preparation))

        with reserve(request.wanted_gpus, request.wait, reporter) as reservation:
            self.peers.agree("devices", {"GPUs": [gpu.name for gpu in reservation.gpus], "driver": reservation.driver})
            refuse_if_changed(self.model_files)
            self._train(runtime, reservation)

    def write_records(self) -> None:
        self.receipt.recipe = with_logical_names(self.recipe)
        if self.run.node == 0:
            write_recipe(self.run, self.receipt.recipe, self.recipe)
            self.receipt.write(self.run)

    def _gather_data(self) -> StagedData:
        data = gather_data(self.request.kind, self.recipe, self.run.staged_data, self.reporter)
        for split, files in data.files.items():
            self.receipt.add_inputs(f"data/{split}", files)
        self.recipe = self.recipe.changed("data", revision=data.revision)
        self.recipe = self.recipe.changed("loss", safety_labels=data.staged.safety_labels)
        return data.staged

    def _gather_model(self, model: BaseModel) -> None:
        gathered = gather_model(model, self.reporter)
        self.model_files = gathered.files
        self.receipt.add_inputs("base-model", gathered.files)
        self.recipe = self.recipe.changed("model", revision=gathered.revision)

    def _prepare(self, runtime: Runtime, staged: StagedData) -> Preparation:
        self.reporter.stage("Tokenising")
        self._launch(runtime, Launch("prepare", self.run, self._inputs()))
        preparation = Preparation.read(self.run.preparation)
        record = self.receipt.record
        record.data = describe_data(staged, preparation)
        record.steps_planned = Schedule(self.recipe, preparation.splits["train"].used).steps
        self.reporter.note(_describe_rows(preparation))
        return preparation

    def _train(self, runtime: Runtime, reservation: Reservation) -> None:
        request = self.request
        self.node.declared = describe_devices(reservation, self.recipe.compute.ranks_per_node)
        self.write_records()
        devices = ", ".join(f"GPU {gpu.index}" for gpu in reservation.gpus) or plural(request.ranks, "CPU rank")
        steps = self.receipt.record.steps_planned or 0
        assert self.node.runtime is not None
        self.reporter.note(
            f"Training for {plural(steps, 'update')} on {devices}, in the {self.node.runtime['name']} runtime"
        )
        self.has_launched = True
        self.reporter.stage("Starting the ranks")
        launch = Launch(
            "train",
            self.run,
            self._inputs(),
            reservation.uuids,
            reservation.lock_descriptors,
            request.cluster.nodes > 1,
        )
        meters = energy_joules(reservation.gpus)
        try:
            self._launch(runtime, launch)
        finally:
            for gpu, before, after in zip(
                self.node.declared["gpus"], meters, energy_joules(reservation.gpus), strict=True
            ):
                gpu["energy_joules"] = None if before is None or after is None else round(after - before, 3)

    def _launch(self, runtime: Runtime, launch: Launch) -> None:
        request = self.request
        Job(
            kind=request.kind,
            recipe=with_logical_names(self.recipe),
            cluster=request.cluster,
            gpu_uuids=launch.gpu_uuids,
            allow_unpinned=request.allow_unpinned,
        ).write(self.run.job)
        oom_kills_before = oom_kills()
        with self.interruptions.counting(), runtime.start(launch) as wait:
            if launch.stage == "train":
                self.reporter.event("launched")
            while (exit_code := wait(POLL_SECONDS)) is None and not self.interruptions.count:
                self.peers.check()
        if self.interruptions.count and (exit_code != 0 or launch.stage == "prepare"):
            raise KeyboardInterrupt
        if exit_code:
            raise self.peers.blame(first_cause(self.run, exit_code, oom_kills() - oom_kills_before))

    def _inputs(self) -> dict[str, Path]:
        return {"data": self.run.staged_data} | {f"model/{file.name}": file.path for file in self.model_files}

    def _inputs_and_environment(self, preparation: Preparation) -> dict[str, Any]:
        assert self.node.runtime is not None and self.receipt.record.data is not None
        return {
            "kind": self.request.kind,
            "--nodes": self.request.cluster.nodes,
            **with_logical_names(self.recipe).by_key(),
            **{name: each["digest"]["sha256"] for name, each in self.receipt.inputs.items()},
            **{f"the {split} rows": self.receipt.record.data[split]["sha256"] for split in SPLITS},
            "Scorewright's source": self.source.sha256,
            "Python": preparation.python,
            **{key: self.node.runtime.get(key) for key in ("base_image", "allow_unpinned")},
            "runtime": self.node.runtime["name"],
        }


def _describe_rows(preparation: Preparation) -> str:
    parts = []
    for split, purpose in zip(SPLITS, ("to train on", "held out"), strict=True):
        counts = preparation.splits[split]
        reasons = {"too_long": f"over {preparation.max_length:,} tokens", "identical": "with identical responses"}
        changes = [f"dropped {count:,} {reasons[reason]}" for reason, count in counts.dropped.items()]
        changes += [f"truncated {counts.truncated:,}"] if counts.truncated else []
        parts.append(f"{counts.used:,} {purpose}" + (f" ({'; '.join(changes)})" if changes else ""))
    return f"Pairs: {', '.join(parts)}"
