"""Rehearses a step of GRPO or PPO. Sampling needs real values, so the parts of a step are run one by one."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import AutoConfig

from core.protocol.findings import Computation
from core.protocol.job import RehearseJob
from core.protocol.rehearsal import RankUsage, RowSize
from core.recipe.schema import LoraSection, Recipe
from core.rows.balancing import fill_in_order, responses_at_once
from trainer.batching.packing import Pack
from trainer.engine.zero import Engine
from trainer.models.networks import AS_PRETRAINED, Network, Policy
from trainer.rehearsal.fakes import FakeRanks
from trainer.rehearsal.memory import DEVICE, MemoryTracker
from trainer.rehearsal.parts import MetaModelFactory, decoded_images, pack_of, start_engine, weights_of
from trainer.sampling.decoding import SharedDecoding


class RlStep:
    def __init__(self, job: RehearseJob, ranks: FakeRanks, has_gpu: bool) -> None:
        assert job.rehearsal.rl
        self._job, self._ranks, self._rehearsal, self._rl = job, ranks, job.rehearsal, job.rehearsal.rl
        recipe, own = job.recipe, (job.rehearsal.config, job.computation)
        self._passes, self._tracker = job.rehearsal.passes[ranks.rank], MemoryTracker(has_gpu)
        self._parks, self._by_phase, self._sent = has_gpu and recipe.compute.frozen_on_host, dict[str, int](), [0, 0]

        self._policy = _factory(*own, recipe).policy()
        self._critics = [
            _factory(each.config, each.computation, recipe.for_critics()).scorer() for each in self._rl.critics
        ]
        plain = recipe.model_copy(update={"lora": LoraSection()})
        has_copy = recipe.rl.reference and not recipe.lora.rank
        # 8 bits have no meta kernels, so such a scorer is counted unquantized.
        scoring = plain.changed("lora", quantize="nf4" if recipe.rl.scorer_bits == 4 else None)
        self._frozen: list[Network] = [_factory(*own, plain).policy().network] if has_copy else []
        self._frozen += [_factory(each.config, each.computation, scoring).scorer().network for each in self._rl.scorers]

    def rehearse(self) -> RankUsage:
        tracker, recipe, policy = self._tracker, self._job.recipe, self._policy.network
        with tracker:
            for network in self._frozen:
                tracker.assign(self._parked(network.requires_grad_(False)), None)
                tracker.assign(set(weights_of(network)) - set(self._parked(network)), "frozen")
            engines = [start_engine(self._policy, recipe, self._ranks, tracker)]
            engines += [start_engine(each, recipe.for_critics(), self._ranks, tracker) for each in self._critics]
            for critic in self._critics:
                tracker.assign(self._parked(critic.network), None)
            for engine in engines:
                engine.resume_after(1)
            tracker.host_peak, tracker.use = 0, "images"
            self._pixels = decoded_images(self._rehearsal, [self._rl.prompts], self._policy.module.config)

            with self._phase("generating"), torch.no_grad():
                tracker.use = "kv_cache"
                self._generate(policy)
            with self._phase("scoring"), torch.no_grad():
                tracker.use = "activations"
                for network in self._frozen:
                    with self._on_device(network):
                        network(self._pack(self._passes[0], network))
            with self._phase("training the policy"):
                self._update(engines[0], policy, lambda pack: policy(pack).token_log_probs)
            for critic, engine in zip(self._critics, engines[1:], strict=True):
                with self._phase("training a critic"), self._on_device(critic.network):
                    self._update(engine, critic.network, critic.network.values)
        return RankUsage(
            rank=self._ranks.rank,
            at_peak=tracker.at_peak,
            host_bytes=tracker.host_peak,
            sent_in_pass=self._sent[0],
            sent_in_step=self._sent[1],
            by_phase=self._by_phase,
        )

    def _generate(self, policy: Policy) -> None:
        """Fills the cache with its largest batch of prompts, and decodes one token. It has its full size by then."""
        compute, longest = self._job.recipe.compute, self._rl.prompts[0]
        prompts = self._rl.prompts[: max(1, compute.cache_tokens // longest.tokens)]
        if not policy.backbone.takes_kv_cache:  # it keeps a cache of its own, of one prompt at a time
            return
        lengths = [each.prefix for each in prompts]
        responses = responses_at_once(longest.prefix, len(longest.suffixes), longest.suffixes[0], compute.cache_tokens)
        decoding = SharedDecoding(policy.backbone, responses, DEVICE, lengths, longest.suffixes[0])
        for chosen in fill_in_order(lengths, compute.max_tokens):
            rows = [
                RowSize(prefix=lengths[at] - 1, suffixes=(1,), predicted=(1,), image_tokens=prompts[at].image_tokens)
                for at in chosen
            ]
            decoding.prefill(chosen, self._pack(rows, policy))
        policy.logits(decoding.step([0] * len(prompts) * responses)[: policy.chunk_tokens], AS_PRETRAINED)

    def _update(self, engine: Engine, network: Network, outputs: Callable[[Pack], torch.Tensor]) -> None:
        tracker, ring = self._tracker, self._ranks.ring
        for rows in self._passes:
            ring.sent, tracker.use, tracker.buffer_use = 0, "activations", None
            loss = outputs(self._pack(rows, network)).sum()
            tracker.use, tracker.buffer_use = "temporary", "gradients"
            engine.backward(loss)
        sent_in_pass = ring.sent
        engine.update(2, self._job.recipe.optimizer.lr)
        self._sent = [self._sent[0] + sent_in_pass, self._sent[1] + ring.sent - sent_in_pass]

    def _pack(self, rows: list[RowSize], network: Network) -> Pack:
        # Another architecture takes other pixels. Its frozen vision encoder is then left out, and its tokens are kept.
        shapes = [
            getattr(getattr(each.backbone, "image_encoder", None), "feature_shape", None)
            for each in (network, self._policy.network)
        ]
        rows = rows if shapes[0] == shapes[1] else [each.model_copy(update={"image_tokens": 0}) for each in rows]
        return pack_of(rows, self._job, self._pixels, network)

    def _parked(self, network: Network) -> list[torch.Tensor]:
        return [
            each for each in network.parameters() if self._parks and not each.requires_grad and each.is_floating_point()
        ]

    @contextmanager
    def _on_device(self, network: Network) -> Iterator[None]:
        self._tracker.assign(self._parked(network), "frozen")
        yield
        self._tracker.assign(self._parked(network), None)

    @contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        self._tracker.recent_peak = 0
        yield
        self._by_phase[name] = max(self._by_phase.get(name, 0), self._tracker.recent_peak)


def _factory(config: dict[str, Any], computation: Computation, recipe: Recipe) -> MetaModelFactory:
    return MetaModelFactory(AutoConfig.for_model(**copy.deepcopy(config)), recipe, computation)
