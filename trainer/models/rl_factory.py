"""Builds the models that RL needs beside its policy: the reference, the scorers and the critics."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from PIL.Image import Image
from torch import nn

from core.protocol.job import SignalScorers, TrainJob, scorer_folder
from core.protocol.scores import Scored, combine
from core.recipe.rl_sections import Role
from core.rows.sample import Sample, StoredImage
from trainer.batching.pixels import ImagePixels
from trainer.models.factory import CPU, DTYPES, FromPretrained, frozen_policy, set_up_for_training
from trainer.models.loading import load_scorer
from trainer.models.networks import Model, Policy, Scorer
from trainer.models.pretrained import Pretrained, open_pretrained
from trainer.models.row_scorer import RowScorer

# Keeps a network's frozen weights in host memory between uses.


class Parking:
    def __init__(self, network: nn.Module, device: torch.device, is_wanted: bool) -> None:
        """Quantized weights stay on the device, since their scales live outside their data."""
        self._device = device
        frozen = (each for each in network.parameters() if not each.requires_grad and each.is_floating_point())
        self._on_host = {each: each.data.cpu() for each in frozen} if is_wanted else {}
        self.park()

    def park(self) -> None:
        """Frees the device's copies. They never change, so nothing is copied back."""
        for parameter, data in self._on_host.items():
            parameter.data = data

    @contextmanager
    def on_device(self) -> Iterator[None]:
        for parameter, data in self._on_host.items():
            parameter.data = data.to(self._device)
        try:
            yield
        finally:
            self.park()


Reference = Callable[[], AbstractContextManager[Policy]]
"""Gives the reference policy, for as long as the context lasts."""
ScoreRows = Callable[[Sequence[Sample], Callable[[], None]], list[Scored]]
"""Scores each row's responses. It is given a function to call as it makes progress."""
StartScoring = Callable[[Sequence[Sample], Callable[[StoredImage], Image], Executor], ScoreRows]
"""Has the executor load and prepare these prompts' images. What it returns must be given the same rows."""


@dataclass(frozen=True)
class Ensemble:
    """Implements `StartScoring`, with the code that `score` uses."""

    signal: SignalScorers
    members: Sequence[tuple[RowScorer, Parking]]

    def __call__(self, prompts: Sequence[Sample], load: Callable[[StoredImage], Image], pool: Executor) -> ScoreRows:
        pixels = [[pool.submit(member.pixels, each, load) for each in prompts] for member, _ in self.members]
        return partial(self._score, pixels)

    def _score(
        self, pixels: list[list[Future[list[ImagePixels]]]], samples: Sequence[Sample], on_progress: Callable[[], None]
    ) -> list[Scored]:
        by_member = []
        for (member, parking), own in zip(self.members, pixels, strict=True):
            rows = [member.tokenize_with(sample, each.result) for sample, each in zip(samples, own, strict=True)]
            with parking.on_device():
                by_member.append(member.score(rows, on_progress))
        by_row = zip(samples, *by_member, strict=True)
        return [combine(sample, own, self.signal.members, self.signal.ensemble) for sample, *own in by_row]


@dataclass(frozen=True, kw_only=True)
class RlFactory(FromPretrained):
    job: TrainJob
    inputs: Path

    def parking(self, network: torch.nn.Module) -> Parking:
        return Parking(network, self.device, self.recipe.compute.frozen_on_host)

    def reference(self, policy: Model[Policy]) -> Reference:
        """With LoRA it is the policy's own base. Otherwise it is a second, frozen copy."""
        if policy.has_adapters:
            from trainer.models.adapters import adapters_off  # peft takes a second to import

            return lambda: _giving(policy.network, adapters_off(policy.module))
        copy = frozen_policy(self._reopened(), self.recipe, None, self.device)
        parking = self.parking(copy)
        return lambda: _giving(copy, parking.on_device())

    def signals(self) -> dict[Role, StartScoring]:
        found: dict[Role, StartScoring] = {}
        for role, signal in self.job.signals.items():
            members = []
            for index in range(len(signal.members)):
                folder = self.inputs / scorer_folder(role, index)
                member = RowScorer(self.job, signal, index, folder, self.device, self.note)
                members.append((member, self.parking(member.network)))
            found[role] = Ensemble(signal, members)
        return found

    def critic(self, role: Role) -> Model[Scorer]:
        """Starts from the signal's first scorer if that reads the policy's tokens, and else from the policy."""
        recipe, signal = self.recipe.for_critics(), self.job.signals.get(role)
        placement = DTYPES[recipe.train.precision], CPU if recipe.lora.quantize else self.device
        if not (signal and signal.starts_critic):
            model = load_scorer(self._reopened(), *placement, recipe.train.seed)
            return set_up_for_training(model, recipe, self.device)
        member, folder = signal.members[0], self.inputs / scorer_folder(role, 0)
        with self.job.guard(self.inputs, folder.name):
            scorer = open_pretrained(folder, self.job.settings_of(member), member.computation)
            model = set_up_for_training(load_scorer(scorer, *placement, None), recipe, self.device)
        model.network.head.weight.data /= member.scale  # so that it starts on the scale of a normalized reward
        model.network.offset = (model.network.offset - member.shift) / member.scale
        return model

    def _reopened(self) -> Pretrained:
        """Loading a model changes its config, which the policy's export must not show."""
        return open_pretrained(self.pretrained.folder, self.pretrained.settings, self.pretrained.computation)


@contextmanager
def _giving(policy: Policy, context: AbstractContextManager[None]) -> Iterator[Policy]:
    with context:
        yield policy
