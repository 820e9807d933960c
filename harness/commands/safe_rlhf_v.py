"""Converts an exported LLaVA scorer to the layout that Safe RLHF-V's code loads."""

import json
import shutil
from pathlib import Path

from safetensors import TensorSpec, deserialize, serialize_file

from core.architectures.scorer_layouts import HEAD_FILE, SAFE_RLHF_V_HEAD, SAFE_RLHF_V_PREFIX
from core.base.documents import read_json_object
from core.protocol.run_folder import RunFolder

INDEX = "model.safetensors.index.json"
DTYPES = {"F32": "float32", "BF16": "bfloat16"}
"""Maps the dtype names that safetensors reports when reading to those that it expects when writing."""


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
