"""The guards around DeepSpeed."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch
import transformers

from core.base.errors import RunFailed
from core.recipe.schema import Recipe
from tests.support.command import environment
from tests.support.errors import refused
from tests.support.packs import ROWS, load, packed
from trainer.engine import zero2
from trainer.engine.engine import parameter_groups
from trainer.engine.holding import Holder
from trainer.engine.sharding import Sharding
from trainer.engine.start import start_engine
from trainer.runtime.launcher import free_port

RECIPE = Recipe().changed("compute", bucket_elements=10_000, group_elements=30_000)


@pytest.fixture
def in_bf16(models, one_rank):
    pretrained, scorer = load(models("llava"), torch.bfloat16)
    engine = start_engine(scorer, RECIPE, one_rank)

    def step(rate):
        engine.backward(scorer(packed(pretrained, ROWS)).scores.square().sum())
        return engine.update(7, rate)

    return pretrained, scorer, engine, step


@torch.no_grad()
def test_deepspeed_does_not_change_the_scores_by_rounding_rope(models, in_bf16):
    pretrained, scorer, _, _ = in_bf16
    _, untouched = load(models("llava"), torch.bfloat16)
    assert torch.equal(
        scorer.backbone.language_model.rotary_emb.inv_freq, untouched.backbone.language_model.rotary_emb.inv_freq
    )
    assert torch.equal(scorer(packed(pretrained, ROWS)).scores, untouched(packed(pretrained, ROWS)).scores)


def test_the_7bs_first_rate_moves_the_masters_and_passes_the_check(in_bf16):
    _, scorer, engine, step = in_bf16
    masters, norm = [each.clone() for each in engine.masters], scorer.backbone.language_model.norm.weight.clone()
    step(0.0)
    assert all(map(torch.equal, masters, engine.masters))
    step(1.8e-7)
    assert len(masters) > 3 and not any(map(torch.equal, masters, engine.masters))
    assert torch.equal(norm, scorer.backbone.language_model.norm.weight)


@pytest.mark.parametrize("skipped", [1, -1])
def test_an_optimizer_that_skips_one_group_is_caught(in_bf16, monkeypatch, skipped):
    _, _, engine, step = in_bf16
    real_step = torch.optim.AdamW.step

    def faulty_step(optimizer):
        if optimizer.param_groups[0]["params"][0] is not engine.masters[skipped]:
            real_step(optimizer)

    monkeypatch.setattr(torch.optim.AdamW, "step", faulty_step)
    step(0.0)
    with refused("weights_did_not_move", f"group {skipped % len(engine.masters)} ", kind=RunFailed):
        step(1.8e-7)


def test_a_rate_below_the_spacing_of_fp32_is_no_false_alarm(in_bf16):
    _, _, engine, step = in_bf16
    norms = engine.masters[-1].clone()
    step(1e-10)
    assert (engine.masters[-1] == norms)[norms == 1].all()


def test_the_7bs_groups_are_small_and_spare_norms_from_decay():
    with torch.device("meta"):
        model = transformers.LlamaModel(transformers.LlamaConfig(vocab_size=32_064))
    groups = parameter_groups(model, 0.1, Recipe().compute.group_size(ranks=4))
    sizes = [sum(each.numel() for each in group["params"]) for group in groups]
    assert max(sizes) < 2**31 and sum(sizes) == model.num_parameters()
    undecayed = {id(each) for group in groups if group["weight_decay"] == 0 for each in group["params"]}
    assert undecayed == {id(each) for name, each in model.named_parameters() if "norm" in name}


TWO_RANKS = """
import torch
from tests.support.errors import refused
from trainer.runtime.deepspeed_import import disable_deepspeed_ops
from trainer.engine.start import start_engine
from core.base.errors import RunFailed
from trainer.runtime.heartbeat import Heartbeat
from tests.support.jobs import train_job
from trainer.runtime.ranks import join_ranks
from core.recipe.schema import Recipe

disable_deepspeed_ops("cpu")
recipe = Recipe().changed("compute", bucket_elements=1000)
ranks = join_ranks(train_job("rm", recipe), Heartbeat())
for fault in ("gradient", "loss"):
    model = torch.nn.Linear(8, 8).bfloat16()
    engine = start_engine(model, recipe, ranks)
    backend = engine._zero.dp_process_group._get_backend(ranks.device)
    assert backend.options._timeout.total_seconds() >= 24 * 3600, "ZeRO would not wait for a slow save"
    before = [each.clone() for each in (*engine.masters, *model.parameters())]
    loss = model(torch.ones(8, dtype=torch.bfloat16)).float().sum()
    if ranks.rank == 1 and fault == "gradient":
        loss = loss + (model.weight[0, 0] * 0).float().sqrt()  # 0, with a gradient of NaN in rank 0's shard
    if ranks.rank == 1 and fault == "loss":
        loss = loss + float("inf")
    engine.backward(loss)
    with refused("not_finite", "step 3", kind=RunFailed):
        engine.update(3, 0.1)
    assert all(map(torch.equal, before, (*engine.masters, *model.parameters())))
    print(f"rank {ranks.rank} stopped at a bad {fault}", flush=True)
model = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(2)).bfloat16()
engine = start_engine(model, recipe, ranks)
first, second = model[:: 1 if ranks.rank else -1]
engine.backward(second(first(torch.ones(8, dtype=torch.bfloat16))).sum())
with refused("out_of_step", "step 1", kind=RunFailed):
    engine.update(1, 0.1)
print(f"rank {ranks.rank} stopped at a bad order", flush=True)
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_a_nan_or_another_order_on_one_rank_stops_both_before_the_update(tmp_path):
    (tmp_path / "worker.py").write_text(TWO_RANKS)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*torchrun, f"--master-port={free_port()}", tmp_path / "worker.py"]
    done = subprocess.run(
        command, env=environment({"GLOO_SOCKET_IFNAME": "lo"}), capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("stopped at a bad") == 6


GPU_HOST = """
import sys, types, torch, torch.utils.cpp_extension
properties = types.SimpleNamespace(major=9, minor=0, name="H100", total_memory=2**36, multi_processor_count=132)
torch.cuda.is_available = lambda: True
torch.cuda.get_device_properties = lambda *_: properties
torch.cuda.get_device_capability = lambda *_: (9, 0)
torch.utils.cpp_extension.CUDA_HOME = sys.argv[2] or None
if sys.argv[1] == "guarded":
    from trainer.runtime.deepspeed_import import disable_deepspeed_ops
    disable_deepspeed_ops("cuda")
import deepspeed
assert deepspeed.get_accelerator().communication_backend_name() == "nccl"
assert not deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"]
"""


@pytest.mark.parametrize(
    ("mode", "has_cuda_folder"),
    [
        ("guarded", True),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in [("guarded", False), ("plain", False)]),
    ],
)
def test_deepspeed_imports_on_a_gpu_host_with_no_compiler_only_with_the_guard(tmp_path, mode, has_cuda_folder):
    command = [sys.executable, "-c", GPU_HOST, mode, tmp_path if has_cuda_folder else ""]
    (tmp_path / "df").symlink_to("/bin/df")
    settings = {
        "DS_ACCELERATOR": "cuda",
        "HOME": tmp_path,
        "PATH": tmp_path if mode == "guarded" else os.environ["PATH"],
    }
    done = subprocess.run(command, env=environment(settings), capture_output=True, text=True)
    assert (done.returncode == 0) == (mode == "guarded"), done.stderr
    assert mode == "guarded" or "CUDA_HOME does not exist" in done.stderr


def test_offloaded_passes_add_up_in_place(models, one_rank):
    pretrained, scorer = load(models("llama"), torch.float32)
    _, plain = load(models("llama"), torch.float32)
    engine = start_engine(scorer, RECIPE.changed("compute", offload=True).changed("train", precision="fp32"), one_rank)
    packs = [packed(pretrained, [row]) for row in ROWS[:3]]
    for _ in range(2):  # the second update must not start from the first one's sum
        plain.zero_grad()
        for pack in packs:
            engine.backward(scorer(pack).scores.square().sum())
            plain(pack).scores.square().sum().backward()
        expected = torch.nn.utils.get_total_norm([each.grad for each in plain.parameters()])
        assert engine.update(1, 0.0).grad_norm == pytest.approx(expected.item(), rel=1e-5)


def test_a_parameter_with_no_gradient_gets_zeros_and_not_an_earlier_updates(one_rank):
    def weights_after(**compute):
        torch.manual_seed(0)
        model = torch.nn.ModuleList(torch.nn.Linear(3, 3) for _ in range(2))
        recipe = RECIPE.changed("train", precision="fp32").changed("compute", **compute)
        model.holder = Holder()
        if recipe.compute.is_sharded:
            model.holder = Sharding([model], [], recipe, one_rank, lambda _: None, lambda: None)
        engine = start_engine(model, recipe, one_rank)
        for step, passes in enumerate([[0, 1], [1, 1], [0]], start=1):
            for used in passes:
                engine.backward(model.holder.run(partial(model[used], torch.ones(3))).square().sum())
            engine.update(step, 0.1)
        with model.holder.whole():
            return torch.nn.utils.parameters_to_vector(model.parameters())

    expected = weights_after(reduction="all_reduce")
    found = [weights_after(zero_stage=stage, offload=offload) for stage in (2, 3) for offload in (False, True)]
    torch.testing.assert_close(found, [expected] * 4)


def test_starting_leaves_parked_weights_in_host_memory_and_keeps_what_it_did_to_the_trained():
    layer = torch.nn.Linear(3, 3)
    parked, trained = layer.weight.requires_grad_(False).data_ptr(), layer.bias.data_ptr()
    with zero2._sparing_untrained(layer, torch.device("cuda")):
        for each in layer.parameters():  # as DeepSpeed's move to the device would
            each.data = each.data.clone()
    assert layer.weight.data_ptr() == parked and layer.bias.data_ptr() != trained
