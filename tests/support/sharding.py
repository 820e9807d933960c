"""Trains a model for a few updates and exports it, with whole weights or under ZeRO-3, on this process's one rank."""

import json

import torch
from safetensors.torch import load_file

from core.kinds import KINDS
from core.recipe.loading import override_recipe
from core.stored.run_folder import RunFolder
from tests.support.jobs import train_job
from tests.support.packs import CPU_FP32, ROWS, packed
from trainer.engine.start import start_engine
from trainer.export import saving
from trainer.export.export import Exporter
from trainer.models.factory import FromPretrained
from trainer.models.pretrained import open_pretrained

ANSWERED = [(prompt, [each or "no" for each in responses], image) for prompt, responses, image in ROWS]


def started(folder, kind, stage, ranks, *keys, computation=None):
    recipe = override_recipe(CPU_FP32, [f"compute.zero_stage={stage}", "optimizer.clip=0", *keys])
    pretrained = open_pretrained(folder, recipe.model, computation)
    factory = FromPretrained(pretrained, recipe, ranks.device, sharded_over=ranks if stage == 3 else None)
    model = factory.policy() if KINDS[kind].trains_policy else factory.scorer()
    return recipe, pretrained, model, start_engine(model.network.eval(), recipe, ranks)


def tensors_in(folder):
    return {name: each for path in folder.glob("*.safetensors") for name, each in load_file(path).items()}


def assert_both_stages_export_the_same(folder, kind, ranks, root, monkeypatch, *keys, computation=None):
    """On one rank nothing is summed in another order. Returns the number of files of the sharded export."""
    monkeypatch.setattr(saving, "PART_ELEMENTS", 1)
    runs = []
    for stage in (2, 3):
        recipe, pretrained, model, engine = started(folder, kind, stage, ranks, *keys, computation=computation)
        is_policy = KINDS[kind].trains_policy
        for step in (1, 2, 3):
            for rows in (ANSWERED[:1], ANSWERED[1:]):
                outputs = model.network(packed(pretrained, rows, with_targets=is_policy))
                engine.backward((outputs.log_probs if is_policy else outputs.scores).square().mean())
            engine.update(step, 1e-3)
        runs.append(run := RunFolder(root / str(stage)))
        run.work.mkdir(parents=True)
        Exporter(train_job(kind, recipe), run, pretrained, model).export(run.model, steps=3, evaluation=None)
    whole, sharded = runs
    for one, other in ((whole.model, sharded.model), (whole.adapter, sharded.adapter)):
        torch.testing.assert_close(tensors_in(other), tensors_in(one), atol=1e-5, rtol=0)
    assert (sharded.model / "config.json").read_text() == (whole.model / "config.json").read_text()
    assert sorted(each.name for each in sharded.adapter.glob("*")) == sorted(it.name for it in whole.adapter.glob("*"))
    if (index := sharded.model / "model.safetensors.index.json").exists():
        listed, weights = json.loads(index.read_text()), load_file(whole.model / "model.safetensors")
        assert listed["weight_map"].keys() == weights.keys()
        assert listed["metadata"]["total_size"] == sum(each.nbytes for each in weights.values())
    return len(list(sharded.model.glob("model*.safetensors")))
