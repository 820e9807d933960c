"""The part of RL that needs no gradient: it samples responses, scores them and measures their log-probabilities."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import fmean

import torch
from pydantic import JsonValue

from core.recipe.rl_sections import Role
from core.recipe.schema import Recipe
from core.rows.sample import Turn
from trainer.algorithms.rollout import Group, Outcome, Pass, Rollout, digest_of, passes_of
from trainer.batching.batches import Prompt, PromptBatch
from trainer.models.networks import Policy
from trainer.models.rl_factory import RlFactory, ScoreRows
from trainer.runtime.ranks import Ranks
from trainer.sampling.generator import Generator, Interruption, Request, stream_names

Progress = Callable[[], None]


class Actor:
    def __init__(self, factory: RlFactory) -> None:
        self.pretrained, self._recipe, self._device = factory.pretrained, factory.recipe, factory.device
        self.model = factory.policy()
        self.policy = self.model.network.eval()  # dropout would make the ratio differ from 1 before any update
        self.generator = Generator(self.policy, self.pretrained, self._recipe, self._device)
        self.reference = factory.reference(self.model) if self._recipe.rl.reference else None
        self.signals = factory.signals()

    def roll_out(
        self,
        batch: PromptBatch,
        prompts: Sequence[Prompt],
        responses: int,
        roles: Iterable[Role],
        on_progress: Progress,
    ) -> list[Group]:
        """Samples and scores. The scorers' images are decoded during sampling, so the device never waits for them."""
        samples = [each.sample for each in prompts]
        with ThreadPoolExecutor(1) as pool:
            scorers = {role: self.signals[role](samples, batch.load_image, pool) for role in roles}
            groups = self._sample(prompts, batch.step, responses, on_progress)
            for role, score_rows in scorers.items():
                self._score(groups, role, score_rows, on_progress)
        return groups

    def _sample(self, prompts: Sequence[Prompt], step: int, responses: int, on_progress: Progress) -> list[Group]:
        seed, limit, text_of = (
            self._recipe.train.seed,
            self._recipe.generation.max_new_tokens,
            self.pretrained.chat.response_text,
        )
        requests = [
            Request(each.tokens, partial(tuple, each.pixels), stream_names(seed, step, each.row, responses), limit)
            for each in prompts
        ]
        groups = []
        for prompt, own in zip(prompts, self.generator.generate(requests, on_progress), strict=True):
            outcome = Outcome(
                row=prompt.row,
                lengths=[len(each.tokens) for each in own],
                cut_off=[each.is_cut_off for each in own],
                scores={},
                digest=digest_of([each.tokens for each in own]),
            )
            texts = [text_of(prompt.tokens, each.tokens, each.is_cut_off) for each in own]
            groups.append(Group(prompt, own, texts, outcome))
        return groups

    def _score(self, groups: Sequence[Group], role: Role, score_rows: ScoreRows, on_progress: Progress) -> None:
        """Adds one signal's scores to the outcomes. Equal responses are scored once, so rounding cannot rank them."""
        distinct = [list(dict.fromkeys(group.texts)) for group in groups]
        samples = [
            group.prompt.sample.model_copy(update={"responses": tuple((Turn("assistant", (text,)),) for text in texts)})
            for group, texts in zip(groups, distinct, strict=True)
        ]
        for group, texts, scored in zip(groups, distinct, score_rows(samples, on_progress), strict=True):
            score_of = dict(zip(texts, scored.scores, strict=True))
            group.outcome.scores[role] = [score_of[text] for text in group.texts]
            if reason := next(filter(None, scored.reasons), None):
                group.outcome.why_unscored = f"{group.prompt.sample.place}, for {role}.model: {reason}"

    def log_probs(self, each: Pass, policy: Policy | None = None) -> torch.Tensor:
        outputs = (policy or self.policy)(each.pack.to(self._device), self.generator.distribution)
        log_probs: torch.Tensor = outputs.token_log_probs
        return log_probs

    @torch.no_grad()
    def measure(self, passes: Sequence[Pass], with_old: bool, on_progress: Progress) -> None:
        """Records the reference's log-probabilities, and perhaps the policy's, by the forward pass that training uses.

        Those of generation would not do: a cached step and a packed pass round differently.
        """
        for each in passes if with_old else ():
            each.by_token["old"] = self.log_probs(each).cpu()
            on_progress()
        if self.reference:
            with self.reference() as reference:
                for each in passes:
                    each.by_token["reference"] = self.log_probs(each, reference).cpu()
                    on_progress()


def token_kl(each: Pass) -> torch.Tensor:
    """Returns log policy - log reference for each sampled token, or zeros if there is no reference."""
    old = each.by_token["old"].double()
    return old - each.by_token["reference"] if "reference" in each.by_token else torch.zeros_like(old)


# Evaluates a policy on one response to each held-out prompt. Every evaluation draws the same random numbers.


COLUMNS = {"reward": "scores", "cost": "costs", "gold": "gold_scores"}


def held_out_rollout(
    actor: Actor, batch: PromptBatch, ranks: Ranks, recipe: Recipe, should_stop: Callable[[], bool]
) -> Rollout | None:
    """Returns None on every rank if `should_stop` interrupted any."""

    def on_progress() -> None:
        ranks.heartbeat.work()
        if should_stop():
            raise Interruption

    try:
        own = [each for prompts in batch.prompts for each in _outcomes(actor, batch, prompts, recipe, on_progress)]
    except Interruption:
        own = None
    return None if ranks.any(own is None) else Rollout(own or [], batch.rows.indices, ranks, recipe)


def _outcomes(
    actor: Actor, batch: PromptBatch, prompts: Sequence[Prompt], recipe: Recipe, on_progress: Callable[[], None]
) -> list[Outcome]:
    groups = actor.roll_out(batch, prompts, 1, actor.signals, on_progress)
    for group in groups:
        group.outcome.texts = group.texts
    if actor.reference:
        place_of = {prompt.row: index for index, prompt in enumerate(prompts)}
        passes = passes_of(groups, place_of, actor.pretrained, recipe.compute)
        actor.measure(passes, True, on_progress)
        for each in passes:
            for place, kl in zip(each.places[0], each.sums(token_kl(each)).tolist(), strict=True):
                groups[place].outcome.kl = [kl]
    return [group.outcome for group in groups]


def mean_kl(rollout: Rollout) -> dict[str, float]:
    measured = [kl for each in rollout.outcomes for kl in each.kl]
    return {"kl": fmean(measured)} if measured else {}


def columns_of(outcome: Outcome) -> dict[str, JsonValue]:
    """Returns a prompt's columns in eval_scores.jsonl, under the names that `generate` and `best-of-n` use."""
    scores: dict[str, JsonValue] = {COLUMNS[role]: list(each) for role, each in outcome.scores.items()}
    reasons: list[JsonValue] = ["length" if each else "stop" for each in outcome.cut_off]
    return scores | {"responses": list(outcome.texts), "finish_reasons": reasons}
