"""Times the harness's quick answers, and measures an archive's memory. Run by `make bench`."""

import filecmp
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COMMAND = str(Path(sys.executable).with_name("scorewright"))
ANSWERS = {
    "--help": (["--help"], 0),
    "a bad recipe key": (["train", "rm", "train.epoch=1"], 2),
    "a missing file": (["train", "rm", "data.train=missing.jsonl"], 2),
    "too few GPUs": (["train", "rm", "--gpus", "99"], 3),
}
ARCHIVE_BYTES = 2 * 10**9


def measure(arguments, folder, exit_code=0):
    """Seconds, and peak resident bytes."""
    started = time.perf_counter()
    process = subprocess.Popen([COMMAND, *arguments], cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) != exit_code:
        raise SystemExit(f"scorewright {' '.join(arguments)} did not exit with {exit_code}")
    return time.perf_counter() - started, usage.ru_maxrss * 1024


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name, (arguments, exit_code) in ANSWERS.items():
            seconds = statistics.median(measure(arguments, folder, exit_code)[0] for _ in range(5))
            print(f"{name}: {seconds:.2f} s (median of 5)")

        names = ["a", "b"]
        (folder / "source").mkdir()
        for name in names:
            with (folder / "source" / name).open("wb") as file:
                file.writelines(os.urandom(10**6) for _ in range(ARCHIVE_BYTES // len(names) // 10**6))
        for action, source, target in (("pack", "source", "parts"), ("restore", "parts", "copy")):
            seconds, peak = measure(["archive", action, source, "--out", target], folder)
            print(f"archive {action} of {ARCHIVE_BYTES / 1e9:g} GB: {seconds:.1f} s, peak memory {peak / 1e6:.0f} MB")
        if filecmp.cmpfiles(folder / "source", folder / "copy", names, shallow=False)[0] != names:
            raise SystemExit("the restored folder differs")
        print("the restored folder is byte-identical")


if __name__ == "__main__":
    main()
