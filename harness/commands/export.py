"""`scorewright export`: copies a verified model, or converts it to Safe RLHF-V's layout. It needs no torch."""

import json
import shutil
from pathlib import Path
from typing import Any, Literal

from safetensors import safe_open

from core.architectures.scorer_layouts import HEAD_FILE, SAFE_RLHF_V_HEAD, SAFE_RLHF_V_PREFIX
from core.architectures.table import why_newer_stack
from core.base.documents import read_json_object
from core.base.errors import BadInput, listing
from core.base.hashing import FileGuard, sha256_of_files
from core.stored.checkpoint import folder_of
from core.stored.export import METADATA_FILE, ExportMetadata
from core.stored.run_folder import RunFolder
from harness.host.folders import refuse_used, staged
from harness.inputs.run_models import (
    CONVERSION_FILE,
    Conversion,
    checkpoint_named,
    lineage_of,
    model_folder,
    policy_named,
)
from harness.launch.options import DeviceOptions
from harness.launch.session import open_session
from harness.provenance.checkpoint_models import adapter_of, model_of
from harness.provenance.runs import find_receipt_folder
from harness.provenance.verify import Expected, Verification, export_files
from harness.receipts.measurements import read_history, step_of_best_model
from harness.receipts.statement import Receipt
from harness.report.reporter import Reporter
from harness.report.terminal import short_path

INDEX = "model.safetensors.index.json"
CHUNK_BYTES = 1 << 24
HEAD_PREFIX = SAFE_RLHF_V_HEAD.removesuffix("weight")
ExportFormat = Literal["safe-rlhf-v", "transformers", "peft"]


def write_safe_rlhf_v(source: Path, target: Path) -> None:
    """Converts an exported LLaVA scorer to the layout that Safe RLHF-V's code loads."""
    head = safe_open(source / HEAD_FILE, "numpy").keys()
    if "bias" in head and ExportMetadata.read(source / METADATA_FILE).kind.higher_is_worse:
        raise BadInput(
            "this cost model's head has a bias, and Safe RLHF-V's has none, so its costs would have other signs.",
            "Use --format transformers.",
            cause="head_has_bias",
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


def base_named_by(override: str | None) -> str | None:
    if override and not override.startswith("model.base="):
        raise BadInput(f"`export` takes one model, and {override} is not model.base=PATH.", cause="several_models")
    return override and override.partition("=")[2]


def export(
    given: Path, format: ExportFormat, out: Path, base: str | None, devices: DeviceOptions, reporter: Reporter
) -> None:
    refuse_used(out)
    source, files = _source_of(given, format == "peft", base, devices, reporter)
    if out.resolve().is_relative_to(source):
        raise BadInput(
            f"{out} is inside the folder being exported.", "Name another folder with --out.", cause="out_inside_source"
        )
    is_vision_scorer = (source / HEAD_FILE).exists()
    if format == "safe-rlhf-v" and not (
        is_vision_scorer and read_json_object(source / "config.json")["model_type"] == "llava"
    ):
        raise BadInput(
            "Safe RLHF-V's layout is for LLaVA reward and cost models.",
            "This model loads in plain transformers: use --format transformers.",
            cause="not_llava_scorer",
        )
    if format == "safe-rlhf-v" and why_newer_stack(read_json_object(source / "config.json")):
        raise BadInput(
            "this model was saved by transformers 5, and Safe RLHF-V's code is for transformers 4.",
            "Train it with model.stack=transformers-4.48, or use --format transformers.",
            cause="newer_stack",
        )
    found = Verification()
    found.compare(files)
    if damage := found.sentences():
        raise BadInput(
            f"the run does not match its receipt.\n{listing(damage)}",
            "Restore it from a good copy.",
            cause="changed_output",
        )

    with staged(out) as folder, FileGuard(dict(files[name] for name in found.checked)):
        if format == "safe-rlhf-v":
            write_safe_rlhf_v(source, folder)
        else:
            shutil.copytree(source, folder, dirs_exist_ok=True)
            shutil.copymode(folder.parent, folder)  # a read-only folder could not be moved into place
    if ExportMetadata.read(source / METADATA_FILE).merged_in_fp32:
        reporter.note("warning: load it in fp32. It holds a LoRA update that bf16 weights would round away.")


def _source_of(
    given: Path, wants_adapter: bool, base: str | None, devices: DeviceOptions, reporter: Reporter
) -> tuple[Path, Expected]:
    """Returns the folder to export, and the hashes that its files must have."""
    if checkpoint := checkpoint_named(given):
        with open_session() as session:
            given = model_of(*checkpoint, base, devices, session)
    elif base:
        raise BadInput(
            f"model.base is set, and {given} is not a checkpoint.", "Leave it out.", cause="not_a_checkpoint"
        )
    no_adapter = BadInput(
        f"{given} has no adapter.",
        "Only the end and the checkpoints of a run with lora.rank have one.",
        cause="no_adapter",
    )
    if not (lineage := lineage_of(given)).step_of:
        run = find_receipt_folder(given)
        if Path(policy_named(str(run.root), reporter)) == run.best_model:
            return _source_of(_best_of(run, wants_adapter), wants_adapter, None, devices, reporter)
        if wants_adapter and not run.adapter.is_dir():
            raise no_adapter
        source = run.adapter if wants_adapter else model_folder(run.root)
        return source, export_files(run, "adapter" if wants_adapter else "model")
    source, hashes = given.resolve(), lineage.hashes
    if wants_adapter:
        if not (source := adapter_of(source)).is_dir():
            raise no_adapter
        hashes = Conversion.read(given / CONVERSION_FILE).adapter_files
    elif not hashes:
        reporter.note("warning: the run has not ended, so its receipt has no hashes to check this model against.")
        hashes = sha256_of_files({path.name: path for path in source.iterdir()})
    return source, {f"{source.name}/{name}": (source / name, digest) for name, digest in hashes.items()}


def _best_of(run: RunFolder, wants_adapter: bool) -> Path:
    """best-model/ has its adapter merged in, so the adapter comes from that step's checkpoint."""
    if not (wants_adapter and run.adapter.is_dir()):
        return run.best_model
    step = step_of_best_model(Receipt.read(run.receipt), read_history(run)) or 0
    if not (checkpoint := folder_of(run.checkpoints, step)).is_dir():
        raise BadInput(
            f"the adapter of step {step:,} was not kept, and {short_path(run.adapter)} is over the cost limit.",
            "Use --format transformers, which has the adapter merged in.",
            cause="adapter_not_kept",
        )
    return checkpoint
