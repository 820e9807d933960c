"""A workload's batches, and the time that the real command takes for an update on each."""

import json
import os
import random
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from benchmarks import workloads
from benchmarks.flops import IMAGE_SIZE, Lengths, Work
from benchmarks.measuring import ROOT, Figures, Finished, OnStart, Row, Settings, read_lines, scorewright, write_lines
from core.architectures.shape import shape_of
from core.architectures.table import why_newer_stack
from core.base.documents import read_json_object
from core.kinds import KINDS
from core.recipe.schema import ModelSection, Recipe
from core.rows.balancing import shared_prefix_length
from core.rows.sample import Turn
from core.rows.schedule import Schedule
from harness.estimates import needs
from harness.receipts.statement import Receipt
from trainer.models.pretrained import Pretrained, open_pretrained
from trainer.stages.inspect import facts_of

Item = TypeVar("Item")
LR = 1e-5
WARM_UP = 2
"""Untimed updates on the largest batch. The heap has its full size only in the second, which has Adam's moments."""
LOSS_TOLERANCE = {"fp32": 2e-3, "bf16": 2e-2}


class Workload:
    def __init__(
        self,
        model: Path,
        rows: Sequence[Row],
        batch_rows: int,
        kind: str = "rm",
        overrides: tuple[str, ...] = (),
        longest: int = 4096,
    ) -> None:
        self.model, self.batch_rows, self.kind, self.overrides = model, batch_rows, kind, overrides
        pretrained = open_pretrained(model, ModelSection(image_splitting=False))
        self.work = Work.of(pretrained.config, kind)
        measured = [(row, _lengths(pretrained, row)) for row in random.Random(0).sample(rows, len(rows))]
        self.rows = [row for row, lengths in measured if max(lengths.sequences) <= longest]
        self.lengths = [lengths for _, lengths in measured if max(lengths.sequences) <= longest]

    def all_batches(self, is_grouped: bool) -> list[Sequence[int]]:
        rows = range(len(self.rows))
        by_length = sorted(rows, key=lambda row: -max(self.lengths[row].sequences))
        return in_batches(by_length if is_grouped else rows, self.batch_rows)

    def timed(self, settings: Settings, round_number: int, is_grouped: bool = False) -> list[Sequence[int]]:
        """Takes evenly spaced batches of the whole set grouped by length, so that they stand for all of it.

        Unless `is_grouped`, their rows are then shuffled into ordinary batches.
        """
        batches = [each for each in self.all_batches(is_grouped=True) if len(each) == self.batch_rows]
        count = settings.rounds * settings.updates
        own = [
            batches[(2 * at + 1) * len(batches) // (2 * count)] for at in range(round_number, count, settings.rounds)
        ]
        rows = [row for batch in own for row in batch]
        return own if is_grouped else in_batches(random.Random(0).sample(rows, len(rows)), self.batch_rows)

    def lengths_of(self, batches: Sequence[Sequence[int]]) -> list[list[Lengths]]:
        return [[self.lengths[row] for row in batch] for batch in batches]

    def with_warm_up(self, timed: list[Sequence[int]]) -> list[Sequence[int]]:
        return [max(timed, key=lambda batch: self.work.padded([self.lengths[row] for row in batch]))] * WARM_UP + timed

    def write_batches(self, settings: Settings, round_number: int, is_grouped: bool = False) -> Path:
        """Writes the warm-up's batches, and then the timed ones."""
        timed = self.timed(settings, round_number, is_grouped)
        for row in (row for batch in timed for row in batch):
            if (image := self.rows[row].get("image")) and not Path(image).exists():
                workloads.make_image(Path(image), row)
        path = settings.scratch / "batches.json"
        path.write_text(json.dumps([[self.rows[row] for row in batch] for batch in self.with_warm_up(timed)]))
        return path


def in_batches(items: Sequence[Item], size: int) -> list[Sequence[Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _lengths(pretrained: Pretrained, row: Row) -> Lengths:
    images = int("image" in row)
    prompt = [Turn(each["role"], (*[None] * images, each["content"])) for each in row["prompt"]]
    chosen, rejected = (
        pretrained.chat.tokens((*prompt, Turn("assistant", (row[side],))), [IMAGE_SIZE] * images)
        for side in ("chosen", "rejected")
    )
    return Lengths(shared_prefix_length([chosen, rejected]), (len(chosen), len(rejected)), images)


def time_ours(
    settings: Settings,
    workload: Workload,
    batches: Path,
    name: str,
    root: Path = ROOT,
    on_start: OnStart | None = None,
    keys: Sequence[str] = (),
) -> Figures:
    """Trains on these batches, in this order, with the checkout at `root`."""
    wanted = [row for batch in json.loads(batches.read_text()) for row in batch]
    schedule = Schedule(Recipe().changed("train", batch_rows=workload.batch_rows, epochs=1), len(wanted))
    order = [index for step in range(schedule.steps) for index in schedule.rows_of(step + 1)]
    data = write_lines(settings.scratch / "rows.jsonl", (wanted[order.index(index)] for index in range(len(wanted))))
    run = settings.scratch / name
    arguments = [
        *(workload.kind, *workload.overrides, f"model.source={workload.model}", f"data.train={data}"),
        *("data.eval_fraction=0", "train.epochs=1", f"train.batch_rows={workload.batch_rows}", "checkpoint.keep=0"),
        *(f"optimizer.lr={LR}", "optimizer.schedule=constant", "optimizer.warmup_ratio=0", "loss.regularization=0"),
        *(f"train.precision={settings.precision}", f"compute.threads={settings.threads}"),
        *keys,
        *settings.device_options,
    ]
    if workload.kind == "dpo":  # or a second run would find the reference's pass done
        shutil.rmtree(os.environ["SCOREWRIGHT_CACHE"], ignore_errors=True)
    done = scorewright("train", *arguments, "--out", run, root=root, on_start=on_start)
    metrics, receipt = read_lines(run / "metrics.jsonl"), Receipt.read(run / "receipt.json")
    seconds = [row["seconds"] for row in metrics]
    if workload.kind == "dpo":  # the reference's pass comes first, and each update is charged its share
        start, end = (
            next(at for at, line in done.lines if word in line) for word in ("Computing the reference", "step 1/")
        )
        for_each_token = (end - start - seconds[0]) / sum(row["tokens"] for row in metrics)
        seconds = [row["seconds"] + for_each_token * row["tokens"] for row in metrics]
    return {
        "arguments": arguments,
        **observed_of(receipt, done),
        "seconds": seconds,
        "losses": [row["loss"] for row in metrics],
        "tokens": [row["tokens"] for row in metrics],
        "planned_bytes": _planned_bytes(workload, receipt),
    }


def observed_of(receipt: Receipt, done: Finished) -> Figures:
    """The run's peak memory and kernels, and its warnings if a kernel is not the one that its recipe meant."""
    observed, recipe = receipt.record.attempts[0].nodes[0].observed[0], receipt.recipe
    meant: dict[str, str] = {"attention": recipe.attention_kernel, "elementwise": recipe.elementwise_kernel}
    meant |= {"decoding": "graph" if meant["attention"] == "varlen" else "dense"}
    kernels = {name: observed[name] for name in meant if observed.get(name)}
    fell_back = any(kernel not in (meant[name], "blocked") for name, kernel in kernels.items())
    warnings = " ".join(line.strip() for _, line in done.lines if line.startswith("warning:"))
    return kernels | {
        "fallback": (warnings or "The run gave no reason.") if fell_back else "",
        "peak_bytes": observed["peak_gpu_bytes"] or observed["peak_host_bytes"],
    }


def _planned_bytes(workload: Workload, receipt: Receipt) -> int:
    assert receipt.record.data
    config, recipe = read_json_object(workload.model / "config.json"), receipt.recipe
    shape = facts_of(config, False, recipe).shape if why_newer_stack(config) else shape_of(config, KINDS[workload.kind])
    planned = needs.estimate(shape, recipe, 1, needs.Workload.of_counts(receipt.record.data["train"]))
    return planned.gpu_bytes or planned.host_bytes
