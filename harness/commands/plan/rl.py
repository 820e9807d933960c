"""What a plan adds for GRPO and PPO."""

import heapq
from typing import Any

from core.architectures.shape import Shape
from core.data.balancing import fill_in_order, split_responses
from core.protocol.rehearsal import Passes, RowSize
from core.recipe.schema import ModelSection, Recipe
from core.recipe.sources import is_local
from harness.commands.plan.data_size import DataSize
from harness.console.reporter import Reporter
from harness.estimates.companions import Config, RlModels
from harness.estimates.needs import Companions, Workload, kv_cache_bytes, parks, prompts_per_rank
from harness.inputs.model import config_of
from harness.inputs.named_models import find_model
from harness.inputs.scorers import named_scorers, refuse_other_kind
from harness.launch.request import Request


def planned_models(request: Request, policy: Config, reporter: Reporter) -> RlModels:
    """A plan may come before its scorers are trained, so their base models may stand for them."""
    recipe, scorers = request.recipe, {}
    for role, names in named_scorers(recipe).items():
        for name in filter(is_local, names):
            refuse_other_kind(role, find_model(ModelSection(source=name), reporter))
        scorers[role] = [(name, config_of(ModelSection(source=name), reporter)) for name in names]
    if not recipe.reward.model:
        reporter.note("With no reward.model, the plan assumes a reward model and a cost model of the policy's size.")
        scorers["reward"] = [(recipe.model.source, policy)]
        scorers.setdefault("cost", scorers["reward"])
    return RlModels(request.kind, recipe, policy, scorers)


def describe_rl(shape: Shape, recipe: Recipe, nodes: int, workload: Workload, rl: Companions) -> dict[str, Any]:
    return {
        "responses": recipe.generation.responses,
        "max_new_tokens": recipe.generation.max_new_tokens,
        "updates_per_step": recipe.rl.epochs * recipe.rl.minibatches,
        "reference": "none" if not recipe.rl.reference else "base" if recipe.lora.rank else "copy",
        "scorer_parameters": [each.trainable + each.frozen for each in rl.scorers],
        "critic_trainable_parameters": [each.trainable for each in rl.critics],
        "frozen_on_host": parks(recipe),
        "kv_cache_bytes": kv_cache_bytes(shape, recipe, nodes * recipe.compute.ranks_per_node, workload),
    }


def longest_prompts(recipe: Recipe, ranks: int, data: DataSize) -> list[RowSize]:
    """Returns the worst that a rank could get in a step, each with responses that all run to their limit."""
    count, settings = prompts_per_rank(recipe, ranks) * recipe.rl.minibatches, recipe.generation
    if data.lengths:
        prompts = [
            (data.lengths[row], data.row(row))
            for row in heapq.nlargest(count, range(data.rows), data.lengths.__getitem__)
        ]
    else:
        prompts = [(data.workload.longest_row, data.row(0))] * count
    responses = (settings.max_new_tokens,) * (settings.responses or 1)
    return [
        RowSize(prefix=length, suffixes=responses, predicted=responses, image_tokens=row.image_tokens)
        for length, row in prompts
    ]


def rollout_passes(recipe: Recipe, shape: Shape, prompts: list[RowSize]) -> Passes:
    """Packs one minibatch of these prompts as the trainer would."""
    rows, max_tokens = [], recipe.compute.max_tokens
    for prompt in prompts[: -(-len(prompts) // recipe.rl.minibatches)]:
        sizes = (
            map(len, split_responses(prompt.prefix, prompt.suffixes, max_tokens))
            if shape.shares_prefix
            else [1] * len(prompt.suffixes)
        )
        rows += [
            prompt.model_copy(update=dict.fromkeys(("suffixes", "predicted"), prompt.suffixes[:size])) for size in sizes
        ]
    return [[rows[index] for index in chosen] for chosen in fill_in_order([row.tokens for row in rows], max_tokens)]


def crowded_pass(recipe: Recipe, shape: Shape, prompts: list[RowSize]) -> list[RowSize]:
    """Returns a full micro-batch of as many prompts as fit with short responses, or none if that is no worse.

    Each response attends to its own copy of its prompt's keys and values, so this takes the most memory.
    """
    longest, max_tokens = prompts[0], recipe.compute.max_tokens
    responses, rows = len(longest.suffixes), -(-len(prompts) // recipe.rl.minibatches)
    count = min(rows, max_tokens // (longest.prefix + responses))
    if responses == 1 or not count or not shape.shares_prefix:
        return []
    length = min(longest.suffixes[0], (max_tokens // count - longest.prefix) // responses)
    return [longest.model_copy(update=dict.fromkeys(("suffixes", "predicted"), (length,) * responses))] * count
