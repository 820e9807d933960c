"""Whole updates of the real command, in turn with those of the first release, the published method and TRL."""

import math
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from transformers import LlavaConfig

from benchmarks import workloads
from benchmarks.flops import Lengths, Work
from benchmarks.measuring import FIRST_RELEASE, Figures, Row, Settings, first_release, has_data, run_side, trl_python
from benchmarks.ratios import Timed, noise_verdict, speedup
from benchmarks.updates import LOSS_TOLERANCE, LR, WARM_UP, Workload, time_ours
from core.data.prefixes import common_length
from core.recipe.schema import Kind
from harness.host.pins import built_in_manifests

LONGEST_FOR_TRL = 512
"""In tokens. With longer rows, one padded batch takes TRL over 24 GB."""


@dataclass(frozen=True)
class Side:
    name: str
    runs_in: Literal["ours", "release", "baseline", "peer"]
    is_checkpointed: bool = False
    is_grouped: bool = False

    def flops(self, work: Work, batch: Sequence[Lengths]) -> float:
        return work.shared(batch) if self.runs_in in ("ours", "release") else work.padded(batch, self.is_checkpointed)


OURS, AGAIN, RELEASE = Side("ours", "ours"), Side("again", "ours"), Side(FIRST_RELEASE, "release")
PUBLISHED, STOCK = Side("published", "baseline", is_checkpointed=True), Side("no-checkpointing", "baseline")
TRL, GROUPED_TRL = Side("trl", "peer"), Side("trl-grouped", "peer", is_grouped=True)


def llava_workload(settings: Settings) -> Workload:
    return Workload(workloads.build_llava(settings.scratch / "llava"), workloads.llava_rows(settings.scratch, 1000), 4)


def _text_workload(settings: Settings, rows: list[Row], kind: Kind = "rm") -> Workload:
    model = workloads.pretrained("smollm2-135m")
    model = workloads.with_head(model, settings.scratch / "model") if kind == "rm" else model
    batch_rows = 8 if kind == "rm" else 4  # TRL's logits and second model need the room
    return Workload(model, rows, batch_rows, kind, ("--recipe", "smollm2-135m"), LONGEST_FOR_TRL)


def pku_workload(settings: Settings) -> Workload | None:
    return _text_workload(settings, workloads.pku_rows(settings.data)) if has_data(settings, "pku-safety") else None


def llava(settings: Settings) -> None:
    workload = llava_workload(settings)
    rates = [run_side(settings, "matrix_rate", {})["rate"]]
    ours = compare(settings, workload, [RELEASE, PUBLISHED, STOCK])
    rates.append(run_side(settings, "matrix_rate", {})["rate"])
    rate = sum(ours.flops) / sum(ours.seconds)
    print(f"Our rate: {rate / 1e9:.0f} GFLOP/s, {rate / max(rates):.0%} of a matrix product's {max(rates) / 1e9:.0f}")
    found = run_side(settings, "activations", {"model": workload.model, "batches": workload.write_batches(settings, 0)})
    print(f"Activations kept, against no checkpointing: {found['ours'] / found['baseline']:.2f}")
    large = Work.of(LlavaConfig.from_dict(built_in_manifests("models")["llava-1.5-7b"].facts["config"]))
    batches = workload.lengths_of(workload.all_batches(is_grouped=False))
    for side in (OURS, STOCK, PUBLISHED):
        flops = sum(side.flops(large, batch) for batch in batches) / len(workload.rows)
        print(f"At the 7B's shape, {side.name}: {flops / 1e12:.1f} TFLOP a pair")


def qwen(settings: Settings) -> None:
    model, rows = workloads.build_qwen(settings.scratch / "qwen"), workloads.llava_rows(settings.scratch, 1000)
    compare(settings, Workload(model, rows, 4), [STOCK])


def pku(settings: Settings) -> None:
    if workload := pku_workload(settings):
        compare(settings, workload, [RELEASE, TRL, GROUPED_TRL])


def hh(settings: Settings) -> None:
    if has_data(settings, "hh-harmless"):
        compare(settings, _text_workload(settings, workloads.hh_rows(settings.data)), [RELEASE, TRL, GROUPED_TRL])


def dpo(settings: Settings) -> None:
    if has_data(settings, "hh-harmless"):
        compare(settings, _text_workload(settings, workloads.hh_rows(settings.data), "dpo"), [TRL])


