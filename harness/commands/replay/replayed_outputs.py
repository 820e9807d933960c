"""The outputs that a replay wrote, gathered from the scratch folders of its segments."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from core.base.documents import document_text, read_json_object
from core.base.hashing import sha256_of_files
from core.protocol.checkpoint import MANIFEST, STATE, CheckpointManifest, checkpoint_steps, folder_of
from core.protocol.run_folder import RunFolder
from harness.commands.replay import output_rules as rules
from harness.commands.replay.segments import Segment
from harness.host.source_archive import files_under
from harness.receipts.statement import Receipt


@dataclass(frozen=True)
class Output:
    sha256: str
    place: Path | bytes | None = None
    """Its file or its content. A checkpoint's shard has neither, as it may only have been hashed."""

    @classmethod
    def of_text(cls, text: str) -> "Output":
        return cls(hashlib.sha256(text.encode()).hexdigest(), text.encode())

    def content(self) -> bytes | None:
        return self.place.read_bytes() if isinstance(self.place, Path) else self.place


class ReplayedOutputs:
    def __init__(self, segments: list[tuple[Segment, RunFolder]]) -> None:
        self.receipt = Receipt.read(segments[-1][1].receipt)
        self._checkpoints: dict[int, Path] = {}
        paths: dict[str, Path] = {}
        for segment, run in segments:
            for step in checkpoint_steps(run.checkpoints):
                if segment.start_step < step <= segment.last_step:
                    self._checkpoints[step] = folder_of(run.checkpoints, step)
            skipped = (*rules.SCRATCH, *rules.UNREPEATABLE, "checkpoints/*", "source/*", "metrics.jsonl", "recipe.yaml")
            own = {name: path for name, path in files_under(run.root).items() if not rules.matches(name, skipped)}
            groups = set(map(rules.group_of, own))
            paths = {name: path for name, path in paths.items() if rules.group_of(name) not in groups} | own
        self.files = {name: Output(digest, paths[name]) for name, digest in sha256_of_files(paths).items()}
        self._evaluation = paths.get("eval.json")
        evaluated = [run for _, run in segments if run.evaluation.exists()]
        self.metrics = (Receipt.read(evaluated[-1].receipt).record.metrics or {}) if evaluated else {}
        """The last evaluation, as the source that replayed puts it in a receipt."""

    def checkpoint(self, step: int, invocation: str, held_state: bytes | None) -> dict[str, Output]:
        """Returns the files that the run's checkpoint of this step must have, or none if the replay has no such one.

        They differ from the replay's own by the run's id. Also, a run may save a step before or after evaluating it.
        """
        if (folder := self._checkpoints.get(step)) is None:
            return {}
        state, manifest = read_json_object(folder / STATE), read_json_object(folder / MANIFEST)
        state["run"] = invocation
        history = read_json_object(self._evaluation)["history"] if self._evaluation else []
        own = [each for each in history if each["step"] == step] if _has_evaluation_of(held_state, step) else []
        state["evaluations"] = [*(each for each in state["evaluations"] if each["step"] < step), *own]
        files = {name: Output(digest) for name, digest in CheckpointManifest.model_validate(manifest).files.items()}
        files[STATE] = Output.of_text(document_text(state))
        # The held state.json is compared by itself.
        manifest["files"][STATE] = hashlib.sha256(held_state).hexdigest() if held_state else files[STATE].sha256
        files[MANIFEST] = Output.of_text(document_text(manifest))
        return {f"checkpoints/{folder.name}/{name}": output for name, output in files.items()}


def _has_evaluation_of(state: bytes | None, step: int) -> bool:
    try:
        return bool(json.loads(state or b"")["evaluations"][-1]["step"] == step)
    except (ValueError, LookupError, TypeError):
        return False
