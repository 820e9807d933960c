"""For whoever has an idle GPU: `make test-gpu`."""

import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from harness.launch.gpus import GpuRequirements, reserve
from harness.report.reporter import EventReporter
from tests.end_to_end.test_parity import assert_matches_the_plain_loop, folder, reference  # noqa: F401 - fixtures
from tests.support import rl
from tests.support.command import (
    USERS_ENVIRONMENT,
    environment,
    lines_of,
    losses_of,
    record_of,
    scorewright,
    start,
    users,
    weights_of,
    write_lines,
)
from tests.support.data import graded_rows, text_data
from tests.support.faults import experiment, kill_everything, wait_for_step
from tests.support.models import build_text_model

pytestmark = pytest.mark.gpu
REAL_HOST = users("CUDA_VISIBLE_DEVICES", "SCOREWRIGHT_LOCK_DIR", "DOCKER_HOST")
RUNTIME = ["--allow-unpinned"] if USERS_ENVIRONMENT.get("ALLOW_UNPINNED") else ["--runtime", "venv"]
ATTENTION = """
import torch
from trainer.attention.attend import PackedRows, attend
from trainer.batching.packing import RowLengths

query, key = (torch.randn(900, heads, 128, dtype=torch.bfloat16, device="cuda") for heads in (8, 2))
with torch.profiler.profile() as profile:
    attend(query, key, key, PackedRows((RowLengths(600, (100, 200)),), "plain"))
print([event.key for event in profile.key_averages()])

from trainer.attention.selection import varlen_fault
torch.use_deterministic_algorithms(True)
print("The variable-length kernel's fault:", varlen_fault(torch.device("cuda")))
"""
ELEMENTWISE = """
import torch
from core.recipe.schema import Recipe
from trainer.models.backbones.elementwise import kernels_for
from trainer.models.backbones.elementwise_selection import choose_elementwise

torch.use_deterministic_algorithms(True)
assert choose_elementwise(Recipe(), torch.device("cuda"), lambda warning: exit(warning)) == "compiled"

def layer(tokens):
    shapes = (4096,), (1, tokens, 4096), (1, tokens, 11008), (1, tokens, 32, 128), (1, tokens, 128)
    weight, states, gate, heads, cos = (torch.randn(each, dtype=torch.bfloat16, device="cuda") for each in shapes)
    kernels, up, sin = kernels_for(states), gate.clone(), cos.clone()
    torch.cuda.synchronize()
    with torch.no_grad(), torch.profiler.profile() as profile:
        kernels.norm(states, weight, 1e-5), kernels.gated(gate, up)
        kernels.gated_gradients(gate, up, torch.empty_like(gate))
        kernels.turned(heads.transpose(1, 2), cos, sin, False), kernels.turned(heads.transpose(1, 2), cos, sin, True)
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if event.device_type.name == "CUDA"]

layer(500)
with torch.compiler.set_stance("fail_on_recompile"):
    for tokens in (2, 64, 4168):
        assert len(launched := layer(tokens)) == 5, launched
"""
LOGITS = """
import torch
from tests.support.logits import attention_errors

torch.use_deterministic_algorithms(True)
print(max(error for softcap in (None, 2000.0) for error in attention_errors(torch.device("cuda"), softcap)))
"""
DECODING = """
from pathlib import Path
import torch
from core.recipe.schema import Recipe
from tests.support.generation import Ours
from tests.support.logits import attention_errors
from trainer.attention.flash_cache import FlashCache
from trainer.models.factory import frozen_policy
from trainer.sampling.policy_sampler import PolicySampler, Vocabulary

torch.use_deterministic_algorithms(True)
ours, device = Ours(Path({folder!r})), torch.device("cuda", 0)
assert max(attention_errors(device, None, FlashCache)) < 0.01
recipe, vocabulary = Recipe().changed("compute", gpus=1, cache_tokens=200), Vocabulary.of(ours.pretrained)
policy, queries = frozen_policy(ours.pretrained, recipe, None, device), [ours.request(row, 4) for row in range(4)]
graphed, eager = (PolicySampler(policy, vocabulary, recipe, device, print, True) for _ in range(2))
eager.decoding = "flash"
is_same = graphed.sample(queries, lambda: None) == eager.sample(queries, lambda: None)
print(graphed.decoding, is_same)
"""


@pytest.fixture(scope="module")
def gpus():
    found = json.loads(scorewright("gpus", "--json", env=REAL_HOST).stdout)
    assert any(gpu["state"] == "idle" for gpu in found), f"these tests need an idle GPU, and found {found}"
    return found


