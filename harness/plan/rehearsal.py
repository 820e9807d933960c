"""`plan --rehearse`: finds the data's largest micro-batches, and has the trainer run them on the meta device.

Reference: commands > plan > The rehearsal

`--rehearse` builds the real model and the real DeepSpeed engine on PyTorch's meta device, where tensors have shapes but
use no memory. It runs an update as each rank would, and adds up the live tensors. It supports every kind, and LoRA,
recomputation and offloading. It downloads no weights, but it runs in the trainer's runtime. The rows' lengths come from
one of these:

- `pin`: the data's pin records typical lengths, and nothing is downloaded. It rehearses the largest possible
  micro-batch, filled with rows of average shape.
- `tokens`: otherwise the rows are tokenized as in `train`. The plan reports which are dropped, and its estimates use
  the real counts. For each rank, it rehearses the largest first micro-batch and the largest later one of any update.
- `bytes`: the same from estimated lengths, with a warning, if the model's tokenizer is unavailable. An estimate can be
  too high, so a row that seems too long is counted at the maximum length.

The estimates and the rehearsal assume that no rows share tokens, and leave out kept image features and, in RL, each
scorer's pixels for one step. The rehearsal does not count kernel workspaces or allocator fragmentation, and does not
cover evaluation or saving. Where only the model's own `forward` takes its images, as in Qwen3-VL, it leaves out the
vision encoder's temporaries and the projector's activations. Qwen2-VL's and Qwen2.5-VL's are counted on a GPU in bf16,
with a micro-batch's images as one. It cannot run a model whose code branches on values. With more than 8 ranks, it
rehearses the first, the last, and the six others that keep the most gradients. Under ZeRO-3 all ranks hold the same, so
it rehearses only those whose micro-batches differ.

Reference: json > plan > With --rehearse

- `rehearsed_gpu_bytes`: the worst rank's peak. Like `gpu_bytes`, it includes 1.5 GB for CUDA, and is 0 for a CPU run.
  `fits` is false if either exceeds the GPU's memory.
- `elementwise_bytes_per_token`: what a training pass's operations read and write, but for products and attention, on
  the rank where that is most. It counts the forward and backward passes, the loss, a rehearsed vision encoder and the
  summing of gradients, and not the optimizer's step. A fused kernel counts its inputs and outputs. In RL it is the
  policy's.
- `launches_per_token`: in RL, the operations that sampling one more token of every response launches, with no CUDA
  graph. It counts the model, the draw and the copies. It is null for a model that keeps a cache of its own.
- `communicated_bytes`: what one rank sends in an update, assuming ring collectives. That is the update with the most
  micro-batches or, with lengths from a pin, a typical one, which counts as two if a long update would need more than
  one.
- `rehearsal`: the keys below. In their names, a pass is a micro-batch.
- `worst_rank`, `pass_tokens`, `at_peak`: that rank, its passes' tokens, and its peak memory by use.
- `tensor_bytes_by_rank`, `offloaded_bytes`: each rank's peak, and what one rank keeps in host memory.
- `passes`, `sent_in_pass`, `sent_in_step`: the parts of `communicated_bytes`. In RL under ZeRO-3 the last has what
  sampling and the rehearsed passes of scoring gather.
- `lengths_from`: `pin`, `tokens` or `bytes`.
- `launches`: the `operations`, `attention` calls and `syncs` of the rehearsed passes and the optimizer's step. RL has
  none.
- `by_phase`: for RL, the peak of each part of a step.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from core.architectures.scorer_layouts import backbone_config
from core.architectures.shape import Shape
from core.base.errors import ScorewrightError
from core.kinds import Kind
from core.protocol.findings import ModelFacts
from core.protocol.job import RehearseJob
from core.protocol.rehearsal import Companion, Passes, Rehearsal, RlRehearsal, RowSize, Usage
from core.reading.reader import SampleReader
from core.recipe.schema import TINY_MODEL, Recipe
from core.rows.balancing import micro_batches
from core.rows.schedule import Schedule
from harness.data.row_report import report_rows
from harness.data.staging import gather_data, prepare_without_weights
from harness.data.usable_rows import refuse_unusable_data
from harness.estimates.model_facts import RlModels, model_facts
from harness.estimates.needs import CUDA_AND_NCCL_BYTES, largest_micro_batch, partition
from harness.host.paths import Stack
from harness.inputs.model import VOCABULARY_FILES, open_model
from harness.launch.launcher import Launcher
from harness.launch.placement import gpu_host_for
from harness.launch.request import Request
from harness.launch.session import Session
from harness.plan.data_size import (
    DataSize,
    crowded_pass,
    longest_prompts,
    rollout_passes,
    size_from_bytes,
    size_from_tokens,
)

MAX_RANKS = 8


@dataclass
class Rehearser:
    request: Request
    config: dict[str, Any]
    stack: Stack
    session: Session
    rl: RlModels | None = None

    @cached_property
    def launcher(self) -> Launcher:
        """Uses the runtime that `train` would choose here, to avoid building an image that the driver cannot run."""
        gpus = gpu_host_for(self.request.recipe)
        return self.session.launcher(self.request.placement, self.stack, gpus if gpus and gpus.gpu_names else None)

    @cached_property
    def facts(self) -> ModelFacts:
        return self.inspect(self.request.kind, self.request.recipe, self.config)

    def inspect(self, kind: Kind, recipe: Recipe, config: dict[str, Any]) -> ModelFacts:
        return model_facts(kind, recipe, config, self.stack, lambda: self.launcher, self.session.cache)

    def size_of_rows(self) -> DataSize:
        """Measures the rows in tokens, as `train` would. Falls back to their bytes if the tokenizer is unavailable."""
        request, session, shape = self.request, self.session, self.facts.shape
        if reason := self._why_no_tokenizer():
            session.reporter.note(f"warning: the rows' lengths are guessed from their bytes, because {reason}")
            return size_from_bytes(request, shape, session.reporter)
        reader = SampleReader(request.kind, request.recipe, shape.image_tokens > 0)
        data = gather_data(reader, session.run.work, session.cache, session.reporter)
        refuse_unusable_data(data.staged, None, request.recipe)
        prepared = prepare_without_weights(
            self.launcher, request.kind, request.recipe, self.facts.computation, data, session.cache
        )
        refuse_unusable_data(data.staged, prepared.preparation, request.recipe)
        report_rows(data.staged, prepared.preparation, request.recipe, session.reporter)
        return size_from_tokens(prepared, shape)

    def _why_no_tokenizer(self) -> str | None:
        settings = self.request.recipe.model
        if settings.source == TINY_MODEL:
            return None
        try:
            files = open_model(settings, self.session.reporter).settings_files()
        except ScorewrightError as error:  # the config came from the pin, and the hub is unreachable
            return error.problem
        return None if files.keys() & VOCABULARY_FILES else f"{settings.source} has no tokenizer."

    def rehearse(self, recipe: Recipe, data: DataSize) -> dict[str, Any]:
        """Runs the rehearsal, and returns its entries for the plan. `recipe` must have no `auto` left."""
        shape, config = self.facts.shape, self.config
        ranks = self.request.cluster.nodes * recipe.compute.ranks_per_node
        rl = self._rl_rehearsal(self.rl, longest_prompts(recipe, ranks, data)) if self.rl else None
        if rl:
            own = rollout_passes(recipe, shape, rl.prompts)
            largest = [own[0], crowded_pass(recipe, shape, rl.prompts) or own[1]] if len(own) > 1 else own
            by_rank, count = [largest] * ranks, len(own)
        else:
            by_rank, count = (_passes_of_pin if data.basis == "pin" else _passes_of_rows)(recipe, ranks, data)
        passes = {rank: by_rank[rank] for rank in _likely_worst(shape, recipe, ranks)}
        if recipe.compute.is_sharded:
            passes = {rank: own for rank, own in passes.items() if own not in by_rank[:rank]}
        rows_in_memory = 2 * math.ceil(recipe.train.batch_rows / ranks)
        rehearsal = Rehearsal(config=config, ranks=ranks, rows_in_memory=rows_in_memory, passes=passes, rl=rl)
        self.launcher.run(
            RehearseJob(kind=self.request.kind, recipe=recipe, rehearsal=rehearsal, computation=self.facts.computation),
            {},
        )
        usages = Usage.read(self.session.run.usage).ranks
        worst = max(usages, key=lambda usage: usage.peak_bytes)
        allowance = int(CUDA_AND_NCCL_BYTES) if recipe.compute.gpus else 0
        return {
            "rehearsed_gpu_bytes": worst.peak_bytes + allowance if recipe.compute.gpus else 0,
            "elementwise_bytes_per_token": max(usage.elementwise_bytes_per_token for usage in usages),
            **({"launches_per_token": worst.launches_per_token} if rl else {}),
            "communicated_bytes": count * worst.sent_in_pass + worst.sent_in_step,
            "rehearsal": {
                "lengths_from": data.basis,
                "passes": count,
                "worst_rank": worst.rank,
                "pass_tokens": [sum(row.tokens for row in rows) for rows in passes[worst.rank]],
                "at_peak": worst.at_peak | {"cuda": allowance},
                "tensor_bytes_by_rank": {usage.rank: usage.peak_bytes for usage in usages},
                "offloaded_bytes": max(usage.host_bytes for usage in usages) if recipe.compute.offload else 0,
                "sent_in_pass": worst.sent_in_pass,
                "sent_in_step": worst.sent_in_step,
                "launches": worst.launches and worst.launches.model_dump(),
                **({"by_phase": {name: size + allowance for name, size in worst.by_phase.items()}} if rl else {}),
            },
        }

    def _rl_rehearsal(self, rl: RlModels, prompts: list[RowSize]) -> RlRehearsal:
        configs = [backbone_config(config) for members in rl.scorers.values() for _, config in members]
        facts = [each for members in rl.scorer_facts(self.inspect).values() for each in members]
        critics = zip(rl.critic_bases(), rl.critic_facts(self.inspect), strict=True)
        return RlRehearsal(
            prompts=prompts,
            scorers=[_companion(config, own) for config, own in zip(configs, facts, strict=True)],
            critics=[_companion(config, own) for (_, config), own in critics],
        )


def _companion(config: dict[str, Any], facts: ModelFacts) -> Companion:
    return Companion(config=config, computation=facts.computation)


def _passes_of_rows(recipe: Recipe, ranks: int, data: DataSize) -> tuple[list[Passes], int]:
    """Returns each rank's largest first and largest later micro-batch, and the most micro-batches in any update.

    The engine treats every micro-batch after an update's first alike, so these two represent the run's worst case.
    """
    schedule, count = Schedule(recipe, data.rows), 1
    largest: list[dict[bool, tuple[int, list[int]]]] = [{} for _ in range(ranks)]
    for step in range(1, schedule.steps + 1):
        rows = schedule.rows_of(step)
        by_rank = micro_batches(rows, data.lengths, data.costs, ranks, recipe.compute.max_tokens)
        count = max(count, len(by_rank[0]))
        for rank_largest, passes in zip(largest, by_rank, strict=True):
            for index, rows in enumerate(passes):
                found = sum(data.lengths[row] for row in rows), rows
                rank_largest[index > 0] = max(found, rank_largest.get(index > 0, found))
    return [[list(map(data.row, rows)) for _, rows in rank_largest.values()] for rank_largest in largest], count


def _passes_of_pin(recipe: Recipe, ranks: int, data: DataSize) -> tuple[list[Passes], int]:
    """Like `_passes_of_rows`, but a pin has only averages: fills the largest possible micro-batch with mean rows."""
    (tokens, passes), mean = largest_micro_batch(recipe, ranks, data.workload), data.row(0)
    count = 1 if tokens > recipe.compute.max_tokens else max(1, tokens // mean.tokens)
    rows = [mean.scaled_to((tokens + index) // count) for index in range(count)]
    max_tokens = recipe.compute.max_tokens
    usual_passes = math.ceil(recipe.train.batch_rows * min(mean.tokens, max_tokens) / (ranks * max_tokens))
    return [[rows] * passes] * ranks, max(passes, usual_passes)


def _likely_worst(shape: Shape, recipe: Recipe, ranks: int) -> list[int]:
    """Returns up to MAX_RANKS ranks to rehearse: the first, the last, and those that keep the most gradients.

    The first rank gets the costliest micro-batches, and the last allocates its gradient buffer earliest.
    """
    gradients = partition(shape, recipe.compute.group_size(ranks), ranks).gradients
    by_risk = sorted(range(ranks), key=lambda rank: (rank not in (0, ranks - 1), -gradients[rank]))
    return sorted(by_risk[:MAX_RANKS])
