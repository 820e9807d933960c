"""Has a runtime score staged rows with some models, on reserved devices."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from core.architectures.shape import shape_of
from core.base.errors import BadInput
from core.data.rows import Sample, read_samples
from core.protocol.ensembles import EnsembleRule
from core.protocol.job import Job, Scoring, Serving
from core.protocol.scores import CHUNK_ROWS, ROWS_NAME, Scored
from core.recipe.loading import override_recipe
from core.recipe.schema import Recipe
from harness.console.reporter import plural
from harness.data.tokenization import model_inputs
from harness.estimates.needs import CUDA_AND_NCCL_BYTES, weight_size
from harness.gpus.availability import survey
from harness.gpus.reservation import reserve
from harness.gpus.selection import GpusBusy, Wanted, choose
from harness.host.pins import refuse_if_changed
from harness.launch.devices import note_slow_bf16, resolve_devices
from harness.launch.launcher import Launcher
from harness.launch.session import Session
from harness.runtimes.base import Launch
from harness.scoring.models import Ensemble, open_ensemble
from harness.scoring.options import ScoringOptions

KEYS = ("data.columns", "data.max_length", "compute.threads", "compute.micro_batch_tokens", "compute.hang_minutes")


def separate_overrides(arguments: list[str], also: tuple[str, ...] = ()) -> tuple[list[str], Recipe]:
    """The models, and the recipe that the KEY=VALUE arguments among them make."""
    overrides = [each for each in arguments if "=" in each and not Path(each).exists()]
    for key in (each.partition("=")[0] for each in overrides):
        if not key.startswith((*KEYS, *also)):
            raise BadInput(f"{key} is not a key of this command.", f"It takes {', '.join((*KEYS, *also))}.")
    if not (models := [each for each in arguments if each not in overrides]):
        raise BadInput("no model is named.", "Name a run folder, a model folder or a hub id.")
    usual = ["compute.gpus=auto", "compute.cpu_ranks=1", f"data.max_length={2**30}", "loss.sign_weight=0"]
    return models, override_recipe(Recipe().changed("data", eval=None, eval_fraction=0), [*usual, *overrides])


@dataclass
class Scorers:
    session: Session
    recipe: Recipe
    options: ScoringOptions

    def __post_init__(self) -> None:
        """Devices first, so that a busy GPU is refused before any weights are hashed."""
        session = self.session
        self.recipe = self.recipe.changed("train", precision=self.options.precision or "bf16")
        self.recipe, self._named_gpus = resolve_devices(self.recipe, session.options, session.reporter)
        self.ensembles: list[Ensemble] = []
        if self.recipe.compute.gpus:
            try:
                choose(self._wanted(0), survey())
            except GpusBusy:
                if not session.options.wait:
                    raise

    def add_ensemble(self, names: list[str], kind: str | None) -> Ensemble:
        options = self.options
        rule = EnsembleRule(
            method=options.ensemble or "mean", uncertainty_weight=options.uncertainty_weight, seed=options.seed
        )
        self.ensembles.append(open_ensemble(names, kind, rule, options.normalize, self.session.reporter))
        return self.ensembles[-1]

    @property
    def is_multimodal(self) -> bool:
        return all(scorer.is_multimodal for ensemble in self.ensembles for scorer in ensemble.scorers)

    def score(self, staged: Path, rows: int) -> Iterator[tuple[Sample, list[list[Scored]]]]:
        """Each staged row, with what each member of each ensemble made of it."""
        if rows:
            self.launch(self.session.launcher(bool(self.recipe.compute.gpus)), {"data": staged}, rows=rows)
        return self._results(staged) if rows else iter(())

    def launch(
        self,
        launcher: Launcher,
        inputs: dict[str, Path],
        rows: int = 0,
        serving: Serving | None = None,
        published: tuple[str, int] | None = None,
    ) -> None:
        session, options, reporter = self.session, self.options, self.session.reporter
        scorers = [scorer for ensemble in self.ensembles for scorer in ensemble.scorers]
        own = next((scorer.facts.precision for scorer in scorers if scorer.facts), "bf16")
        recipe = self.recipe = self.recipe.changed(
            "train", precision=options.precision or (own if self.recipe.compute.gpus else "fp32")
        )
        note_slow_bf16(recipe, "--precision fp32", reporter)
        scoring = Scoring(
            members=[member for ensemble in self.ensembles for member in ensemble.members],
            ensemble=self.ensembles[0].rule,
            bits=int(options.bits) if options.bits else None,
            max_length=recipe.data.max_length,
            checks_probes=not options.skip_probes,
            rows=rows,
            serving=serving,
        )
        size = int(options.bits) / 8 if options.bits else weight_size(recipe)
        weights = [size * (shape.trainable + shape.frozen) for shape in (shape_of(each.config) for each in scorers)]
        needed = int(CUDA_AND_NCCL_BYTES + (sum(weights) if serving else max(weights)))
        with reserve(self._wanted(needed), session.options.wait, reporter) as reservation:
            for index, scorer in enumerate(scorers):
                refuse_if_changed(scorer.files)
                inputs = inputs | model_inputs(scorer.files, f"model-{index}")
            devices = ", ".join(f"GPU {gpu.index}" for gpu in reservation.gpus) or "the CPU"
            what = f"Scoring {plural(rows, 'row')} with" if rows else "Loading"
            reporter.stage(f"{what} {plural(len(scorers), 'model')} on {devices}, in {recipe.train.precision}")
            job = Job(
                kind="rm",
                recipe=recipe,
                gpu_uuids=reservation.uuids,
                allow_unpinned=session.options.allow_unpinned,
                scoring=scoring,
            )
            launcher.run(
                job,
                Launch(
                    "score", session.run, inputs, reservation.uuids, reservation.lock_descriptors, published=published
                ),
            )

    def _wanted(self, memory_bytes: int) -> Wanted:
        count = self.recipe.compute.gpus
        assert count != "auto"
        return Wanted(
            count, self._named_gpus, needs_bf16=self.recipe.train.precision == "bf16", memory_bytes=memory_bytes
        )

    def _results(self, staged: Path) -> Iterator[tuple[Sample, list[list[Scored]]]]:
        ranks, count = self.recipe.compute.ranks_per_node, sum(len(ensemble.members) for ensemble in self.ensembles)
        with ExitStack() as files:
            paths = [[self.session.run.scores_of(member, rank) for member in range(count)] for rank in range(ranks)]
            by_rank = [[files.enter_context(path.open("rb")) for path in own] for own in paths]
            for index, sample in enumerate(read_samples(staged / ROWS_NAME)):
                scored = (Scored.model_validate_json(file.readline()) for file in by_rank[index // CHUNK_ROWS % ranks])
                yield sample, [[next(scored) for _ in ensemble.members] for ensemble in self.ensembles]
