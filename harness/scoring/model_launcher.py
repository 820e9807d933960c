"""Reserves devices for models that are used as they are, and launches a job with them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from itertools import chain
from pathlib import Path

from core.protocol.inspection import ModelFacts
from core.protocol.job import Job
from core.recipe.schema import Kind, Recipe
from harness.console.units import plural
from harness.estimates.model_facts import model_facts, note_facts
from harness.estimates.needs import CUDA_AND_NCCL_BYTES, weight_size
from harness.gpus.reservation import Reservation
from harness.host.input_files import InputFile, in_folder
from harness.inputs.model import shared_stack
from harness.inputs.named_models import VerifiedModel
from harness.inputs.scorers import named_scorers
from harness.launch.launcher import Launcher
from harness.launch.options import DeviceOptions
from harness.launch.placement import gpu_host_for, note_slow_bf16, place
from harness.launch.session import Session
from harness.provenance.checkpoint_models import convert_checkpoints
from harness.scoring.kept_results import KeptResults, identity_of, result_files
from harness.scoring.options import ModelOptions


class ModelLauncher(ABC):
    def __init__(self, session: Session, recipe: Recipe, options: ModelOptions, devices: DeviceOptions) -> None:
        """Checks the devices first, so that a busy GPU is refused before any weights are hashed."""
        self.session, self._precision, self.bits = session, options.precision, int(options.bits or 0) or None
        self.recipe, self._placement = place(
            recipe.changed("train", precision=options.precision or "bf16"), devices, session.reporter
        )
        self._placement.check_available(self.recipe)
        self.kept: KeptResults | None = None
        """If set, a job goes on from the results that are kept there, and adds its own."""
        self._devices = devices
        self.convert_checkpoints(name for names in named_scorers(recipe).values() for name in names)

    def convert_checkpoints(self, names: Iterable[str]) -> None:
        convert_checkpoints(names, self.recipe.model.base, self._devices, self.session)

    @property
    @abstractmethod
    def members(self) -> list[VerifiedModel]: ...

    @property
    def is_multimodal(self) -> bool:
        return all(model.is_multimodal for model in self.members)

    @cached_property
    def launcher(self) -> Launcher:
        configs = {each.name: each.config for each in self.members}
        stack = shared_stack(self.recipe.model, configs, self.session.reporter)
        return self.session.launcher(self._placement, stack, gpu_host_for(self.recipe))

    def _inspect(self, kind: Kind) -> list[ModelFacts]:
        """Settles the precision, and returns the facts of each member."""
        session, stack = self.session, self.launcher.runtime.stack
        trained_in = next((model.metadata.precision for model in self.members if model.metadata), "bf16")
        precision = self._precision or (trained_in if self.recipe.compute.gpus else "fp32")
        self.recipe = self.recipe.changed("train", precision=precision)
        note_slow_bf16(self.recipe, "--precision fp32", session.reporter)
        facts = []
        for model in self.members:
            recipe = self.recipe.changed("model", source=model.name)
            facts.append(model_facts(kind, recipe, model.config, stack, lambda: self.launcher, session.cache))
            note_facts(facts[-1], model.name, session.reporter)
        return facts

    def _weight_bytes(self, facts: ModelFacts) -> float:
        size = self.bits / 8 if self.bits else weight_size(self.recipe)
        return size * (facts.shape.trainable + facts.shape.frozen)

    def _run(
        self, job: Job, inputs: dict[str, Path], needed: float, doing: str, published: tuple[str, int] | None = None
    ) -> None:
        with self.launcher.reserve(self.recipe, int(CUDA_AND_NCCL_BYTES + needed)) as devices:
            files: dict[str, Path | InputFile] = {**inputs}
            for index, model in enumerate(self.members):
                files |= in_folder(f"model-{index}", model.files)
            where = f"on {devices.names or 'the CPU'}, in {self.recipe.train.precision}"
            trained_in = {model.metadata.precision for model in self.members if model.metadata}
            if other := trained_in - {self.recipe.train.precision}:
                where += f" (trained in {min(other)}, which rounds differently)"
            self.session.reporter.stage(f"{doing} {plural(len(self.members), 'model')} {where}")
            with self._keeping(job, inputs, devices):
                self.launcher.run("score", job, files, devices, published)

    def _keeping(self, job: Job, inputs: dict[str, Path], devices: Reservation) -> AbstractContextManager[None]:
        results = result_files(job, self.session.run)
        if self.kept:
            return self.kept.continuing(identity_of(job, inputs["data"], devices, self.launcher), results)
        for file in chain(*results):  # the trainer would take an earlier job's results for this one's
            file.path.unlink(missing_ok=True)
        return nullcontext()
