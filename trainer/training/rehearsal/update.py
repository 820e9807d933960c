"""Takes one update as each rank would, and reports what it uses."""

from dataclasses import replace
from typing import Any

import torch
from transformers import AutoConfig
from transformers.modeling_utils import no_init_weights

from core.data.rows import Labels
from core.protocol.job import Job, append_line
from core.protocol.rehearsal import Passes, RankUsage, Rehearsal, RowSize, Usage
from core.protocol.run_folder import RunFolder
from core.recipe.schema import POLICIES
from trainer.algorithms.registry import objective_of
from trainer.batching.packing import Pack, idle_pack, pack_rows
from trainer.engine.zero import Engine
from trainer.models.family import family_class
from trainer.models.loading import DTYPES, set_up_for_training
from trainer.models.networks import Network
from trainer.runtime.deepspeed_import import tame_deepspeed
from trainer.training.rehearsal.memory import DEVICE, Ledger
from trainer.training.rehearsal.stand_ins import as_rank


def rehearse(job: Job, run: RunFolder) -> None:
    assert job.rehearsal
    tame_deepspeed("cpu")
    usages = []
    for rank in job.rehearsal.passes:
        append_line(run.events, {"event": "stage", "text": f"Rehearsing rank {rank} of {job.rehearsal.ranks}"})
        usages.append(rehearse_rank(job, rank))
    Usage(ranks=usages).write(run.usage)


def rehearse_rank(job: Job, rank: int) -> RankUsage:
    assert job.rehearsal
    recipe, passes, has_gpu = job.recipe, job.rehearsal.passes[rank], bool(job.recipe.compute.gpus)
    model, network = _build(job)
    objective = objective_of(job.kind, recipe.loss)
    with as_rank(rank, job.rehearsal.ranks, has_gpu) as ranks, Ledger(has_gpu) as ledger:
        weights = [*model.parameters(), *model.buffers(), *network.parameters()]
        ledger.assign([*weights, *_quantisation_scales(network)], "weights")
        ledger.use = "optimizer"
        engine = Engine(network, recipe, ranks)
        ledger.assign(weights, "weights")  # ZeRO has moved them into flat buffers of its own
        engine.continue_after(1)  # every update but the first has Adam's moments beside its activations
        network.train(objective.has_dropout)
        ledger.host_peak = 0  # ZeRO flattens each group on the host, before any moment is made
        ledger.use = "images"
        pixels = _decoded_images(job.rehearsal, passes, model.config)
        for rows in passes:
            ranks.ring.sent, ledger.use, ledger.buffer_use = 0, "activations", None
            outputs = network(_pack(rows, job, pixels))
            loss = objective.loss_sum(outputs, [_labels(row) for row in rows])
            ledger.use, ledger.buffer_use = "temporary", "gradients"
            engine.backward(loss)
        sent_in_pass = ranks.ring.sent
        engine.update(2, recipe.optimizer.lr)
        return RankUsage(
            rank=rank,
            at_peak=ledger.at_peak,
            host_bytes=ledger.host_peak,
            sent_in_pass=sent_in_pass,
            sent_in_step=ranks.ring.sent - sent_in_pass,
        )


def _build(job: Job) -> tuple[Any, Network]:
    assert job.rehearsal
    recipe, config = job.recipe, AutoConfig.for_model(**job.rehearsal.config)
    family = family_class(config.model_type, recipe.model.source)
    with torch.device("meta"), no_init_weights():
        model, network = family.skeleton(config, job.kind in POLICIES)
    model.tie_weights()
    for module in (model, network):
        module.to(DTYPES[recipe.train.precision])
    set_up_for_training(model, network, recipe, DEVICE)
    if recipe.lora.quantize:  # bitsandbytes does it when a layer reaches any other device
        for parameter in network.parameters():
            if hasattr(parameter, "quant_state"):
                parameter._quantize(DEVICE)
    return model, network


def _quantisation_scales(network: Network) -> list[torch.Tensor]:
    return [each.quant_state.absmax for each in network.parameters() if hasattr(each, "quant_state")]


def _decoded_images(rehearsal: Rehearsal, passes: Passes, config: Any) -> torch.Tensor:
    """All the tiles that wait in host memory, taking the rehearsed rows as typical."""
    tiles = [row.image_tokens // rehearsal.tokens_per_tile for rows in passes for row in rows if row.image_tokens]
    if not tiles:
        return torch.empty(0)
    count = max(sum(tiles), sum(tiles) * rehearsal.rows_in_memory // sum(map(len, passes)))
    return torch.empty(count, 3, config.vision_config.image_size, config.vision_config.image_size, device="cpu")


def _pack(rows: list[RowSize], job: Job, pixels: torch.Tensor) -> Pack:
    assert job.rehearsal
    sequences = [[[0] * row.prefix + [index + 1] * own for index, own in enumerate(row.suffixes)] for row in rows]
    targets = [
        [(row.prefix + own - predicted, row.prefix + own)]
        for row in (rows if job.kind in POLICIES else ())
        for own, predicted in zip(row.suffixes, row.predicted, strict=True)
    ]
    pack = pack_rows(sequences, targets=targets) if rows else idle_pack()
    if image_tokens := sum(row.image_tokens for row in rows):
        tiles = image_tokens // job.rehearsal.tokens_per_tile
        pack = replace(pack, image_slots=torch.arange(image_tokens), pixels=pixels[:tiles])
    return pack.to(DEVICE)


def _labels(row: RowSize) -> Labels:
    count = len(row.suffixes)
    order = tuple(range(count))
    return Labels(order=order, ranks=order, harm=(0,) * count, target_tokens=row.predicted, reference=(0.0,) * count)
