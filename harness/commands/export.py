"""`scorewright export`: copies a verified model, or converts it to Safe RLHF-V's layout. It needs no torch."""

import json
import secrets
import shutil
from pathlib import Path
from typing import Literal

from safetensors import TensorSpec, deserialize, serialize_file

from core.architectures.scorer_layouts import HEAD_FILE, SAFE_RLHF_V_HEAD, SAFE_RLHF_V_PREFIX
from core.base.documents import read_json_object
from core.base.errors import BadInput, listing
from core.protocol.run_folder import RunFolder
from harness.inputs.model import model_folder
from harness.provenance.verify import find_receipted, output_differences

Format = Literal["safe-rlhf-v", "transformers", "peft"]
INDEX = "model.safetensors.index.json"
DTYPES = {"F32": "float32", "BF16": "bfloat16"}
"""Maps the dtype names that safetensors reports when reading to those that it expects when writing."""


def export(given: Path, format: Format, out: Path) -> None:
    run = find_receipted(given)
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
    if damage := output_differences(run, "adapter" if format == "peft" else "model"):
        raise BadInput(f"the run does not match its receipt.\n{listing(damage)}", "Restore it from a good copy.")

    temporary = out.absolute().with_name(f".{out.absolute().name}.{secrets.token_hex(4)}")
    try:
        if format == "safe-rlhf-v":
            temporary.mkdir(parents=True)
            write_safe_rlhf_v(source, temporary)
        else:
            shutil.copytree(source, temporary)
        temporary.rename(out)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def write_safe_rlhf_v(source: Path, target: Path) -> None:
    source_run = RunFolder(source)
    shards = sorted(source.glob("model*.safetensors"))
    for path in set(source.iterdir()) - {
        *shards,
        source / HEAD_FILE,
        source / INDEX,
        source / "README.md",
        source_run.envelope,
    }:
        # The receipt describes the source files, not the converted ones, so it is renamed.
        shutil.copyfile(path, target / (f"source-{path.name}" if path == source_run.receipt else path.name))
    config = read_json_object(source / "config.json") | {"architectures": ["AccustomedLlavaRewardModel"]}
    (target / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    weight_map: dict[str, str] = {}
    size = 0
    for shard in shards:
        sizes = _rename_tensors(shard, source / HEAD_FILE if shard == shards[-1] else None, target / shard.name)
        weight_map |= dict.fromkeys(sizes, shard.name)
        size += sum(sizes.values())
    if len(shards) > 1:
        (target / INDEX).write_text(
            json.dumps({"metadata": {"total_size": size}, "weight_map": weight_map}, indent=2) + "\n"
        )


def _rename_tensors(shard: Path, head: Path | None, target: Path) -> dict[str, int]:
    """Writes a shard with Safe RLHF-V's names, and returns each tensor's size. Peak memory is twice the shard."""
    import numpy

    tensors = {SAFE_RLHF_V_PREFIX + name: tensor for name, tensor in deserialize(shard.read_bytes())}
    if head:
        tensors[SAFE_RLHF_V_HEAD] = dict(deserialize(head.read_bytes()))["weight"]
    specs = {
        name: TensorSpec(
            dtype=DTYPES[tensor["dtype"]],
            shape=tensor["shape"],
            data_ptr=numpy.frombuffer(tensor["data"], numpy.uint8).ctypes.data,
            data_len=len(tensor["data"]),
        )
        for name, tensor in tensors.items()
    }
    serialize_file(specs, target, metadata={"format": "pt"})
    shutil.copymode(target.with_name("config.json"), target)  # safetensors makes its files private, whatever the umask
    return {name: len(tensor["data"]) for name, tensor in tensors.items()}
