"""Stand-ins for the parts of an RL step that need real values. Each uses the memory that the real part would."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

import torch

from core.protocol.job import EnsembleRule, Member, RehearseJob, SignalScorers, members_by_folder
from core.protocol.rehearsal import Companion, RlRehearsal, RowSize
from core.protocol.scores import Scored
from core.recipe.rl_sections import Part
from core.recipe.schema import LoraSection, Recipe
from core.rows.sample import Sample, Turns
from trainer.algorithms.rl_factory import RlFactory
from trainer.algorithms.rollout_scorer import RolloutScorer
from trainer.batching.batches import Prompt
from trainer.batching.packing import Pack
from trainer.engine.parking import Parking, parkable
from trainer.models.factory import shard
from trainer.models.networks import Model, Network, Policy, Scorer
from trainer.rehearsal.batches import MadeUpBatches, response
from trainer.rehearsal.launch_counter import LaunchCounter
from trainer.rehearsal.memory import DEVICE, MemoryTracker
from trainer.rehearsal.meta_models import MetaModelFactory, config_of, weights_of
from trainer.runtime.ranks import Ranks
from trainer.sampling.policy_sampler import PolicySampler, Vocabulary
from trainer.sampling.sampler import Interruption, Query, Response, Sampler, stream_names
from trainer.sampling.seating import Draft
from trainer.signals.signal import LoadImage, Scores, Signal


class RehearsedRl(RlFactory):
    """Builds every model on the meta device, and tells the tracker of those that no engine trains."""

    def __init__(
        self,
        job: RehearseJob,
        rl: RlRehearsal,
        batches: MadeUpBatches,
        tracker: MemoryTracker,
        sharded_over: Ranks | None,
    ) -> None:
        self.recipe, self.device, self._sharded_over = job.recipe, DEVICE, sharded_over
        self._own = Companion(config=job.rehearsal.config, computation=job.computation)
        self._rl, self._batches, self._tracker = rl, batches, tracker
        self._untrained = job.recipe.model_copy(update={"lora": LoraSection()})
        self._parkings: list[TrackedParking] = []

    @property
    def image_token(self) -> int | None:
        return self._batches.image_token

    @property
    def shares_prefix(self) -> bool:
        return self._own.computation.shares_prefix

    def scorer(self) -> Model[Scorer]:
        return _factory(self._own, self.recipe, self._sharded_over).scorer()

    def policy(self) -> Model[Policy]:
        return _factory(self._own, self.recipe, self._sharded_over).policy()

    def frozen_copy(self) -> Policy:
        network = _factory(self._own, self._untrained).policy().network
        self._freeze(network)
        return network

    def critic(self, part: Part) -> Model[Scorer]:
        """As in a run, it starts from the policy if its scorer does not take the policy's images."""
        base = self._rl.critics[self._part_ids.index(part.id)]
        return _factory(
            base if self._takes_same_images(base) else self._own, self.recipe.for_critics(), self._sharded_over
        ).scorer()

    def parking(self, network: Network) -> Parking:
        compute = self.recipe.compute
        parked = parkable(network) if compute.gpus and compute.parks else []
        self._parkings.append(TrackedParking(parked, self._tracker))
        return self._parkings[-1]

    def park(self) -> None:
        for parking in self._parkings:
            parking.park()

    def sampler(self, policy: Policy) -> Sampler:
        prompts, rows = partial(self._batches.prompts, self._rl.prompts, policy), self._batches.rollout_rows
        self._sampler = SamplerStandIn(policy, self.image_token, self.recipe, self._tracker, prompts, rows)
        return self._sampler

    @property
    def launches_per_token(self) -> int | None:
        return self._sampler.launches_per_token

    def rollout_scorer(self) -> RolloutScorer:
        # 8 bits have no meta kernels, so such a scorer is counted unquantized.
        recipe = self._untrained.changed("lora", quantize="nf4" if self.recipe.rl.scorer_bits == 4 else None)
        scorers = []
        for each in self._rl.scorers:
            network = _factory(each, recipe).scorer().network
            self._freeze(network, is_quantized=bool(self.recipe.rl.scorer_bits))
            # One that takes other images is rehearsed without its frozen vision encoder, on as many tokens.
            pack = partial(self._batches.first_pack, network, self._takes_same_images(each))
            scorers.append((network, self.parking(network), pack))
        part = SignalScorers(members=[Member(name="", files={})], ensemble=EnsembleRule())
        parts = dict.fromkeys(self._part_ids, part)
        return RolloutScorer(parts, [SignalStandIn(list(members_by_folder(parts)), scorers)])

    @property
    def _part_ids(self) -> list[str]:
        """A reward, and each cost that has a critic. A plan may assume a cost that its recipe does not name."""
        costs = [each.id for each in self.recipe.parts_of("cost")] or ["cost"]
        return ["reward", *costs][: max(1, len(self._rl.critics))]

    def _takes_same_images(self, other: Companion) -> bool:
        return _image_format(other) == _image_format(self._own)

    def _freeze(self, network: Network, is_quantized: bool = False) -> None:
        network.requires_grad_(False)
        if self._sharded_over and not is_quantized:
            shard(network, [], self.recipe, self._sharded_over)
        self._tracker.assign(weights_of(network), "frozen")


