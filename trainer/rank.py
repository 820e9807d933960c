"""One rank's life: join the others, load, train, export."""

from pathlib import Path

import torch

from trainer.backbones.family import open_family
from trainer.batches import Batcher
from trainer.compat import tame_deepspeed
from trainer.data.examples import Examples
from trainer.data.images import STORE_NAME
from trainer.determinism import configure_torch
from trainer.engine import Engine
from trainer.evaluation import Evaluator
from trainer.export import export
from trainer.job import SPLITS, Job, append_line
from trainer.loop import Training, train
from trainer.objectives.ranking import Ranking
from trainer.observation import observe
from trainer.ranks import Ranks, join_ranks
from trainer.run_folder import RunFolder
from trainer.schedule import Schedule

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


def run_rank(job: Job, run: RunFolder, inputs: Path) -> None:
    tame_deepspeed("cuda" if job.gpu_uuids else "cpu")
    configure_torch(job.recipe.compute)
    ranks = join_ranks(job)
    training = set_up(job, run, inputs, ranks)
    trainable = sum(parameter.numel() for parameter in training.scorer.parameters() if parameter.requires_grad)
    observe(job, run, ranks, trainable)
    train(training)
    observe(job, run, ranks, trainable)
    torch.distributed.destroy_process_group()
    if ranks.is_first:
        append_line(run.events, {"event": "stage", "text": "Saving the model"})
        export(job, run, training.batcher.family, training.scorer, training.schedule.steps, training.evaluator.history)


def set_up(job: Job, run: RunFolder, inputs: Path, ranks: Ranks) -> Training:
    recipe = job.recipe
    family = open_family(inputs / "model", recipe.model)
    scorer = family.load(DTYPES[recipe.train.precision], ranks.device, recipe.train.seed)
    scorer.decoder.recompute_layers = recipe.compute.recompute_layers
    training_rows, evaluation_rows = (
        Batcher(Examples(run.tokens / f"{split}.arrow"), family, inputs / "data" / STORE_NAME) for split in SPLITS
    )
    objective = Ranking(job.kind, recipe.loss)
    return Training(
        scorer=scorer,
        objective=objective,
        engine=Engine(scorer, recipe, ranks),
        batcher=training_rows,
        evaluator=Evaluator(evaluation_rows, objective, ranks, run, recipe.compute.micro_batch_tokens),
        schedule=Schedule(recipe, len(training_rows.examples)),
        ranks=ranks,
        run=run,
    )
