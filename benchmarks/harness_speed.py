"""The harness's own work: quick answers, hashing and archives."""

import filecmp
import os
import statistics
import subprocess
import time
from pathlib import Path

from benchmarks.measuring import Settings, scorewright
from core.base.hashing import sha256_of_files

ANSWERS = {
    "--help": (["--help"], 0),
    "a bad recipe key": (["train", "rm", "train.epoch=1"], 2),
    "a missing file": (["train", "rm", "data.train=missing.jsonl"], 2),
    "too few GPUs": (["train", "rm", "--gpus", "99"], 3),
}


def answers(settings: Settings) -> None:
    for name, (arguments, exit_code) in ANSWERS.items():
        seconds = statistics.median(scorewright(*arguments, exit_code=exit_code).seconds for _ in range(5))
        print(f"{name}: {seconds:.2f} s (median of 5)")


def two_files_of_1_gb(folder: Path) -> dict[str, Path]:
    folder.mkdir()
    for name in "ab":
        with (folder / name).open("wb") as file:
            file.writelines(os.urandom(10**6) for _ in range(1000))
    return {name: folder / name for name in "ab"}


def hashing(settings: Settings) -> None:
    files = two_files_of_1_gb(settings.scratch / "shards")
    for chosen in ({"a": files["a"]}, files):
        ours, theirs = [], []
        for _ in range(5):
            started = time.perf_counter()
            digests = sha256_of_files(chosen)
            ours.append(time.perf_counter() - started)
            said = [
                subprocess.check_output(["openssl", "dgst", "-sha256", path], text=True) for path in chosen.values()
            ]
            theirs.append(time.perf_counter() - started - ours[-1])
            if [line.split()[-1] for line in said] != list(digests.values()):
                raise SystemExit("the hashes differ")
        rates = (len(chosen) / statistics.median(each) for each in (ours, theirs))
        print("{} of 1 GB, in the page cache: {:.2f} GB/s, and openssl {:.2f} GB/s".format(len(chosen), *rates))


def archives(settings: Settings) -> None:
    folder = settings.scratch
    names = list(two_files_of_1_gb(folder / "source"))
    for action, source, target in (("pack", "source", "parts"), ("restore", "parts", "copy")):
        done = scorewright("archive", action, folder / source, "--out", folder / target)
        print(f"archive {action} of 2 GB: {done.seconds:.1f} s, peak memory {done.peak_bytes / 1e6:.0f} MB")
    if filecmp.cmpfiles(folder / "source", folder / "copy", names, shallow=False)[0] != names:
        raise SystemExit("the restored folder differs")
    print("The restored folder is byte-identical")
