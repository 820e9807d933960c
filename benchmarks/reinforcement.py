"""Whole GRPO steps of the real command: against TRL's, against our own with sharing off, and their memory."""

import random
import shutil
import statistics
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks import workloads
from benchmarks.measuring import (
    ROOT,
    Figures,
    Row,
    Settings,
    has_data,
    read_lines,
    run_side,
    scorewright,
    trl_python,
    write_lines,
)
from core.architectures.scorer_layouts import HEAD_FILE
from core.data.schedule import Schedule
from core.recipe.schema import Recipe
from harness.host.source import stage_source
from harness.receipts.statement import Receipt

RESPONSES, KL, LR = 8, 0.02, 1e-6
TEXT_TOKENS, TEXT_PROMPTS = 64, 2
"""The smollm2-135m recipe's limit on a response, and the prompts in a step."""
LLAVA_TOKENS = 211
"""The mean response in BeaverTails-V."""
MEMORY_STEPS = 30


def grpo(settings: Settings) -> None:
    if not has_data(settings, "pku-safety"):
        return
    policy = workloads.pretrained("smollm2-135m")
    reward = workloads.with_head(policy, settings.scratch / "reward")
    prompts, count, ratios = _pku_prompts(settings), TEXT_PROMPTS * (settings.updates + 1), []
    for number in range(settings.rounds):
        rows = [{"prompt": each} for each in prompts[number * count : (number + 1) * count]]
        schedule = Schedule(Recipe().changed("train", batch_rows=TEXT_PROMPTS), count)
        order = [rows[index]["prompt"] for step in range(settings.updates + 1) for index in schedule.rows_of(step + 1)]
        task = {"model": policy, "reward": reward, "prompts": order, "batch": TEXT_PROMPTS, "responses": RESPONSES}
        task |= {"new_tokens": TEXT_TOKENS, "kl": KL, "lr": LR}
        keys = ["--recipe", "smollm2-135m", f"model.source={policy}", f"reward.model={reward}"]
        sides = {}
        for name in ("ours", "TRL")[:: -1 if number % 2 else 1]:
            if name == "ours":
                sides[name] = _time_ours(settings, keys, rows, TEXT_PROMPTS, TEXT_TOKENS, f"ours-{number}")
            else:
                sides[name] = run_side(settings, "peer_grpo", task, trl_python())
        ratios += _report(sides, "TRL")
    _conclude(f"TRL {sides['TRL']['version']}", ratios)


def rollouts(settings: Settings) -> None:
    policy = workloads.build_llava(settings.scratch / "llava")
    reward, generator = shutil.copytree(policy, settings.scratch / "reward"), random.Random(0)
    width = workloads.SMALL_LLAVA["text_config"]["hidden_size"]
    save_file({"weight": torch.randn(1, width, generator=torch.Generator().manual_seed(0)) / 20}, reward / HEAD_FILE)
    unshared = _source_with(settings, "unshared")
    keys, ratios = [f"model.source={policy}", f"reward.model={reward}"], []
    for number in range(settings.rounds):
        rows = []
        for index in range(settings.updates + 1):
            workloads.make_image(image := settings.scratch / f"{number}-{index}.jpg", index)
            rows.append({"prompt": workloads.words(generator, generator.randint(20, 55)), "image": str(image)})
        sides = {
            name: _time_ours(
                settings,
                [*keys, f"compute.share_across_rows={root == ROOT}"],
                rows,
                1,
                LLAVA_TOKENS,
                f"{name}-{number}",
                root,
            )
            for name, root in [("ours", ROOT), ("sharing off", unshared)][:: -1 if number % 2 else 1]
        }
        ratios += _report(sides, "sharing off")
        first = [side["rewards"][0] for side in sides.values()]
        print(f"  The first step's mean rewards differ by {abs(first[0] - first[1]):.1e}.")
    _conclude("sharing off", ratios)