def _image_format(model: Companion) -> tuple[object, ...]:
    config = config_of(model.config)
    if (vision := getattr(config, "vision_config", None)) is None:
        return ()
    return config.model_type, getattr(vision, "image_size", None), getattr(vision, "patch_size", None)


def _factory(model: Companion, recipe: Recipe, sharded_over: Ranks | None = None) -> MetaModelFactory:
    return MetaModelFactory(config_of(model.config), recipe, model.computation, sharded_over)


class TrackedParking(Parking):
    """Moves nothing, since the host's tensors are on the meta device too. It tells the tracker where they would be."""

    def __init__(self, parameters: list[torch.nn.Parameter], tracker: MemoryTracker) -> None:
        self._parameters, self._tracker = parameters, tracker
        self.park()

    def park(self) -> None:
        self._tracker.assign(self._parameters, None)

    @contextmanager
    def on_device(self) -> Iterator[None]:
        self._tracker.assign(self._parameters, "frozen")
        yield
        self.park()
        self._tracker.end_phase("scoring")


class SamplerStandIn(PolicySampler):
    """Samples three tokens for the rank's longest prompts, by when the cache has its full size, and counts the last.

    It then answers the queries that it was given with made-up responses, of the lengths in `rows`.
    """

    def __init__(
        self,
        policy: Policy,
        image_token: int | None,
        recipe: Recipe,
        tracker: MemoryTracker,
        longest_prompts: Callable[[], list[Prompt]],
        rows: Sequence[RowSize],
    ) -> None:
        apart = MemoryTracker(has_gpu=True)  # the sampler probes the model, which may read values
        apart.begin_step()
        with apart:
            super().__init__(policy, Vocabulary(image_token, (), lambda *_: ""), recipe, DEVICE, with_log_probs=True)
        self._tracker, self._longest_prompts, self._rows = tracker, longest_prompts, rows
        self._counter = LaunchCounter()
        self.launches_per_token: int | None = None

    def sample(self, queries: Sequence[Query], on_progress: Callable[[], None]) -> list[list[Response]]:
        self._tracker.use = "kv_cache"
        if self._policy.backbone.takes_kv_cache:  # any other model keeps a cache of its own, of one prompt at a time
            streams, limit = stream_names(0, 0, 0, self._settings.responses or 1), self._settings.max_new_tokens
            longest = [
                Query(each.tokens, partial(tuple, each.pixels), streams, limit) for each in self._longest_prompts()
            ]
            with suppress(Interruption), self._counter:
                super().sample(longest, on_progress)
        self._tracker.use = "activations"
        self._tracker.end_phase("generating")
        return [
            [
                Response(response(number, length), "", False, [0.0] * length)
                for number, length in enumerate(row.suffixes)
            ]
            for row in self._rows
        ]

    def _extend(self, drafts: Sequence[Draft], states: torch.Tensor) -> None:
        super()._extend(drafts, states)
        if (tokens := len(drafts[0].tokens)) > 1:
            self.launches_per_token = self._counter.count
        self._counter.count = 0
        if tokens == 3:
            raise Interruption


@dataclass(frozen=True)
class SignalStandIn(Signal[int]):
    """Runs each scorer on a full micro-batch, and gives every response 0. A row is its number of responses."""

    members: Sequence[str]
    scorers: Sequence[tuple[Scorer, Parking, Callable[[], Pack]]]

    @property
    def names(self) -> Sequence[str]:
        return self.members

    def prepare(self, sample: Sample, load: LoadImage) -> int:
        return len(sample.responses)

    def with_responses(self, row: int, responses: Sequence[Turns]) -> int:
        return len(responses)

    @torch.no_grad()
    def score(self, rows: Sequence[int], on_progress: Callable[[], None]) -> list[Scores]:
        for network, parking, pack in self.scorers:
            with parking.on_device():
                network(pack().to(DEVICE))
        zeros = (Scored(scores=[0.0] * count, reasons=[None] * count, tokens=[0] * count) for count in rows)
        return [dict.fromkeys(self.members, each) for each in zeros]