@pytest.fixture(scope="module")
def devices(gpus):
    """Two GPUs where two are idle, so that NCCL has something to do."""
    return ["--gpus", min(2, sum(gpu["state"] == "idle" for gpu in gpus)), *RUNTIME]


@pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs nvidia-smi")
def test_nvml_agrees_with_nvidia_smi(gpus):
    query = ["nvidia-smi", "--query-gpu=index,uuid,memory.used", "--format=csv,noheader,nounits"]
    for line in subprocess.run(query, capture_output=True, text=True, check=True).stdout.splitlines():
        index, uuid, used = line.split(", ")
        gpu = gpus[int(index)]
        assert gpu["uuid"] == uuid
        assert gpu["state"] != "idle" or abs(int(gpu["reason"].split()[0]) - int(used)) <= 2


def test_ten_updates_match_plain_pytorch_on_the_cpu(folder, reference, devices):  # noqa: F811
    assert_matches_the_plain_loop(folder, reference, folder / "on-gpu", devices, REAL_HOST)


def test_so_they_do_with_sharded_weights(folder, reference, devices):  # noqa: F811
    assert_matches_the_plain_loop(folder, reference, folder / "sharded", [*devices, "compute.zero_stage=3"], REAL_HOST)


@pytest.mark.parametrize("stage", [2, 3])
def test_the_same_bits_twice_and_after_a_kill(models, devices, tmp_path, stage):
    command = [*experiment(tmp_path), *devices, f"compute.zero_stage={stage}"]
    scorewright(*command, "--out", tmp_path / "unbroken", env=REAL_HOST)
    process = start(*command, "--out", tmp_path / "killed", env=REAL_HOST)
    wait_for_step(tmp_path / "killed", 65, process)
    kill_everything(tmp_path / "killed", process)
    scorewright("resume", tmp_path / "killed", "--wait", *RUNTIME, env=REAL_HOST)
    assert weights_of(tmp_path / "killed") == weights_of(tmp_path / "unbroken")
    assert losses_of(tmp_path / "killed") == losses_of(tmp_path / "unbroken")


@pytest.mark.parametrize("settings", [["sft"], ["dpo", "lora.rank=4", "lora.quantize=nf4"]], ids=["sft", "qlora dpo"])
def test_a_policy_trains_and_replays(devices, tmp_path, settings):
    if len(settings) > 1:
        pytest.importorskip("bitsandbytes")
    scorewright("train", *settings, "train.max_steps=12", *devices, "--out", tmp_path / "run", env=REAL_HOST)
    assert scorewright("replay", tmp_path / "run", "--wait", *RUNTIME, env=REAL_HOST).stdout.startswith("identical")


@pytest.mark.parametrize("kind", ["grpo", "ppo"])
def test_rl_replays_and_has_the_same_bits_with_its_frozen_models_on_the_host(models, devices, tmp_path, kind):
    keys = [
        *rl.experiment(models, tmp_path, held_out=3),
        "train.precision=bf16",
        "train.max_steps=4",
        "generation.top_p=0.9",
    ]
    keys += ["rl.critic_rank=2"] if kind == "ppo" else []
    for on_host in ("false", "true"):
        scorewright(
            "train",
            kind,
            *keys,
            f"compute.frozen_on_host={on_host}",
            *devices,
            "--wait",
            "--out",
            tmp_path / on_host,
            env=REAL_HOST,
        )
    assert weights_of(tmp_path / "true") == weights_of(tmp_path / "false")
    assert all(rank["pinned_bytes"] for rank in record_of(tmp_path / "true")["legs"][0]["nodes"][0]["observed"])
    assert scorewright("replay", tmp_path / "true", "--wait", *RUNTIME, env=REAL_HOST).stdout.startswith("identical")


@pytest.mark.skipif(
    "--allow-unpinned" in RUNTIME and version("transformers").startswith("4."), reason="needs transformers 5"
)
def test_the_transformers_5_stack_samples_trains_and_replays(models, devices, tmp_path):
    keys = [*rl.experiment(models, tmp_path, held_out=3), "train.precision=bf16", "model.stack=transformers-5"]
    scorewright("train", "grpo", *keys, *devices, "--wait", "--out", tmp_path / "run", env=REAL_HOST)
    for rank in record_of(tmp_path / "run")["legs"][0]["nodes"][0]["observed"]:
        assert rank["packages"]["transformers"].startswith("5.") and rank["attention"] == "varlen"
        assert rank["elementwise"] == "compiled"
        assert rank["decoding"] == "graph"
    assert scorewright("replay", tmp_path / "run", "--wait", *RUNTIME, env=REAL_HOST).stdout.startswith("identical")


