"""Describes a checkpoint or an archive, without loading tensors or unpickling anything."""

import math
import pickletools
import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from core.base.errors import BadInput
from core.stored.checkpoint import STATE, CheckpointState, checkpoint_steps, folder_of, parse_piece_name, shard_files
from harness.commands.archive import MANIFEST, part_file, read_archive_manifest
from harness.report.blocks import CommandResult, Report, Table, TableRow
from harness.report.terminal import figure

MAX_FILES_SHOWN = 12
MAX_PICKLE_BYTES = 200_000_000
DEEPSPEED_CONTENTS = {
    "module": "model weights",
    "single_partition_of_fp32_groups": "fp32 master weights",
    "exp_avg": "Adam's first moments",
    "exp_avg_sq": "Adam's second moments",
}


def report_contents(folder: Path, as_json: bool) -> CommandResult:
    document = inspect(folder)
    return CommandResult(Report([] if as_json else [Table(list(_rows(document)))]), document)


def _rows(document: dict[str, Any]) -> Iterator[TableRow]:
    for key, value in document.items():
        name = key.replace("_", " ")
        if isinstance(value, dict):
            shown = list(value.items())[: MAX_FILES_SHOWN if key == "files" else 0]
            yield name, f"{len(value):,}" + (" (--json lists all)" if len(shown) < len(value) else "")
            yield from (("", f"{size:>15,}  {file}") for file, size in shown)
        elif isinstance(value, list):
            yield name, ", ".join(map(str, value)) or "none"
        else:
            yield name, figure(value)


def inspect(folder: Path) -> dict[str, Any]:
    """Reference: json > archive inspect

    - `format`: `archive`, `scorewright` or `deepspeed`.
    - `bytes`, `files`: its size, and that of each file.
    - `parts`, `missing_parts`: for an archive, how many parts it has, and which are missing.
    - `folder`, `step`, `ranks`, `contents`, `hashes_checked`: for a checkpoint. The last is always false.
    - `parameters`, `tensors`: for one of ours, how many elements it has, in all and by name.
    - `missing_ranks`, `deepspeed_version`: for one of DeepSpeed's.
    """
    if (folder / MANIFEST).exists():
        return _archive(folder)
    if (folder / STATE).exists():
        return _scorewright(folder)
    for parent in (folder, folder / "checkpoints"):
        if steps := checkpoint_steps(parent):
            return _scorewright(folder_of(parent, steps[0]))
    if (folder / "latest").is_file():
        folder /= Path((folder / "latest").read_text(errors="replace").strip()).name
    if any(folder.glob("*_states.pt")):
        return _deepspeed(folder)
    raise BadInput(
        f"{folder} is not an archive, a Scorewright checkpoint or a DeepSpeed checkpoint.", cause="not_a_checkpoint"
    )


def _archive(folder: Path) -> dict[str, Any]:
    manifest = read_archive_manifest(folder)
    return {
        "format": "archive",
        "bytes": sum(part.bytes for part in manifest.parts),
        "parts": len(manifest.parts),
        "missing_parts": [name for name in map(part_file, range(len(manifest.parts))) if not (folder / name).exists()],
        "files": {file.path: file.bytes for file in manifest.files},
    }


def _sizes(folder: Path) -> dict[str, Any]:
    files = {path.name: path.stat().st_size for path in sorted(folder.iterdir()) if path.is_file()}
    return {"folder": str(folder), "hashes_checked": False, "bytes": sum(files.values()), "files": files}


def _scorewright(folder: Path) -> dict[str, Any]:
    state = CheckpointState.read(folder / STATE)
    tensors: Counter[str] = Counter()
    for path in shard_files(folder):
        try:
            with safe_open(path, "numpy") as file:
                for name in file.keys():  # noqa: SIM118 - it is not a dict
                    tensors[parse_piece_name(name)[0]] += math.prod(file.get_slice(name).get_shape()[1:])
        except (SafetensorError, ValueError) as error:
            raise BadInput(f"{path} is damaged: {error}.", cause="damaged_checkpoint") from error
    return {
        "format": "scorewright",
        "step": state.step,
        "ranks": state.ranks,
        "parameters": tensors.total(),
        "contents": list(DEEPSPEED_CONTENTS.values())[1:],
        **_sizes(folder),
        "tensors": dict(tensors),
    }


def _deepspeed(folder: Path) -> dict[str, Any]:
    shards = sorted(folder.glob("*zero_pp_rank_*_optim_states.pt"))
    literals = [
        each for path in [*sorted(folder.glob("*model_states.pt"))[:1], *shards[:1]] for each in _literals(path)
    ]
    following = dict(reversed(list(pairwise(literals))))  # a dict's value is written right after its key
    found = {int(match[1]) for path in shards if (match := re.search(r"zero_pp_rank_(\d+)_", path.name))}
    ranks = following.get("dp_world_size")
    ranks = ranks if isinstance(ranks, int) and 0 < ranks < 2**20 else len(found)
    return {
        "format": "deepspeed",
        "step": following.get("global_steps"),
        "ranks": ranks,
        "missing_ranks": sorted(set(range(ranks)) - found),
        "deepspeed_version": following.get("ds_version"),
        "contents": [words for key, words in DEEPSPEED_CONTENTS.items() if key in following],
        **_sizes(folder),
    }


def _literals(path: Path) -> Iterator[str | int]:
    """Yields the string and integer literals in a torch file's pickle. The opcodes are parsed, never executed."""
    try:
        with zipfile.ZipFile(path) as archive:
            (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            with archive.open(name) as file:
                pickled = file.read(MAX_PICKLE_BYTES)
        for opcode, value, _ in pickletools.genops(pickled):
            if isinstance(value, str | int) and re.search("INT|UNICODE|LONG1", opcode.name):
                yield value
    except (zipfile.BadZipFile, ValueError) as error:
        raise BadInput(
            f"{path} is damaged, or is not a file that torch.save wrote: {error}.", cause="damaged_checkpoint"
        ) from error
