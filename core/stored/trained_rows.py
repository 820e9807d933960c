"""trained_rows.json and parent_rows.json: hashes of what a run and its parents trained on, and none of the text."""

import shutil
from base64 import b64decode
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel

from core.base.documents import Document
from core.stored.run_folder import PARENT_ROWS, TRAINED_ROWS, RunFolder

HASH_BYTES = 8


def _whole_hashes(text: str) -> str:
    if len(b64decode(text, validate=True)) % HASH_BYTES:
        raise ValueError("a hash is cut short")
    return text


Hashes = Annotated[str, AfterValidator(_whole_hashes)]
"""Hashes end to end, in base64."""


class TrainedRows(Document):
    """Each list has an entry for each step, from 1, with the rows that the step is the first to use."""

    prompts: list[Hashes]
    responses: list[Hashes]
    """Each hash covers a response together with its prompt."""

    def until(self, step: int) -> Self:
        return self.model_copy(update={"prompts": self.prompts[:step], "responses": self.responses[:step]})


class Training(BaseModel):
    """One of the runs that made a model."""

    name: str
    rows: TrainedRows | None
    """None if they cannot be known."""


class ParentRows(Document):
    """Kept apart from a run's own rows, because a replay cannot repeat what was known of the parents."""

    FORMAT = "parent rows"
    parents: list[Training]
    """The nearest comes first."""


def export_trained_rows(run: RunFolder, folder: Path, step: int) -> None:
    """Gives an exported model the records of all that it has trained on by this step."""
    if run.trained_rows.exists():
        TrainedRows.read(run.trained_rows).until(step).write(RunFolder(folder).trained_rows)
    if run.parent_rows.exists():
        shutil.copyfile(run.parent_rows, RunFolder(folder).parent_rows)


def may_be_withheld(name: str) -> bool:
    """Whether this output may be deleted before publishing, since it lets a row's holder tell if it was trained on."""
    return name.rpartition("/")[2] in (TRAINED_ROWS, PARENT_ROWS)