def test_scores_are_those_of_the_cpu(devices, tmp_path):
    scorewright("train", "rm", "train.max_steps=12", *devices, "--out", tmp_path / "run", env=REAL_HOST)
    data = write_lines(tmp_path / "rows.jsonl", graded_rows(70))
    for name, where in (("gpu", [*devices, "--wait"]), ("cpu", ["--cpu-ranks", 1, *RUNTIME])):
        scorewright(
            "score",
            tmp_path / "run",
            "--data",
            data,
            "--out",
            tmp_path / name,
            "--precision",
            "fp32",
            *where,
            env=REAL_HOST,
        )
    on_gpu, on_cpu = (
        [score for row in lines_of(tmp_path / name) for score in row["scores"]] for name in ("gpu", "cpu")
    )
    assert on_gpu == pytest.approx(on_cpu, abs=1e-4)


def on_a_gpu(script, monkeypatch):
    for name, value in REAL_HOST.items():
        monkeypatch.setenv(name, value) if value is not None else monkeypatch.delenv(name)
    with reserve(GpuRequirements(1), True, EventReporter(Path(os.devnull))) as held:
        env = environment({"CUDA_VISIBLE_DEVICES": held.uuids[0], "CUBLAS_WORKSPACE_CONFIG": ":4096:8"})
        done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_neither_decoding_nor_training_rounds_attentions_logits_to_bf16(gpus, monkeypatch):
    assert float(on_a_gpu(LOGITS, monkeypatch).stdout.split()[-1]) < 0.01


def test_a_graph_samples_the_bits_of_the_steps_that_it_replays(models, gpus, monkeypatch):
    assert on_a_gpu(DECODING.format(folder=str(models("llava"))), monkeypatch).stdout.split()[-2:] == ["graph", "True"]


def test_attention_reaches_a_fused_kernel(gpus, monkeypatch):
    done = on_a_gpu(ATTENTION, monkeypatch)
    assert "flash_attention" in done.stdout or "efficient_attention" in done.stdout, done.stderr
    assert "attention_math" not in done.stdout and "aten::tril" not in done.stdout
    assert "kernel's fault: None" in done.stdout


PINNING = """
import torch
from trainer.engine.offloading import HostSums
from trainer.runtime import pinning

device, master = torch.device("cuda", 0), torch.zeros(30_000_001)
passes = torch.randn(3, len(master), device=device).bfloat16()
sums = HostSums([master], torch.empty(1 << 22, dtype=torch.bfloat16, device=device))
assert master.grad.is_pinned(), pinning.PINNED.fault
torch.cuda.set_sync_debug_mode("error")
for index, values in enumerate(passes):
    sums.add(0, slice(None), values, is_first=not index)
torch.cuda.set_sync_debug_mode("default")
sums.wait()
assert torch.equal(master.grad, passes[0].cpu().float().add_(passes[1].cpu()).add_(passes[2].cpu()))

register = pinning._register
pinning._register = lambda block, device: [register(block, device) for _ in range(2)]  # the driver refuses the second
assert pinning.PINNED.zeros_like([master], device) is None and pinning.PINNED.fault
print(torch.ones(3, device=device).sum().item())
"""


def test_offloaded_sums_are_the_hosts_with_no_wait_and_a_refusal_to_pin_spoils_no_kernel(gpus, monkeypatch):
    assert on_a_gpu(PINNING, monkeypatch).stdout.split()[-1] == "3.0"


def test_a_norm_an_activation_and_a_rotation_are_one_launch_each_and_compile_once(gpus, monkeypatch):
    on_a_gpu(ELEMENTWISE, monkeypatch)


def test_peak_memory_is_near_the_plan(models, devices, tmp_path):
    shape = {"hidden_size": 2048, "intermediate_size": 5504, "num_hidden_layers": 6, "num_attention_heads": 16}
    build_text_model("llama", tmp_path / "base", num_key_value_heads=16, **shape)
    arguments = ["rm", f"model.source={tmp_path / 'base'}", *text_data(tmp_path, train=1200), *devices]
    arguments += ["train.batch_rows=400", "train.epochs=1", "checkpoint.keep=0"]
    planned = json.loads(scorewright("plan", *arguments, "--json", env=REAL_HOST).stdout)["gpu_bytes"]
    scorewright("train", *arguments, "--out", tmp_path / "run", env=REAL_HOST)
    (node,) = record_of(tmp_path / "run")["legs"][0]["nodes"]
    assert [rank["gpu_uuid"] for rank in node["observed"]] == [gpu["uuid"] for gpu in node["declared"]["gpus"]]
    # torch's figure leaves out the CUDA context and NCCL, for which the plan allows 1.5 GB.
    assert max(rank["peak_gpu_bytes"] for rank in node["observed"]) == pytest.approx(planned - 1.5e9, rel=0.2)
