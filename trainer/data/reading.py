"""Turns data files into pairs, and collects what is wrong with the rest."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

from trainer.data.cells import Cells
from trainer.data.files import DataFile, Record, RowProblem
from trainer.data.images import ImageProblem, ImageStoreWriter
from trainer.data.pairs import Pair, Row
from trainer.data.schemas import Layout, check_renames, find_layout
from trainer.errors import BadInput
from trainer.recipe.schema import Kind, Recipe

IMAGE_MARKER = "<image>"


class BrokenRow(Row, frozen=True):
    problem: str


@dataclass
class PairReader:
    kind: Kind
    recipe: Recipe
    model_sees: bool = True
    layouts: dict[tuple[str, ...], Layout] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_renames(self.recipe.data.columns)

    def check_columns(self, file: DataFile) -> None:
        """A quick look, so that a misnamed column is reported at once and not for every row."""
        problems = []
        for number, record in enumerate(islice(file.records(), 20), start=1):
            try:
                self._layout(record)
                return
            except RowProblem as problem:
                problems.append(problem.at(file.name, number))
        raise BadInput(problems[0] if problems else f"{file.path} has no rows.")

    def read(self, files: Sequence[DataFile], images: ImageStoreWriter) -> Iterator[Pair | BrokenRow]:
        for file in files:
            for number, record in enumerate(file.records(), start=1):
                try:
                    yield self._pair(file, number, record, images)
                except RowProblem as problem:
                    yield BrokenRow(file=file.name, number=number, problem=problem.at(file.name, number))

    def _layout(self, record: Record | RowProblem) -> Layout:
        if isinstance(record, RowProblem):
            raise record
        columns = tuple(record)
        if columns not in self.layouts:
            self.layouts[columns] = find_layout(columns, self.kind, self.recipe.data.columns, self.recipe.loss)
        return self.layouts[columns]

    def _pair(self, file: DataFile, number: int, record: Record | RowProblem, images: ImageStoreWriter) -> Pair:
        layout = self._layout(record)
        assert not isinstance(record, RowProblem)
        cells = Cells(record, layout.columns)
        prompt = cells.text("prompt")
        responses, labels = layout.responses_and_labels(cells)
        try:
            image = images.add(cells.value("image"), file.path.parent)
        except ImageProblem as problem:
            raise RowProblem(layout.columns["image"], str(problem)) from problem
        if image and not self.model_sees:
            raise BadInput(
                f"{file.name}, row {number} has a picture, and the model reads only text.",
                "Choose a vision model, or set data.columns.image=null to leave the pictures out.",
            )
        return Pair(
            file=file.name,
            number=number,
            prompt=_without_marker(prompt) if image else prompt,
            responses=responses,
            images=(image,) if image else (),
            labels=labels,
        )


def _without_marker(prompt: str) -> str:
    """Some sets mark the picture's place at an end of the prompt. The chat template places it instead."""
    if prompt.startswith(IMAGE_MARKER):
        return prompt.removeprefix(IMAGE_MARKER).lstrip()
    return prompt.removesuffix(IMAGE_MARKER).rstrip() if prompt.endswith(IMAGE_MARKER) else prompt
