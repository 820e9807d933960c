"""Evaluates a policy on one response to each held-out prompt. Every evaluation draws the same random numbers."""

from collections.abc import Callable, Sequence
from statistics import fmean

from pydantic import JsonValue

from core.recipe.schema import Recipe
from trainer.algorithms.rl.actor import Actor, token_kl
from trainer.algorithms.rl.passes import passes_of
from trainer.algorithms.rl.rollout import Outcome, Rollout
from trainer.batching.batches import Prompt, PromptBatch
from trainer.models.generation.generator import Interruption
from trainer.runtime.ranks import Ranks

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
