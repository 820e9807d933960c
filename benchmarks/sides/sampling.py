"""How fast a policy samples, and how far the sampler's log-probabilities lie from the trainer's."""

import time

import torch
from PIL import Image

from benchmarks.measuring import Row
from benchmarks.sides.stock import KERNEL, RECIPE, pretrained_of
from benchmarks.sides.task import DEVICE, TASK, batches, finish, wait_for_device
from core.rows.sample import Turn
from trainer.batching.packing import pack_rows
from trainer.models.factory import frozen_policy
from trainer.sampling.decoding import SharedDecoding
from trainer.sampling.policy_sampler import PolicySampler, Vocabulary
from trainer.sampling.sampler import Query, stream_names

RESPONSES, NEW_TOKENS = TASK["responses"], TASK["new_tokens"]
pretrained = pretrained_of(TASK["model"])
policy, image_token = frozen_policy(pretrained, RECIPE, None, DEVICE), pretrained.chat.image_token_id
sampler = PolicySampler(
    policy, Vocabulary.of(pretrained), RECIPE.changed("generation", min_new_tokens=NEW_TOKENS), DEVICE
)


def query_of(number: int, row: Row) -> Query:
    image = Image.open(row["image"]).convert("RGB")
    tokens = pretrained.chat.prompt_tokens((Turn("user", (None, row["prompt"][0]["content"])),), [image.size])
    pixels = pretrained.pixels([image])
    return Query(tokens, lambda: pixels, stream_names(0, 0, number, RESPONSES), NEW_TOKENS)


def as_sampled(query: Query, responses: list[list[int]]) -> torch.Tensor:
    decoding = SharedDecoding(policy.backbone, RESPONSES, DEVICE, [len(query.tokens)], NEW_TOKENS)
    states = [decoding.prefill([0], pack_rows([[query.tokens]], image_token, [query.pixels()]).to(DEVICE))]
    states += [decoding.step([each[at] for each in responses]) for at in range(NEW_TOKENS - 1)]
    logits = policy.logits(torch.stack(states, 1).flatten(0, 1), sampler.distribution)
    return logits.log_softmax(-1).gather(1, torch.tensor(responses, device=DEVICE).view(-1, 1))[:, 0]


def as_trained(query: Query, responses: list[list[int]]) -> torch.Tensor:
    spans = [[(len(query.tokens), len(query.tokens) + NEW_TOKENS)]] * RESPONSES
    pack = pack_rows([[query.tokens + each for each in responses]], image_token, [query.pixels()], spans)
    log_probs: torch.Tensor = policy(pack.to(DEVICE), sampler.distribution).token_log_probs
    return log_probs


rows = [row for batch in batches() for row in batch][-TASK["prompts"] :]
queries = [query_of(number, row) for number, row in enumerate(rows)]
first = [each.tokens for each in sampler.sample(queries[:1], lambda: None)[0]]  # this also warms up
wait_for_device()
started = time.perf_counter()
tokens = sum(len(each.tokens) for own in sampler.sample(queries, lambda: None) for each in own)
seconds = time.perf_counter() - started
with torch.no_grad():
    trained = as_trained(queries[0], first)
    gaps = (as_sampled(queries[0], first) - trained).abs()
    policy.float()
    rounding = (as_trained(queries[0], first) - trained).abs()
finish(
    sequences=len(queries) * RESPONSES,
    tokens_per_second=tokens / seconds,
    mean_log_prob_gap=gaps.mean().item(),
    largest_log_prob_gap=gaps.max().item(),
    trainers_mean_gap_to_fp32=rounding.mean().item(),
    **KERNEL,
)
