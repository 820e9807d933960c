"""Reserves devices and launches a job that scores staged rows, or serves scores, with the given models."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

from core.data.rows import Sample, read_samples
from core.protocol.ensembles import EnsembleRule
from core.protocol.inspection import ModelFacts
from core.protocol.job import Job, Scoring, Serving
from core.protocol.scores import CHUNK_ROWS, ROWS_NAME, Scored
from core.recipe.schema import Recipe
from harness.console.units import plural
from harness.estimates.model_facts import model_facts, note_facts
from harness.estimates.needs import CUDA_AND_NCCL_BYTES, weight_size
from harness.host.input_files import InputFile, in_folder
from harness.host.stacks import STACKS
from harness.inputs.model import choose_stack
from harness.launch.launcher import Launcher
from harness.launch.options import DeviceOptions
from harness.launch.placement import gpu_host_for, note_slow_bf16, place
from harness.launch.session import Session
from harness.scoring.models import Ensemble, ScorerFiles, open_ensemble
from harness.scoring.options import ScoringOptions


class Scorers:
    def __init__(self, session: Session, recipe: Recipe, options: ScoringOptions, devices: DeviceOptions) -> None:
        """Checks the devices first, so that a busy GPU is refused before any weights are hashed."""
        self.session, self.options = session, options
        self.recipe, self._placement = place(
            recipe.changed("train", precision=options.precision or "bf16"), devices, session.reporter
        )
        self._placement.check_available(self.recipe)
        self.ensembles: list[Ensemble] = []

    def add_ensemble(self, names: list[str], kind: str | None) -> int:
        """Verifies the models' files, and returns the ensemble's position in `ensembles`."""
        options = self.options
        rule = EnsembleRule(
            method=options.ensemble or "mean", uncertainty_weight=options.uncertainty_weight, seed=options.seed
        )
        self.ensembles.append(
            open_ensemble(names, kind, rule, options.normalize, self.recipe.model.base, self.session.reporter)
        )
        return len(self.ensembles) - 1

    @property
    def members(self) -> list[ScorerFiles]:
        return [scorer for ensemble in self.ensembles for scorer in ensemble.scorers]

    @property
    def is_multimodal(self) -> bool:
        return all(scorer.is_multimodal for scorer in self.members)

    @cached_property
    def launcher(self) -> Launcher:
        """All the models run on one stack. If any needs the newer one, they all get it, since it has every type."""
        reporter, settings = self.session.reporter, self.recipe.model
        stacks = {
            each.name: choose_stack(settings.model_copy(update={"source": each.name}), each.config, reporter)
            for each in self.members
        }
        stack = max(stacks.values(), key=list(STACKS.values()).index)
        if others := [name for name, own in stacks.items() if own != stack]:
            reporter.note(f"The models share one stack, so it also runs {', '.join(others)}.")
        return self.session.launcher(self._placement, stack, gpu_host_for(self.recipe))

    def _facts_of(self, scorer: ScorerFiles) -> ModelFacts:
        recipe, session = self.recipe.changed("model", source=scorer.name), self.session
        facts = model_facts(
            "rm", recipe, scorer.config, self.launcher.runtime.stack, lambda: self.launcher, session.cache
        )
        note_facts(facts, scorer.name, session.reporter)
        return facts

    def score(self, staged: Path, rows: int) -> Iterator[tuple[Sample, list[list[Scored]]]]:
        """Yields each staged row with its scores, by ensemble and then by member."""
        if rows:
            self.launch({"data": staged}, rows=rows)
        return self._results(staged) if rows else iter(())

    def launch(
        self,
        inputs: dict[str, Path],
        rows: int = 0,
        serving: Serving | None = None,
        published: tuple[str, int] | None = None,
    ) -> None:
        launcher, scorers, options, reporter = self.launcher, self.members, self.options, self.session.reporter
        trained_in = next((scorer.metadata.precision for scorer in scorers if scorer.metadata), "bf16")
        recipe = self.recipe = self.recipe.changed(
            "train", precision=options.precision or (trained_in if self.recipe.compute.gpus else "fp32")
        )
        note_slow_bf16(recipe, "--precision fp32", reporter)
        facts = list(map(self._facts_of, scorers))
        members = (member for ensemble in self.ensembles for member in ensemble.members)
        scoring = Scoring(
            members=[
                member.model_copy(update={"computation": own.computation})
                for member, own in zip(members, facts, strict=True)
            ],
            ensemble=self.ensembles[0].rule,
            bits=int(options.bits) if options.bits else None,
            max_length=recipe.data.max_length,
            checks_probes=not options.skip_probes,
            rows=rows,
            serving=serving,
        )
        size = int(options.bits) / 8 if options.bits else weight_size(recipe)
        weights = [size * (each.shape.trainable + each.shape.frozen) for each in facts]
        needed = int(CUDA_AND_NCCL_BYTES + (sum(weights) if serving else max(weights)))
        with launcher.reserve(recipe, needed) as devices:
            files: dict[str, Path | InputFile] = {**inputs}
            for index, scorer in enumerate(scorers):
                files |= in_folder(f"model-{index}", scorer.files)
            what = f"Scoring {plural(rows, 'row')} with" if rows else "Loading"
            where = devices.names or "the CPU"
            reporter.stage(f"{what} {plural(len(scorers), 'model')} on {where}, in {recipe.train.precision}")
            launcher.run("score", Job(kind="rm", recipe=recipe, scoring=scoring), files, devices, published)

    def _results(self, staged: Path) -> Iterator[tuple[Sample, list[list[Scored]]]]:
        ranks, count = self.recipe.compute.ranks_per_node, sum(len(ensemble.members) for ensemble in self.ensembles)
        with ExitStack() as files:
            paths = [[self.session.run.scores_of(member, rank) for member in range(count)] for rank in range(ranks)]
            by_rank = [[files.enter_context(path.open("rb")) for path in rank_paths] for rank_paths in paths]
            for index, sample in enumerate(read_samples(staged / ROWS_NAME)):
                scored = (Scored.model_validate_json(file.readline()) for file in by_rank[index // CHUNK_ROWS % ranks])
                yield sample, [[next(scored) for _ in ensemble.members] for ensemble in self.ensembles]
