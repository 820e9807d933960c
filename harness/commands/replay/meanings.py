"""What a file says, for those whose bytes can differ between two runs that computed the same thing."""

import json
import re
from pathlib import PurePosixPath
from typing import Any

from core.protocol.checkpoint import CheckpointState
from harness.receipts.statement import Receipt

REWORDED = ("*/README.md",)
"""The files whose bytes are known to differ between releases. Add one here when a change makes it so."""
NAME_THEIR_INPUTS = ("*/README.md", "adapter/adapter_config.json", "eval_scores.jsonl")
"""The files whose bytes differ if the same inputs are given under other names."""


def meaning(name: str, content: bytes, receipt: Receipt) -> object:
    """Raises ValueError if the content is malformed. `receipt` is that of the run that wrote the file."""
    path = PurePosixPath(name)
    if path.name == "README.md":
        return _figures_of_card(content.decode())
    if path.name == "state.json":
        state = CheckpointState.model_validate_json(content)
        updates = {role: count for role, count in state.updates.items() if count != state.step}
        return state.model_copy(update={"updates": updates, "shard_bytes": None})
    if name == "eval_scores.jsonl":
        files = [*(receipt.inputs_in("data/eval") or receipt.inputs_in("data/train"))]
        rows = map(_json_object, content.splitlines())
        for data_set in receipt.recipe.data.mix:
            own = receipt.inputs_in(f"data/{data_set}.eval") or receipt.inputs_in(f"data/{data_set}.train")
            files += (f"{data_set}: {each}" for each in own)
        return [row | {"file": files.index(row.get("file", ""))} for row in rows]
    if path.name == "adapter_config.json":
        base = receipt.recipe.model
        named = {"base_model_name_or_path": base.source, "revision": base.revision}
        return {key: value for key, value in _json_object(content).items() if key not in named or value != named[key]}
    return json.loads(content) if path.suffix == ".json" else content


def _figures_of_card(text: str) -> list[str]:
    """Returns a model card's tags, and the numbers in its description: the updates, precision and held-out result."""
    description = re.sub(r"^base_model: .*|`.*?`", "", text.partition("\n## Use")[0], flags=re.MULTILINE)
    return re.findall(r"^- .*|\d+(?:\.\d+)?", description, flags=re.MULTILINE)


def _json_object(content: bytes) -> dict[str, Any]:
    if not isinstance(parsed := json.loads(content), dict):
        raise ValueError("not a JSON object")
    return parsed
