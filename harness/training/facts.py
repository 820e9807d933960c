"""Puts what is known of the host, the devices and the data in the receipt's terms."""

import os
import platform
import re
from collections import Counter
from pathlib import Path
from typing import Any

from core import __version__
from core.base.hashing import sha256_of_file
from core.protocol.job import SPLITS, Observation, Preparation
from core.protocol.run_folder import RunFolder
from core.recipe.schema import Recipe
from harness.data.row_store import StagedData
from harness.data.tokenization import WARNINGS, problems_of
from harness.data.usable_rows import left_out
from harness.gpus.reservation import Reservation
from harness.host.paths import RUNTIME_LOCK
from harness.host.source import StagedSource, git_state


def describe_host() -> dict[str, Any]:
    described = Path("/proc/cpuinfo").read_text()
    model = re.search(r"^model name\s*: (.*)$", described, re.MULTILINE)
    return {
        "cpu": model[1] if model else platform.machine(),
        # Virtual machines give processors of different generations one name, and kernels go by these.
        "instructions": " ".join(sorted(set(re.findall(r"\b(?:avx2|avx512f|avx512_bf16|amx_bf16)\b", described)))),
        "cores": len(os.sched_getaffinity(0)),
        "kernel": platform.release(),
    }


def describe_source(source: StagedSource) -> dict[str, Any]:
    return {"version": __version__, "sha256": source.sha256, **git_state(), "lock_sha256": sha256_of_file(RUNTIME_LOCK)}


def describe_devices(reservation: Reservation, ranks: int) -> dict[str, Any]:
    gpus = [
        {
            "index": gpu.index,
            "uuid": gpu.uuid,
            "name": gpu.name,
            "memory_bytes": gpu.memory_bytes,
            "energy_joules": None,
        }
        for gpu in reservation.gpus
    ]
    return {"ranks": ranks, "driver": reservation.driver, "gpus": gpus}


def describe_data(staged: StagedData, preparation: Preparation, recipe: Recipe) -> dict[str, Any]:
    described: dict[str, Any] = {"schemas": staged.schemas, "max_length": preparation.max_length}
    for split in SPLITS:
        problems = problems_of(split, staged, preparation)
        causes = Counter(each.cause for each in problems)
        described[split] = {
            **staged.splits[split].counts.model_dump(),
            **preparation.splits[split].counts.model_dump(),
            "broken": causes["broken"],
            "dropped": dict(left_out(problems, recipe)),
            "warnings": {cause: causes[cause] for cause in WARNINGS if causes[cause]},
        }
    return described


def observations(run: RunFolder) -> list[dict[str, Any]]:
    found = sorted(map(Observation.read, run.observations.glob("*.json")), key=lambda each: each.rank)
    return [each.model_dump(mode="json", exclude={"format_version"}) for each in found]
