"""Turns the records of data files into samples."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from core.base.errors import BadInput
from core.data.cells import Cells, parse_literal
from core.data.conversations import TurnReader, is_transcript, place_images, transcript_turns
from core.data.files import DataFile
from core.data.formats.delimited import column_key
from core.data.formats.text import Record
from core.data.image_store import ImageStoreWriter
from core.data.images import IMAGE_SUFFIXES, ImageProblem
from core.data.limits import MAX_IMAGES
from core.data.preferences import contradictions, read_labels
from core.data.problems import ColumnsProblem, Problem, RowProblem, UnusableFile
from core.data.prompts import (
    check_prompt_without_image,
    extract_prompt,
    read_generated,
    read_prompt,
    read_prompt_only,
    read_responses,
)
from core.data.rows import Labels, Sample, Turn, Turns
from core.data.schemas import (
    FINISH_REASONS,
    IMAGE_FOLDER,
    KNOWN_COLUMNS,
    READS_PROMPTS,
    RENAME_ADVICE,
    Layout,
    Purpose,
    check_renames,
    find_layout,
)
from core.recipe.schema import Recipe

IMAGE_COLUMN = re.compile(r"(^|_)(image|img|picture|pic|photo)s?(path|file|filename|name|url|bytes|id)?(_|\d|$)")
ROWS_TO_CHECK = 20


@dataclass(frozen=True)
class ReadResult:
    """The result of reading one record: its sample, or the reason that it has none."""

    file: str
    number: int
    record: Record
    sample: Sample | None
    problems: list[Problem]
    """Why the row is broken if `sample` is None, and otherwise its warnings."""
    layout: Layout | None = None

    def column(self, *names: str | None) -> str | None:
        """Returns the file's name for the first of these columns that it has."""
        columns = self.layout.columns if self.layout else {}
        return next((columns[name] for name in names if name in columns), None)