def rl_memory(settings: Settings) -> None:
    """Responses end where they will, so that shapes differ from step to step, as in a real run."""
    if not has_data(settings, "pku-safety"):
        return
    policy = workloads.pretrained("smollm2-135m")
    reward = workloads.with_head(policy, settings.scratch / "reward")
    keys = ["--recipe", "smollm2-135m", f"model.source={policy}", f"reward.model={reward}"]
    rows = [{"prompt": each} for each in _pku_prompts(settings)[: MEMORY_STEPS * TEXT_PROMPTS]]
    root = _source_with(settings, "step_memory")
    _time_ours(settings, keys, rows, TEXT_PROMPTS, TEXT_TOKENS, "run", root, is_length_fixed=False)
    metrics = read_lines(settings.scratch / "run" / "metrics.jsonl")
    for row in (metrics[0], *metrics[4::5]):
        print(f"After step {row['step']}: {row['held_bytes'] / 1e9:.2f} GB held; peak {row['peak_bytes'] / 1e9:.2f} GB")


def _pku_prompts(settings: Settings) -> list[str]:
    return list(dict.fromkeys(row["prompt"] for row in read_lines(settings.data / "pku-safety" / "train.jsonl")))


def _source_with(settings: Settings, side: str) -> Path:
    """Returns a copy of the source, whose ranks also run that file of `sides`."""
    folder = stage_source(settings.scratch / side).folder
    with (folder / "trainer" / "training" / "rank.py").open("a") as rank:
        rank.write((ROOT / "benchmarks" / "sides" / f"{side}.py").read_text())
    return folder


def _time_ours(
    settings: Settings,
    keys: list[str],
    rows: list[Row],
    batch_rows: int,
    new_tokens: int,
    name: str,
    root: Path = ROOT,
    is_length_fixed: bool = True,
) -> Figures:
    data, run = write_lines(settings.scratch / "prompts.jsonl", rows), settings.scratch / name
    arguments = [
        *(*keys, f"data.train={data}", "data.eval_fraction=0", "train.epochs=1", f"train.batch_rows={batch_rows}"),
        *(f"generation.responses={RESPONSES}", f"loss.kl={KL}", f"optimizer.lr={LR}", "optimizer.schedule=constant"),
        *(f"generation.max_new_tokens={new_tokens}", "checkpoint.keep=0"),
        f"generation.min_new_tokens={new_tokens if is_length_fixed else 0}",
        *(f"train.precision={settings.precision}", f"compute.threads={settings.threads}", *settings.device_options),
    ]
    scorewright("train", "grpo", *arguments, "--out", run, root=root)
    metrics = read_lines(run / "metrics.jsonl")
    observed = Receipt.read(run / "receipt.json").record.attempts[0].nodes[0].observed[0]
    return {
        "seconds": [row["seconds"] for row in metrics],
        "generated": [row["generated_tokens"] for row in metrics],
        "rewards": [row["reward"] for row in metrics],
        "peak_bytes": observed["peak_gpu_bytes"] or observed["peak_host_bytes"],
    }


def _report(sides: dict[str, Figures], other: str) -> list[float]:
    """Returns the ratio of each timed step. The first step of each side only warms up."""
    if sides["ours"]["generated"] != sides[other]["generated"]:
        raise SystemExit(f"The sides generated different numbers of tokens: {sides}")
    for name, side in sides.items():
        seconds = ", ".join(f"{each:.1f}" for each in side["seconds"][1:])
        print(
            f"{name}: {seconds} s for {side['generated'][0]:,} new tokens each; peak {side['peak_bytes'] / 1e9:.2f} GB"
        )
    return [
        theirs / ours for theirs, ours in zip(sides[other]["seconds"][1:], sides["ours"]["seconds"][1:], strict=True)
    ]


def _conclude(name: str, ratios: list[float]) -> None:
    spread = f"{min(ratios):.2f} to {max(ratios):.2f} over {len(ratios)} steps"
    print(f"Against {name}: {statistics.median(ratios):.2f} times the steps a second ({spread})", flush=True)
