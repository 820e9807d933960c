"""Simulates one update on each requested rank, and reports its memory and communication."""

import copy
from dataclasses import replace
from typing import Any

import torch
from transformers import AutoConfig

from core.data.rows import Labels
from core.protocol.events import Activity, emit
from core.protocol.inspection import Computation
from core.protocol.job import Job
from core.protocol.rehearsal import Passes, RankUsage, Rehearsal, RowSize, Usage
from core.protocol.run_folder import RunFolder
from core.recipe.schema import POLICIES
from trainer.algorithms.registry import ALGORITHMS
from trainer.algorithms.supervised import Supervised
from trainer.batching.batches import Rows
from trainer.batching.packing import ImagePixels, Pack, idle_pack, pack_rows
from trainer.engine.zero import Engine
from trainer.models.forward.family import ForwardVision
from trainer.models.layer_backbone import LayerBackbone
from trainer.models.networks import Network
from trainer.models.stacks.current import STACK
from trainer.runtime.deepspeed_import import disable_deepspeed_ops
from trainer.training.rehearsal.fakes import FakeRanks, as_rank
from trainer.training.rehearsal.memory import DEVICE, MemoryTracker
from trainer.training.rehearsal.meta_models import MetaModelFactory


def rehearse(job: Job, run: RunFolder) -> None:
    assert job.rehearsal
    disable_deepspeed_ops("cpu")
    usages = []
    for rank in job.rehearsal.passes:
        emit(run.events, Activity(text=f"Rehearsing rank {rank} of {job.rehearsal.ranks}"))
        usages.append(rehearse_rank(job, rank))
    Usage(ranks=usages).write(run.usage)


def rehearse_rank(job: Job, rank: int) -> RankUsage:
    assert job.rehearsal
    # DPO's reference is only a few numbers per row, so its memory is negligible.
    recipe = job.recipe.changed("loss", reference_free=True)
    config, has_gpu = AutoConfig.for_model(**copy.deepcopy(job.rehearsal.config)), bool(recipe.compute.gpus)
    with as_rank(rank, job.rehearsal.ranks, has_gpu) as ranks:
        algorithm = ALGORITHMS[job.kind](
            recipe, MetaModelFactory(config, recipe, job.computation or Computation()), ranks
        )
        assert isinstance(algorithm, Supervised)
        with MemoryTracker(has_gpu) as tracker:
            return _measure(job, algorithm, ranks, tracker)


def _measure(job: Job, algorithm: Supervised, ranks: FakeRanks, tracker: MemoryTracker) -> RankUsage:
    assert job.rehearsal
    (model,), passes = algorithm.models.values(), job.rehearsal.passes[ranks.rank]
    weights = [*model.module.parameters(), *model.module.buffers(), *model.network.parameters()]
    tracker.assign([*weights, *_quantization_scales(model.network)], "weights")
    tracker.use = "optimizer"
    engine = Engine(model.network, job.recipe, ranks)
    tracker.assign(weights, "weights")  # ZeRO has moved them into flat buffers of its own
    engine.resume_after(1)  # allocates Adam's moments, which are in memory in every update but the first
    model.network.train(algorithm.has_dropout)
    tracker.host_peak = 0  # ignore ZeRO's setup, which flattens each group on the host before the moments exist
    tracker.use = "images"
    pixels = _decoded_images(job.rehearsal, passes, model.module.config)
    for rows in passes:
        ranks.ring.sent, tracker.use, tracker.buffer_use = 0, "activations", None
        values = algorithm.values(_pack(rows, job, pixels, isinstance(model.network.backbone, LayerBackbone)))
        loss = algorithm.loss_sum(values, Rows("train", range(len(rows)), [_labels(row) for row in rows]))
        tracker.use, tracker.buffer_use = "temporary", "gradients"
        engine.backward(loss)
    sent_in_pass = ranks.ring.sent
    engine.update(2, job.recipe.optimizer.lr)
    return RankUsage(
        rank=ranks.rank,
        at_peak=tracker.at_peak,
        host_bytes=tracker.host_peak,
        sent_in_pass=sent_in_pass,
        sent_in_step=ranks.ring.sent - sent_in_pass,
    )


def _quantization_scales(network: Network) -> list[torch.Tensor]:
    return [each.quant_state.absmax for each in network.parameters() if hasattr(each, "quant_state")]


def _decoded_images(rehearsal: Rehearsal, passes: Passes, config: Any) -> torch.Tensor:
    """Allocates all the pixels that a rank holds in host memory, assuming the rehearsed rows are typical."""
    if not (tokens := sum(row.image_tokens for rows in passes for row in rows)):
        return torch.empty(0)
    tokens = max(tokens, tokens * rehearsal.rows_in_memory // sum(map(len, passes)))
    if isinstance(family := STACK.vision_family(config), ForwardVision):
        image, its_tokens = family.sample_image(config, 0)
        return torch.empty(tokens, image.values.numel() // its_tokens, device="cpu")
    side = config.vision_config.image_size
    return torch.empty(tokens // rehearsal.tokens_per_tile, 3, side, side, device="cpu")


def _pack(rows: list[RowSize], job: Job, pixels: torch.Tensor, has_our_encoder: bool) -> Pack:
    assert job.rehearsal
    sequences = [[[0] * row.prefix + [index + 1] * suffix for index, suffix in enumerate(row.suffixes)] for row in rows]
    targets = [
        [(row.prefix + suffix - predicted, row.prefix + suffix)]
        for row in (rows if job.kind in POLICIES else ())
        for suffix, predicted in zip(row.suffixes, row.predicted, strict=True)
    ]
    pack = pack_rows(sequences, targets=targets) if rows else idle_pack()
    # A model's own vision encoder branches on values, so it is left out. It is frozen, and keeps no activations.
    if (image_tokens := sum(row.image_tokens for row in rows)) and has_our_encoder:
        tiles = ImagePixels(pixels[: image_tokens // job.rehearsal.tokens_per_tile])
        pack = replace(pack, image_slots=torch.arange(image_tokens), images=((tiles,),))
    return pack.to(DEVICE)


def _labels(row: RowSize) -> Labels:
    count = len(row.suffixes)
    order = tuple(range(count))
    return Labels(order=order, ranks=order, harm=(0,) * count, target_tokens=row.predicted)
