"""Claims a run folder, and writes the harness's own files in it."""

import secrets
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import yaml

from harness.nodes import JOIN_SECONDS, meeting_folder
from harness.reporting import Reporter
from harness.request import Request
from trainer.documents import FORMAT_VERSION, Document, write_atomically
from trainer.errors import BadInput, NoResources
from trainer.recipe.schema import Kind, Recipe
from trainer.recipe.sources import sources_of
from trainer.run_folder import RunFolder

RUNS = Path("runs")
CHOOSE_ANOTHER = "Runs are never overwritten. Name another folder with --out, or leave --out off."


class LocalPaths(Document):
    """local.json: the recipe's inputs as this machine has them."""

    sources: dict[str, str | None]


@dataclass(frozen=True)
class Claim:
    run: RunFolder
    made: list[Path]
    """The folders that were not there before, innermost first."""

    def withdraw(self) -> None:
        """Leaves nothing of a run that was refused, so that the same command can be given again."""
        for path in self.run.root.iterdir():  # it was empty when it was claimed
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        with suppress(OSError):
            for folder in self.made:
                folder.rmdir()


def default_run_folder(kind: Kind) -> Path:
    return RUNS / f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}" / kind


def refuse_existing(root: Path) -> None:
    if (root.is_symlink() and not root.exists()) or (root.exists() and (not root.is_dir() or any(root.iterdir()))):
        raise BadInput(f"{root} already exists.", CHOOSE_ANOTHER)


def claim_run_folder(root: Path, request: Request, reporter: Reporter) -> Claim:
    run = RunFolder(root.resolve(), request.cluster.node_rank)
    made = [folder for folder in (run.root, *run.root.parents) if not folder.exists()]
    try:
        if run.node == 0:
            refuse_existing(root)
        else:
            _await_first_node(run, request, reporter)
        run.work.mkdir(parents=True)  # of two commands that race for one folder, this lets one through
        if request.run_id:
            meeting_folder(run.root, request.run_id).mkdir(parents=True, exist_ok=True)
    except FileExistsError as error:
        raise BadInput(f"{root} is already in use by a node {run.node}.", CHOOSE_ANOTHER) from error
    except OSError as error:
        raise BadInput(f"{root} cannot be made: {error.strerror}.", "Name another folder with --out.") from error
    return Claim(run, made)


def _await_first_node(run: RunFolder, request: Request, reporter: Reporter) -> None:
    assert request.run_id is not None
    meeting = meeting_folder(run.root, request.run_id)
    reporter.stage(f"Waiting for node 0 to create {run.root}")
    deadline = time.monotonic() + JOIN_SECONDS
    while True:
        # Node 0 makes the meeting folder before it writes a recipe.
        is_taken = run.recipe.exists()
        if meeting.is_dir() and not (meeting / f"{run.node}.ending").exists():
            return
        if is_taken:
            raise BadInput(f"{run.root} holds a run that is not waiting for this node and --run-id.", CHOOSE_ANOTHER)
        if time.monotonic() > deadline:
            raise NoResources(
                f"node 0 did not create {run.root} within {JOIN_SECONDS // 60} minutes.",
                "Start node 0, with the same --run-id, and an --out that all nodes share.",
            )
        time.sleep(0.2)


def write_recipe(run: RunFolder, published: Recipe, local: Recipe) -> None:
    content = {"format_version": FORMAT_VERSION, **published.model_dump(mode="json")}
    write_atomically(run.recipe, yaml.safe_dump(content, sort_keys=False))
    LocalPaths(sources=sources_of(local)).write(run.local)
