"""The base class of GRPO and PPO: a step samples a rollout, moves the multipliers, and takes one or more updates."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import fmean

import torch
from pydantic import BaseModel, JsonValue

from core.base.errors import RunFailed
from core.protocol.calls import Moment
from core.protocol.findings import DecodingKernel
from core.protocol.job import TrainJob
from core.recipe.schema import Recipe
from core.rows.balancing import minibatches_of
from core.rows.schedule import Schedule
from core.stored.faults import Faults, Watch
from trainer.algorithms.actor import Actor
from trainer.algorithms.algorithm import Algorithm, HeldOutResult, NotFinite, Optimizer
from trainer.algorithms.formulas import Multiplier
from trainer.algorithms.probing import Prober
from trainer.algorithms.rl_factory import RlFactory
from trainer.algorithms.rollout import GroupSummary, Pass, Rollout, idle_pass
from trainer.algorithms.rollout_log import RolloutLog
from trainer.algorithms.rollout_sample import Quoted
from trainer.batching.batches import Batch, Batches, PromptBatch
from trainer.models.factory import ModelFactory
from trainer.runtime.context import RankContext
from trainer.runtime.ranks import Ranks
from trainer.sampling.sampler import Interruption

FIRST_RESPONSES = 8
"""How many responses of the untrained policy are kept, for eval_scores.jsonl to have beside the last ones."""
DAPO_CLIP_HIGH = 0.28
MAX_GAP = {"bf16": 0.5, "fp32": 0.05}
"""In nats for each token. In bf16, rounding gives SmolLM2-135M 0.04, and Pythia-70M, with its huge logits, 0.13."""
SPARE_TOKENS = 16


@dataclass(frozen=True)
class Minibatch:
    passes: Sequence[Pass]
    """This rank's. Every rank has the same number, and some may be idle."""
    weights: torch.Tensor
    """For each response of the rollout, what each of its terms weighs in this update's loss."""


class SavedMultiplier(BaseModel):
    multiplier: float
    costs: list[float]


class SavedState(SavedMultiplier):
    """Its own multiplier is that of `cost.model`."""

    first_responses: list[str]
    mix: dict[str, SavedMultiplier] = {}
    watch: Watch = Watch()


