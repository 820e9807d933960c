"""`scorewright export`. Safetensors' layout is simple enough to rename in, so it needs no torch."""

import json
import secrets
import shutil
from pathlib import Path
from typing import Any, Literal

from core.architectures.scorer_layouts import HEAD_FILE, SAFE_RLHF_V_HEAD, SAFE_RLHF_V_PREFIX
from core.base.documents import read_json_object
from core.base.errors import BadInput, listing
from core.protocol.run_folder import RunFolder
from harness.inputs.model import model_folder
from harness.provenance.verify import find_receipted, output_differences

Format = Literal["safe-rlhf-v", "transformers", "peft"]
INDEX = "model.safetensors.index.json"
CHUNK = 1 << 24


def export(given: Path, format: Format, out: Path) -> None:
    run = find_receipted(given)
    source = run.adapter if format == "peft" else model_folder(run.root)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise BadInput(f"{out} already exists, and is never overwritten.", "Name another folder with --out.")
    if out.resolve().is_relative_to(source):
        raise BadInput(f"{out} is inside the folder that is exported.", "Name another folder with --out.")
    if not source.is_dir():
        raise BadInput(f"{given} has no adapter/.", "Only a run with lora.rank has one.")
    is_vision_scorer = (source / HEAD_FILE).exists()
    if format == "safe-rlhf-v" and not (
        is_vision_scorer and read_json_object(source / "config.json")["model_type"] == "llava"
    ):
        raise BadInput(
            "Safe RLHF-V's layout is for LLaVA reward and cost models.", "This one loads in plain transformers."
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
    ours = RunFolder(source)
    shards = sorted(source.glob("model*.safetensors"))
    for path in set(source.iterdir()) - {
        *shards,
        source / HEAD_FILE,
        source / INDEX,
        source / "README.md",
        ours.envelope,
    }:
        # The receipt is of the files that these were made from.
        shutil.copyfile(path, target / (f"source-{path.name}" if path == ours.receipt else path.name))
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
    """A file is the length of a JSON header, the header, and then the tensors' bytes."""
    header, starts, offset = {}, [], 0
    for path in sources:
        with path.open("rb") as file:
            own = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            starts.append(file.tell())
        own.pop("__metadata__", None)
        for name, tensor in own.items():
            moved = tensor | {"data_offsets": [offset + each for each in tensor["data_offsets"]]}
            header[SAFE_RLHF_V_HEAD if path.name == HEAD_FILE else SAFE_RLHF_V_PREFIX + name] = moved
        offset += path.stat().st_size - starts[-1]
    encoded = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
    encoded += b" " * (-len(encoded) % 8)
    with target.open("wb") as joined:
        joined.write(len(encoded).to_bytes(8, "little") + encoded)
        for path, start in zip(sources, starts, strict=True):
            with path.open("rb") as file:
                file.seek(start)
                shutil.copyfileobj(file, joined, CHUNK)
    return header