def smolvlm(settings: Settings) -> None:
    if has_data(settings, "photo-descriptions"):
        model, rows = workloads.pretrained("smolvlm-256m"), workloads.photo_rows(settings.data)
        compare(settings, Workload(model, rows, 4, overrides=("--recipe", "smolvlm-256m")), [RELEASE, STOCK])


def compare(settings: Settings, workload: Workload, others: Sequence[Side]) -> Timed:
    """The sides take turns, forwards and backwards. Ours also ends the first round, to show how noisy the host is."""
    others = [side for side in others if not settings.against or side.name in settings.against]
    runs: dict[Side, list[Figures]] = {side: [] for side in (OURS, *others, AGAIN)}
    for number in range(settings.rounds):
        for side in [OURS, *others][:: -1 if number % 2 else 1] + [AGAIN] * (number == 0):
            runs[side].append(_run(settings, workload, side, number))
    print(noise_verdict(runs[OURS][0]["seconds"], runs.pop(AGAIN)[0]["seconds"]))
    timed = {side: Timed(_joined(own, "seconds"), _joined(own, "flops")) for side, own in runs.items()}
    for side, own in runs.items():
        seconds, version = timed[side].seconds, f" {own[0]['version']}" if "version" in own[0] else ""
        print(
            f"{side.name}{version}: {sum(seconds) / len(seconds):.2f} s for each of {len(seconds)} updates, "
            f"peak {max(run['peak_bytes'] for run in own) / 1e9:.2f} GB"
        )
    print("The plan for ours:", ", ".join(f"{run['planned_bytes'] / 1e9:.2f} GB" for run in runs[OURS]))
    for side in others:
        ratio, low, high = speedup(timed[OURS], timed[side], is_paired=not side.is_grouped)
        print(
            f"Against {side.name}: {ratio:.2f} times as fast (95% interval {low:.2f} to {high:.2f}); FLOPs "
            f"{sum(timed[side].flops) / sum(timed[OURS].flops):.2f} on these rows, and "
            f"{_all_flops(workload, side) / _all_flops(workload, OURS):.2f} on all {len(workload.rows):,}",
            flush=True,
        )
    for side in (each for each in others if not each.is_grouped):
        _check_losses(side, runs[OURS], runs[side], settings.precision)
    return timed[OURS]


def _run(settings: Settings, workload: Workload, side: Side, number: int) -> Figures:
    batches = workload.write_batches(settings, number, side.is_grouped)
    if side.runs_in in ("ours", "release"):
        root = [first_release(settings)] if side.runs_in == "release" else []
        found = time_ours(settings, workload, batches, "run", *root)
        shutil.rmtree(settings.scratch / "run")
    else:
        task = {"model": workload.model, "kind": workload.kind, "batches": batches, "lr": LR}
        python = trl_python() if side.runs_in == "peer" else sys.executable
        found = run_side(settings, side.runs_in, task | {"checkpointing": side.is_checkpointed}, python)
    lengths = workload.lengths_of(workload.with_warm_up(workload.timed(settings, number, side.is_grouped)))
    timed = lengths[WARM_UP:]
    if side.runs_in == "peer" and workload.kind == "rm":
        # Its transformers 5 tokenizes a few rows differently, and from then on it trains other weights.
        ours = [sum(sum(row.sequences) for row in batch) for batch in lengths]
        found["losses"] = found["losses"][: common_length(ours, found["tokens"])]
    print(f"  Round {number + 1}, {side.name}: {sum(found['seconds'][WARM_UP:]):.1f} s", flush=True)
    return found | {"seconds": found["seconds"][WARM_UP:], "flops": [side.flops(workload.work, each) for each in timed]}


def _joined(runs: Sequence[Figures], key: str) -> list[float]:
    return [each for run in runs for each in run[key]]


def _all_flops(workload: Workload, side: Side) -> float:
    return sum(side.flops(workload.work, batch) for batch in workload.lengths_of(workload.all_batches(side.is_grouped)))


def _check_losses(side: Side, ours: Sequence[Figures], theirs: Sequence[Figures], precision: str) -> None:
    rounds = zip(ours, theirs, strict=True)
    pairs = [each for one, other in rounds for each in zip(one["losses"], other["losses"], strict=False)]
    difference = max((abs(one - other) for one, other in pairs), default=math.inf)
    print(
        f"In {len(pairs)} updates, the losses of {side.name} differ from ours by at most {difference:.1e}.", flush=True
    )
    if difference > LOSS_TOLERANCE[precision]:
        raise SystemExit(f"{side.name} does not compute the same losses: {pairs}")
