"""Converts an exported LLaVA scorer to the layout that Safe RLHF-V's code loads."""

import json
import shutil
from pathlib import Path
from typing import Any

from safetensors import safe_open

from core.architectures.scorer_layouts import HEAD_FILE, SAFE_RLHF_V_HEAD, SAFE_RLHF_V_PREFIX
from core.base.documents import read_json_object
from core.base.errors import BadInput
from core.protocol.export import METADATA_FILE, ExportMetadata
from core.protocol.run_folder import RunFolder

INDEX = "model.safetensors.index.json"
CHUNK_BYTES = 1 << 24
HEAD_PREFIX = SAFE_RLHF_V_HEAD.removesuffix("weight")


def write_safe_rlhf_v(source: Path, target: Path) -> None:
    head = safe_open(source / HEAD_FILE, "numpy").keys()
    if "bias" in head and ExportMetadata.read(source / METADATA_FILE).kind == "cm":
        raise BadInput(
            "this cost model's head has a bias, and Safe RLHF-V's has none, so its costs would have other signs.",
            "Use --format transformers.",
        )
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
        header = _join(target / shard.name, [shard, *([source / HEAD_FILE] if shard == shards[-1] else [])])
        weight_map |= dict.fromkeys(header, shard.name)
        size += max(each["data_offsets"][1] for each in header.values())
    if len(shards) > 1:
        (target / INDEX).write_text(
            json.dumps({"metadata": {"total_size": size}, "weight_map": weight_map}, indent=2) + "\n"
        )


def _join(target: Path, sources: list[Path]) -> dict[str, Any]:
    """Concatenates safetensors files under Safe RLHF-V's tensor names, and returns the new header.

    A file is the length of a JSON header, the header, and then the tensors' bytes. They are streamed, because the
    safetensors library would hold a 5 GB shard in memory twice.
    """
    header, starts, offset = {}, [], 0
    for path in sources:
        with path.open("rb") as file:
            own = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            starts.append(file.tell())
        own.pop("__metadata__", None)
        for name, tensor in own.items():
            moved = tensor | {"data_offsets": [offset + each for each in tensor["data_offsets"]]}
            header[(HEAD_PREFIX if path.name == HEAD_FILE else SAFE_RLHF_V_PREFIX) + name] = moved
        offset += path.stat().st_size - starts[-1]
    encoded = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
    encoded += b" " * (-len(encoded) % 8)
    with target.open("wb") as joined:
        joined.write(len(encoded).to_bytes(8, "little") + encoded)
        for path, start in zip(sources, starts, strict=True):
            with path.open("rb") as file:
                file.seek(start)
                shutil.copyfileobj(file, joined, CHUNK_BYTES)
    return header
