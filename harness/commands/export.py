"""`scorewright export`: copies a verified model, or converts it to Safe RLHF-V's layout. It needs no torch."""

import secrets
import shutil
from pathlib import Path
from typing import Literal

from core.architectures.scorer_layouts import HEAD_FILE
from core.architectures.stack_choice import why_newer_stack
from core.base.documents import read_json_object
from core.base.errors import BadInput, listing
from core.base.file_guard import FileGuard
from harness.commands.safe_rlhf_v import write_safe_rlhf_v
from harness.inputs.model import model_folder
from harness.provenance.run_index import find_receipt_folder
from harness.provenance.verification import Verification
from harness.provenance.verify import export_files

Format = Literal["safe-rlhf-v", "transformers", "peft"]


def export(given: Path, format: Format, out: Path) -> None:
    run = find_receipt_folder(given)
    source = run.adapter if format == "peft" else model_folder(run.root)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise BadInput(f"{out} already exists, and is never overwritten.", "Name another folder with --out.")
    if out.resolve().is_relative_to(source):
        raise BadInput(f"{out} is inside the folder being exported.", "Name another folder with --out.")
    if not source.is_dir():
        raise BadInput(f"{given} has no adapter/.", "Only a run with lora.rank has one.")
    is_vision_scorer = (source / HEAD_FILE).exists()
    if format == "safe-rlhf-v" and not (
        is_vision_scorer and read_json_object(source / "config.json")["model_type"] == "llava"
    ):
        raise BadInput(
            "Safe RLHF-V's layout is for LLaVA reward and cost models.",
            "This model loads in plain transformers: use --format transformers.",
        )
    if format == "safe-rlhf-v" and why_newer_stack(read_json_object(source / "config.json")):
        raise BadInput(
            "this model's config is for transformers 5, and Safe RLHF-V's code would misread it.",
            "Train it with model.stack=transformers-4.48, or use --format transformers.",
        )
    files, found = export_files(run, "adapter" if format == "peft" else "model"), Verification()
    found.compare(files)
    if damage := found.sentences():
        raise BadInput(f"the run does not match its receipt.\n{listing(damage)}", "Restore it from a good copy.")

    temporary = out.absolute().with_name(f".{out.absolute().name}.{secrets.token_hex(4)}")
    try:
        with FileGuard(dict(files.values())):
            if format == "safe-rlhf-v":
                temporary.mkdir(parents=True)
                write_safe_rlhf_v(source, temporary)
            else:
                shutil.copytree(source, temporary)
        temporary.rename(out)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)
