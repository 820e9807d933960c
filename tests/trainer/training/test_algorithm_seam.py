"""The real loop, engine and checkpoints, with an algorithm shaped like those of reinforcement learning.

It trains two models, takes two updates of one in each step, uses per-token outputs, and carries a multiplier over.
"""

import shutil
from dataclasses import replace

import pytest
import torch

from core.kinds import DPO
from core.protocol.job import PrepareJob
from core.recipe.loading import override_recipe
from core.recipe.schema import Recipe
from core.stored.checkpoint import verify_checkpoint
from core.stored.run_folder import RunFolder
from tests.support.command import lines_of, losses_of, write_lines
from tests.support.data import graded_rows, stage
from tests.support.jobs import train_job
from trainer.algorithms.algorithm import Algorithm
from trainer.models.factory import FromPretrained
from trainer.runtime.context import RankContext
from trainer.stages.prepare import prepare
from trainer.stages.train import build_loop

SETTINGS = ["train.precision=fp32", "train.max_steps=4", "train.batch_rows=3", "optimizer.lr=1e-3"]
SETTINGS += ["optimizer.warmup_ratio=0", "checkpoint.every_steps=2", "compute.bucket_elements=10000"]


class ActorCritic(Algorithm):
    trained_roles = ("policy", "critic")

    def __init__(self, recipe, factory, ranks):
        super().__init__(recipe, factory, ranks)
        self.models = {"policy": factory.policy(), "critic": factory.scorer()}
        self.multiplier = 1.0

    def step(self, batch, optimizers):
        policy, critic = (self.models[role].network for role in self.trained_roles)
        (pack,) = (each.pack for each in batch.micro_batches)
        for _ in range(2):
            optimizers["policy"].backward(-self.multiplier * policy(pack).token_log_probs.mean())
            optimizers["policy"].update()
        values = critic(pack).scores
        optimizers["critic"].backward((values - 1).square().mean())
        optimizers["critic"].update()
        self.multiplier += 0.1 * values.mean().item()
        return {"lambda": self.multiplier}

    def evaluate(self, batch, should_stop):
        raise AssertionError("there are no held-out rows")

    def state_dict(self):
        return {"multiplier": self.multiplier}

    def load_state_dict(self, state):
        self.multiplier = state["multiplier"]


class NeverStops:
    def is_requested(self):
        return False


@pytest.fixture
def new_loop(models, one_rank, tmp_path):
    recipe, inputs = override_recipe(Recipe(), SETTINGS), tmp_path / "inputs"
    inputs.mkdir()
    shutil.move(stage(write_lines(tmp_path / "rows.jsonl", graded_rows(12)), kind="dpo")[3], inputs / "data")
    (inputs / "model").symlink_to(models("llama"))
    preparing = RunFolder(tmp_path / "preparing")
    preparing.work.mkdir(parents=True)
    prepare(PrepareJob(kind="dpo", recipe=recipe), preparing, inputs)
    (inputs / "tokens").symlink_to(preparing.prepared)

    def build(name, start_step=0):
        run = RunFolder(tmp_path / name)
        run.work.mkdir(parents=True)
        job = train_job(replace(DPO, algorithm=f"{__name__}:ActorCritic"), recipe, start_step=start_step)
        return build_loop(RankContext(job, run, inputs, one_rank.heartbeat, NeverStops()), one_rank)

    return build


def weights(loop):
    return {role: model.network.state_dict() for role, model in loop.state.algorithm.models.items()}


@pytest.mark.slow
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(new_loop):
    unbroken, resumed = new_loop("unbroken"), new_loop("resumed", start_step=2)
    assert unbroken.train()
    checkpoint = verify_checkpoint(unbroken.context.run.checkpoints, 2, "")
    resumed.state.restore(checkpoint.folder, checkpoint.hashes)
    assert resumed.train()
    torch.testing.assert_close(weights(resumed), weights(unbroken), atol=0, rtol=0)
    assert losses_of(resumed.context.run.root) == losses_of(unbroken.context.run.root)[2:]
    assert len({row["lambda"] for row in lines_of(unbroken.context.run.metrics)}) == 4


def test_it_takes_the_updates_of_a_plain_pytorch_loop(new_loop):
    loop = new_loop("run")
    recipe = loop.context.job.recipe
    assert loop.train()

    class PlainOptimizer:
        def __init__(self, network):
            self.parameters = [each for each in network.parameters() if each.requires_grad]
            self.adam = torch.optim.AdamW(self.parameters, 1e-3, recipe.optimizer.betas, weight_decay=0)

        def backward(self, loss):
            loss.backward()

        def update(self):
            torch.nn.utils.clip_grad_norm_(self.parameters, recipe.optimizer.clip)
            self.adam.step()
            self.adam.zero_grad()

    plain = ActorCritic(recipe, FromPretrained(loop.exporter.pretrained, recipe, loop.ranks.device), loop.ranks)
    optimizers = {role: PlainOptimizer(model.network) for role, model in plain.models.items()}
    for _, batch in loop.loader.of_steps(range(1, 5)):
        plain.step(batch, optimizers)
    expected = {role: model.network.state_dict() for role, model in plain.models.items()}
    torch.testing.assert_close(weights(loop), expected, atol=1e-4, rtol=0)
    assert loop.state.algorithm.multiplier == pytest.approx(plain.multiplier, abs=1e-5)
