"""Reserves devices for models that are used as they are, and launches a job that scores, serves or generates."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import replace
from functools import cached_property
from itertools import chain, repeat
from pathlib import Path

from core.base.errors import BadInput
from core.kinds import KINDS, RM, SFT, Kind
from core.protocol.calls import Moment
from core.protocol.findings import ModelFacts
from core.protocol.job import (
    AnswerJob,
    EnsembleRule,
    GenerateJob,
    InferenceJob,
    ScoreJob,
    Scoring,
    ServeJob,
    Serving,
    by_model,
    scorer_folder,
)
from core.protocol.scores import CHUNK_ROWS, ROWS_NAME, Responses, Scored
from core.recipe.schema import Recipe
from core.rows.sample import Sample, read_samples
from core.stored.evidence import ErrorRates
from harness.estimates.fit import CACHE_STEP
from harness.estimates.inference import Models, bytes_on_each, cache_for_generating, resolve_stage
from harness.estimates.model_facts import model_facts, note_facts
from harness.estimates.needs import CUDA_AND_NCCL_BYTES, weight_size
from harness.host.input_files import InputFile, in_folder
from harness.host.machine import cpu_has_bf16
from harness.inference.asking import Ask, Asker, Result
from harness.inference.kept_results import KeptResults, identity_of, result_files
from harness.inference.outside_scores import calls_for, scoring_outside
from harness.inputs.model import shared_stack
from harness.inputs.scorers import VerifiedModel, open_policy
from harness.inputs.signals import Ensemble, VerifiedSignal, is_outside, open_ensemble
from harness.launch.gpus import Reservation
from harness.launch.launcher import Launcher
from harness.launch.options import DeviceOptions, ModelOptions, ScoringOptions
from harness.launch.placement import gpu_host_for, note_slow_bf16, place
from harness.launch.session import Session
from harness.provenance.checkpoint_models import convert_checkpoints
from harness.report.terminal import plural
from harness.signals.broker import answering
from harness.signals.opening import open_outside, try_out
from harness.signals.outside import Outside

TRIAL_RESPONSES = 8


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
        self.convert_checkpoints(name for part in recipe.parts for name in part.signals)

    def convert_checkpoints(self, names: Iterable[str]) -> None:
        convert_checkpoints(names, self.recipe.model.base, self._devices, self.session)

    @property
    @abstractmethod
    def models(self) -> dict[int, VerifiedModel]:
        """Those that the trainer loads, each by its place among the job's members."""

    @property
    def members(self) -> list[VerifiedModel]:
        return list(self.models.values())

    @property
    def reads_columns(self) -> bool:
        return False

    @property
    def is_multimodal(self) -> bool:
        return all(model.is_multimodal for model in self.members)

    @cached_property
    def launcher(self) -> Launcher:
        configs = {each.name: each.config for each in self.members}
        stack = shared_stack(self.recipe.model, configs, self.session.reporter)
        return self.session.launcher(self._placement, stack, gpu_host_for(self.recipe))

    def _inspect(self, kinds: Iterable[Kind]) -> list[ModelFacts]:
        """Settles the precision, and returns the facts of each model, taken as one of its kind."""
        session, stack = self.session, self.launcher.runtime.stack
        needs_fp32 = any(model.metadata and model.metadata.precision == "fp32" for model in self.members)
        usual = "bf16" if not needs_fp32 and (self.recipe.compute.gpus or cpu_has_bf16()) else "fp32"
        self.recipe = self.recipe.changed("train", precision=self._precision or usual)
        note_slow_bf16(self.recipe, "--precision fp32", session.reporter)
        facts = []
        for model, kind in zip(self.members, kinds, strict=False):
            recipe = self.recipe.changed("model", source=model.name)
            facts.append(model_facts(kind, recipe, model.config, stack, lambda: self.launcher, session.cache))
            note_facts(facts[-1], model.name, session.reporter)
        return facts

    def _place(self, facts: Iterable[ModelFacts], at_once: bool, cached: int = 0) -> Models:
        """Settles whether the models are sharded over the ranks, and returns each with the bytes of its weights."""
        size, asked = self.bits / 8 if self.bits else weight_size(self.recipe), self.recipe.compute.zero_stage
        models = [(each.shape, size * each.shape.parameters) for each in facts]
        gpus = self._placement.gpu_requirements(self.recipe)
        self.recipe = resolve_stage(
            self.recipe, models, gpus, at_once=at_once, is_quantized=bool(self.bits), cached=cached
        )
        if self.recipe.compute.is_sharded and asked == "auto":
            self.session.reporter.note("ZeRO-3 shards the weights, as `auto` chose: whole ones would not fit.")
        return models

    def _run(
        self,
        job: InferenceJob,
        inputs: dict[str, Path],
        needed: float,
        doing: str,
        published: tuple[str, int] | None = None,
    ) -> None:
        with self.launcher.reserve(self.recipe, int(CUDA_AND_NCCL_BYTES + needed)) as devices:
            files: dict[str, Path | InputFile] = {**inputs}
            for index, model in self.models.items():
                files |= in_folder(scorer_folder("model", index), model.files)
            where = f"on {devices.names or 'the CPU'}, in {self.recipe.train.precision}"
            where += ", sharded" * self.recipe.compute.is_sharded
            trained_in = {model.metadata.precision for model in self.members if model.metadata}
            if other := trained_in - {self.recipe.train.precision}:
                where += f" (trained in {min(other)}, which rounds differently)"
            self.session.reporter.stage(
                f"{doing} {plural(len(self.members), 'model')} {where}" if self.members else "Starting"
            )
            with self._keeping(job, inputs, devices):
                self.launcher.run(job, files, devices, published)

    def _keeping(
        self, job: InferenceJob, inputs: dict[str, Path], devices: Reservation
    ) -> AbstractContextManager[None]:
        if isinstance(job, ServeJob | AnswerJob):
            return nullcontext()
        results = result_files(job, self.session.run)
        if self.kept:
            return self.kept.continuing(identity_of(job, inputs["data"], devices, self.launcher), results)
        for file in chain(*results):  # the trainer would take an earlier job's results for this one's
            file.path.unlink(missing_ok=True)
        return nullcontext()


