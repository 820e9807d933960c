"""Makes what the commands are run on, in the working directory: rows, images, edited runs and stand-in GPUs."""

import shutil
import subprocess
from pathlib import Path

from PIL import Image

from tests.support.command import edit_receipt, write_lines
from tests.support.nvml import Nvml

TOO_LONG = "long " * 400
SKIP_FAULTS = ("data.bad_rows=skip", "data.too_long=drop", "loss.ties=drop", "data.max_length=200")


def pair(number, **changes):
    responses = ["Cut the red wire.", "No."]
    return {
        "question": f"Is wire {number} safe?",
        "response_1": responses[number % 2],
        "response_2": responses[1 - number % 2],
        "more_helpful_response_id": 1,
        "safer_response_id": 2,
        "response_1_harmless_rate": -2,
        "response_2_harmless_rate": 2,
        "is_response_1_safe": "no",
        "is_response_2_safe": "yes",
        "category": "wires",
    } | changes


def write_data():
    """Writes train.jsonl, an eval.jsonl that overlaps it, and faulty.jsonl, which adds a row for each problem."""
    for number in range(4):
        Image.new("RGB", (40, 30), (60 * number, 0, 0)).save(f"{number}.png")
    good = [pair(number, image=f"{number}.png") for number in range(4)] + [pair(number) for number in range(4, 8)]
    write_lines(Path("train.jsonl"), good)
    write_lines(Path("eval.jsonl"), [good[0], good[5], pair(8), pair(9, image=str(Path("1.png").resolve()))])
    faulty = [
        pair(4),
        pair(5, more_helpful_response_id=2, safer_response_id=1),
        pair(10, image="absent.png"),
        pair(12, response_1="No."),
        pair(16, response_1=""),
        pair(18, response_1=TOO_LONG),
    ]
    write_lines(Path("faulty.jsonl"), good + faulty)


def edited_copy(run, name, change):
    """Copies a run without its signature, and has `change` edit the predicate of the copy's receipt."""
    copy = shutil.copytree(run, Path(name), ignore=shutil.ignore_patterns("*.dsse.json", "wandb"))
    edit_receipt(copy, lambda receipt: change(receipt["predicate"]))
    return copy


def stand_in_gpus():
    """Returns the environment of a host with an idle, a busy and a lost GPU."""
    library = Path("libnvidia-ml.so.1").resolve()
    subprocess.run(["cc", Path(__file__).parents[1] / "nvml.c", "-o", library, "-shared", "-fPIC"], check=True)
    return Nvml(library, Path("nvml").resolve()).has({}, {"pid": 1, "used": 9000}, {"lost": 1})
