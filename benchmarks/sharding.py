"""ZeRO-3 on CPU ranks: its time against ZeRO-2's and the published method's, and each rank's memory."""

import json
import os
import random
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks import workloads
from benchmarks.measuring import ROOT, Figures, Settings, describe, scorewright, write_lines
from benchmarks.ratios import Timed, speedup
from benchmarks.training import llava_workload, pku_workload
from benchmarks.updates import LOSS_TOLERANCE, LR, WARM_UP, Workload, time_ours
from core.recipe.schema import ComputeSection
from harness.receipts.statement import Receipt
from trainer.models.tiny import tiny_tokenizer
from trainer.runtime.deepspeed_import import disable_deepspeed_ops
from trainer.runtime.launcher import free_port
from trainer.runtime.process import rank_environment

ONE_BILLION = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22, "vocab_size": 32000}
ONE_BILLION |= {"num_attention_heads": 32, "num_key_value_heads": 4}
"""TinyLlama's sizes."""
TINY = ONE_BILLION | {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 1152}
MEMORY_RANKS, WORDS_IN_ROW = 4, 40


def zero3(settings: Settings) -> None:
    settings = replace(settings, gpu=None, cpu_ranks=2, threads=max(1, settings.threads // 2))
    print("The small LLaVA, with the published 4 pairs for each rank")
    llava = llava_workload(settings)
    llava.batch_rows *= settings.cpu_ranks
    _compare(settings, llava, with_published=True)
    if pku := pku_workload(settings):
        print("SmolLM2-135M, on PKU-SafeRLHF")
        pku.batch_rows *= settings.cpu_ranks
        _compare(settings, pku, with_published=False)


def _compare(settings: Settings, workload: Workload, with_published: bool) -> None:
    """The sides take turns of a whole run, in the opposite order in each round."""
    sides = {f"ZeRO-{stage}": partial(_ours, settings, workload, stage) for stage in (3, 2)}
    sides |= {"published": partial(_published, settings, workload)} if with_published else {}
    runs: dict[str, list[Figures]] = {name: [] for name in sides}
    tokens: list[float] = []
    for number in range(settings.rounds):
        batches = workload.write_batches(settings, number)
        for name in list(sides)[:: -1 if number % 2 else 1]:
            runs[name].append(sides[name](batches, number))
        tokens += runs["ZeRO-3"][-1]["tokens"][WARM_UP:]
    timed = {name: Timed([it for run in own for it in run["seconds"][WARM_UP:]], tokens) for name, own in runs.items()}
    for name, own in runs.items():
        print(describe(name, own, timed[name].seconds))
        first, ours = own[0]["losses"][:WARM_UP], runs["ZeRO-3"][0]["losses"]
        if max(abs(one - other) for one, other in zip(first, ours, strict=False)) > LOSS_TOLERANCE[settings.precision]:
            raise SystemExit(f"{name} does not compute the same losses: {first}, {ours}")
    interval = "{:.2f} (95% interval {:.2f} to {:.2f})".format
    print(f"ZeRO-3 takes {interval(*speedup(timed['ZeRO-2'], timed['ZeRO-3'], True))} times as long as ZeRO-2")
    if with_published:
        print(f"It is {interval(*speedup(timed['ZeRO-3'], timed['published'], True))} times as fast as published")


def _ours(settings: Settings, workload: Workload, stage: int, batches: Path, number: int) -> Figures:
    name = f"{workload.model.name}-{stage}-{number}"
    return time_ours(settings, workload, batches, name, keys=[f"compute.zero_stage={stage}"])


def _published(settings: Settings, workload: Workload, batches: Path, number: int) -> Figures:
    out = settings.scratch / f"published-{number}.json"
    task = {"model": workload.model, "batches": batches, "lr": LR, "out": out, "is_baseline": True, "device": "cpu"}
    task |= {"precision": settings.precision, "threads": settings.threads}
    environment = os.environ | rank_environment(ComputeSection(gpus=0, threads=settings.threads))
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "LOCAL_SIZE": str(settings.cpu_ranks)}
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={settings.cpu_ranks}"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [*torchrun, "-m", "benchmarks.sides.stock_zero3", json.dumps(task, default=str)]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"The published method failed:\n{done.stderr[-3000:]}")
    return dict(json.loads(out.read_text()))


def zero3_memory(settings: Settings) -> None:
    """The libraries' memory is the peak of the same run with a model of next to no size."""
    chance = random.Random(0)

    def text() -> str:
        return " ".join(chance.choices(workloads.WORDS, k=WORDS_IN_ROW))

    rows = write_lines(
        settings.scratch / "rows.jsonl", ({"prompt": text(), "chosen": text(), "rejected": text()} for _ in range(16))
    )
    libraries = _peaks(settings, _llama(settings.scratch / "tiny", TINY), rows, 2)
    model = _llama(settings.scratch / "large", ONE_BILLION)
    whole, sharded = (_peaks(settings, model, rows, stage) for stage in (2, 3))
    for rank, (base, two, three) in enumerate(zip(libraries, whole, sharded, strict=True)):
        print(
            f"Rank {rank}: beyond the libraries' {base / 1e9:.2f} GB, {(two - base) / 1e9:.2f} GB under ZeRO-2 and "
            f"{(three - base) / 1e9:.2f} GB under ZeRO-3, which is {(three - base) / (two - base):.0%}"
        )


def _llama(folder: Path, sizes: dict[str, int]) -> Path:
    disable_deepspeed_ops("cpu")
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**sizes))
    model.save_pretrained(folder, state_dict=workloads.random_weights(model))
    tiny_tokenizer().save_pretrained(folder)
    return folder


def _peaks(settings: Settings, model: Path, rows: Path, stage: int) -> list[int]:
    """Returns each rank's peak resident memory, from its start through the export, mapped files included."""
    run = settings.scratch / f"{model.name}-{stage}"
    keys = [
        f"model.source={model}",
        f"data.train={rows}",
        "data.eval_fraction=0.25",
        "lora.rank=16",
        "train.max_steps=3",
    ]
    keys += [f"train.batch_rows={MEMORY_RANKS}", "train.precision=bf16", "compute.micro_batch_tokens=256"]
    keys += [f"compute.zero_stage={stage}", "--cpu-ranks", str(MEMORY_RANKS), "--runtime", "venv"]
    scorewright("train", "rm", *keys, "--ignore-estimates", "--out", run)
    observed = Receipt.read(run / "receipt.json").record.attempts[0].nodes[0].observed
    return [each["peak_host_bytes"] for each in observed]
