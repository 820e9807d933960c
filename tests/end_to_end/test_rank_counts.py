import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from tests.support.command import (
    environment,
    finish,
    lines_of,
    losses_of,
    record_of,
    scorewright,
    start,
    weights_of,
    write_lines,
)
from tests.support.data import text_data
from tests.support.faults import STEPS, kill_everything, newest_checkpoint, wait_for_step
from tests.support.models import build_text_model
from trainer.runtime.launcher import free_port

RELOAD_AND_SAVE = """
import pathlib, sys, torch
from trainer.models.loading import load_scorer
from trainer.models.pretrained import open_pretrained
from trainer.engine.shards import read_shards, write_shards
from trainer.runtime.deepspeed_import import disable_deepspeed_ops
from trainer.engine.start import start_engine
from trainer.runtime.heartbeat import Heartbeat
from core.base.hashing import sha256_of_file
from tests.support.jobs import train_job
from trainer.runtime.ranks import join_ranks
from core.recipe.schema import Recipe

base, source, target = map(pathlib.Path, sys.argv[1:])
disable_deepspeed_ops("cpu")
recipe = Recipe().changed("compute", bucket_elements=5000, group_elements=9000)
ranks = join_ranks(train_job("cm", recipe), Heartbeat())
model = load_scorer(open_pretrained(base, recipe.model), torch.bfloat16, ranks.device, seed=0)
engine = start_engine(model.network, recipe, ranks)
names = model.trained_parameter_names()
read_shards(engine.shards(names), source, {path.name: sha256_of_file(path) for path in source.iterdir()})
engine.resume_after(1)
write_shards(engine.shards(names), target, ranks.rank, 50_000)
torch.save({name: each.detach().clone() for each, name in names.items()}, target / f"weights-{ranks.rank}.pt")
torch.distributed.destroy_process_group()
"""


def whole_tensors(folder):
    """A checkpoint put together as docs/reference/files.md says, with none of our code."""
    pieces = {name: piece for path in folder.glob("rank-*.safetensors") for name, piece in load_file(path).items()}
    whole = {}
    for name in sorted(pieces, key=lambda name: int(name.split("@")[1])):
        whole.setdefault(name.split("@")[0], []).append(pieces[name])
    return {name: torch.cat(parts, dim=1) for name, parts in whole.items()}


@pytest.mark.slow
def test_masters_and_moments_pass_exactly_from_2_ranks_to_1_and_on_to_3(unbroken, command, tmp_path):
    (tmp_path / "worker.py").write_text(RELOAD_AND_SAVE)
    base = command[2].removeprefix("model.source=")
    source = newest_checkpoint(unbroken)
    original = whole_tensors(source)
    exported = load_file(unbroken / "model" / "model.safetensors")
    assert torch.equal(original["score_head.weight"][0].bfloat16(), exported["score.weight"][0])
    assert all(each[1].any() and (each[2] >= 0).all() for each in original.values())
    for ranks in (1, 3):
        target = tmp_path / str(ranks)
        target.mkdir()
        torchrun = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            f"--nproc-per-node={ranks}",
            f"--master-port={free_port()}",
        ]
        subprocess.run(
            [*torchrun, tmp_path / "worker.py", base, source, target],
            env=environment({"GLOO_SOCKET_IFNAME": "lo"}),
            check=True,
            timeout=300,
        )
        torch.testing.assert_close(whole_tensors(target), original, atol=0, rtol=0)
        for name, weight in torch.load(target / f"weights-{ranks - 1}.pt", weights_only=True).items():
            assert torch.equal(weight.flatten(), original[name][0].bfloat16())
        source = target


