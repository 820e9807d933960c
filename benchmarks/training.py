"""Whole updates of the real command, in turn with those of the last release, the published method and TRL."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from transformers import LlavaConfig

from benchmarks import workloads
from benchmarks.flops import Lengths, Work
from benchmarks.measuring import (
    RELEASED,
    ROOT,
    SIDE_PROGRESS,
    Figures,
    Row,
    Settings,
    describe,
    has_data,
    released_source,
    run_side,
    trl_python,
)
from benchmarks.ratios import Timed, noise_verdict, speedup
from benchmarks.turns import Run, take_turns
from benchmarks.updates import LOSS_TOLERANCE, LR, WARM_UP, Workload, time_ours
from core.rows.balancing import common_length
from core.stored.run_folder import RunFolder
from harness.host.pins import built_in_manifests

LONGEST_FOR_TRL = 512
"""In tokens. With longer rows, one padded batch takes TRL over 24 GB."""
CHECKED_UPDATES = 3
"""After the warm-up, in the run whose losses are compared."""


@dataclass(frozen=True)
class Side:
    name: str
    runs_in: Literal["ours", "release", "baseline", "peer", "matrix_rate"]
    is_checkpointed: bool = False
    is_grouped: bool = False

    def flops(self, work: Work, batch: Sequence[Lengths]) -> float:
        return work.shared(batch) if self.runs_in in ("ours", "release") else work.padded(batch, self.is_checkpointed)


OURS, AGAIN, RELEASE = Side("ours", "ours"), Side("again", "ours"), Side(RELEASED, "release")
PUBLISHED, STOCK = Side("published", "baseline", is_checkpointed=True), Side("no-checkpointing", "baseline")
TRL, GROUPED_TRL = Side("trl", "peer"), Side("trl-grouped", "peer", is_grouped=True)
MATRIX, ONEDNN = Side("matrix", "matrix_rate"), Side("matrix-onednn", "matrix_rate")


def llava_workload(settings: Settings) -> Workload:
    return Workload(workloads.build_llava(settings.scratch / "llava"), workloads.llava_rows(settings.scratch, 1000), 4)


def _text_workload(settings: Settings, rows: list[Row], kind: str = "rm") -> Workload:
    model = workloads.pretrained("smollm2-135m")
    model = workloads.with_head(model, settings.scratch / "model") if kind == "rm" else model
    batch_rows = 8 if kind == "rm" else 4  # TRL's logits and second model need the room
    return Workload(model, rows, batch_rows, kind, ("--recipe", "smollm2-135m"), LONGEST_FOR_TRL)


def pku_workload(settings: Settings) -> Workload | None:
    return _text_workload(settings, workloads.pku_rows(settings.data)) if has_data(settings, "pku-safety") else None


def llava(settings: Settings) -> None:
    workload = llava_workload(settings)
    products = [MATRIX] if settings.gpu or settings.precision != "fp32" else [MATRIX, ONEDNN]
    compare(settings, workload, [RELEASE, *products, PUBLISHED, STOCK])
    found = run_side(settings, "activations", {"model": workload.model, "batches": workload.write_batches(settings, 0)})
    print(f"Activations kept, against no checkpointing: {found['ours'] / found['baseline']:.2f}")
    large = Work.of(LlavaConfig.from_dict(built_in_manifests("models")["llava-1.5-7b"].facts["config"]))
    batches = workload.lengths_of(workload.all_batches(is_grouped=False))
    for side in (OURS, STOCK, PUBLISHED):
        flops = sum(side.flops(large, batch) for batch in batches) / len(workload.rows)
        print(f"At the 7B's shape, {side.name}: {flops / 1e12:.1f} TFLOP a pair")


def qwen(settings: Settings) -> None:
    model, rows = workloads.build_qwen(settings.scratch / "qwen"), workloads.llava_rows(settings.scratch, 1000)
    compare(settings, Workload(model, rows, 4), [RELEASE, STOCK])


def pku(settings: Settings) -> None:
    if workload := pku_workload(settings):
        compare(settings, workload, [RELEASE, TRL, GROUPED_TRL])


def hh(settings: Settings) -> None:
    if has_data(settings, "hh-harmless"):
        compare(
            settings, _text_workload(settings, workloads.hh_rows(settings.data)), [RELEASE, TRL, GROUPED_TRL], False
        )


def dpo(settings: Settings) -> None:
    if has_data(settings, "hh-harmless"):
        compare(settings, _text_workload(settings, workloads.hh_rows(settings.data), "dpo"), [RELEASE, TRL], False)


def smolvlm(settings: Settings) -> None:
    if has_data(settings, "photo-descriptions"):
        model, rows = workloads.pretrained("smolvlm-256m"), workloads.photo_rows(settings.data)
        compare(settings, Workload(model, rows, 4, overrides=("--recipe", "smolvlm-256m")), [RELEASE, STOCK])


def compare(settings: Settings, workload: Workload, others: Sequence[Side], fit_together: bool = True) -> None:
    """Each other side takes turns with a run of ours. A second run of ours shows how noisy the host is.

    A turn is under a second, but a whole run on a GPU and where two sides do not `fit_together` in 24 GiB.
    """
    chosen = settings.chosen([side.name for side in others])
    others = [side for side in others if side.name in chosen]
    _check_losses(
        settings, workload, [side for side in others if side.runs_in != "matrix_rate" and not side.is_grouped]
    )
    has_short_turns = fit_together and not settings.gpu
    first = [side for side in others if side.runs_in in ("release", "matrix_rate") or not has_short_turns]
    for group in ([*first, AGAIN], *([side] for side in others if side not in first)):
        rounds = [_round(settings, workload, [OURS, *group], at, has_short_turns) for at in range(settings.rounds)]
        ours = [each[OURS] for each in rounds]
        _describe(OURS, ours)
        for side in sorted(group, key=lambda side: side != AGAIN):
            theirs = [each[side] for each in rounds]
            if side == AGAIN:
                _describe(side, theirs)
                print(noise_verdict(_timed(ours).seconds, _timed(theirs).seconds), flush=True)
            elif side.runs_in == "matrix_rate":
                _compare_rates(side, ours, theirs)
            else:
                _describe(side, theirs)
                _judge(workload, side, ours, theirs)


def _round(
    settings: Settings, workload: Workload, sides: Sequence[Side], number: int, has_short_turns: bool
) -> dict[Side, Figures]:
    sides = sides[:: -1 if number % 2 else 1]
    with TemporaryDirectory(dir=settings.scratch) as folder:
        runs = [_run(settings, Path(folder, side.name), workload, side, number) for side in sides]
        found = take_turns(runs, WARM_UP + settings.updates) if has_short_turns else [run.start(None) for run in runs]
    for side, own in zip(sides, found, strict=True):
        lengths = workload.lengths_of(workload.with_warm_up(workload.timed(settings, number, side.is_grouped)))
        if side.runs_in == "peer" and workload.kind == "rm":
            # Its transformers 5 tokenizes a few rows differently, and from then on it trains other weights.
            ours = [sum(sum(row.sequences) for row in batch) for batch in lengths]
            own["losses"] = own["losses"][: common_length(ours, own["tokens"])]
        own["seconds"] = own["seconds"][WARM_UP:]
        own["flops"] = own.get("flops", [side.flops(workload.work, each) for each in lengths])[WARM_UP:]
        print(f"  Round {number + 1}, {side.name}: {sum(own['seconds']):.1f} s", flush=True)
    return dict(zip(sides, found, strict=True))


def _run(settings: Settings, folder: Path, workload: Workload, side: Side, number: int) -> Run:
    folder.mkdir()
    own = replace(settings, scratch=folder)
    batches = workload.write_batches(own, number, side.is_grouped)
    if side.runs_in in ("ours", "release"):
        root = released_source(settings) if side.runs_in == "release" else ROOT
        return Run(partial(time_ours, own, workload, batches, "run", root), RunFolder(folder / "run").metrics)
    task = {"model": workload.model, "kind": workload.kind, "batches": batches, "lr": LR}
    task |= {"checkpointing": side.is_checkpointed, "updates": WARM_UP + settings.updates, "onednn": side == ONEDNN}
    python = trl_python() if side.runs_in == "peer" else sys.executable
    return Run(partial(run_side, own, side.runs_in, task, python), folder / SIDE_PROGRESS)


def _describe(side: Side, runs: Sequence[Figures]) -> None:
    plan = f", planned {max(run['planned_bytes'] for run in runs) / 1e9:.2f} GB" if side == OURS else ""
    print(describe(side.name, runs, _timed(runs).seconds) + plan)


def _compare_rates(side: Side, ours: Sequence[Figures], products: Sequence[Figures]) -> None:
    own, mean = (sum(each.flops) / sum(each.seconds) for each in (_timed(ours), _timed(products)))
    best = max(run["rate"] for run in products)
    print(
        f"Against {side.name}: our {own / 1e9:.0f} GFLOP/s are {own / mean:.0%} of its {mean / 1e9:.0f} "
        f"over the same time, and {own / best:.0%} of its fastest single product's {best / 1e9:.0f}"
    )


def _judge(workload: Workload, side: Side, ours: Sequence[Figures], theirs: Sequence[Figures]) -> None:
    ratio, low, high = speedup(_timed(ours), _timed(theirs), is_paired=not side.is_grouped)
    print(
        f"Against {side.name}: {ratio:.2f} times as fast (95% interval {low:.2f} to {high:.2f}); FLOPs "
        f"{sum(_timed(theirs).flops) / sum(_timed(ours).flops):.2f} on these rows, and "
        f"{_all_flops(workload, side) / _all_flops(workload, OURS):.2f} on all {len(workload.rows):,}",
        flush=True,
    )


def _timed(runs: Sequence[Figures]) -> Timed:
    return Timed(*([each for run in runs for each in run[key]] for key in ("seconds", "flops")))


def _all_flops(workload: Workload, side: Side) -> float:
    return sum(side.flops(workload.work, batch) for batch in workload.lengths_of(workload.all_batches(side.is_grouped)))


def _check_losses(settings: Settings, workload: Workload, sides: Sequence[Side]) -> None:
    """Trains a few updates in fp32, where a fault shows. In bf16, two right sides drift apart by rounding alone."""
    if not sides:
        return
    print("Checking the losses in fp32", flush=True)
    short = replace(settings, precision="fp32", rounds=1, updates=CHECKED_UPDATES)
    found = _round(short, workload, [OURS, *sides], 0, has_short_turns=False)
    for side in sides:
        pairs = list(zip(found[OURS]["losses"], found[side]["losses"], strict=False))
        difference = max((abs(one - other) for one, other in pairs), default=math.inf)
        print(f"In {len(pairs)} updates, the losses of {side.name} differ from ours by at most {difference:.1e}.")
        if difference > LOSS_TOLERANCE["fp32"]:
            raise SystemExit(f"{side.name} does not compute the same losses: {pairs}")