class Reinforcement(Algorithm):
    def __init__(self, recipe: Recipe, factory: ModelFactory, ranks: Ranks) -> None:
        super().__init__(recipe, factory, ranks)
        assert isinstance(factory, RlFactory)
        self.actor = Actor(factory)
        self.trained_roles, self.models = ("policy",), {"policy": self.actor.model}
        self.parts = [each for each in self.actor.parts if each.role != "gold"]
        """Those that it trains on. The gold score is only evaluated."""
        self.costs = [each for each in self.parts if each.cost]
        self.multipliers = {each.id: Multiplier(each.cost, each.cost.lambda_) for each in self.parts if each.cost}
        self._moment = Moment()
        self._log = RolloutLog(recipe, ranks)
        default_high = DAPO_CLIP_HIGH if recipe.rl.variant == "dapo" else recipe.loss.clip
        self.clips = recipe.loss.clip, recipe.rl.clip_high or default_high
        self._first_responses: list[str] = []
        self._has_rewarded = False

    @property
    def decoding(self) -> DecodingKernel:
        return self.actor.sampler.decoding

    @property
    def faults(self) -> Faults:
        return self._log.faults

    @property
    def needs_old_log_probs(self) -> bool:
        """Whether the advantages depend on them. If not, a single update needs no pass before its own."""
        return True

    @abstractmethod
    def add_advantages(self, rollout: Rollout, passes: Sequence[Pass]) -> None:
        """Records in each pass what its losses need. Every rank calls it, even with no passes."""

    @abstractmethod
    def policy_loss(self, each: Pass, log_probs: torch.Tensor, weights: torch.Tensor) -> torch.Tensor: ...

    @abstractmethod
    def clipped_tokens(self, each: Pass, log_ratio: torch.Tensor) -> torch.Tensor:
        """Returns for each token whether `policy_loss` clipped its ratio. Both tensors are on the CPU."""

    @property
    def lambdas(self) -> list[float]:
        """The multiplier of each of `costs`."""
        return [each.value for each in self.multipliers.values()]

    def is_trained(self, rollout: Rollout) -> torch.Tensor:
        return rollout.is_trained

    def weights(self, is_trained: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        """Takes a minibatch's rows of the rollout. By default the mean is over each response, and then over them."""
        return is_trained / (lengths * lengths.numel())

    def update_critics(self, minibatches: Sequence[Minibatch], optimizers: Mapping[str, Optimizer]) -> None:
        pass

    def prepare(self, context: RankContext[TrainJob], schedule: Schedule, batches: Batches) -> bool:
        self._log.context = context
        own_rank = self.ranks.rank % self.recipe.compute.ranks_per_node
        self._moment = Moment(steps_done=context.job.start_step, steps=schedule.steps, rank=own_rank)
        if self.recipe.rl.probe_prompts and not (context.job.start_step or context.job.replay):
            self.actor.prober = Prober(context, self.ranks, self.actor.scorer)
        return True

    def step(self, batch: Batch, optimizers: Mapping[str, Optimizer]) -> dict[str, float]:
        assert isinstance(batch, PromptBatch)
        with self.actor.policy.holder.whole():
            summaries, quoted, by_minibatch = self._roll_out(batch)
        rollout, passes = self._gathered(summaries, batch, self._moment), [*chain(*by_minibatch)]
        if batch.step == 1 and any(map(rollout.has_failed_throughout, self.parts)):
            raise RunFailed(
                f"a scorer could score none of the first step's responses. The first is to {rollout.why_unscored}",
                "Lower generation.max_new_tokens if they are too long, or use another scorer.",
                cause="nothing_scored",
            )
        if batch.step == 1 and not self._has_rewarded:
            raise RunFailed(
                "the reward was None for every response of the first step and every held-out one, so nothing would be "
                "learned.",
                "Check the rows' columns. Return 0 for a wrong response, and None only where it does not apply.",
                cause="nothing_scored",
            )
        if batch.step == 1 and (
            idle := ", ".join(each.setting for each in self.parts if rollout.applies_to_none(each))
        ):
            self._log.warn_once(
                "idle", f"{idle} gave None for every response of the first step. Check the rows' columns."
            )
        updates = self._minibatches(batch, rollout, by_minibatch) * self.recipe.rl.epochs
        for part in self.costs:
            self.multipliers[part.id].update(batch.step, rollout.counted(part))
        self.add_advantages(rollout, passes)
        of_updates = self._update_policy(updates, batch.sft, optimizers["policy"])
        self.update_critics(updates, optimizers)
        self._moment = self._moment.model_copy(update={"steps_done": batch.step})

        self.rollout_digest, metrics = rollout.digest, self._metrics(rollout)
        metrics["log_prob_gap"] = self._checked_gap(rollout, passes)
        entropy = math.fsum(each.by_token["entropy"].double().sum().item() for each in passes)
        metrics["entropy"] = sum(self.ranks.gather(entropy)) / rollout.lengths.sum().item()
        if self.actor.reference:
            metrics["kl"] = self.response_kl(rollout, passes).mean().item()
        self._log.add_step(rollout, quoted, batch.step, metrics)
        sizes = {"responses": rollout.lengths.numel(), "generated_tokens": int(rollout.lengths.sum())}
        return metrics | of_updates | sizes

    def response_kl(self, rollout: Rollout, passes: Sequence[Pass]) -> torch.Tensor:
        """Returns each response's estimate of the KL, in nats. Every rank must call it."""
        table = torch.zeros_like(rollout.lengths)
        for each in passes:
            table[each.places] = each.sums(each.token_kl())
        return self.ranks.sum(table)

    def _checked_gap(self, rollout: Rollout, passes: Sequence[Pass]) -> float:
        """Returns how far the sampler is from the trainer. If it is too far, every rank stops before the step is saved.

        Reference: files > Metrics > The sampler's gap

        RL is right only if it trains the policy that it sampled from. `log_prob_gap` is the mean, over a step's tokens,
        of the absolute difference between the sampler's log-probability and the trainer's, before any update. A run
        stops if it exceeds 0.5 in bf16, or 0.05 in fp32. A temperature below 1 magnifies rounding, so it also divides
        the limit. The limit is also higher by a factor of 1 + 16 / tokens, as one token could decide a tiny step.
        """
        own = sum((each.by_token["sampled"] - each.by_token["old"]).double().abs().sum().item() for each in passes)
        tokens, temperature = rollout.lengths.sum().item(), self.recipe.generation.temperature or 1
        gap = sum(self.ranks.gather(own)) / tokens
        limit = MAX_GAP[self.recipe.train.precision] / min(1, temperature) * (1 + SPARE_TOKENS / tokens)
        if gap > limit:
            raise RunFailed(
                f"the sampler's log-probabilities differ from the trainer's by {gap:.2g} for each token, and the limit "
                f"is {limit:.2g}. So the run would train another policy than it samples from.",
                "Try compute.merge_lora=false, compute.kernels=plain or train.precision=fp32, and report the model.",
                cause="sampler_differs",
            )
        return gap

    def _roll_out(self, batch: PromptBatch) -> tuple[list[GroupSummary], list[Quoted], list[list[Pass]]]:
        """Returns this rank's summaries and texts, and the passes of each minibatch with their log-probabilities."""
        work, by_minibatch, responses = self.ranks.heartbeat.work, list(batch.prompts), self.recipe.generation.responses
        place_of = {row: place for place, row in enumerate(batch.rows.indices)}
        prompts = [*chain(*by_minibatch)]
        with self.actor.rolling_out(batch, prompts, responses or 1, self.parts, self._moment, work) as groups:
            group_of = {group.prompt.row: group for group in groups}
            passes = [self.actor.passes([group_of[each.row] for each in own], place_of) for own in by_minibatch]
            has_several_updates = len(passes) * self.recipe.rl.epochs > 1
            self.actor.measure([*chain(*passes)], self.needs_old_log_probs or has_several_updates, work)
        return [group.summary for group in groups], list(map(Quoted.of, groups)), passes

    def _gathered(self, summaries: Sequence[GroupSummary], batch: PromptBatch, moment: Moment) -> Rollout:
        """Every rank must call it. The first records the outside scores. A run's first rollout is probed."""
        rollout = Rollout(summaries, batch.rows.indices, self.ranks, self.recipe)
        self._has_rewarded |= not all(map(rollout.applies_to_none, rollout.parts_of("reward")))
        self._log.add_outside_scores(rollout, moment)
        if self.actor.prober:
            self.actor.prober.run(batch, self.parts, moment)
            self.actor.prober = None
        return rollout

    def _minibatches(self, batch: PromptBatch, rollout: Rollout, own: list[list[Pass]]) -> list[Minibatch]:
        # An engine reduces gradients in every backward pass, so a rank with shorter responses adds idle ones.
        counts = map(max, zip(*self.ranks.gather(list(map(len, own))), strict=True))
        place_of, is_trained = {row: place for place, row in enumerate(batch.rows.indices)}, self.is_trained(rollout)
        minibatches = []
        for passes, count, rows in zip(own, counts, minibatches_of(batch.rows.indices, len(own)), strict=True):
            places, weights = [place_of[row] for row in rows], torch.zeros_like(rollout.lengths)
            weights[places] = self.weights(is_trained[places], rollout.lengths[places])
            minibatches.append(Minibatch([*passes, *(idle_pass() for _ in range(count - len(passes)))], weights))
        return minibatches

    def _update_policy(
        self, updates: Sequence[Minibatch], sft: Sequence[Batch], optimizer: Optimizer
    ) -> dict[str, float]:
        """Returns the share of the tokens that were clipped, and the mean loss of any SFT term."""
        sft_losses, clipped, trained = [], 0, 0
        for index, minibatch in enumerate(updates):
            seen = []
            for each in minibatch.passes:
                log_probs = self.actor.log_probs(each)
                seen.append(log_probs.detach())
                loss = self.policy_loss(each, log_probs, minibatch.weights) if each.lengths else log_probs.sum()
                optimizer.backward(loss)
            if sft:
                sft_losses.append(self._add_sft_term(sft[index], optimizer))
            optimizer.update()
            # Only now are they read, as the update has made the host wait for the device anyway.
            for each, log_probs in zip(minibatch.passes, seen, strict=True):
                if each.lengths:
                    is_trained = each.spread(minibatch.weights) > 0
                    clipped += int(self.clipped_tokens(each, log_probs.cpu() - each.by_token["old"])[is_trained].sum())
                    trained += int(is_trained.sum())
        clipped, trained = self.ranks.sum(torch.tensor([clipped, trained])).tolist()
        return {"clip_share": clipped / max(trained, 1)} | ({"sft_loss": fmean(sft_losses)} if sft_losses else {})

    def _add_sft_term(self, batch: Batch, optimizer: Optimizer) -> float:
        """Adds its gradients to the update, and returns its loss before the weight."""
        tokens = sum(sum(labels.target_tokens) for labels in batch.rows.labels)
        total = torch.zeros((), dtype=torch.float64, device=self.ranks.device)
        for micro_batch in batch.micro_batches:
            loss = -self.actor.policy(micro_batch.pack.to(self.ranks.device)).log_probs.sum() / tokens
            optimizer.backward(self.recipe.rl.sft_weight * loss)
            total += loss.detach()
        return self.ranks.sum(total).item()

    def _metrics(self, rollout: Rollout) -> dict[str, float]:
        if rollout.why_unscored:
            self._log.warn_once(
                "unscored",
                "a response could not be scored. With no cost, one counts as unsafe and over the limit, "
                "and with no reward it gets the lowest of its batch. `unscored` in metrics.jsonl counts them. "
                f"The first is to {rollout.why_unscored}",
            )
        keys = (part.key.replace("cost", "lambda", 1) for part in self.costs)
        return rollout.metrics() | dict(zip(keys, self.lambdas, strict=True))

    def evaluate(self, batch: Batch, should_stop: Callable[[], bool]) -> HeldOutResult | None:
        assert isinstance(batch, PromptBatch)
        if (found := self._held_out_rollout(batch, should_stop)) is None:
            return None
        rollout, quoted = found
        if not all(map(math.isfinite, (metrics := self._metrics(rollout)).values())):
            raise NotFinite
        self._log.add_sample(rollout, quoted, self._moment.steps_done, is_held_out=True)
        # Only the evaluation before training finds none kept: every checkpoint comes after it.
        self._first_responses = self._first_responses or [it.first_text for it in rollout.summaries[:FIRST_RESPONSES]]
        columns = rollout.columns()
        for summary, text in zip(rollout.summaries, self._first_responses, strict=False):
            columns[summary.row]["response_before_training"] = text
        return HeldOutResult(metrics, {}, lambda rows: rollout.of(rows).metrics(), columns)

    def _held_out_rollout(
        self, batch: PromptBatch, should_stop: Callable[[], bool]
    ) -> tuple[Rollout, list[Quoted]] | None:
        """Every evaluation draws the same random numbers. Returns None on every rank if any was interrupted."""

        def on_progress() -> None:
            self.ranks.heartbeat.work()
            if should_stop():
                raise Interruption

        own, moment = list[GroupSummary](), self._moment.model_copy(update={"is_held_out": True})
        quoted, is_interrupted = list[Quoted](), False
        try:
            with self.actor.policy.holder.whole():
                for prompts in batch.prompts:
                    chunk, texts = self.actor.evaluate(batch, prompts, moment, on_progress)
                    own += chunk
                    quoted += texts
                    if chunk[0].failure:
                        break
        except Interruption:
            is_interrupted = True
        return None if self.ranks.any(is_interrupted) else (self._gathered(own, batch, moment), quoted)

    def state_dict(self) -> dict[str, JsonValue]:
        saved = {id: SavedMultiplier(multiplier=each.value, costs=each.window) for id, each in self.multipliers.items()}
        main = saved.pop("cost", SavedMultiplier(multiplier=self.recipe.cost.lambda_, costs=[]))
        state = SavedState(**dict(main), first_responses=self._first_responses, mix=saved, watch=self._log.watch)
        return state.model_dump(exclude_defaults=True)

    def load_state_dict(self, state: Mapping[str, JsonValue]) -> None:
        saved = SavedState.model_validate(state)
        for id, multiplier in self.multipliers.items():
            own = saved if id == "cost" else saved.mix[id]
            multiplier.value, multiplier.window = own.multiplier, own.costs
        self._first_responses, self._log.watch = saved.first_responses, saved.watch
