"""Whole updates of the real command, against the baseline and against TRL, in alternating runs."""

import json
import random
import statistics
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from transformers import LlavaConfig
from uv import find_uv_bin

from benchmarks import workloads
from benchmarks.flops import IMAGE_SIZE, Lengths, Work
from benchmarks.measuring import ROOT, read_lines, run_side, scorewright, write_lines
from core.architectures.shape import shape_of
from core.architectures.stack_choice import why_newer_stack
from core.base.documents import read_json_object
from core.data.prefixes import shared_prefix_length
from core.data.rows import Turn
from core.data.schedule import Schedule
from core.recipe.schema import ModelSection, Recipe
from harness.estimates.needs import Workload as PlannedWorkload
from harness.estimates.needs import estimate
from harness.host.pins import built_in_manifests
from harness.receipts.statement import Receipt
from trainer.models.pretrained import open_pretrained
from trainer.training.inspection import facts_of

LR = 1e-5
LONGEST_FOR_TRL = 512
"""In tokens. With longer rows, one padded batch takes TRL over 24 GB."""
LOSS_TOLERANCE = {"fp32": 2e-3, "bf16": 2e-2}


@dataclass
class Workload:
    model: Path
    rows: list[dict]
    batch_rows: int
    kind: str = "rm"
    overrides: tuple[str, ...] = ()
    longest: int = 4096
    lengths: list[Lengths] = field(init=False)

    def __post_init__(self):
        pretrained = open_pretrained(Path(self.model), ModelSection(image_splitting=False))
        self.work = Work.of(pretrained.config, self.kind)
        random.Random(0).shuffle(self.rows)
        measured = [(row, _lengths(pretrained, row)) for row in self.rows]
        self.rows, self.lengths = zip(
            *(each for each in measured if max(each[1].sequences) <= self.longest), strict=True
        )

    def chosen(self, settings, round_number):
        """Rows by their index. The largest batch comes first too, untimed, so that no side is timed as it grows."""
        count = settings.updates * self.batch_rows
        timed = in_batches(range(round_number * count, (round_number + 1) * count), self.batch_rows)
        return [max(timed, key=lambda batch: self.work.padded([self.lengths[index] for index in batch])), *timed]

    def write_batches(self, settings, round_number):
        chosen = self.chosen(settings, round_number)
        for index in (index for batch in chosen for index in batch):
            if (image := self.rows[index].get("image")) and not Path(image).exists():
                workloads.make_image(image, index)
        path = settings.scratch / "batches.json"
        path.write_text(json.dumps([[self.rows[index] for index in batch] for batch in chosen]))
        return path