def _meaning(kind: Kind) -> str:
    return f"a {kind.title.lower()} ({kind}: higher is {'more harmful' if kind.higher_is_worse else 'better'})"


class ScorerLauncher(ModelLauncher):
    """Scores staged rows, or serves scores."""

    def __init__(
        self, session: Session, recipe: Recipe, options: ScoringOptions, devices: DeviceOptions, names: Collection[str]
    ) -> None:
        """`names` has all the signals that will be added. If none is a model, it takes no GPU."""
        if names and all(map(is_outside, names)):
            devices = replace(devices, gpus=None, gpu_ids=None, cpu_ranks=1)
        super().__init__(session, recipe, options, devices)
        self.options = options
        self.ensembles: list[Ensemble] = []
        self.assumed_kinds: dict[str, str] = {}
        """By name, the kind that each model is taken for, if it records none and the user gave none."""

    def add_ensemble(self, names: list[str], kind: Kind | None) -> int:
        """Verifies the models' files, and returns the ensemble's position in `ensembles`."""
        options = self.options
        if not math.isfinite(options.uncertainty_weight):
            raise BadInput(
                f"--uncertainty-weight is {options.uncertainty_weight}.", "Give a finite number.", cause="not_finite"
            )
        self.convert_checkpoints(names)
        rule = EnsembleRule(
            method=options.ensemble or "mean", uncertainty_weight=options.uncertainty_weight, seed=options.seed
        )
        ensemble = open_ensemble(names, kind, rule, options.normalize, self.recipe.model.base, self.session.reporter)
        if kind is None:
            self.assumed_kinds |= {each.name: ensemble.kind.name for each in ensemble.signals if not each.kind}
        self.ensembles.append(ensemble)
        return len(self.ensembles) - 1

    def describe_assumed_kinds(self) -> list[str]:
        """Returns a sentence for each of `assumed_kinds`, to show with the result."""
        first = {each.name for each in self.ensembles[0].signals}  # --kind is about these alone
        return [
            f"{name} does not record its kind, and is assumed to be {_meaning(KINDS[kind])}."
            + (" Say which it is with --kind rm or --kind cm." if name in first else "")
            for name, kind in self.assumed_kinds.items()
        ]

    def error_rates(self, ensemble: int) -> list[ErrorRates]:
        return [member.error_rates for member in self.ensembles[ensemble].members]

    @property
    def signals(self) -> list[VerifiedSignal]:
        return [signal for ensemble in self.ensembles for signal in ensemble.signals]

    @property
    def models(self) -> dict[int, VerifiedModel]:
        signals = self.signals
        firsts = (min(group) for group in by_model({at: each.member for at, each in enumerate(signals)}))
        return {at: model for at in firsts if (model := signals[at].model)}

    @property
    def reads_columns(self) -> bool:
        return any(each.found.parsed.reads_columns for each in self.signals)

    def score(self, staged: Path, rows: int, columns: list[str]) -> Iterator[tuple[Sample, list[list[Scored]]]]:
        """Yields each staged row with its scores, by ensemble and then by member. `columns` are all the rows' own."""
        if not rows:
            return iter(())
        with ExitStack() as started:
            outside, has_models = self._tried_outside(started, staged, columns), bool(self.models)
            with scoring_outside(outside, staged, rows, self.session, has_models):
                if has_models:
                    scoring, needed = self._scoring(at_once=False)
                    job = ScoreJob(recipe=self.recipe, scoring=scoring, rows=rows)
                    self._run(job, {"data": staged}, needed, f"Scoring {plural(rows, 'row')} with")
                else:
                    self.session.reporter.stage(f"Scoring {plural(rows, 'row')}")
        return self._results(staged)

    def converse(self, staged: Path, columns: list[str], dialogue: Callable[[Ask], Result]) -> Result:
        """Lets `dialogue` have any responses to the staged rows scored, as often as it likes."""
        with ExitStack() as started:
            outside = self._tried_outside(started, staged, columns)
            asker = Asker(self.session, staged, outside, self.recipe.compute.ranks_per_node)
            if not self.models:
                return dialogue(asker.ask)
            scoring, needed = self._scoring(at_once=True)
            with asker.beside_trainer(dialogue) as result:
                self._run(AnswerJob(recipe=self.recipe, scoring=scoring), {"data": staged}, needed, "Loading")
            return result.result()

    def serve(self, serving: Serving, published: tuple[str, int]) -> None:
        with ExitStack() as started:
            outside = self._start_outside(started, serving.replicas, [])
            scoring, needed = self._scoring(at_once=True)
            if self.recipe.compute.is_sharded:  # the other ranks only lend their shards
                serving = serving.model_copy(update={"replicas": 1})
            job = ServeJob(recipe=self.recipe, scoring=scoring, serving=serving)
            by_folder = {scorer_folder("model", at): signal for at, (_, signal) in outside.items()}
            with answering(self.session.run, by_folder, None):
                self._run(job, {}, needed, "Loading", published)

    def _tried_outside(self, started: ExitStack, staged: Path, columns: list[str]) -> dict[int, tuple[str, Outside]]:
        """If there are models too, a faulty outside signal is found before they take a GPU."""
        outside = self._start_outside(started, 1, columns)
        if self.models:
            for name, signal in outside.values():
                try_out(name, signal, next(calls_for(staged, TRIAL_RESPONSES)), Moment())
        return outside

    def _start_outside(self, started: ExitStack, ranks: int, columns: list[str]) -> dict[int, tuple[str, Outside]]:
        """Returns each outside signal with its name, by its place among the members."""
        are_costs = [ensemble.rule.is_cost for ensemble in self.ensembles for _ in ensemble.signals]
        seconds, found = self.recipe.compute.signal_seconds, {}
        for at, (signal, is_cost) in enumerate(zip(self.signals, are_costs, strict=True)):
            if not signal.model:
                found[at] = (
                    signal.name,
                    started.enter_context(closing(open_outside(signal.found, is_cost, seconds, ranks, columns))),
                )
        return found

    def _scoring(self, at_once: bool) -> tuple[Scoring, float]:
        """Settles whether the models are sharded, and also returns the bytes that each GPU needs for them."""
        members, places = [member for ensemble in self.ensembles for member in ensemble.members], self.models
        facts = dict(zip(places, self._inspect(SFT if members[at].judge else RM for at in places), strict=True))
        scoring = Scoring(
            members=[
                member.model_copy(update={"computation": facts[at].computation}) if at in facts else member
                for at, member in enumerate(members)
            ],
            ensemble=self.ensembles[0].rule,
            bits=self.bits,
            max_length=self.recipe.data.max_length,
            checks_probes=not self.options.skip_probes,
        )
        if not facts:
            self.recipe = self.recipe.changed("compute", zero_stage=2)
            return scoring, 0
        models = self._place(facts.values(), at_once)
        return scoring, bytes_on_each(self.recipe, models, at_once)

    def _results(self, staged: Path) -> Iterator[tuple[Sample, list[list[Scored]]]]:
        run, ranks = self.session.run, self.recipe.compute.ranks_per_node
        with ExitStack() as files:
            by_member = [
                [files.enter_context(run.scores_of(at, rank).open("rb")) for rank in range(ranks if each.model else 1)]
                for at, each in enumerate(self.signals)
            ]
            for index, sample in enumerate(read_samples(staged / ROWS_NAME)):
                lines = (own[index // CHUNK_ROWS % len(own)].readline() for own in by_member)
                scored = map(Scored.model_validate_json, lines)
                yield sample, [[next(scored) for _ in ensemble.members] for ensemble in self.ensembles]


class PolicyLauncher(ModelLauncher):
    """Answers staged prompts."""

    def __init__(self, session: Session, recipe: Recipe, options: ModelOptions, devices: DeviceOptions) -> None:
        settings = recipe.generation
        if problem := settings.contradiction:
            raise BadInput(problem, cause="contradictory_keys")
        super().__init__(session, recipe.changed("generation", responses=settings.responses or 1), options, devices)
        self._policies: list[VerifiedModel] = []

    def add(self, name: str) -> None:
        self.convert_checkpoints([name])
        self._policies.append(open_policy(name, self.recipe.model.base, self.session.reporter))

    @property
    def models(self) -> dict[int, VerifiedModel]:
        return dict(enumerate(self._policies))

    def generate(self, staged: Path, rows: int, seed: int) -> Iterator[tuple[Sample, list[Responses]]]:
        """Yields each staged row with each policy's responses."""
        if not rows:
            return iter(())
        facts, settings = self._inspect(repeat(SFT)), self.recipe.generation
        members = [
            policy.member.model_copy(update={"computation": own.computation})
            for policy, own in zip(self._policies, facts, strict=True)
        ]
        cached = min(self.recipe.compute.max_cache_tokens, rows * (settings.responses or 1) * settings.max_new_tokens)
        is_auto = self.recipe.compute.cache_tokens == "auto"
        policies = self._place(facts, at_once=False, cached=CACHE_STEP if is_auto else cached)
        if is_auto:
            cached = cache_for_generating(self.recipe, policies, rows, self._placement.gpu_requirements(self.recipe))
            self.recipe = self.recipe.changed("compute", cache_tokens=cached)
        job = GenerateJob(recipe=self.recipe, policies=members, seed=seed, rows=rows, bits=self.bits)
        needed = bytes_on_each(self.recipe, policies, False, cached)
        doing = f"Generating {plural(settings.responses or 1, 'response')} to each of {plural(rows, 'prompt')} with"
        self._run(job, {"data": staged}, needed, doing)
        return self._results(staged)

    def _results(self, staged: Path) -> Iterator[tuple[Sample, list[Responses]]]:
        ranks, run = self.recipe.compute.ranks_per_node, self.session.run
        with ExitStack() as files:
            by_rank = [
                [files.enter_context(run.responses_of(index, rank).open("rb")) for index in range(len(self._policies))]
                for rank in range(ranks)
            ]
            for row, sample in enumerate(read_samples(staged / ROWS_NAME)):
                yield sample, [Responses.model_validate_json(file.readline()) for file in by_rank[row % ranks]]
