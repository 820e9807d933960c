"""`make bench`."""

import argparse
import importlib
import os
import signal
import subprocess
import tempfile
from importlib.metadata import version
from pathlib import Path

from benchmarks.measuring import PYTHON_5, Settings
from harness.host.machine import cpu_has_bf16
from harness.launch.gpus import survey
from harness.receipts.record import describe_host

PARTS = {
    "llava": "training",
    "qwen": "training",
    "pku": "training",
    "hh": "training",
    "smolvlm": "training",
    "dpo": "training",
    "zero3": "sharding",
    "zero3_memory": "sharding",
    "grpo": "reinforcement",
    "rollouts": "reinforcement",
    "rl_memory": "reinforcement",
    "function": "reinforcement",
    "judge": "judging",
    "audit": "auditing",
    "commands": "commands",
    "start_up": "start_up",
    "profile": "profiling",
    "scoring": "scoring",
    "serving": "serving",
    "data": "data",
    "text": "data",
    "hashing": "harness_speed",
    "answers": "harness_speed",
    "archives": "harness_speed",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench", usage='%(prog)s ARGS="[PART ...] [OPTION ...]"')
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"by default all: {', '.join(PARTS)}")
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="the folder of the public data sets")
    parser.add_argument("--rounds", type=int, default=2, help="alternating runs of each side, each on other rows")
    parser.add_argument("--updates", type=int, default=10, help="timed updates in a run, after the warm-up")
    parser.add_argument(
        "--against", action="append", default=[], metavar="SIDE", help="time only this other side, or command"
    )
    parser.add_argument("--precision", choices=["bf16", "fp32"], help="by default bf16, where the hardware has it")
    given = parser.parse_args()
    if unknown := set(given.parts) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)}")
    for each in (signal.SIGTERM, signal.SIGHUP):  # or the runs that await their turn would stay frozen
        if signal.getsignal(each) != signal.SIG_IGN:  # as under nohup
            signal.signal(each, signal.default_int_handler)
    gpu = next((each for each in survey().gpus if each.state == "idle"), None)
    precision = given.precision or ("bf16" if gpu or cpu_has_bf16() else "fp32")
    host = describe_host().model_dump()
    print(f"On {gpu.name if gpu else 'the CPU'}: {host['cpu']}, {host['cores']} cores, {precision}")
    for part in given.parts or PARTS:
        if part == "qwen" and not version("transformers").startswith("5."):
            options = ["--rounds", given.rounds, "--updates", given.updates, "--precision", precision]
            options += [f"--against={side}" for side in given.against]
            subprocess.run([PYTHON_5, "-m", "benchmarks", part, *map(str, options)], check=True)
            continue
        with tempfile.TemporaryDirectory(prefix="scorewright-bench-") as scratch:
            os.environ["SCOREWRIGHT_CACHE"] = f"{scratch}/cache"
            settings = Settings(
                Path(scratch),
                given.data.resolve(),
                given.rounds,
                given.updates,
                precision,
                min(16, host["cores"]),
                gpu.uuid if gpu else None,
                against=tuple(given.against),
            )
            print(f"\n== {part}", flush=True)
            getattr(importlib.import_module(f"benchmarks.{PARTS[part]}"), part)(settings)


main()