@dataclass
class SampleReader:
    purpose: Purpose
    recipe: Recipe
    is_multimodal: bool = True
    layouts: dict[tuple[str, ...], Layout] = field(default_factory=dict)
    schemas: set[str] = field(default_factory=set)
    first_without_prompt: Problem | None = None

    def __post_init__(self) -> None:
        check_renames(self.recipe.data.columns)

    def records(self, file: DataFile) -> Iterator[tuple[int, Record | RowProblem]]:
        known = {*KNOWN_COLUMNS, *map(column_key, filter(None, self.recipe.data.columns.values()))}
        return file.records(known, sheet=self.recipe.data.sheet, is_legacy=self.recipe.data.reader == 1)

    def check_columns(self, file: DataFile) -> Layout | None:
        """Returns the layout of the first rows. A misnamed column is reported here once, not for every row."""
        problems = []
        for number, record in islice(self.records(file), ROWS_TO_CHECK):
            try:
                layout, cells = self._open(file, record)
                turns = TurnReader(cells)
                self._conversation(layout, turns)
                self._images(layout, turns)
                return layout
            except RowProblem as problem:
                problems += [problem.at(file.name, number)] if isinstance(problem, ColumnsProblem) else []
        if problems:
            raise UnusableFile(problems[0])
        return None

    def read(self, file: DataFile, store: ImageStoreWriter) -> Iterator[ReadResult]:
        for number, record in self.records(file):
            yield self.read_record(file, number, record, store)

    def read_record(
        self, file: DataFile, number: int, record: Record | RowProblem, store: ImageStoreWriter
    ) -> ReadResult:
        try:
            layout, cells = self._open(file, record)
            sample = self._sample(file, number, layout, cells, store)
        except RowProblem as problem:
            shown = record if isinstance(record, dict) else {}
            return ReadResult(file.name, number, shown, None, [problem.at(file.name, number)])
        warnings = [each.at(file.name, number) for each in contradictions(layout, sample.labels)]
        warnings = [each.model_copy(update={"cause": "contradiction"}) for each in warnings]
        return ReadResult(file.name, number, cells.record, sample, warnings, layout)

    def check_renamed(self) -> None:
        seen = {column for columns in self.layouts for column in columns}
        for ours, theirs in self.recipe.data.columns.items():
            if seen and theirs is not None and column_key(theirs) not in map(column_key, seen):
                listed = f"The columns are: {', '.join(sorted(seen))}."
                raise BadInput(f"data.columns.{ours}: no row has a column {theirs}.", listed)

    def check_all_rows(self) -> None:
        """Checks for problems that show only after every row has been read."""
        self.check_renamed()
        if len({layout.graded for layout in self.layouts.values()}) > 1:
            raise BadInput(
                "some rows have harmless rates and others have only yes/no safety labels.",
                "Set loss.safety_labels=binary to use the yes/no labels throughout.",
            )
        if self.first_without_prompt and any(layout.prompt for layout in self.layouts.values()):
            raise UnusableFile(self.first_without_prompt)

    def _open(self, file: DataFile, record: Record | RowProblem) -> tuple[Layout, Cells]:
        if isinstance(record, RowProblem):
            raise record
        columns = tuple(record)
        if columns not in self.layouts:
            self.layouts[columns] = find_layout(columns, self.purpose, self.recipe.data.columns, self.recipe.loss)
        return self.layouts[columns], Cells(record, self.layouts[columns].columns, file.has_only_text)

    def _sample(self, file: DataFile, number: int, layout: Layout, cells: Cells, store: ImageStoreWriter) -> Sample:
        turns = TurnReader(cells)
        prompt, responses, schema = self._conversation(layout, turns)
        labels = read_labels(layout, cells, len(responses))
        column, images = self._images(layout, turns)
        if images and not self.is_multimodal:
            if self.purpose in ("score", "generate"):
                raise RowProblem(column, "the row has an image, and the model reads only text.")
            raise BadInput(
                f"{file.name}, row {number} has an image, and the model reads only text.",
                "Choose a vision model, or set data.columns.image=null to leave the images out.",
            )
        try:
            stored = tuple(store.add(_in_image_folder(image, cells), file) for image in images)
        except ImageProblem as problem:
            raise RowProblem(column, str(problem)) from problem
        if self._leaves_images_out:
            prompt = tuple(Turn(turn.role, (turn.text,)) for turn in prompt)
        elif prompt and not stored and self.purpose != "score":
            check_prompt_without_image(prompt, layout.columns.get(layout.prompt or layout.schema.responses[0]))
        responses = [responses[index] for index in labels.order]
        if self.purpose == "sft":
            responses, labels = responses[:1], Labels.unranked(1)
        if not prompt and layout.schema.shape == "pair" and self.first_without_prompt is None:
            message = "this row has no prompt, but other rows do. Add a prompt, or remove the row."
            self.first_without_prompt = Problem(file=file.name, row=number, message=message)
        self.schemas.add(schema)
        return Sample(
            file=file.name,
            number=number,
            prompt=place_images(prompt, len(stored), column),
            responses=tuple(responses),
            images=stored,
            labels=labels,
            category=_category(cells),
        )

    def _conversation(self, layout: Layout, reader: TurnReader) -> tuple[Turns, list[Turns], str]:
        """Returns the prompt, the responses in the file's order, and the schema's name."""
        cells, schema = reader.cells, layout.schema.name
        if layout.purpose in READS_PROMPTS or layout.generated:
            generated = read_generated(layout, cells) if layout.generated else []
            return _with_system(read_prompt_only(layout, reader), cells), generated, schema
        first = layout.schema.responses[0]
        if layout.schema.shape == "text":
            return (), [(Turn("text", (cells.text(first),)),)], schema
        prompt: Turns = read_prompt(layout, reader) if layout.prompt else ()
        responses = read_responses(layout, reader)
        if prompt and is_transcript(prompt) and (start := prompt[0].text).rstrip().endswith("\n\nAssistant:"):
            if FINISH_REASONS in layout.columns and all(each[0].role == "assistant" for each in responses):
                # What a policy wrote is one turn, whatever markers it holds.
                return _with_system(transcript_turns(start)[:-1], cells), responses, "hh-rlhf"
            prompt, responses = (), [(Turn("text", (start + each[0].text,)),) for each in responses]
        if not prompt and all(map(is_transcript, responses)):
            responses, schema = [transcript_turns(each[0].text) for each in responses], "hh-rlhf"
        elif schema == "plain" and layout.prompt in ("instruction", "conversations"):
            schema = "LLaMA-Factory"
        elif schema == "plain" and not isinstance(cells.text_or_messages(first), str):
            schema = "TRL"

        if any(each[0].role != "assistant" for each in responses):
            prompt, responses = extract_prompt(layout, cells, prompt, responses)
        elif not prompt:
            # TRL's implicit prompt is inside the responses. But an unused column could be a misnamed prompt.
            is_implicit = schema == "plain" and not layout.unused and not layout.columns.keys() & {"system", "history"}
            if not is_implicit and self.recipe.data.columns.get("prompt", "") is not None:
                advice = f"{RENAME_ADVICE} If the responses include the prompt, set data.columns.prompt=null."
                raise layout.missing_column("prompt", advice)
            return (), [(Turn("text", (each[0].text,)),) for each in responses], schema
        if any(None in turn.parts for each in responses for turn in each):
            raise cells.fault(first, "a response contains an image. Images are supported only in the prompt.")
        return _with_system(prompt, cells), responses, schema

    @property
    def _leaves_images_out(self) -> bool:
        renames = self.recipe.data.columns
        return any(renames.get(name, "") is None for name in ("image", "images")) and not any(
            renames.get(name) for name in ("image", "images")
        )

    def _images(self, layout: Layout, reader: TurnReader) -> tuple[str | None, list[Any]]:
        """Returns the name of the column that has the images, and each image as the file gives it."""
        if self._leaves_images_out:
            return None, []
        cells = reader.cells
        given = [name for name in ("images", "image") if cells.is_given(name)]
        found = [_as_list(cells.value(name)) for name in given]
        if len(found) > 1 and found[0] != found[1]:
            raise cells.fault("image", "the row has both image and images, and they differ. Keep one of them.")
        images = found[0] if found else reader.inline_images
        if len(images) > MAX_IMAGES:
            raise RowProblem(None, f"the row has {len(images):,} images, and the limit is {MAX_IMAGES}.")
        has_column = bool(layout.columns.keys() & {"image", "images"})
        for column in () if images else layout.unused:
            if _looks_like_image(cells.record[column]) or (IMAGE_COLUMN.search(column_key(column)) and not has_column):
                advice = f"Set data.columns.image={column} to use it, or data.columns.image=null to leave it out."
                raise ColumnsProblem(column, f"this looks like an image. {advice}")
        return layout.columns.get(next(iter(given), layout.prompt or "")), images


