"""Builds what RL needs beside its policy: the sampler, the reference, the signals and the critics."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from core.protocol.job import TrainJob, by_model, members_by_folder, scorer_folder
from core.recipe.rl_sections import Part
from core.recipe.schema import Recipe
from core.stored.run_folder import RunFolder
from trainer.algorithms.rollout_scorer import RolloutScorer
from trainer.engine.parking import Parking, parkable
from trainer.models.factory import FromPretrained, ModelFactory, frozen_policy, loading_place, set_up_for_training
from trainer.models.loading import load_scorer
from trainer.models.networks import Model, Network, Policy, Scorer
from trainer.models.pretrained import Pretrained, open_pretrained
from trainer.sampling.policy_sampler import PolicySampler, Vocabulary
from trainer.sampling.sampler import Sampler
from trainer.signals.members import load_model
from trainer.signals.outside import PendingScores
from trainer.signals.scorers import Scorers

Reference = Callable[[], AbstractContextManager[Policy]]
"""Gives the reference policy, for as long as the context lasts."""


class RlFactory(ModelFactory, ABC):
    """A run builds these from its inputs, and a rehearsal builds stand-ins."""

    recipe: Recipe
    device: torch.device

    @property
    @abstractmethod
    def image_token(self) -> int | None: ...

    @property
    @abstractmethod
    def shares_prefix(self) -> bool:
        """Whether the policy computes a prompt once for all its responses."""

    @abstractmethod
    def sampler(self, policy: Policy) -> Sampler: ...

    @abstractmethod
    def rollout_scorer(self) -> RolloutScorer: ...

    @abstractmethod
    def critic(self, part: Part) -> Model[Scorer]: ...

    @abstractmethod
    def frozen_copy(self) -> Policy:
        """Returns the untrained policy, with weights of its own."""

    def parking(self, network: Network) -> Parking:
        return Parking(parkable(network) if self.recipe.compute.parks else [], self.device)

    def reference(self, policy: Model[Policy]) -> Reference:
        """With LoRA it is the policy's own base. Otherwise it is a second, frozen copy."""
        if policy.has_adapters:
            from trainer.models.adapters import adapters_off  # peft takes a second to import

            return lambda: _giving(policy.network, adapters_off(policy.module))
        copy = self.frozen_copy()
        parking = self.parking(copy)
        return lambda: _giving(copy, parking.on_device())


@dataclass(frozen=True, kw_only=True)
class RlFromPretrained(FromPretrained, RlFactory):
    job: TrainJob
    run: RunFolder
    inputs: Path

    @property
    def image_token(self) -> int | None:
        return self.pretrained.chat.image_token_id

    @property
    def shares_prefix(self) -> bool:
        return self.pretrained.computation.shares_prefix

    def sampler(self, policy: Policy) -> Sampler:
        vocabulary = Vocabulary.of(self.pretrained)
        return PolicySampler(policy, vocabulary, self.recipe, self.device, self.note, with_log_probs=True)

    def rollout_scorer(self) -> RolloutScorer:
        job, parks, signals = self.job, self.recipe.compute.parks, []
        settings = next(iter(job.signals.values()))  # the parts differ only in their members and their ensembles
        for members in by_model(members_by_folder(job.signals)):
            model = load_model(job, settings, members, self.inputs, self.device, self.note, self.sharded_over)
            signals.append(Scorers([model], self.device, parks))
        return RolloutScorer(job.signals, signals, partial(PendingScores, self.run))

    def critic(self, part: Part) -> Model[Scorer]:
        """Starts from the part's first signal if that is a scorer of the policy's tokens, and else from the policy."""
        recipe, scoring = self.recipe.for_critics(), self.job.signals.get(part.id)
        place = recipe, bool(recipe.lora.quantize), self.device, self.sharded_over
        if not (scoring and scoring.starts_critic):
            model = load_scorer(self._reopened(), *loading_place(self.pretrained, *place), recipe.train.seed)
            return set_up_for_training(model, recipe, self.device, self.sharded_over)
        member, folder = scoring.members[0], self.inputs / scorer_folder(part.id, 0)
        with self.job.guard(self.inputs, folder.name):
            scorer = open_pretrained(folder, self.job.settings_of(member), member.computation)
            model = load_scorer(scorer, *loading_place(scorer, *place), None)
            factor = part.weight / member.scale  # so that it starts on the scale of a normalized, weighted reward
            model.network.head.weight.data = model.network.head.weight.data * factor
            model.network.offset = (model.network.offset - member.shift) * factor
            return set_up_for_training(model, recipe, self.device, self.sharded_over)

    def frozen_copy(self) -> Policy:
        return frozen_policy(self._reopened(), self.recipe, None, self.device, self.sharded_over)

    def _reopened(self) -> Pretrained:
        """Loading a model changes its config, which the policy's export must not show."""
        return open_pretrained(self.pretrained.folder, self.pretrained.settings, self.pretrained.computation)


@contextmanager
def _giving(policy: Policy, context: AbstractContextManager[None]) -> Iterator[Policy]:
    with context:
        yield policy
