"""Changes a run's files as a careful forger would, so that the run still verifies."""

import json
import re
import zipfile

from tests.support.command import edit_receipt, lines_of, sha256, write_lines
from tests.support.faults import flip_a_byte


def run_record(receipt):
    return receipt["predicate"]["scorewright_run"]


def legs(receipt):
    return run_record(receipt)["legs"]


def forge_file(run, name):
    """Changes what a file says, keeps it readable, and updates every hash that covers it."""
    path = run / name
    if path.suffix == ".safetensors":
        flip_a_byte(path, 0.99)
    elif path.suffix == ".zip":
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr("harness/added.py", "")
    elif path.suffix == ".jsonl":
        *rows, last = lines_of(path)
        write_lines(path, [*rows, last | ({"scores": [1, 2]} if "scores" in last else {"accuracy": 0.123})])
    elif path.suffix == ".json":
        key = "learning_rate" if path.name == "state.json" else "forged"
        path.write_text(json.dumps(json.loads(path.read_text()) | {key: 0.123}, indent=2) + "\n")
    else:
        forged, count = re.subn(r"(for |max_length: )\d+", r"\g<1>999", path.read_text())
        assert count, f"{name} is a new kind of output"
        path.write_text(forged)
    if name.startswith("checkpoints/") and path.name != "manifest.json":
        manifest = json.loads(path.with_name("manifest.json").read_text())
        manifest["files"][path.name] = sha256(path)
        path.with_name("manifest.json").write_text(json.dumps(manifest, indent=2) + "\n")

    def rehash(receipt):
        for each in receipt["predicate"]["runDetails"]["byproducts"]:
            each["digest"]["sha256"] = sha256(run / each["name"])

    edit_receipt(run, rehash)