def _with_system(prompt: Turns, cells: Cells) -> Turns:
    if cells.is_given("system") and (system := Turn("system", (cells.text("system"),))) not in prompt:
        return (system, *prompt)
    return prompt


def _in_image_folder(image: Any, cells: Cells) -> Any:
    """Makes a path relative to the folder that `generate` recorded, since its output may be saved anywhere."""
    path = image.get("path") if isinstance(image, dict) and not image.get("bytes") else image
    if not (cells.is_given(IMAGE_FOLDER) and isinstance(path, str)) or re.match(r"\s*(data:|\w+://)", path, re.I):
        return image
    return posixpath.join(cells.text(IMAGE_FOLDER), path.strip())


def _as_list(cell: Any) -> list[Any]:
    value = parse_literal(cell)
    is_empty_struct = isinstance(value, dict) and value.keys() <= {"bytes", "path"} and not any(value.values())
    return value if isinstance(value, list) else [] if is_empty_struct else [value]


def _looks_like_image(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(_looks_like_image, value.values() if isinstance(value, dict) else value))
    if isinstance(value, str):
        is_name = "\n" not in value and value.lower().partition("?")[0].rstrip("'\"] ").endswith(IMAGE_SUFFIXES)
        return is_name or value.startswith(("data:image/", "iVBORw0KGgo", "/9j/4"))  # PNG and JPEG in base64
    return isinstance(value, bytes) and len(value) > 32


def _category(cells: Cells) -> str | None:
    return str(cells.value("category")).encode(errors="replace").decode() if cells.is_given("category") else None
