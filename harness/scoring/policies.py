"""Launches a job in which policies answer staged prompts."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from core.base.errors import BadInput
from core.data.rows import Sample, read_samples
from core.protocol.job import Generating, Job
from core.protocol.responses import Responses
from core.protocol.scores import ROWS_NAME
from core.recipe.schema import Recipe
from harness.console.units import plural
from harness.estimates.needs import kv_bytes_per_token
from harness.inputs.named_models import VerifiedModel, open_policy
from harness.launch.options import DeviceOptions
from harness.launch.session import Session
from harness.scoring.model_launcher import ModelLauncher
from harness.scoring.options import ModelOptions


class Policies(ModelLauncher):
    def __init__(self, session: Session, recipe: Recipe, options: ModelOptions, devices: DeviceOptions) -> None:
        settings = recipe.generation
        if problem := settings.contradiction:
            raise BadInput(problem)
        super().__init__(session, recipe.changed("generation", responses=settings.responses or 1), options, devices)
        self._policies: list[VerifiedModel] = []

    def add(self, name: str) -> None:
        self.convert_checkpoints([name])
        self._policies.append(open_policy(name, self.recipe.model.base, self.session.reporter))

    @property
    def members(self) -> list[VerifiedModel]:
        return self._policies

    def generate(self, staged: Path, rows: int, seed: int) -> Iterator[tuple[Sample, list[Responses]]]:
        """Yields each staged row with each policy's responses."""
        if not rows:
            return iter(())
        facts, settings = self._inspect("sft"), self.recipe.generation
        members = [
            policy.member.model_copy(update={"computation": own.computation})
            for policy, own in zip(self._policies, facts, strict=True)
        ]
        generating = Generating(policies=members, seed=seed, rows=rows, bits=self.bits)
        cached = min(self.recipe.compute.cache_tokens, rows * (settings.responses or 1) * settings.max_new_tokens)
        needed = max(self._weight_bytes(own) + cached * kv_bytes_per_token(own.shape, self.recipe) for own in facts)
        doing = f"Generating {plural(settings.responses or 1, 'response')} to each of {plural(rows, 'prompt')} with"
        self._run(Job(kind="sft", recipe=self.recipe, generating=generating), {"data": staged}, needed, doing)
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