@pytest.mark.slow
def test_a_run_goes_on_alike_on_other_numbers_of_ranks(models, tmp_path):
    command = [
        "train",
        "rm",
        f"model.source={models('llama')}",
        *text_data(tmp_path, train=480),
        "train.precision=fp32",
    ]
    command += ["train.batch_rows=8", "optimizer.lr=1e-3", "checkpoint.every_steps=10", "compute.gpus=0"]
    scorewright(*command, "--out", tmp_path / "unbroken")
    run = tmp_path / "run"
    for arguments, until in (([*command, "--out", run], 25), (["resume", run, "--cpu-ranks", 1], 70)):
        process = start(*arguments)
        wait_for_step(run, until, process)
        kill_everything(run, process)
    assert "the number of ranks was 1, and is 3" in scorewright("resume", run, "--cpu-ranks", 3).stderr
    record = record_of(run)
    assert record["bits_may_differ"] is True
    expected, found = (
        [row["loss"] for row in lines_of(each / "metrics.jsonl")] for each in (tmp_path / "unbroken", run)
    )
    for first in (attempt["start_step"] for attempt in record["legs"][1:]):
        assert first > 0 and found[first : first + 10] == pytest.approx(expected[first : first + 10], abs=1e-4)


@pytest.mark.slow
def test_two_runs_on_three_ranks_give_the_same_bits(tmp_path):
    for name in "ab":
        scorewright(
            "train",
            "cm",
            "train.max_steps=12",
            "compute.micro_batch_tokens=150",
            "--cpu-ranks",
            3,
            "--out",
            tmp_path / name,
        )
    assert weights_of(tmp_path / "a") == weights_of(tmp_path / "b")
    assert losses_of(tmp_path / "a") == losses_of(tmp_path / "b")


@pytest.mark.slow
@pytest.mark.parametrize("stage", [2, 3])
def test_a_rank_with_a_short_row_sums_the_gradients_of_biases_as_one_rank_does(tmp_path, stage):
    """The long row's products are large enough for oneDNN, and the short one's are not."""
    build_text_model("gpt_neox", tmp_path / "base", hidden_size=256, intermediate_size=512)
    rows = [{"prompt": "猫" * length, "chosen": "yes", "rejected": "no"} for length in (1, 150)]
    keys = [f"model.source={tmp_path / 'base'}", f"data.train={write_lines(tmp_path / 'rows.jsonl', rows)}"]
    keys += ["data.eval_fraction=0", "train.batch_rows=2", "train.precision=fp32", "optimizer.lr=1e-4"]
    for ranks in (1, 2):
        scorewright(
            "train", "rm", *keys, f"compute.zero_stage={stage}", "--cpu-ranks", ranks, "--out", tmp_path / str(ranks)
        )
    one, two = ([row["grad_norm"] for row in lines_of(tmp_path / each / "metrics.jsonl")] for each in "12")
    assert len(one) == 3 and two == pytest.approx(one, rel=1e-3)


def start_nodes(command, run, *extras, env=None):
    meeting = ["--nodes", 2, "--master", f"127.0.0.1:{free_port()}", "--run-id", "test", "--out", run, "--cpu-ranks", 1]
    settings = {"GLOO_SOCKET_IFNAME": "lo", **(env or {})}
    return [start(*command, *extra, *meeting, "--node-rank", node, env=settings) for node, extra in enumerate(extras)]


@pytest.mark.slow
def test_two_nodes_give_the_bits_of_two_ranks_and_one_receipt(command, unbroken, tmp_path):
    for node in start_nodes(command, tmp_path / "run", [], []):
        finish(node)
    assert weights_of(tmp_path / "run") == weights_of(unbroken)
    record = record_of(tmp_path / "run")
    assert [node["observed"][0]["rank"] for node in record["legs"][0]["nodes"]] == [0, 1]
    assert (record["status"], record["steps_done"]) == ("finished", STEPS)


def test_nodes_that_differ_refuse_to_start(command, tmp_path):
    for node in start_nodes(command, tmp_path / "run", [], ["train.seed=1"]):
        assert "train.seed" in finish(node, expect=2).stderr
    assert not (tmp_path / "run" / "metrics.jsonl").exists()
