"""`scorewright gpus` and `doctor`: what this host has, and whether it is ready to train."""

from collections import Counter
from dataclasses import asdict

from core.base.errors import BadInput, NoResources
from core.base.package_versions import locked_versions
from harness.host.machine import free_disk
from harness.host.paths import DEFAULT_STACK, OLDEST_DRIVER, RUNS
from harness.host.pins import built_in_manifests
from harness.launch.gpus import survey
from harness.launch.nvml import Gpu, GpuSurvey
from harness.report.blocks import Block, CommandResult, Report, Table, TableRow, Text
from harness.report.terminal import byte_size, plural
from harness.runtimes.base import Diagnosis
from harness.runtimes.registry import all_runtimes

SMALL_RUN_BYTES = 6e9


def list_gpus(as_json: bool) -> CommandResult:
    """Reference: json > gpus

    It is a list, with these keys for each GPU:

    - `index`, `uuid`, `name`, `memory_bytes`, `capability`: what it is.
    - `state`, `reason`: whether it is `idle`, `busy` or `unknown`, and why.
    """
    found = survey()
    blocks: list[Block] = [Text(f"There are no GPUs here: {found.problem}.")] if found.problem else []
    if not as_json:
        blocks.append(Table(list(map(_gpu_row, found.gpus)), ["GPU", "Name", "Memory", "UUID", "State", "Reason"]))
    return CommandResult(Report(blocks), [asdict(gpu) for gpu in found.gpus])


def _gpu_row(gpu: Gpu) -> TableRow:
    memory = byte_size(gpu.memory_bytes) if gpu.memory_bytes else "?"
    return str(gpu.index), gpu.name or "?", memory, (gpu.uuid or "?")[:12], gpu.state, gpu.reason


def examine_host() -> CommandResult:
    """Reference: json > doctor

    It is a list, with these keys for each finding:

    - `check`, `detail`, `mend`: what was checked, what was found, and what to do.
    - `state`: `ok`; `note`, if some feature is unavailable; or `problem`, if it will stop a run.
    """
    found = survey()
    gpus = found.host if found.gpus else None
    runtime_findings = [finding for runtime in all_runtimes() for finding in runtime.examine(gpus)]
    findings = [_driver(found), *runtime_findings, _disk(), _pins()]
    rows: list[TableRow] = []
    for each in findings:
        rows.append((each.check, each.state, each.detail))
        if each.hint:
            rows.append(("", "", each.hint))
    return CommandResult(
        Report([Table(rows)]),
        [{"check": each.check, "state": each.state, "detail": each.detail, "mend": each.hint} for each in findings],
        NoResources.exit_code if any(each.state == "problem" for each in findings) else 0,
    )


def _driver(found: GpuSurvey) -> Diagnosis:
    if not found.gpus:
        return Diagnosis(
            "driver", "note", f"{found.problem}", f"Only the CPU can train. GPUs need driver {OLDEST_DRIVER} or later."
        )
    states = Counter(gpu.state for gpu in found.gpus)
    detail = f"{found.driver}; GPUs: {', '.join(f'{count} {state}' for state, count in states.items())}"
    if states["unknown"] == len(found.gpus):
        return Diagnosis(
            "driver", "problem", f"{detail}: {found.gpus[0].reason}", "`scorewright gpus` gives each GPU's reason."
        )
    if refusal := next(filter(None, (runtime.driver_refusal(found.host) for runtime in all_runtimes())), None):
        return Diagnosis("driver", "note", f"{detail}; {refusal.problem}", refusal.hint)
    return Diagnosis("driver", "ok", detail)


def _disk() -> Diagnosis:
    free = free_disk(RUNS)
    detail = f"{byte_size(free)} free for {RUNS}/"
    if free < SMALL_RUN_BYTES:
        return Diagnosis("disk", "problem", detail, "Free some space, or put runs elsewhere with --out.")
    return Diagnosis("disk", "ok", f"{detail}; `scorewright plan` says what a run needs")


def _pins() -> Diagnosis:
    try:
        counts = (
            len(locked_versions(DEFAULT_STACK.lock)),
            len(built_in_manifests("models")),
            len(built_in_manifests("data")),
        )
    except (BadInput, OSError, ValueError) as error:
        return Diagnosis("pins", "problem", str(error), "Install Scorewright again, or restore pins/ with git.")
    if counts[0] == 0:
        return Diagnosis("pins", "problem", "the lock file has no package for this platform", "Use Linux on x86-64.")
    return Diagnosis("pins", "ok", ", ".join(map(plural, counts, ("locked package", "model", "data set"))))
