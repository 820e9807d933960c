"""One rank of a job that generates. The ranks take the staged rows in turn."""

import gc
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

from core.protocol.events import Activity, emit
from core.protocol.job import GenerateJob
from core.protocol.scores import ROWS_NAME, Responses, prompts_at_once
from core.rows.images import STORE_NAME, ImageProblem, load_image
from core.rows.problems import RowProblem
from core.rows.sample import Sample, read_samples
from trainer.batching.pixels import ImagePixels
from trainer.models.factory import frozen_policy
from trainer.models.pretrained import Pretrained, open_pretrained
from trainer.runtime.context import RankContext
from trainer.sampling.policy_sampler import PolicySampler, Vocabulary
from trainer.sampling.sampler import Interruption, Query, Sampler, stream_names
from trainer.stages.inference import (
    SECONDS_BETWEEN_LINES,
    append_results,
    finished_rows,
    on_any_rank,
    sharding_ranks,
    start_rank,
)


def run_rank(context: RankContext[GenerateJob]) -> None:
    rank, ranks, device = start_rank(context)
    job, peers = context.job, sharding_ranks(context)
    for index, member in enumerate(job.policies):
        gc.collect()  # one policy at a time, so that several need the memory of one
        folder, is_stopped = context.inputs / f"model-{index}", False
        with context.heartbeat.disk_io(), job.guard(context.inputs, folder.name):
            pretrained = open_pretrained(folder, job.settings_of(member), member.computation)
            policy = frozen_policy(pretrained, job.recipe, job.bits, device, peers)
            sampler = PolicySampler(policy, Vocabulary.of(pretrained), job.recipe, device, context.notes(rank == 0))
        try:
            _write_responses(context, index, pretrained, sampler, rank, ranks)
        except Interruption:
            is_stopped = True
        if on_any_rank(peers, is_stopped):
            context.run.stop_confirmation.touch()
            return
        policy.holder.free()
        del policy, sampler


def _write_responses(
    context: RankContext[GenerateJob], index: int, pretrained: Pretrained, sampler: Sampler, rank: int, ranks: int
) -> None:
    job, run = context.job, context.run
    assert job.recipe.generation.responses
    member, rows, last_line = job.policies[index], job.rows, time.monotonic()
    if date := pretrained.chat.date:
        context.notes(rank == 0)(
            f"The chat template of {member.name} writes the date, as {date}. model.template_date changes it."
        )

    def on_progress() -> None:
        context.heartbeat.work()
        if context.stop.is_requested():
            raise Interruption

    results, unread = run.responses_of(index, rank), set[str]()
    first = rank + ranks * finished_rows(results)
    own = islice(enumerate(read_samples(context.inputs / "data" / ROWS_NAME)), first, None, ranks)
    while chunk := list(islice(own, prompts_at_once(job.recipe.generation.responses))):
        for name in sorted(
            {name for _, each in chunk for name in pretrained.chat.unread_arguments(each.prompt)} - unread
        ):
            unread.add(name)
            context.notes(rank == 0)(f"warning: the chat template of {member.name} never reads the rows' `{name}`.")
        queries = [_query(context, pretrained, row, sample) for row, sample in chunk]
        append_results(results, _answer(sampler, queries, on_progress))
        done = chunk[-1][0] + ranks
        if rank == 0 and done < rows and time.monotonic() - last_line > SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            emit(run.events, Activity(text=f"{member.name}: {done:,} of {rows:,} rows"))


def _query(context: RankContext[GenerateJob], pretrained: Pretrained, row: int, sample: Sample) -> Query | str:
    """Returns the row's query, or else the reason that it cannot be answered."""
    recipe, store = context.job.recipe, context.inputs / "data" / STORE_NAME
    assert recipe.generation.responses
    try:
        tokens = pretrained.chat.prompt_tokens(sample.prompt, sample.image_sizes)
        for image in sample.images:  # so that a damaged one costs only its own row
            load_image(store, image)
    except (RowProblem, ImageProblem) as problem:
        return str(problem)
    limit = min(recipe.data.max_length, pretrained.context_length)
    if len(tokens) >= limit:
        return f"too long: the prompt has {len(tokens):,} tokens, and the limit with its response is {limit:,}."
    streams = stream_names(context.job.seed, 0, row, recipe.generation.responses)
    new_tokens = min(recipe.generation.max_new_tokens, limit - len(tokens))
    return Query(tokens, partial(_pixels, pretrained, store, sample), streams, new_tokens)


def _pixels(pretrained: Pretrained, store: Path, sample: Sample) -> list[ImagePixels]:
    return [each for image in sample.images for each in pretrained.pixels([load_image(store, image)])]


def _answer(sampler: Sampler, queries: Sequence[Query | str], on_progress: Callable[[], None]) -> list[Responses]:
    generated = iter(sampler.sample([each for each in queries if isinstance(each, Query)], on_progress))
    answers = []
    for query in queries:
        responses = next(generated) if isinstance(query, Query) else []
        answers.append(
            Responses(
                texts=[each.text for each in responses],
                finish_reasons=["length" if each.is_cut_off else "stop" for each in responses],
                tokens=[len(each.tokens) for each in responses],
                reason=query if isinstance(query, str) else None,
            )
        )
    return answers