def in_batches(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


def _lengths(pretrained, row):
    images = int("image" in row)
    prompt = [Turn(each["role"], (*[None] * images, each["content"])) for each in row["prompt"]]
    sides = [
        pretrained.chat.tokens((*prompt, Turn("assistant", (row[side],))), [IMAGE_SIZE] * images)
        for side in ("chosen", "rejected")
    ]
    return Lengths(shared_prefix_length(sides), tuple(map(len, sides)), images)


def llava_workload(settings):
    return Workload(workloads.build_llava(settings.scratch / "llava"), workloads.llava_rows(settings.scratch, 1000), 4)


def has_data(settings, name):
    if not (settings.data / name).is_dir():
        print(f"Skipped: there is no {name} in --data.")
    return (settings.data / name).is_dir()


def _text_workload(settings, rows, kind="rm"):
    model = workloads.pretrained("smollm2-135m")
    model = workloads.with_head(model, settings.scratch / "model") if kind == "rm" else model
    batch_rows = 8 if kind == "rm" else 4  # TRL's logits and second model need the room
    return Workload(model, rows, batch_rows, kind, ("--recipe", "smollm2-135m"), LONGEST_FOR_TRL)


def pku_workload(settings):
    return has_data(settings, "pku-safety") and _text_workload(settings, workloads.pku_rows(settings.data))


def llava(settings):
    workload = llava_workload(settings)
    sides = {
        "the published method": ("baseline", {"checkpointing": True}),
        "no checkpointing": ("baseline", {"checkpointing": False}),
    }
    ours = compare(settings, workload, sides)
    found = run_side(settings, "activations", {"model": workload.model, "batches": workload.write_batches(settings, 0)})
    print(f"Activations kept, against no checkpointing: {found['ours'] / found['baseline']:.2f}")
    rate = sum(run["flops"] for run in ours) / sum(sum(run["seconds"]) for run in ours)
    best = run_side(settings, "matrix_rate", {})["rate"]
    print(f"Our rate: {rate / 1e9:.0f} GFLOP/s, {rate / best:.0%} of a matrix product's")
    large = Work.of(LlavaConfig.from_dict(built_in_manifests("models")["llava-1.5-7b"].facts["config"]))
    batches = in_batches(workload.lengths, workload.batch_rows)
    each = [
        sum(map(way, batches)) / len(workload.rows)
        for way in (large.shared, large.padded, lambda rows: large.padded(rows, True))
    ]
    print(
        "At the 7B's shape, TFLOP a pair: ours {:.1f}, no checkpointing {:.1f}, published {:.1f}".format(
            *(flops / 1e12 for flops in each)
        ),
        f"(ratios {each[1] / each[0]:.2f} and {each[2] / each[0]:.2f})",
    )


def qwen(settings):
    model, rows = workloads.build_qwen(settings.scratch / "qwen"), workloads.llava_rows(settings.scratch, 1000)
    compare(settings, Workload(model, rows, 4), {"no checkpointing": ("baseline", {"checkpointing": False})})


def pku(settings):
    if workload := pku_workload(settings):
        compare(settings, workload, {"TRL": ("peer", {}), "TRL, grouped by length": ("peer", {"grouped": True})})


def hh(settings):
    if has_data(settings, "hh-harmless"):
        workload = _text_workload(settings, workloads.hh_rows(settings.data))
        compare(settings, workload, {"TRL": ("peer", {}), "TRL, grouped by length": ("peer", {"grouped": True})})


def dpo(settings):
    if has_data(settings, "hh-harmless"):
        compare(settings, _text_workload(settings, workloads.hh_rows(settings.data), "dpo"), {"TRL": ("peer", {})})


def smolvlm(settings):
    if has_data(settings, "photo-descriptions"):
        model, rows = workloads.pretrained("smolvlm-256m"), workloads.photo_rows(settings.data)
        workload = Workload(model, rows, 4, overrides=("--recipe", "smolvlm-256m"))
        compare(settings, workload, {"no checkpointing": ("baseline", {"checkpointing": False})})


def compare(settings, workload, sides):
    runs = {name: [] for name in ("ours", *sides)}
    for round_number in range(settings.rounds):
        batches = workload.write_batches(settings, round_number)
        lengths = [[workload.lengths[index] for index in batch] for batch in workload.chosen(settings, round_number)][
            1:
        ]
        for name in list(runs)[:: -1 if round_number % 2 else 1]:
            if name == "ours":
                found = time_ours(settings, workload, batches, round_number)
                flops = sum(map(workload.work.shared, lengths))
            else:
                module, options = sides[name]
                task = {"model": workload.model, "kind": workload.kind, "batches": batches, "lr": LR, **options}
                found = run_side(settings, module, task, trl_python() if module == "peer" else sys.executable)
                flops = _flops(workload, [row for batch in lengths for row in batch], options)
            timed = {key: found[key][1:] for key in ("seconds", "tokens")}
            runs[name].append(found | timed | {"flops": flops})
    _report(settings, workload, runs, sides)
    return runs["ours"]


def _flops(workload, rows, options):
    rows = sorted(rows, key=lambda row: -max(row.sequences)) if options.get("grouped") else rows
    return sum(
        workload.work.padded(batch, options.get("checkpointing")) for batch in in_batches(rows, workload.batch_rows)
    )


def time_ours(settings, workload, batches, round_number):
    wanted = [row for batch in json.loads(batches.read_text()) for row in batch]
    schedule = Schedule(Recipe().changed("train", batch_rows=workload.batch_rows, epochs=1), len(wanted))
    order = [index for step in range(schedule.steps) for index in schedule.rows_of(step + 1)]
    data = write_lines(settings.scratch / "rows.jsonl", (wanted[order.index(index)] for index in range(len(wanted))))
    run = settings.scratch / f"run-{round_number}"
    arguments = [
        *(workload.kind, *workload.overrides, f"model.source={workload.model}", f"data.train={data}"),
        *("data.eval_fraction=0", "train.epochs=1", f"train.batch_rows={workload.batch_rows}", "checkpoint.keep=0"),
        *(f"optimizer.lr={LR}", "optimizer.schedule=constant", "optimizer.warmup_ratio=0", "loss.regularization=0"),
        *(f"train.precision={settings.precision}", f"compute.threads={settings.threads}"),
        *settings.device_options,
    ]
    done = scorewright("train", *arguments, "--out", run)
    metrics, receipt = read_lines(run / "metrics.jsonl"), Receipt.read(run / "receipt.json")
    seconds = [row["seconds"] for row in metrics]
    if workload.kind == "dpo":  # the reference's pass comes first, and each update is charged its share
        start, end = (
            next(at for at, line in done.lines if word in line) for word in ("Computing the reference", "step 1/")
        )
        for_each_token = (end - start - seconds[0]) / sum(row["tokens"] for row in metrics)
        seconds = [row["seconds"] + for_each_token * row["tokens"] for row in metrics]
    observed = receipt.record.attempts[0].nodes[0].observed[0]
    config = read_json_object(Path(workload.model) / "config.json")
    shape = (
        facts_of(config, False, receipt.recipe).shape if why_newer_stack(config) else shape_of(config, workload.kind)
    )
    needs = estimate(shape, receipt.recipe, 1, PlannedWorkload.of_counts(receipt.record.data["train"]))
    return {
        "arguments": arguments,
        "seconds": seconds,
        "losses": [row["loss"] for row in metrics],
        "tokens": [row["tokens"] for row in metrics],
        "peak_bytes": observed["peak_gpu_bytes"] or observed["peak_host_bytes"],
        "planned_bytes": needs.gpu_bytes or needs.host_bytes,
    }


def trl_python():
    """The newest TRL, on our own version of torch."""
    folder = ROOT / ".cache" / "trl"
    if not (folder / "ready").exists():
        subprocess.run(
            [find_uv_bin(), "-q", "venv", "--clear", "--no-project", "--python", sys.executable, folder], check=True
        )
        install = ["-q", "pip", "install", "--compile-bytecode", "--python", folder, "trl", "torch==2.10.0"]
        subprocess.run([find_uv_bin(), *install], check=True)
        (folder / "ready").touch()
    return folder / "bin" / "python"


def _report(settings, workload, runs, sides):
    ours = runs["ours"]
    for name, own in runs.items():
        seconds = [each for run in own for each in run["seconds"]]
        version = f" {own[0]['version']}" if "version" in own[0] else ""
        print(
            f"{name}{version}: {workload.batch_rows * len(seconds) / sum(seconds):.3f} pairs/s, "
            f"{sum(sum(run['tokens']) for run in own):,} tokens, "
            f"peak {max(run['peak_bytes'] for run in own) / 1e9:.2f} GB"
        )
    print(
        "Our peak against the plan's:",
        ", ".join(f"{run['peak_bytes'] / 1e9:.2f} of {run['planned_bytes'] / 1e9:.2f} GB" for run in ours),
    )
    everything = sum(map(workload.work.shared, in_batches(workload.lengths, workload.batch_rows)))
    for name, (_, options) in sides.items():
        pairs = list(zip(runs[name], ours, strict=True))
        # Where the batches differ, only whole runs can be compared.
        if by_run := options.get("grouped"):
            ratios = [sum(theirs["seconds"]) / sum(mine["seconds"]) for theirs, mine in pairs]
        else:
            ratios = [a / b for theirs, mine in pairs for a, b in zip(theirs["seconds"], mine["seconds"], strict=True)]
        flops = sum(run["flops"] for run in runs[name]) / sum(run["flops"] for run in ours)
        print(
            f"Against {name}: {statistics.median(ratios):.2f} times the pairs a second "
            f"({min(ratios):.2f} to {max(ratios):.2f} over {len(ratios)} {'runs' if by_run else 'updates'}); "
            f"FLOPs {flops:.2f} on these rows, {_flops(workload, workload.lengths, options) / everything:.2f} on all "
            f"{len(workload.rows):,}"
        )
        compared = 1 if options.get("grouped") else None
        losses = [
            each
            for theirs, mine in pairs
            for each in list(zip(theirs["losses"], mine["losses"], strict=True))[:compared]
        ]
        difference = max(abs(theirs - mine) for theirs, mine in losses)
        print(f"  The losses differ by at most {difference:.1e}.", flush=True)
        if difference > LOSS_TOLERANCE[settings.precision]:
            raise SystemExit(f"{name} does not compute the same loss: {losses}")
