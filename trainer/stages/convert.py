"""The convert stage: makes the model that a run would have exported at a checkpoint's step. It runs on the CPU."""

from pathlib import Path

from core.base.hashing import FileGuard
from core.protocol.job import ConvertJob
from core.stored.checkpoint import STATE, CheckpointState
from core.stored.run_folder import BUILT_MODEL, RunFolder
from trainer.algorithms.ranking import restore_bias
from trainer.engine.shards import ParameterShard, read_shards
from trainer.export.export import Exporter
from trainer.models.factory import CPU, FromPretrained
from trainer.models.pretrained import open_pretrained
from trainer.models.tiny import build_tiny_llava
from trainer.runtime.deepspeed_import import disable_deepspeed_ops
from trainer.runtime.ranks import configure_torch


def convert_checkpoint(job: ConvertJob, run: RunFolder, inputs: Path) -> None:
    disable_deepspeed_ops("cpu")
    configure_torch(job.recipe.compute)
    base = run.work / BUILT_MODEL if job.builds_model else inputs / "model"
    if job.builds_model:
        build_tiny_llava(base)
    with FileGuard({base / name: digest for name, digest in job.base_model.items()}):
        pretrained = open_pretrained(base, job.recipe.model, job.computation)
        factory = FromPretrained(pretrained, job.recipe, CPU, kind=job.kind)
        model = factory.policy() if job.kind.trains_policy else factory.scorer()
        # Copying rounds the fp32 master weights to the model's precision, as each update does.
        weights = [
            ParameterShard(name, 0, (parameter.detach().view(-1),))
            for parameter, name in model.trained_parameter_names().items()
        ]
        read_shards(weights, inputs / "checkpoint", job.checkpoint_hashes)
        with FileGuard({inputs / "checkpoint" / STATE: job.checkpoint_hashes[STATE]}):
            restore_bias(model.network, CheckpointState.read(inputs / "checkpoint" / STATE).algorithm)
        Exporter(job, run, pretrained, model).export(run.model, job.step, job.evaluation)
